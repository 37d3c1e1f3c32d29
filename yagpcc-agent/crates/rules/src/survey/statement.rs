//! The figures of a running statement, as far as they are certainly its own.
//!
//! Every condition asks for at least some amount, so a figure that is too low is safe to act on. One that can include the
//! work of earlier statements is cut down to its growth since the statement was first read. If even that cannot be known,
//! it is marked as an upper estimate.

use std::{borrow::Cow, time::Duration};

use yagpcc_model::{
    Activity, Bound, Level, Merge, Metric, MetricSet, Metrics, Quality, ServerInfo, Statement, Timestamp,
    has_one_working_statement, sql::SqlText,
};
use yagpcc_store::{LiveSession, Store};

use super::{Baselines, MAX_AGE, Reading};
use crate::definition::{Measure, SKEW_SCALE};

/// A record whose statement has begun this long after it may be of a pipeline, with other statements before this one.
const MAX_LEAD_NANOS: u64 = 20_000_000;
/// The skew of a slice with less CPU time than this on every segment is chance.
pub const MIN_SKEWED_CPU_NANOS: u64 = 1_000_000_000;
/// A statement that was read within this is read again soon enough.
const USUAL_AGE: Duration = Duration::from_millis(400);

pub struct RunningStatement<'a> {
    pub statement: &'a Statement,
    first_reading: &'a Statement,
    total: Cow<'a, Metrics>,
    store: &'a Store,
    /// When it was last known to be running.
    seen_at: Timestamp,
    /// Whether probes follow its server, so that it can be read again at any time.
    is_probed: bool,
    /// Whether its record is of a string in which several statements do work.
    is_of_several: bool,
    now: Timestamp,
}

/// Whether the counters of a record can begin before its statement did, as those of a poll do.
fn has_early_start(quality: &Quality) -> bool {
    quality.sampled.contains(Metric::Syscr) && quality.level != Level::Sampled
}

/// Whether the statement reads from its client, so that a wait for that is a part of it.
fn reads_from_client(sql: &SqlText) -> bool {
    sql.shape.template.contains("copy ")
}

/// How the figure of a metric stands to the truth, by its marks. `None` if it is missing.
pub fn bound_of(metric: Metric, quality: &Quality) -> Option<Bound> {
    let Quality { missing, sampled, partial, .. } = quality;
    // Such spill has been worked out from the blocks written, which a sort of several passes writes again and again.
    let is_spill_estimated = !sampled.contains(Metric::Syscr)
        || (partial.contains(Metric::SpillFiles) && !partial.contains(Metric::SpillBytes));
    match metric {
        _ if missing.contains(metric) => None,
        Metric::SpillBytes if sampled.contains(metric) && is_spill_estimated => Some(Bound::AtMost),
        _ if partial.contains(metric) => Some(Bound::AtLeast),
        _ if sampled.contains(metric) => Some(Bound::Sampled),
        _ => Some(Bound::Exact),
    }
}

impl<'a> RunningStatement<'a> {
    /// Returns `None` unless the session was lately seen in a statement. `row` is its row, if that is fresh.
    pub fn new(
        session: &'a LiveSession,
        row: Option<&Activity>,
        server: &ServerInfo,
        store: &'a Store,
        now: Timestamp,
    ) -> Option<Self> {
        let statement = &**session.stack.first().filter(|statement| statement.depth == 0)?;
        let seen_at = if server.probed {
            statement.observed
        } else {
            // Without probes, a statement is taken to go on until a poll says otherwise.
            row.filter(|row| row.state == "active" && row.query_start == statement.activity_start)?;
            session.last_polled()
        };
        // A client that keeps a pipeline open leaves its backend in the last statement, which is over.
        let waits_for_client =
            |row: &Activity| row.wait_event == "ClientRead" && row.query_start == statement.activity_start;
        if now.since(seen_at) > MAX_AGE
            || (row.is_some_and(waits_for_client) && !reads_from_client(&statement.sql))
        {
            return None;
        }
        Some(Self {
            statement,
            first_reading: session.first_reading.as_deref().unwrap_or(statement),
            total: statement.total(),
            store,
            seen_at,
            is_probed: server.probed,
            // On Greenplum a string is one statement at every level, as it is to the server's own `statement_timeout`.
            is_of_several: !server.is_greenplum() && !has_one_working_statement(&statement.sql),
            now,
        })
    }

