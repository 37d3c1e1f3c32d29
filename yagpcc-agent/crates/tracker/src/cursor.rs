//! A cursor inside a function, which stays open while its siblings run. What they use is theirs, so
//! the cursor's own figures stand still meanwhile.

use std::ops::Range;

use crate::{counters::ProcessCounters, snapshot::CounterSnapshot};

/// The part of a backend's time and counters that belongs to one open cursor.
#[derive(Debug)]
pub struct CursorSpan {
    /// The cursor's beginning, moved forward by all that its siblings have used.
    origin: CounterSnapshot,
    /// The moment at which the sibling that is running began.
    paused: Option<CounterSnapshot>,
    /// The monotonic time at which its first sibling began.
    pub interrupted: Option<u64>,
}

impl CursorSpan {
    pub const fn new(begin: &CounterSnapshot) -> Self {
        Self { origin: *begin, paused: None, interrupted: None }
    }

    pub const fn is_paused(&self) -> bool {
        self.paused.is_some()
    }

    pub fn pause(&mut self, now: &CounterSnapshot) {
        self.paused.get_or_insert(*now);
        self.interrupted.get_or_insert(now.at);
    }

    pub fn resume(&mut self, now: &CounterSnapshot) {
        if let Some(paused) = self.paused.take() {
            self.origin.at += now.at.saturating_sub(paused.at);
            self.origin.counters.merge(&ProcessCounters::between(&paused.counters, &now.counters));
        }
    }

    /// How long the cursor has run by itself until the monotonic time `now`.
    pub fn nanos(&self, now: u64) -> u64 {
        self.paused.map_or(now, |paused| paused.at).saturating_sub(self.origin.at)
    }

    /// The snapshots whose difference is what the cursor itself has used until `now`.
    pub fn until<'a>(&'a self, now: &'a CounterSnapshot) -> Range<&'a CounterSnapshot> {
        &self.origin..self.paused.as_ref().unwrap_or(now)
    }
}
