//! What polling can take from a server's memory: whole texts, and the wait events of Greenplum's executors.
//! Finding those means reading the executable, which waits until one of them is needed.

use std::sync::Arc;

use yagpcc_os::heap::release_freed_memory;
use yagpcc_target::{Binary, InspectError, Inspector, Layouts, Postmaster, WaitEvents};

use super::texts::TextReader;
use crate::{clock::SECOND, ebpf::probed_functions};

/// The pause after a failed inspection. It doubles with each failure, since most causes are there to stay.
const FIRST_PAUSE_NANOS: u64 = 10 * SECOND;
/// The pause after an inspection of a server that had not finished starting.
const STARTING_PAUSE_NANOS: u64 = SECOND;

/// What an inspection has found.
pub struct Inspected {
    pub texts: TextReader,
    pub wait_events: Option<WaitEvents>,
    /// While it is held, the host's other segments need not read their executable again.
    _binary: Arc<Binary>,
}

impl Inspected {
    fn of(postmaster: &Postmaster, layouts: &Layouts) -> Result<Self, InspectError> {
        let target = Inspector::new(postmaster, layouts, &probed_functions())?.finish(postmaster, false)?;
        Ok(Self { texts: TextReader::new(&target), wait_events: target.wait_events, _binary: target.binary })
    }
}

/// One polled server's inspection.
pub enum LazyInspection {
    Pending { layouts: Layouts, try_at: u64, pause: u64 },
    Done(Inspected),
}

impl LazyInspection {
    pub const fn new(layouts: Layouts) -> Self {
        Self::Pending { layouts, try_at: 0, pause: FIRST_PAUSE_NANOS }
    }

    pub const fn get(&self) -> Option<&Inspected> {
        match self {
            Self::Pending { .. } => None,
            Self::Done(inspected) => Some(inspected),
        }
    }

    /// Inspects the server, unless that has succeeded or has failed lately.
    pub fn prepare(&mut self, postmaster: &Postmaster, now: u64) {
        let Self::Pending { layouts, try_at, pause } = self else { return };
        if now < *try_at {
            return;
        }
        match Inspected::of(postmaster, layouts) {
            Ok(inspected) => *self = Self::Done(inspected),
            Err(InspectError::Starting) => *try_at = now.saturating_add(STARTING_PAUSE_NANOS),
            Err(error) => {
                if *pause == FIRST_PAUSE_NANOS {
                    log_failure(postmaster, &error);
                }
                *try_at = now.saturating_add(*pause);
                *pause = pause.saturating_mul(2);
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
        tracing::info!("texts of the server in {directory:?} end at track_activity_query_size: {error}");
    }
}
