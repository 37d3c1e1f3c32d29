//! Where the log goes, and how much is in it.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use tracing_subscriber::{EnvFilter, fmt::writer::BoxMakeWriter};

use crate::files::open_log;

#[derive(Clone, Copy, ValueEnum)]
enum Level {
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
    log_level: Level,
    /// Append the log to this file [default: standard error]
    #[arg(long, env = "YAGPCC_LOG_FILE", value_name = "FILE")]
    log_file: Option<PathBuf>,
}

/// Only `serve` has options, and logs. `YAGPCC_LOG` takes `tracing` directives, which beat the level.
pub fn start(options: Option<&LogOptions>) -> Result<()> {
    let directives = options.map_or("off", |options| match options.log_level {
        Level::Debug => "warn,yagpcc=debug,aya=off",
        Level::Info => "warn,yagpcc=info,aya=off",
        Level::Warn => "warn,yagpcc::audit=info,aya=off",
        Level::Error => "error,yagpcc::audit=info,aya=off",
    });
    let path = options.and_then(|options| options.log_file.as_deref());
    let writer = match path {
        Some(path) => BoxMakeWriter::new(
            open_log(path).map_err(|error| anyhow!("cannot write the log to {}: {error}", path.display()))?,
        ),
        None => BoxMakeWriter::new(io::stderr),
    };
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_env("YAGPCC_LOG").unwrap_or_else(|_| directives.into()))
        .with_writer(writer)
        .with_ansi(path.is_none() && io::stderr().is_terminal())
        .with_target(false)
        .init();
    Ok(())
}
