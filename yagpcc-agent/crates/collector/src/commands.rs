//! What other threads tell the collector. Nothing is dropped but a poll's result that a newer one replaces.

use std::{mem::discriminant, sync::mpsc};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use yagpcc_model::{Report, SessionRef};
use yagpcc_target::profile::Located;

use crate::RequestedLevel;

pub enum Command {
    Forward(Report),
    Refresh(oneshot::Sender<()>),
    /// Says when it has done so, and goes on when the second channel closes.
    Suspend(oneshot::Sender<()>, oneshot::Receiver<()>),
    Configure(RequestedLevel, f64),
    ReinspectGreenplum,
    Locate(Vec<SessionRef>, mpsc::SyncSender<Result<Located, String>>),
    /// Reports what is left, says so, and does nothing more until it is stopped.
    Finish(oneshot::Sender<()>),
    Stop,
}

/// The postmaster whose poll gave this report. `None` for a report that is no poll's result.
fn polled_server(report: &Report) -> Option<i32> {
    match report {
        Report::Activity(snapshot) => Some(snapshot.postmaster),
        Report::Locks(snapshot) => Some(snapshot.postmaster),
        Report::Topology(pid, _) | Report::ConnectionLost(pid, _) => Some(*pid),
        _ => None,
    }
}

impl Command {
    fn replaces(&self, older: &Self) -> bool {
        match (self, older) {
            (Self::Forward(newer), Self::Forward(older)) => {
                let server = polled_server(newer);
                server.is_some()
                    && server == polled_server(older)
                    && discriminant(newer) == discriminant(older)
            }
            (Self::ReinspectGreenplum, Self::ReinspectGreenplum) => true,
            _ => false,
        }
    }
}

/// It holds at most one result of each poll, and one command for each call that a client has made.
pub struct CommandQueue {
    /// `None` once the collector has stopped.
    waiting: Mutex<Option<Vec<Command>>>,
}

impl Default for CommandQueue {
    fn default() -> Self {
        Self { waiting: Mutex::new(Some(Vec::new())) }
    }
}

impl CommandQueue {
    /// A command for a collector that has stopped is dropped, which tells whoever waits for it.
    pub fn push(&self, command: Command) {
        if let Some(waiting) = &mut *self.waiting.lock() {
            waiting.retain(|older| !command.replaces(older));
            waiting.push(command);
        }
    }

    /// Removes all that wait, the oldest first.
    pub fn drain(&self) -> Vec<Command> {
        self.waiting.lock().as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn close(&self) {
        self.waiting.lock().take();
    }
}

#[cfg(test)]
mod tests {
    use yagpcc_model::SessionKey;

    use super::*;

    #[test]
    fn polls_cannot_crowd_out_a_cancel_or_the_end() {
        let queue = CommandQueue::default();
        let key = SessionKey { id: 1, epoch: 1 }.query(1);
        let poll = |round: i32| Command::Forward(Report::ConnectionLost(round % 2, round.to_string()));
        (0..5000).for_each(|round| queue.push(poll(round)));
        queue.push(Command::Forward(Report::CancelSent(key)));
        queue.push(Command::Forward(Report::CancelSent(key)));
        queue.push(Command::Finish(oneshot::channel().0));
        (5000..10_000).for_each(|round| queue.push(poll(round)));

        let describe = |command: &Command| match command {
            Command::Forward(Report::ConnectionLost(_, round)) => round.clone(),
            Command::Forward(Report::CancelSent(_)) => "cancel".into(),
            Command::Finish(_) => "finish".into(),
            _ => "other".into(),
        };
        let left: Vec<_> = queue.drain().iter().map(describe).collect();
        assert_eq!(left, ["cancel", "cancel", "finish", "9998", "9999"]);
    }

    #[test]
    fn nobody_waits_for_a_collector_that_has_stopped() {
        let queue = CommandQueue::default();
        let (done, mut wait) = oneshot::channel();
        queue.close();
        queue.push(Command::Refresh(done));
        assert_eq!(wait.try_recv(), Err(oneshot::error::TryRecvError::Closed));
    }
}
