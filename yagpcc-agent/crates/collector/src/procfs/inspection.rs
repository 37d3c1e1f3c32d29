//! What polling can take from a server's memory: whole texts, roles, prepared statements, and the wait events of
//! Greenplum's executors.
//! Finding those means reading the executable, which waits until the server is polled for them.

use std::{
    panic,
    sync::Arc,
    thread::{self, JoinHandle},
};

use yagpcc_common::Server;
use yagpcc_os::heap::release_freed_memory;
use yagpcc_target::{Binary, InspectError, Inspector, Layouts, Postmaster, PreparedStatements, WaitEvents};

use super::texts::TextReader;
use crate::{clock::SECOND, ebpf::probed_functions};

/// The pause after a failed inspection. It doubles with each failure, since most causes are there to stay.
const FIRST_PAUSE_NANOS: u64 = 10 * SECOND;
/// The pause after an inspection of a server that had not finished starting.
const STARTING_PAUSE_NANOS: u64 = SECOND;

/// What an inspection has found.
pub struct Inspected {
    pub texts: TextReader,
    pub server: Server,
    pub prepared_statements: PreparedStatements,
    pub wait_events: Option<WaitEvents>,
    /// While it is held, the host's other segments need not read their executable again.
    _binary: Arc<Binary>,
}

impl Inspected {
    fn of(postmaster: &Postmaster, layouts: &Layouts) -> Result<Self, InspectError> {
        let target = Inspector::new(postmaster, layouts, &probed_functions())?.finish(postmaster, false)?;
        Ok(Self {
            texts: TextReader::new(&target),
            server: target.server,
            prepared_statements: target.prepared_statements,
            wait_events: target.wait_events,
            _binary: target.binary,
        })
    }
}

/// One polled server's inspection.
pub struct LazyInspection {
    layouts: Layouts,
    inspected: Option<Inspected>,
    /// The attempt that is under way in the background.
    attempt: Option<JoinHandle<Result<Inspected, InspectError>>>,
    try_at: u64,
    /// How long to wait if the next attempt fails.
    pause: u64,
}

impl LazyInspection {
    pub const fn new(layouts: Layouts) -> Self {
        Self { layouts, inspected: None, attempt: None, try_at: 0, pause: FIRST_PAUSE_NANOS }
    }

    pub const fn get(&self) -> Option<&Inspected> {
        self.inspected.as_ref()
    }

    /// Inspects the server, unless that has succeeded or has failed lately.
    pub fn prepare(&mut self, postmaster: &Postmaster, now: u64) {
        if self.attempt.is_some() {
            self.finish_attempt(postmaster, now);
        } else if self.is_due(now) {
            self.conclude(Inspected::of(postmaster, &self.layouts), postmaster, now);
        }
    }

    /// Like [`Self::prepare`], but holds up no poll. A later call takes up the result.
    pub fn prepare_in_background(&mut self, postmaster: &Postmaster, now: u64) {
        if self.attempt.as_ref().is_some_and(JoinHandle::is_finished) {
            self.finish_attempt(postmaster, now);
        } else if self.attempt.is_none() && self.is_due(now) {
            let postmaster = postmaster.clone();
            let layouts = self.layouts.clone();
            let inspect = move || Inspected::of(&postmaster, &layouts);
            self.attempt = thread::Builder::new().name("inspect".into()).spawn(inspect).ok();
        }
    }

    const fn is_due(&self, now: u64) -> bool {
        self.inspected.is_none() && now >= self.try_at
    }

    fn finish_attempt(&mut self, postmaster: &Postmaster, now: u64) {
        let Some(attempt) = self.attempt.take() else { return };
        let outcome = attempt.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
        self.conclude(outcome, postmaster, now);
    }

    fn conclude(&mut self, outcome: Result<Inspected, InspectError>, postmaster: &Postmaster, now: u64) {
        match outcome {
            Ok(inspected) => self.inspected = Some(inspected),
            Err(InspectError::Starting) => self.try_at = now.saturating_add(STARTING_PAUSE_NANOS),
            Err(error) => {
                if self.pause == FIRST_PAUSE_NANOS {
                    log_failure(postmaster, &error);
                }
                self.try_at = now.saturating_add(self.pause);
                self.pause = self.pause.saturating_mul(2);
            }
        }
        release_freed_memory();
    }
}

fn log_failure(postmaster: &Postmaster, error: &InspectError) {
    let directory = &postmaster.data_directory;
    if postmaster.segment.is_some_and(|segment| segment.index >= 0) {
        tracing::info!("the waits of the executors in {directory:?} are told only in part: {error}");
    } else {
        tracing::info!(
            "texts of the server in {directory:?} end at track_activity_query_size, and the role in effect is unknown: {error}"
        );
    }
}
