//! All the options of `serve`, as they are parsed and before they are validated.

use std::path::PathBuf;

use clap::Args;
use yagpcc_os::state_directory::StateDirectory;

use super::{
    api::{ListenOptions, ReplyOptions, SecurityOptions},
    archive::ArchiveOptions,
    capture::CaptureOptions,
    cluster::ClusterOptions,
    history::HistoryOptions,
    log::LogOptions,
    otlp::OtlpOptions,
    servers::ServerOptions,
    upstream::UpstreamOptions,
};

#[derive(Args)]
pub struct ServeOptions {
    /// A YAML file whose keys are these flags' names, or those of open-gpdb/yagpcc; flags and variables beat it
    #[arg(long, env = "YAGPCC_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub servers: ServerOptions,
    #[command(flatten)]
    pub listen: ListenOptions,
    #[command(flatten)]
    pub capture: CaptureOptions,
    #[command(flatten)]
    pub replies: ReplyOptions,
    #[command(flatten)]
    pub security: SecurityOptions,
    #[command(flatten)]
    pub state: StateDirectory,
    #[command(flatten)]
    pub log: LogOptions,
    #[command(flatten)]
    pub cluster: ClusterOptions,
    #[command(flatten)]
    pub history: HistoryOptions,
    #[command(flatten)]
    pub upstream: UpstreamOptions,
    #[command(flatten)]
    pub archive: ArchiveOptions,
    #[command(flatten)]
    pub otlp: OtlpOptions,
}
