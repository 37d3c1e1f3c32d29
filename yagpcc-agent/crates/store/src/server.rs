//! A server, with what its SQL connections have said of it.

use std::time::Duration;

use yagpcc_model::{SegmentConfig, SegmentKey, ServerInfo, Timestamp};

/// A source that has been silent for this long is stale.
const STALE_AFTER: Duration = Duration::from_secs(4);

/// More than another host's times are off once they are converted, and less than a recovery takes.
const CLOCK_ERROR_NANOS: i64 = 20_000_000;

#[derive(Clone, Debug)]
pub struct Server {
    pub info: ServerInfo,
    pub connection_error: Option<String>,
    pub(super) activity_at: Timestamp,
    pub(super) locks_at: Timestamp,
    /// Since when some session has been waiting for a lock.
    pub(super) waiting_since: Option<Timestamp>,
    /// For a Greenplum coordinator, its cluster in order.
    pub segments: Vec<SegmentConfig>,
    /// The epoch before its last crash recovery, and when the present one began.
    earlier_epoch: Option<(i32, Timestamp)>,
    has_had_session: bool,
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
            earlier_epoch: None,
            has_had_session: false,
        }
    }

    pub(super) fn update(&mut self, info: ServerInfo) {
        info.epoch.into_iter().for_each(|epoch| self.note_epoch(epoch, None));
        self.info = ServerInfo { epoch: self.info.epoch, ..info };
    }

    /// An epoch counts whole seconds. If probes see every login, the first one's time says better
    /// which executors are from before it.
    pub(super) fn note_epoch(&mut self, epoch: i32, login: Option<Timestamp>) {
        if self.info.epoch < Some(epoch) {
            let began = Timestamp(i64::from(epoch) * 1_000_000_000);
            self.earlier_epoch = self.info.epoch.replace(epoch).map(|earlier| (earlier, began));
            self.has_had_session = false;
        }
        if let Some(login) =
            login.filter(|_| self.info.probed && self.info.epoch == Some(epoch) && !self.has_had_session)
        {
            self.earlier_epoch
                .iter_mut()
                .for_each(|(_, began)| *began = Timestamp(login.0 - CLOCK_ERROR_NANOS));
            self.has_had_session = true;
        }
    }

    pub(super) fn epoch_at(&self, time: Timestamp) -> Option<i32> {
        self.earlier_epoch.filter(|(_, began)| time < *began).map(|(earlier, _)| earlier).or(self.info.epoch)
    }

    pub fn host_of(&self, key: SegmentKey) -> Option<&str> {
        let place = self.segments.binary_search_by_key(&key, |segment| segment.key).ok()?;
        Some(&self.segments[place].host)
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
