//! The counts that a polled statement on a Greenplum coordinator has taken.
//!
//! The title shows `gp_command_count` as it was before planning, and once the backend is idle, as
//! the statement left it.

use yagpcc_model::{CommandRange, SegmentKey};
use yagpcc_target::Title;

pub struct TitleCounts {
    pub coordinator: SegmentKey,
    /// The highest count that a statement seen so far is known to have had.
    taken: i32,
}

fn shown(pid: i32) -> Option<i32> {
    Title::of(pid)?.ccnt
}

impl TitleCounts {
    pub const fn new(coordinator: SegmentKey) -> Self {
        Self { coordinator, taken: 0 }
    }

    /// For a new statement: the last count of the one before it, its own counts, and its key.
    pub fn begin(&mut self, pid: i32) -> (i32, CommandRange, Option<i32>) {
        // In the extended protocol the title can still show the count of the statement before.
        let Some(first) =
            shown(pid).filter(|&ccnt| ccnt >= self.taken).map(|ccnt| ccnt.max(self.taken.saturating_add(1)))
        else {
            return (self.taken, CommandRange::NONE, None);
        };
        self.taken = first;
        (first - 1, CommandRange { first, last: CommandRange::OPEN }, Some(first))
    }

    /// The last count of the statement after which the backend is idle.
    pub fn end(&mut self, pid: i32) -> i32 {
        self.taken = self.taken.max(shown(pid).unwrap_or(0));
        self.taken
    }
}
