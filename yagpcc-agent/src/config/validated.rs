//! The agent's whole configuration, once its options have been checked against each other.

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::{Result, ensure};
use yagpcc_collector::CollectorSettings;
use yagpcc_history::HistorySettings;
use yagpcc_net::{
    TlsFiles,
    listen::{Guard, PASS_TLS},
};
use yagpcc_rules::RuleSettings;

use super::file::ConfigFile;
use crate::options::{
    AddressOrOff, ArchiveOptions, CaptureOptions, ClusterOptions, ClusterSecurity, HistoryOptions,
    ListenOptions, OtlpOptions, ReplyOptions, Role, ServeOptions, ServerOptions, UpstreamOptions,
};

/// Everything that `serve` is told, whichever flag, variable, key or default it came from.
pub struct Config {
    pub hostname: String,
    pub state_directory: PathBuf,
    pub servers: ServerOptions,
    /// The collector's settings as far as `servers` decides them, with the layout files read.
    pub collector: CollectorSettings,
    pub capture: CaptureOptions,
    pub listen: ListenOptions,
    pub replies: ReplyOptions,
    /// The TLS files of the API and the console.
    pub tls: TlsFiles,
    /// Whether callers need neither a token nor TLS.
    pub insecure: bool,
    pub cluster: ClusterOptions,
    history: HistoryOptions,
    pub upstream: UpstreamOptions,
    /// The flags that only upstream's defaults have set. The agent can do without what they open.
    pub upstream_defaults: BTreeSet<&'static str>,
    pub archive: ArchiveOptions,
    pub rules: RuleSettings,
    pub otlp: OtlpOptions,
}

impl Config {
    /// Validates the options without binding or writing anything, so `doctor` can do so too.
    pub fn new(options: ServeOptions, file: Option<&ConfigFile>) -> Result<Self> {
        let tls = options.security.tls();
        ensure!(
            options.cluster.role == Role::Segment || tls.authority.is_none() || tls.identity.is_some(),
            "--tls-ca needs --tls-cert and --tls-key"
        );
        let config = Self {
            collector: options.servers.collector_settings(options.capture.collector, &options.state.own())?,
            hostname: options.replies.hostname()?,
            state_directory: options.state.own(),
            servers: options.servers,
            capture: options.capture,
            listen: options.listen,
            replies: options.replies,
            tls,
            insecure: options.security.insecure,
            cluster: options.cluster,
            history: options.history,
            upstream: options.upstream,
            upstream_defaults: file.map(ConfigFile::upstream_defaults_in_use).unwrap_or_default(),
            archive: options.archive,
            rules: file.map(|file| file.rule_settings.clone()).unwrap_or_default(),
            otlp: options.otlp,
        };
        config.validate()?;
        Ok(config)
    }

    fn validate(&self) -> Result<()> {
        self.cluster.validate(&self.cluster_security(), &self.hostname)?;
        let api_address = self.listen.api_address(self.cluster.role);
        let console_address = self.listen.http.and_then(AddressOrOff::address);
        for address in [api_address, console_address].into_iter().flatten() {
            Guard { tls: &self.tls, insecure: self.insecure, remedy: PASS_TLS }.server(address)?;
        }
        self.history_settings()?;
        if self.is_master() {
            self.archive.validate(&self.state_directory)?;
            self.otlp.endpoint()?;
        }
        Ok(())
    }

    pub fn is_master(&self) -> bool {
        self.cluster.role == Role::Master
    }

    pub fn cluster_security(&self) -> ClusterSecurity {
        ClusterSecurity { tls: self.cluster.tls(self.tls.clone()), insecure: self.insecure }
    }

    pub fn history_settings(&self) -> Result<HistorySettings> {
        self.history.settings(self.cluster.role, &self.state_directory, &self.hostname)
    }
}
