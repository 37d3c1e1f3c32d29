//! A server, with what its SQL connections have said of it.

use std::{collections::BTreeMap, time::Duration};

use crate::model::{Segment, SegmentKey, ServerInfo, Timestamp};

/// A source that has been silent for this long is stale.
const STALE_AFTER: Duration = Duration::from_secs(4);

#[derive(Clone, Debug)]
pub struct Server {
    pub info: ServerInfo,
    pub connection_error: Option<String>,
    pub(super) activity_at: Timestamp,
    pub(super) locks_at: Timestamp,
    /// Since when some session has been waiting for a lock.
    pub(super) waiting_since: Option<Timestamp>,
    /// For a Greenplum coordinator, its cluster in order, each with whether it is watched.
    pub segments: Vec<(Segment, bool)>,
    /// How many hosts run a primary, and on how many of those every primary is watched.
    pub hosts: (usize, usize),
}

impl Server {
    pub(super) const fn new(info: ServerInfo) -> Self {
        let never = Timestamp(0);
        Self {
            info,
            connection_error: None,
            activity_at: never,
            locks_at: never,
            waiting_since: None,
            segments: Vec::new(),
            hosts: (1, 1),
        }
    }

    /// Compares its cluster with the servers that are watched.
    pub(super) fn match_segments(&mut self, watched: &[(SegmentKey, u16)]) {
        let mut hosts = BTreeMap::new();
        for (segment, is_watched) in &mut self.segments {
            *is_watched = watched.contains(&(segment.key, segment.port));
            if segment.is_primary {
                *hosts.entry(&segment.host).or_insert(true) &= *is_watched;
            }
        }
        if !hosts.is_empty() {
            self.hosts = (hosts.len(), hosts.values().filter(|&&whole| whole).count());
        }
    }

    pub fn host_of(&self, key: SegmentKey) -> Option<&str> {
        let place = self.segments.binary_search_by_key(&key, |(segment, _)| segment.key).ok()?;
        Some(&self.segments[place].0.host)
    }

    /// The names of the SQL sources that have stopped answering.
    pub fn stale_sources(&self, now: Timestamp) -> impl Iterator<Item = &'static str> {
        let activity = self.connection_error.is_some() || now.since(self.activity_at) > STALE_AFTER;
        let locks = activity
            || self.waiting_since.is_some_and(|since| now.since(since.max(self.locks_at)) > STALE_AFTER);
        [("activity", activity), ("locks", locks)]
            .into_iter()
            .filter_map(|(name, stale)| stale.then_some(name))
    }
}
