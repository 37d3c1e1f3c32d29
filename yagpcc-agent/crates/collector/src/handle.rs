//! The way by which other threads reach the collector's.

use std::{
    sync::{Arc, mpsc},
    time::Duration,
};

use tokio::sync::{oneshot, watch};
use yagpcc_model::{Report, ServerInfo, SessionRef};
use yagpcc_target::profile::Located;

use crate::{
    commands::{CollectorCommand, CommandQueue},
    procfs::PollPacer,
    settings::RequestedLevel,
};

const MAX_LOCATE_WAIT: Duration = Duration::from_secs(5);

/// Sends commands to the collector's thread.
#[derive(Clone)]
pub struct CollectorHandle {
    pub(crate) commands: Arc<CommandQueue>,
    /// The servers that are being watched. The store has heard of each before it is here.
    pub servers: watch::Receiver<Vec<ServerInfo>>,
    /// It paces the polls of the servers that no probe follows.
    pub poll_pacer: Arc<PollPacer>,
}

impl CollectorHandle {
    /// Changes the level, and the overhead budget, which is a fraction of the host's CPU.
    pub fn configure(&self, level: RequestedLevel, budget: f64) {
        self.commands.push(CollectorCommand::Configure { level, budget });
    }

    /// Has the Greenplum servers inspected again, unless that has just been done.
    pub fn reinspect_greenplum(&self) {
        self.commands.push(CollectorCommand::ReinspectGreenplum);
    }

    /// Passes a report from elsewhere to the sources and on to the store, in order with the collector's own.
    pub fn forward(&self, report: Report) {
        self.commands.push(CollectorCommand::Forward(report));
    }

    /// The processes of those sessions on this host, or why they cannot be profiled. It blocks.
    pub fn locate(&self, sessions: Vec<SessionRef>) -> Result<Located, String> {
        let (answer, wait) = mpsc::sync_channel(1);
        self.commands.push(CollectorCommand::Locate { sessions, answer });
        wait.recv_timeout(MAX_LOCATE_WAIT).map_err(|_| "its collector does not answer")?
    }

    /// Runs `meanwhile` with the probes on statements detached, and returns once they are attached again.
    pub async fn while_suspended(&self, meanwhile: impl FnOnce()) {
        let (done, wait) = oneshot::channel();
        let (resume, until) = oneshot::channel();
        self.commands.push(CollectorCommand::Suspend { done, until });
        // A collector that has stopped has nothing attached.
        let _ = wait.await;
        meanwhile();
        drop(resume);
        self.refresh().await;
    }

    /// Ends collecting, and returns once the last reports have been passed on.
    pub async fn finish(&self) {
        let (done, wait) = oneshot::channel();
        self.commands.push(CollectorCommand::Finish(done));
        // A collector that has stopped has finished too.
        let _ = wait.await;
    }

    /// Returns once the store reflects everything that had happened before the call.
    pub async fn refresh(&self) {
        let (done, wait) = oneshot::channel();
        self.commands.push(CollectorCommand::Refresh(done));
        // A collector that has stopped has nothing more to tell.
        let _ = wait.await;
    }
}