    /// Its text, unless its record is a pipeline's and has kept that of an earlier statement.
    pub fn own_sql(&self) -> Option<&'a SqlText> {
        let Statement { sql, quality, .. } = self.statement;
        Some(sql).filter(|_| !quality.batch || sql.several)
    }

    /// Whether its record may have begun with a `SET` of the application's name, and so have the name from before that.
    pub fn may_have_earlier_labels(&self) -> bool {
        self.statement.quality.level == Level::Lean || self.statement.sql.several
    }

    /// Whether a backend that waits for its client has finished the statement.
    pub fn never_waits_for_client(&self) -> bool {
        !reads_from_client(&self.statement.sql)
    }

    pub fn is_worth_reading(&self) -> bool {
        self.is_probed && self.now.since(self.seen_at) > USUAL_AGE
    }

    /// When the statement that is running now began, if its record may have begun with others.
    fn later_start(&self) -> Option<Timestamp> {
        let Statement { activity_start, submitted, quality, .. } = self.statement;
        activity_start
            .filter(|start| quality.level != Level::Detail && start.nanos_since(*submitted) > MAX_LEAD_NANOS)
    }

    fn elapsed(&self) -> Reading {
        let statement = self.statement;
        let (value, bound) = match self.later_start() {
            Some(start) => (self.seen_at.nanos_since(start), Bound::AtLeast),
            None if self.is_probed => (statement.metrics[Metric::Elapsed], Bound::Exact),
            None => (self.seen_at.nanos_since(statement.submitted), Bound::Exact),
        };
        Reading { value, bound, projected: value.saturating_add(self.now.nanos_since(self.seen_at)) }
    }

    fn amount(&self, metric: Metric, mut bound: Bound, baselines: &mut Baselines) -> Reading {
        let quality = &self.statement.quality;
        let mut value = self.total[metric];
        let has_earlier_work =
            self.later_start().is_some() || (has_early_start(quality) && quality.sampled.contains(metric));
        // A process keeps memory from one statement to the next, in its caches and its temporary tables' buffers.
        let may_be_inherited =
            MetricSet::MEMORY.contains(metric) || (has_earlier_work && metric.merge() == Merge::Sum);
        if may_be_inherited && bound != Bound::AtMost {
            let has_baseline = !self.first_reading.may_lack_processes();
            value = if has_baseline {
                value.saturating_sub(baselines.of(self.first_reading, self.now)[metric])
            } else {
                0
            };
            bound = Bound::AtLeast;
        }
        let value = Measure::scale(metric, value);
        let elapsed = self.statement.metrics[Metric::Elapsed].max(1);
        let growth = u128::from(value) * u128::from(self.now.nanos_since(self.seen_at)) / u128::from(elapsed);
        Reading { value, bound, projected: value.saturating_add(growth.try_into().unwrap_or(u64::MAX)) }
    }

    pub fn metric(&self, metric: Metric, baselines: &mut Baselines) -> Option<Reading> {
        let bound = bound_of(metric, &self.statement.quality)?;
        let reading =
            if metric == Metric::Elapsed { self.elapsed() } else { self.amount(metric, bound, baselines) };
        Some(if self.is_of_several { Reading { bound: Bound::AtMost, ..reading } } else { reading })
    }

    /// A segment whose figures are missing or late would look idle, so skew needs them all.
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "it is between 0 and a million"
    )]
    pub fn skew(&self) -> Option<Reading> {
        let statement = self.statement;
        let work = statement.segment_work()?;
        let lacks_work = (statement.quality.missing | statement.quality.partial).contains(Metric::Cpu)
            || !self.store.coverage_of(statement.work_span(), "", self.now).missing.is_empty();
        if lacks_work {
            return None;
        }
        let skew = work.proven_skew(MIN_SKEWED_CPU_NANOS)?;
        Some(Reading::fixed((skew.ratio * SKEW_SCALE) as u64, Bound::AtLeast))
    }

    pub fn slices(&self) -> Option<Reading> {
        self.statement.segment_work()?;
        Some(Reading::fixed(self.statement.slice_count() as u64, Bound::Exact))
    }
}
