//! Carries a polled statement over from one collector to the next.

use std::time::Duration;

use yagpcc_model::{CommandRange, Metric, MetricSet, Timestamp};
use yagpcc_tracker::{
    checkpoints::{Checkpoint, SavedCounters},
    output::Output,
    reading::Reading,
};

use super::Session;

/// A statement younger than this will most likely be over before the next poll.
const MIN_AGE: Duration = Duration::from_millis(20);

impl Session {
    fn checkpoint(&self, out: &Output) -> Option<Checkpoint> {
        let open = self.open.as_ref()?;
        // The next source finds the live workers, programs and files for itself.
        let mut settled = self.own;
        settled.absorb(&self.departed);
        *settled.run(Metric::SpillFiles) = self.files.gone();
        let mut used = Reading::between(&open.baseline, &settled);
        used.keep_peaks(&open.peaks);
        if let Some(earlier) = &open.used_earlier {
            used.absorb(earlier);
        }
        let readable = MetricSet::ALL.without(self.quality(false).missing);
        Some(Checkpoint {
            query_start: self.last_query_start?.0,
            ccnt: open.ccnt,
            first_count: (open.counts != CommandRange::NONE).then_some(open.counts.first),
            began: out.clock.monotonic(open.query_start),
            started: None,
            counted_from: out.clock.monotonic(open.timed_from),
            rows: 0,
            counters: SavedCounters::new(&self.own, readable, &used, &open.waits),
        })
    }

    pub(super) fn save_checkpoint(&self, now: Timestamp, out: &mut Output) {
        let holder = self.key().into();
        if self.open.as_ref().is_some_and(|open| now.since(open.query_start) >= MIN_AGE)
            && out.checkpoints.is_due(holder, out.clock.monotonic(now))
            && let Some(checkpoint) = self.checkpoint(out)
        {
            out.checkpoints.save(holder, &checkpoint);
        }
    }

    /// Leaves the running statement to the next collector.
    pub(super) fn hand_over(&self, out: &mut Output) {
        if let Some(checkpoint) = self.checkpoint(out) {
            out.checkpoints.hand_over(self.key().into(), checkpoint);
        }
    }

    /// Goes on with the statement that has just been opened, if it has a checkpoint.
    pub(super) fn resume(&mut self, out: &mut Output) {
        let key = self.key();
        let Some(open) = &mut self.open else { return };
        let Some(checkpoint) = out.checkpoints.claim_statement(key, open.query_start) else { return };
        let resumed = checkpoint.counters.resume(&open.baseline);
        open.ccnt = checkpoint.ccnt;
        if let Some(first) = checkpoint.first_count {
            open.counts = CommandRange { first, last: CommandRange::OPEN };
        }
        open.baseline = resumed.baseline;
        open.used_earlier = Some(Box::new(resumed.used));
        open.waits = resumed.waits;
        open.timed_from = out.clock.wall(checkpoint.counted_from);
        open.found_running = true;
    }
}
