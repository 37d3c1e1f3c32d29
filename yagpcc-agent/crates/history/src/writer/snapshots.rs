//! Takes snapshots of the sessions that are in use, and holds them until they are written.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use parking_lot::RwLock;
use yagpcc_model::Timestamp;
use yagpcc_store::Store;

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
    pub fn capture_if_due(&mut self, store: &RwLock<Store>) -> u64 {
        if self.interval.is_zero() || self.last_instant.elapsed() < self.interval {
            return 0;
        }
        let now = Timestamp::now();
        let previous = std::mem::replace(&mut self.last_time, now);
        self.last_instant = Instant::now();

        let store = store.read();
        let clients = store.sessions().filter(|session| session.summary.is_client && !session.is_own());
        let mut dropped = 0;
        for session in clients.filter(|session| session.observed > previous || session.state().name != "idle")
        {
            if self.waiting.len() < MAX_WAITING_SNAPSHOTS {
                self.waiting.push_back(Snapshot::of(session, now));
            } else {
                dropped += 1;
            }
        }
        dropped
    }

    /// Removes and returns up to this many of the oldest snapshots.
    pub fn take(&mut self, count: usize) -> impl Iterator<Item = Snapshot> {
        self.waiting.drain(..count.min(self.waiting.len()))
    }
}
