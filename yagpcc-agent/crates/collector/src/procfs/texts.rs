//! The whole text of a running statement, from its backend's memory. `pg_stat_activity` has only the first
//! `track_activity_query_size` bytes of it.

use yagpcc_common::{StatusLayout, limit};
use yagpcc_model::{Activity, Timestamp, sql::TextEnding};
use yagpcc_target::{ProcessMemory, StatusEntry, Target};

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
    pub const fn new(target: &Target) -> Self {
        Self {
            debug_query_string: target.server.debug_query_string,
            my_status_entry: target.server.my_status_entry,
            status: target.server.status,
        }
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
