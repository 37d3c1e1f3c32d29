//! The whole text of a running statement, from its backend's memory. `pg_stat_activity` has only the first
//! `track_activity_query_size` bytes of it.

use yagpcc_common::{StatusLayout, limit};
use yagpcc_model::{Activity, Timestamp, sql::TextEnding};
use yagpcc_os::heap::release_freed_memory;
use yagpcc_target::{InspectError, Inspector, Layouts, Postmaster, ProcessMemory, StatusEntry};

use crate::{clock::SECOND, ebpf::probed_functions};

/// The pause after a failed inspection. It doubles with each failure, since most causes are there to stay.
const FIRST_PAUSE_NANOS: u64 = 10 * SECOND;

/// A statement's text in its database's encoding.
pub struct RawText {
    pub bytes: Vec<u8>,
    pub ending: TextEnding,
}

/// Reads texts from the backends of one server.
#[derive(Clone, Copy)]
pub struct TextReader {
    /// The address of `debug_query_string`, which points to the text of the message that is being worked on.
    debug_query_string: u64,
    /// The address of a backend's pointer to its status entry.
    my_status_entry: u64,
    status: StatusLayout,
}

impl TextReader {
    fn inspect(postmaster: &Postmaster, layouts: &Layouts) -> Result<Self, InspectError> {
        let inspector = Inspector::new(postmaster, layouts, &probed_functions())?;
        let server = inspector.finish(postmaster, false)?.server;
        Ok(Self {
            debug_query_string: server.debug_query_string,
            my_status_entry: server.my_status_entry,
            status: server.status,
        })
    }

    /// The text of the statement that `row` shows, if the backend is still running it.
    ///
    /// The backend goes on meanwhile, and its next statement may begin with the same bytes. So the text counts
    /// only if the backend is at the row's `query_start` after the text has been read.
    pub fn read(&self, host_pid: i32, row: &Activity) -> Option<RawText> {
        let memory = ProcessMemory(host_pid);
        let address = memory.follow(self.debug_query_string, 0)?;
        let (bytes, is_cut) = memory.string(address, limit::TEXT)?;
        if memory.follow(self.debug_query_string, 0)? != address {
            return None;
        }
        let status = StatusEntry::read(memory, memory.follow(self.my_status_entry, 0)?, &self.status)?;
        let is_same_statement = status.state == self.status.running_state
            && Timestamp::from_server(status.activity_start) == row.query_start
            && bytes.starts_with(row.query.as_deref()?);
        is_same_statement.then(|| RawText { bytes, ending: TextEnding::from_cut(is_cut) })
    }
}

/// One server's [`TextReader`]. Making it means reading the executable, which waits until a text is cut.
pub enum LazyTextReader {
    Pending { layouts: Layouts, try_at: u64, pause: u64 },
    Ready(TextReader),
}

impl LazyTextReader {
    pub const fn new(layouts: Layouts) -> Self {
        Self::Pending { layouts, try_at: 0, pause: FIRST_PAUSE_NANOS }
    }

    pub const fn get(&self) -> Option<&TextReader> {
        match self {
            Self::Pending { .. } => None,
            Self::Ready(reader) => Some(reader),
        }
    }

    /// Inspects the server, unless that has succeeded or has failed lately.
    pub fn prepare(&mut self, postmaster: &Postmaster, now: u64) {
        let Self::Pending { layouts, try_at, pause } = self else { return };
        if now < *try_at {
            return;
        }
        match TextReader::inspect(postmaster, layouts) {
            Ok(reader) => *self = Self::Ready(reader),
            Err(error) => {
                if *pause == FIRST_PAUSE_NANOS {
                    let directory = &postmaster.data_directory;
                    tracing::info!(
                        "texts of the server in {directory:?} end at track_activity_query_size: {error}"
                    );
                }
                *try_at = now.saturating_add(*pause);
                *pause = pause.saturating_mul(2);
            }
        }
        release_freed_memory();
    }
}
