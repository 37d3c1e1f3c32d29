//! Where the log goes, and how much is in it.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use parking_lot::Mutex;
use tracing_subscriber::{EnvFilter, fmt::writer::BoxMakeWriter};
use yagpcc_os::files::open_log;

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
    /// Append the log to this file, which SIGHUP reopens [default: standard error]
    #[arg(long, env = "YAGPCC_LOG_FILE", value_name = "FILE")]
    log_file: Option<PathBuf>,
}

/// The file that `--log-file` names.
pub struct LogFile {
    path: PathBuf,
    file: Mutex<File>,
}

impl LogFile {
    fn open(path: PathBuf) -> Result<Self> {
        let file = open_log(&path)
            .map_err(|error| anyhow!("cannot write the log to {}: {error}", path.display()))?;
        Ok(Self { path, file: Mutex::new(file) })
    }

    /// Opens the path again, so that lines go to a new file once the old one has been renamed.
    pub fn reopen(&self) {
        let path = self.path.display();
        match open_log(&self.path) {
            Ok(file) => {
                *self.file.lock() = file;
                tracing::info!("SIGHUP: reopened the log file {path}");
            }
            Err(error) => {
                tracing::error!("SIGHUP: cannot reopen {path}, so the log goes on in the old file: {error}");
            }
        }
    }
}

impl Write for &LogFile {
    /// A line that the file does not take, as on a full disk, goes to standard error.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let written = self.file.lock().write_all(line);
        if let Err(error) = written {
            let line = String::from_utf8_lossy(line);
            write!(io::stderr(), "cannot write to {} ({error}): {line}", self.path.display())?;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Only `serve` has options, and logs. `YAGPCC_LOG` takes `tracing` directives, which beat the level.
pub fn start(options: Option<&LogOptions>) -> Result<Option<Arc<LogFile>>> {
    let directives = options.map_or("off", |options| match options.log_level {
        Level::Debug => "warn,yagpcc=debug,aya=off",
        Level::Info => "warn,yagpcc=info,aya=off",
        Level::Warn => "warn,yagpcc::audit=info,aya=off",
        Level::Error => "error,yagpcc::audit=info,aya=off",
    });
    let path = options.and_then(|options| options.log_file.clone());
    let file = path.map(LogFile::open).transpose()?.map(Arc::new);
    let writer = match &file {
        Some(file) => BoxMakeWriter::new(Arc::clone(file)),
        None => BoxMakeWriter::new(io::stderr),
    };
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_env("YAGPCC_LOG").unwrap_or_else(|_| directives.into()))
        .with_writer(writer)
        .with_ansi(file.is_none() && io::stderr().is_terminal())
        .with_target(false)
        // It would report a failed write with `eprintln!`, which panics once standard error has lost its reader.
        .log_internal_errors(false)
        .init();
    Ok(file)
}
