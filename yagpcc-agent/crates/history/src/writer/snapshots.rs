//! Takes snapshots of the sessions that are in use, and holds them until they are written.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use yagpcc_model::{LiveState, Timestamp};

use crate::records::Snapshot;

const MAX_WAITING_SNAPSHOTS: usize = 20_000;

pub struct SnapshotQueue {
    /// The time between snapshots. With zero, none is taken.
    interval: Duration,
    /// When the last snapshot was taken, by the monotonic clock.
    last_instant: Instant,
    /// When the last snapshot was taken, by the clock that sessions' times have.
    last_time: Timestamp,
    waiting: VecDeque<Snapshot>,
}

impl SnapshotQueue {
    pub fn new(interval: Duration) -> Self {
        Self { interval, last_instant: Instant::now(), last_time: Timestamp::now(), waiting: VecDeque::new() }
    }

    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    /// Adds the clients that are doing something, or have since the last snapshot, if it is time for one.
    /// Returns how many of them were dropped because too many snapshots wait.
    pub fn capture_if_due(&mut self, live: &dyn LiveState) -> u64 {
        if self.interval.is_zero() || self.last_instant.elapsed() < self.interval {
            return 0;
        }
        let now = Timestamp::now();
        let previous = std::mem::replace(&mut self.last_time, now);
        self.last_instant = Instant::now();

        let busy = live.busy_sessions(previous, MAX_WAITING_SNAPSHOTS.saturating_sub(self.waiting.len()));
        self.waiting.extend(busy.sessions.into_iter().map(|session| Snapshot::of(session, now)));
        busy.left_out as u64
    }

    /// Removes and returns up to this many of the oldest snapshots.
    pub fn take(&mut self, count: usize) -> impl Iterator<Item = Snapshot> {
        self.waiting.drain(..count.min(self.waiting.len()))
    }
}
