//! Sets up the log, and reopens its file when that has been rotated.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use tracing_subscriber::{
    EnvFilter, filter::filter_fn, fmt::writer::BoxMakeWriter, layer::SubscriberExt, util::SubscriberInitExt,
};
use yagpcc_os::files::open_log;

use crate::options::{LogLevel, LogOptions};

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
    /// Writes a line to the file, or to standard error if that fails, as on a full disk.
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

/// Starts the log of `serve`, and returns its file if it has one.
pub fn start(options: &LogOptions) -> Result<Option<Arc<LogFile>>> {
    // Actions, such as cancelling a query, are logged at every level.
    let directives = match options.log_level {
        LogLevel::Debug => "warn,yagpcc=debug,aya=off",
        LogLevel::Info => "warn,yagpcc=info,aya=off",
        LogLevel::Warn => "warn,yagpcc::audit=info,aya=off",
        LogLevel::Error => "error,yagpcc::audit=info,aya=off",
    };
    let file = options.log_file.clone().map(LogFile::open).transpose()?.map(Arc::new);
    install_subscriber(directives, file.clone());
    Ok(file)
}

/// Starts the log of any other command, which is empty unless `YAGPCC_LOG` is set.
pub fn start_quiet() {
    install_subscriber("off", None);
}

/// Logs to the file, or else to standard error. The `tracing` directives in `YAGPCC_LOG` replace those given.
fn install_subscriber(directives: &str, file: Option<Arc<LogFile>>) {
    let has_colour = file.is_none() && io::stderr().is_terminal();
    let writer = match file {
        Some(file) => BoxMakeWriter::new(file),
        None => BoxMakeWriter::new(io::stderr),
    };
    // The HTTP client's own lines have the URLs that it calls, which may be secrets. No directive turns them on.
    let without_urls = filter_fn(|line| !line.target().starts_with("ureq"));
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_env("YAGPCC_LOG").unwrap_or_else(|_| directives.into()))
        .with_writer(writer)
        .with_ansi(has_colour)
        .with_target(false)
        // It would report a failed write with `eprintln!`, which panics once standard error has lost its reader.
        .log_internal_errors(false)
        .finish()
        .with(without_urls)
        .init();
}
