//! The whole text of a running statement, from its backend's memory. `pg_stat_activity` has only the first
//! `track_activity_query_size` bytes of it.

use yagpcc_common::{StatusLayout, limit};
use yagpcc_model::{Activity, Timestamp, sql::TextEnding};
use yagpcc_os::heap::release_freed_memory;
use yagpcc_target::{
    InspectError, Inspector, Layouts, Postmaster, ProcessMemory, StatusEntry, Target, WaitEvents,
};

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
    /// Where a process has its wait event, which the same inspection finds.
    pub wait_events: Option<WaitEvents>,
}

impl TextReader {
    fn inspect(postmaster: &Postmaster, layouts: &Layouts) -> Result<Self, InspectError> {
        let inspector = Inspector::new(postmaster, layouts, &probed_functions())?;
        let Target { server, wait_events, .. } = inspector.finish(postmaster, false)?;
        Ok(Self {
            debug_query_string: server.debug_query_string,
            my_status_entry: server.my_status_entry,
            status: server.status,
            wait_events,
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

/// One server's [`TextReader`]. Making it means reading the executable, which waits until it is needed.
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

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    const RUNNING: u32 = 2;
    const QUERY_START: u32 = 5000;

    fn address_of<T>(value: &T) -> u64 {
        std::ptr::from_ref(black_box(value)) as u64
    }

    /// Reads this process as a backend with that `debug_query_string` and that status entry. Its row shows
    /// `select a`, begun at [`QUERY_START`].
    fn read(text_address: u64, state: u32, activity_start: u32) -> Option<Vec<u8>> {
        let entry = [u64::from(state), activity_start.into(), 0];
        let entry_address = address_of(&entry);
        let reader = TextReader {
            debug_query_string: address_of(&text_address),
            my_status_entry: address_of(&entry_address),
            wait_events: None,
            status: StatusLayout {
                span: 24,
                state: 0,
                activity_start: 8,
                running_state: RUNNING,
                ..StatusLayout::default()
            },
        };
        let row = Activity {
            query: Some(b"select a".into()),
            query_start: Timestamp::from_server(QUERY_START.into()),
            ..Activity::default()
        };
        reader.read(std::process::id().cast_signed(), &row).map(|text| text.bytes)
    }

    #[test]
    fn only_the_text_of_the_rows_own_statement_is_taken() {
        let text = address_of(b"select a, b\0");
        assert_eq!(read(text, RUNNING, QUERY_START), Some(b"select a, b".into()));
        assert_eq!(read(text, RUNNING, QUERY_START + 1), None, "a later statement begins alike");
        assert_eq!(read(text, RUNNING + 1, QUERY_START), None, "it has ended");
        assert_eq!(read(address_of(b"select b, a\0"), RUNNING, QUERY_START), None, "it is another text");
        for wild in [0, 1, u64::MAX] {
            assert_eq!(read(wild, RUNNING, QUERY_START), None);
        }
    }
}
