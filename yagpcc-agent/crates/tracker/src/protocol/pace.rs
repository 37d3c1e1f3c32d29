//! How fast a long round trip goes, by the flushes of its reply.

use super::tags::TagCounts;

/// How far a round trip had got at one flush, or how far it has gone between two.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub nanos: u64,
    /// The change count of the backend's status entry.
    pub changes: u32,
    pub calls: u64,
    pub rows: u64,
}

/// The first flush and the latest.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    first: Progress,
    last: Progress,
}

impl Pace {
    /// The pace after a flush at the monotonic time `at`, with which the reply has had `tags`.
    pub fn after(before: Option<Self>, tags: &TagCounts, at: u64, changes: u32) -> Self {
        let last = Progress { nanos: at, changes, calls: tags.tags, rows: tags.rows };
        Self { first: before.map_or(last, |before| before.first), last }
    }

    /// What the round trip has done from the first flush to the latest.
    pub const fn between_flushes(&self) -> Progress {
        let Self { first, last } = self;
        Progress {
            nanos: last.nanos.saturating_sub(first.nanos),
            changes: last.changes.wrapping_sub(first.changes),
            calls: last.calls - first.calls,
            rows: last.rows - first.rows,
        }
    }
}
