//! What the titles of a server's processes tell that `pg_stat_activity` does not.

use yagpcc_model::SegmentKey;
use yagpcc_target::Title;

/// The pid of a parallel worker's leader, as its server sees it. Before PostgreSQL 13 only the title has it.
pub fn leader_in_title(host_pid: i32) -> Option<i32> {
    let title = procfs::process::Process::new(host_pid).ok()?.cmdline().ok()?.join(" ");
    // A wait for a lock adds a word.
    title.rsplit_once("parallel worker for PID ")?.1.split_whitespace().next()?.parse().ok()
}

/// The counts that the polled statements of a backend on a Greenplum coordinator have taken.
///
/// The title shows `gp_command_count` as it was before planning, and once the backend is idle, as
/// the statement left it.
pub struct TitleCounts {
    pub coordinator: SegmentKey,
    highest: i32,
}

fn count_in_title(pid: i32) -> Option<i32> {
    Title::of(pid)?.ccnt
}

impl TitleCounts {
    pub const fn new(coordinator: SegmentKey) -> Self {
        Self { coordinator, highest: 0 }
    }

    /// The highest count that a statement seen so far is known to have had.
    pub const fn highest(&self) -> i32 {
        self.highest
    }

    /// The first count of a statement that has just been found, if the title tells it.
    pub fn begin(&mut self, pid: i32) -> Option<i32> {
        let shown = count_in_title(pid)?;
        if shown < self.highest {
            return None;
        }
        // In the extended protocol the title can still show the count of the statement before.
        self.highest = shown.max(self.highest.saturating_add(1));
        Some(self.highest)
    }

    /// The last count of the statement after which the backend is idle.
    pub fn end(&mut self, pid: i32) -> i32 {
        // A statement that was expected to take a count may have taken none.
        let shown = Title::of(pid).map_or(self.highest, |title| title.ccnt.unwrap_or(0));
        self.highest = self.highest.max(shown);
        shown
    }
}
