//! A cursor inside a function, which stays open while its siblings run. What they use is theirs, so
//! the cursor's own figures stand still meanwhile.

use crate::Mark;

#[derive(Debug)]
pub struct Cursor {
    /// The cursor's beginning, moved forward by all that its siblings have used.
    origin: Mark,
    /// The moment at which the sibling that is running began.
    paused: Option<Mark>,
    /// The monotonic time at which its first sibling began.
    pub interrupted: Option<u64>,
}

impl Cursor {
    pub const fn new(begin: &Mark) -> Self {
        Self { origin: *begin, paused: None, interrupted: None }
    }

    pub const fn is_paused(&self) -> bool {
        self.paused.is_some()
    }

    pub fn pause(&mut self, now: &Mark) {
        self.paused.get_or_insert(*now);
        self.interrupted.get_or_insert(now.at);
    }

    pub fn resume(&mut self, now: &Mark) {
        if let Some(paused) = self.paused.take() {
            self.origin.at += now.at.saturating_sub(paused.at);
            self.origin.reading.skip(&paused.reading, &now.reading);
        }
    }

    /// How long it has run by itself until the monotonic time `now`.
    pub fn nanos(&self, now: u64) -> u64 {
        self.paused.map_or(now, |paused| paused.at).saturating_sub(self.origin.at)
    }

    /// The marks whose difference is what the cursor itself has used until `now`.
    pub fn span<'a>(&'a self, now: &'a Mark) -> std::ops::Range<&'a Mark> {
        &self.origin..self.paused.as_ref().unwrap_or(now)
    }
}
