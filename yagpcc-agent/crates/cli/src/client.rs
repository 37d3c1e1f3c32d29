//! How client commands reach the agent.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use tonic::{
    Status,
    service::interceptor::InterceptedService,
    transport::{Channel, Endpoint},
};
use yagpcc_net::{Bearer, TlsFiles, root_cause};
use yagpcc_os::state_directory::StateDirectory;

use crate::{exit::FailureKind, output::Format};

const TIMEOUT: Duration = Duration::from_secs(10);

/// The formats that a command can print.
pub trait OutputFormat: ValueEnum + Send + Sync + 'static {}

impl<F: ValueEnum + Send + Sync + 'static> OutputFormat for F {}

#[derive(Args)]
#[command(next_help_heading = "Reaching the agent, and output")]
pub struct ClientArgs<F: OutputFormat = Format> {
    /// The agent: HOST:PORT, https://HOST:PORT, or a socket's path [default: the socket in the state directory]
    #[arg(long, global = true, env = "YAGPCC_ADDR")]
    addr: Option<String>,
    /// File with the read or admin token; root and the server's owner need none on the socket
    #[arg(long, global = true, env = "YAGPCC_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Authority that signed the agent's certificate; implies TLS
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Our certificate, for an agent that asks for one
    #[arg(long, global = true, requires = "tls_key", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, global = true, requires = "tls_cert", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    #[arg(long, global = true, default_value = "table", ignore_case = true)]
    pub format: F,
    #[command(flatten)]
    state: StateDirectory,
}

/// A channel to the agent that adds the token to each call.
pub type AgentChannel = InterceptedService<Channel, Bearer>;

/// Turns a failed call into an error of one line, with its exit code.
#[expect(clippy::needless_pass_by_value, reason = "it is given to `map_err`")]
pub fn rpc_error(status: Status) -> anyhow::Error {
    match status.code() {
        tonic::Code::Unauthenticated => FailureKind::Denied.error(
            "the agent refused us: run with sudo on its host, or pass --token-file with its read.token or admin.token",
        ),
        tonic::Code::PermissionDenied => FailureKind::Denied.error(status.message()),
        tonic::Code::InvalidArgument => FailureKind::BadUsage.error(status.message()),
        tonic::Code::NotFound => FailureKind::NoTarget.error(status.message()),
        _ if std::error::Error::source(&status).is_some() => {
            anyhow!("the call failed: {}; does the agent expect TLS?", root_cause(&status))
        }
        _ => anyhow!("{}", status.message()),
    }
}

impl<F: OutputFormat> ClientArgs<F> {
    fn endpoint(&self, address: &str) -> Result<Endpoint> {
        let path = address.trim_start_matches("unix:");
        if path.starts_with(['/', '.']) {
            return Ok(Endpoint::from_shared(format!("unix:{}", path.trim_start_matches("//")))?);
        }
        let tls = TlsFiles {
            identity: self.tls_cert.clone().zip(self.tls_key.clone()),
            authority: self.tls_ca.clone(),
        };
        tls.endpoint(address)?
            .ok_or_else(|| anyhow!("--addr is HOST:PORT, https://HOST:PORT or a socket's path"))
    }

    pub async fn connect(&self) -> Result<AgentChannel> {
        self.connect_with_timeout(TIMEOUT).await
    }

    /// Connects, and lets each call take up to `call_timeout`.
    pub async fn connect_with_timeout(&self, call_timeout: Duration) -> Result<AgentChannel> {
        let bearer = Bearer::read(self.token_file.as_deref())?;
        let address = match &self.addr {
            Some(address) => address.clone(),
            None => std::path::absolute(self.state.socket())?.display().to_string(),
        };
        let no_agent = |error: tonic::transport::Error| {
            let cause = root_cause(&error);
            FailureKind::NoAgent.error(format!(
                "no agent answers at {address} ({cause}); start one with `sudo yagpcc serve`, or pass --addr"
            ))
        };
        let endpoint = self.endpoint(&address)?.connect_timeout(TIMEOUT).timeout(call_timeout);
        let channel = endpoint.connect().await.map_err(no_agent)?;
        Ok(InterceptedService::new(channel, bearer))
    }
}
