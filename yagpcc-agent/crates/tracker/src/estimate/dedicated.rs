//! Finds the sessions that run only one shape, as those of a worker or of a health check do.
//!
//! Samples and ticks count a quick shape that comes in bursts to within a few percent at best. A session's own
//! change count and CPU time are exact, so for such a session those take their place.

use foldhash::HashMap;
use yagpcc_model::{Metric, SessionKey};

use super::{Evidence, SampleRole, Unclaimed};

const SECOND: u64 = 1_000_000_000;
/// Windows must have seen this many of a session's calls, since ticks can miss a quick shape beside a slow one.
const MIN_SAMPLES: f64 = 32.0;
/// A session that has been seen to run another shape must go this long without one.
const SETTLE_NANOS: u64 = 10 * SECOND;
/// A session is forgotten after this long with no evidence, and at once if it has had fewer samples and ticks.
const KEEP_NANOS: u64 = 60 * SECOND;
const MIN_SIGHTINGS_TO_KEEP: u64 = 8;
/// The change count is of no use if it is unknown for this share of the CPU time.
const MAX_UNCOUNTED_SHARE: f64 = 0.1;
/// A session's calls are like the samples if their mean CPU time is within these factors of the samples', give or take
/// what a wake-up costs in a virtual machine. Less may be a quicker shape that has not been seen. More is seldom a
/// slower one, since ticks would have found that.
const MIN_CPU_FACTOR: f64 = 0.8;
const MAX_CPU_FACTOR: f64 = 2.0;
const WAKE_UP_NANOS: f64 = 20_000.0;

/// What a session has done since the last flush.
#[derive(Clone, Copy, Debug, Default)]
pub struct SessionPeriod {
    /// The brief executions in windows, and the ticks in brief statements.
    pub sampled: f64,
    pub ticks: u32,
    pub changes: f64,
    pub cpu: f64,
    uncounted_cpu: f64,
    /// Some of its statements are counted in another way.
    has_counted: bool,
    has_changed_shape: bool,
}

impl SessionPeriod {
    /// Whether it can have been that many executions of a shape whose samples use `cpu` nanoseconds each.
    pub fn is_like_samples(&self, executions: f64, cpu: f64) -> bool {
        let likely = MIN_CPU_FACTOR * cpu - WAKE_UP_NANOS..=MAX_CPU_FACTOR * cpu + WAKE_UP_NANOS;
        likely.contains(&(self.cpu / executions))
    }
}

#[derive(Debug, Default)]
struct SessionEvidence {
    /// The id of the shape that it was last seen to run, and how many samples in a row have shown that.
    shape: u64,
    samples: f64,
    sightings: u64,
    period: SessionPeriod,
    /// The last flushes before which it had evidence, and had changed its shape.
    seen_at: u64,
    changed_at: Option<u64>,
}

/// Follows the shapes of one owner's sessions.
#[derive(Debug, Default)]
pub struct DedicatedSessions(HashMap<SessionKey, SessionEvidence>);

impl DedicatedSessions {
    pub fn add(&mut self, key: SessionKey, shape: u64, evidence: Evidence) {
        let session = self.0.entry(key).or_insert_with(|| SessionEvidence { shape, ..Default::default() });
        if session.shape != shape {
            session.shape = shape;
            session.samples = 0.0;
            session.period.has_changed_shape = true;
        }
        session.sightings += 1;
        match evidence {
            Evidence::Sample { statement, role: SampleRole::Brief { .. }, .. } => {
                session.period.sampled += statement.calls as f64;
                session.samples += 1.0;
            }
            Evidence::Tick { .. } | Evidence::CutTick => session.period.ticks += 1,
            _ => session.period.has_counted = true,
        }
    }

    /// The id of the session's shape, if it seems to run no other.
    pub fn only_shape(&self, key: SessionKey) -> Option<u64> {
        self.0.get(&key).filter(|session| session.samples >= MIN_SAMPLES).map(|session| session.shape)
    }

    /// The ids of the shapes of the sessions that have made that many changes in this period, and shown no other shape.
    pub fn busy_shapes(&self, min_changes: f64) -> impl Iterator<Item = u64> {
        let is_busy = move |period: SessionPeriod| period.changes >= min_changes && !period.has_changed_shape;
        self.0.values().filter(move |session| is_busy(session.period)).map(|session| session.shape)
    }

    pub fn on_usage(&mut self, key: SessionKey, usage: &Unclaimed) {
        let Some(SessionEvidence { period, .. }) = self.0.get_mut(&key) else { return };
        period.changes += usage.changes as f64;
        period.cpu += usage.used[Metric::Cpu] as f64;
        period.uncounted_cpu += usage.uncounted_cpu as f64;
    }

    /// Ends the period at the monotonic time `now`. Returns the sessions that have run one shape, with its id.
    pub fn close(&mut self, now: u64) -> Vec<(u64, SessionPeriod)> {
        let mut dedicated = Vec::new();
        self.0.retain(|_, session| {
            let period = std::mem::take(&mut session.period);
            let is_seen = period.sampled > 0.0 || period.ticks > 0 || period.has_counted;
            if is_seen {
                session.seen_at = now;
            }
            if period.has_changed_shape {
                session.changed_at = Some(now);
            }
            let is_settled = session.changed_at.is_none_or(|at| now - at >= SETTLE_NANOS);
            let is_countable =
                !period.has_counted && period.uncounted_cpu <= MAX_UNCOUNTED_SHARE * period.cpu;
            if is_seen && is_settled && is_countable && session.samples >= MIN_SAMPLES {
                dedicated.push((session.shape, period));
            }
            is_seen || (session.sightings >= MIN_SIGHTINGS_TO_KEEP && now - session.seen_at < KEEP_NANOS)
        });
        dedicated
    }
}
