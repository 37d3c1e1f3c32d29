//! The signals that stop the agent, and those that would kill it though nobody sends them for that.

use std::{io, sync::Arc, thread};

use nix::sys::signal::{SigSet, Signal};
use tokio::{
    signal::unix::{self, SignalKind},
    sync::Notify,
};

use crate::logging::LogFile;

/// The signals that by default kill a process silently, and that the agent survives.
/// Rust's runtime ignores SIGPIPE already.
const STRAY_SIGNALS: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGIO,
    Signal::SIGPWR,
    // A write past `ulimit -f` then fails, as it does on a full disk.
    Signal::SIGXFSZ,
];

/// The stray signals, from when they are blocked until the command decides what to do with them.
///
/// They are blocked in every thread, and later one thread waits for them. So they interrupt no system
/// call, and one that arrives before the log is open waits until it is.
pub struct BlockedSignals(SigSet);

impl BlockedSignals {
    /// Blocks the signals. Call it before any thread starts, so that each inherits the mask.
    pub fn block() -> Self {
        let signals = SigSet::from_iter(STRAY_SIGNALS);
        signals.thread_block().expect("it fails only for an unknown operation");
        Self(signals)
    }

    /// Gives the signals their default actions again. A client command must end when its terminal hangs up.
    pub fn unblock(self) -> io::Result<()> {
        Ok(self.0.thread_unblock()?)
    }

    /// Reopens the log file and notifies `hangups` on SIGHUP, and logs and ignores the others, until the agent exits.
    pub fn handle(self, log_file: Option<Arc<LogFile>>, hangups: Arc<Notify>) -> io::Result<()> {
        let wait = move || {
            while let Ok(signal) = self.0.wait() {
                if signal != Signal::SIGHUP {
                    tracing::info!("ignoring {signal}");
                    continue;
                }
                if let Some(log_file) = &log_file {
                    log_file.reopen();
                }
                hangups.notify_one();
            }
        };
        thread::Builder::new().name("signals".into()).spawn(wait)?;
        Ok(())
    }
}

/// The signals that ask the agent to stop: SIGTERM and SIGINT.
pub struct StopSignals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
}

impl StopSignals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: unix::signal(SignalKind::terminate())?,
            interrupt: unix::signal(SignalKind::interrupt())?,
        })
    }

    /// Waits for the next signal, and logs it.
    pub async fn next(&mut self) {
        let signal = tokio::select! {
            _ = self.terminate.recv() => Signal::SIGTERM,
            _ = self.interrupt.recv() => Signal::SIGINT,
        };
        tracing::info!("stopping on {signal}");
    }
}
