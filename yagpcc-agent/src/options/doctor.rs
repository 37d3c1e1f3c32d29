//! The options of `doctor`.

use std::path::PathBuf;

use clap::Args;
use yagpcc_os::state_directory::StateDirectory;

use super::servers::ServerOptions;

#[derive(Args)]
pub struct DoctorOptions {
    #[command(flatten)]
    pub servers: ServerOptions,
    #[command(flatten)]
    pub state: StateDirectory,
    /// Check this configuration file, and use what it says of the servers [default: ./yagpcc.yaml, if it is there]
    #[arg(long, env = "YAGPCC_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}
