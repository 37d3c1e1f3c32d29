//! Where the log goes, and how much is in it.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

#[derive(Clone, Copy, ValueEnum)]
pub enum LogLevel {
    Debug,
    Info,
    #[value(alias = "warning")]
    Warn,
    // Upstream has three levels above this one.
    #[value(aliases = ["dpanic", "panic", "fatal"])]
    Error,
}

#[derive(Args)]
pub struct LogOptions {
    /// How much is logged; `debug` adds the probes' own messages
    #[arg(long, env = "YAGPCC_LOG_LEVEL", default_value = "info", ignore_case = true, value_name = "LEVEL")]
    pub log_level: LogLevel,
    /// Append the log to this file, which SIGHUP reopens [default: standard error]
    #[arg(long, env = "YAGPCC_LOG_FILE", value_name = "FILE")]
    pub log_file: Option<PathBuf>,
}
