//! What other threads tell the collector. Nothing is dropped but a poll's result that a newer one replaces.

use std::{
    io,
    mem::discriminant,
    os::fd::{AsFd, BorrowedFd},
    sync::mpsc,
};

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use yagpcc_model::{Report, SessionRef};
use yagpcc_target::profile::Located;

use crate::settings::RequestedLevel;

/// A request to the collector's thread. The method of `CollectorHandle` that sends each says what it does.
pub enum CollectorCommand {
    Forward(Report),
    Refresh(oneshot::Sender<()>),
    /// The collector drops `done` once the probes are detached, and goes on when `until` closes.
    Suspend {
        done: oneshot::Sender<()>,
        until: oneshot::Receiver<()>,
    },
    Configure {
        level: RequestedLevel,
        budget: f64,
    },
    ReinspectGreenplum,
    Locate {
        sessions: Vec<SessionRef>,
        answer: mpsc::SyncSender<Result<Located, String>>,
    },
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

impl CollectorCommand {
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

/// The commands that wait for the collector. It holds at most one result of each poll, and one command for
/// each call that a client has made.
pub struct CommandQueue {
    /// `None` once the collector has stopped.
    waiting: Mutex<Option<Vec<CollectorCommand>>>,
    wakeup: EventFd,
}

impl CommandQueue {
    pub fn new() -> io::Result<Self> {
        let wakeup = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self { waiting: Mutex::new(Some(Vec::new())), wakeup })
    }

    /// The descriptor that becomes readable when the collector is woken.
    pub fn wakeup_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }

    pub fn wake(&self) {
        // It fails only when the counter is full, which wakes the thread just as well.
        let _ = self.wakeup.write(1);
    }

    /// Adds a command and wakes the collector. If that has stopped, the command is dropped, which tells
    /// whoever waits for it.
    pub fn push(&self, command: CollectorCommand) {
        if let Some(waiting) = &mut *self.waiting.lock() {
            waiting.retain(|older| !command.replaces(older));
            waiting.push(command);
        }
        self.wake();
    }

    /// Removes all that wait, the oldest first.
    pub fn drain(&self) -> Vec<CollectorCommand> {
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
        let queue = CommandQueue::new().unwrap();
        let key = SessionKey { id: 1, epoch: 1 }.query(1);
        let poll =
            |round: i32| CollectorCommand::Forward(Report::ConnectionLost(round % 2, round.to_string()));
        for round in 0..5000 {
            queue.push(poll(round));
        }
        queue.push(CollectorCommand::Forward(Report::CancelSent(key)));
        queue.push(CollectorCommand::Forward(Report::CancelSent(key)));
        queue.push(CollectorCommand::Finish(oneshot::channel().0));
        for round in 5000..10_000 {
            queue.push(poll(round));
        }

        let describe = |command: &CollectorCommand| match command {
            CollectorCommand::Forward(Report::ConnectionLost(_, round)) => round.clone(),
            CollectorCommand::Forward(Report::CancelSent(_)) => "cancel".into(),
            CollectorCommand::Finish(_) => "finish".into(),
            _ => "other".into(),
        };
        let left: Vec<_> = queue.drain().iter().map(describe).collect();
        assert_eq!(left, ["cancel", "cancel", "finish", "9998", "9999"]);
    }

    #[test]
    fn nobody_waits_for_a_collector_that_has_stopped() {
        let queue = CommandQueue::new().unwrap();
        let (done, mut wait) = oneshot::channel();
        queue.close();
        queue.push(CollectorCommand::Refresh(done));
        assert_eq!(wait.try_recv(), Err(oneshot::error::TryRecvError::Closed));
    }
}
