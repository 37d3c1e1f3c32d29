//! Says when each wait began, and keeps to that for as long as it lasts. Only PostgreSQL 14 and later tell it.

use std::time::Duration;

use foldhash::HashMap;
use yagpcc_model::{LockWait, Precision, Timestamp};

use super::blocking::ObjectWait;

/// Polls that are further apart than this have not been watching in between.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A poll can miss a wait that is this old: one on a segment is first learnt of from its process's title.
const SEGMENT_DELAY: Duration = Duration::from_secs(1);

struct KnownWait {
    object: String,
    statement_start: Option<Timestamp>,
    is_on_segment: bool,
    began: Timestamp,
    begun_by: Timestamp,
    precision: Precision,
}

impl KnownWait {
    fn is_same(&self, found: &ObjectWait) -> bool {
        let is_dated_later = found.wait.start_precision == Precision::Exact
            && self.precision == Precision::Exact
            && found.wait.began != self.began;
        self.object == found.object && self.statement_start == found.wait.statement_start && !is_dated_later
    }
}

/// The waits of the last poll, by session id.
#[derive(Default)]
pub struct WaitStarts {
    known: HashMap<i32, KnownWait>,
    last_poll: Timestamp,
    /// The last poll that would have found a wait on a segment.
    last_whole_poll: Timestamp,
}

impl WaitStarts {
    /// Gives each wait of a poll its start. Call it for every poll, with waits or without.
    pub fn date(&mut self, waits: &mut HashMap<i32, ObjectWait>, taken: Timestamp, lacks_segments: bool) {
        let mut earlier = std::mem::take(&mut self.known);
        for (&session, found) in waits {
            let previous = earlier.remove(&session);
            let first_found =
                previous.as_ref().filter(|known| known.is_same(found)).map_or(taken, |known| known.begun_by);
            let (began, precision) = match previous {
                Some(known) if known.is_same(found) => (known.began, known.precision),
                _ if found.wait.start_precision == Precision::Exact => (found.wait.began, Precision::Exact),
                previous => self.estimate(&found.wait, previous.is_some(), taken),
            };
            found.wait.began = began;
            found.wait.start_precision = precision;
            found.wait.begun_by = if precision == Precision::Exact { began } else { first_found };
            let known = KnownWait {
                object: found.object.clone(),
                statement_start: found.wait.statement_start,
                is_on_segment: found.wait.segment.is_some(),
                began,
                begun_by: found.wait.begun_by,
                precision,
            };
            self.known.insert(session, known);
        }
        self.last_poll = taken;
        if lacks_segments {
            self.known.extend(earlier.into_iter().filter(|(_, known)| known.is_on_segment));
        } else {
            self.last_whole_poll = taken;
        }
    }

    /// Dates a wait that the last poll did not find. Most waits begin with their statement, so one whose statement is
    /// new since then is taken to have.
    fn estimate(&self, wait: &LockWait, had_other_wait: bool, taken: Timestamp) -> (Timestamp, Precision) {
        let last_poll = if wait.segment.is_some() { self.last_whole_poll } else { self.last_poll };
        let was_watched = taken.since(last_poll) <= MAX_POLL_INTERVAL;
        let mut unseen = if was_watched { taken.since(last_poll) } else { Duration::from_secs(1) };
        if wait.segment.is_some() && !had_other_wait {
            unseen += SEGMENT_DELAY;
        }
        match wait.statement_start {
            Some(start) if taken.since(start) <= unseen || (wait.in_queue && !was_watched) => {
                (start, Precision::Estimated)
            }
            _ if was_watched => (Timestamp(last_poll.0.midpoint(taken.0)), Precision::Estimated),
            _ => (taken, Precision::AtLeast),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: i64) -> Timestamp {
        Timestamp(Timestamp::at_minute(100).0 + millis * 1_000_000)
    }

    #[test]
    fn a_wait_keeps_the_start_that_its_first_poll_gave_it() {
        let mut starts = WaitStarts::default();
        let mut poll = |taken: i64, object: &str, statement_start: i64| {
            let statement_start = Some(at(statement_start));
            let wait =
                LockWait { start_precision: Precision::Estimated, statement_start, ..LockWait::default() };
            let mut waits = HashMap::from_iter([(7, ObjectWait { object: object.into(), wait })]);
            starts.date(&mut waits, at(taken), false);
            (waits[&7].wait.began, waits[&7].wait.start_precision)
        };
        assert_eq!(poll(9000, "a", 0), (at(9000), Precision::AtLeast));
        assert_eq!(poll(10_000, "a", 0), (at(9000), Precision::AtLeast));
        assert_eq!(poll(11_000, "b", 0), (at(10_500), Precision::Estimated));
        assert_eq!(poll(12_000, "b", 11_900), (at(11_900), Precision::Estimated));
        assert_eq!(poll(13_000, "b", 11_900), (at(11_900), Precision::Estimated));
    }
}
