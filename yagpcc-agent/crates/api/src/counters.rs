//! Counters that only rise, for Prometheus, and the last hour's load. They subscribe to the store.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use yagpcc_model::{
    Bucket, FinishedQuery, Metric, Owner, QuerySerial, SessionLoad, StatementStatus, StoreSubscriber, Usage,
};
use yagpcc_proto::ext::v1::{DurationBucket, Load, LoadPoint, OwnerTotals, RunningTotals};
use yagpcc_wire::{real, time};

const MILLISECOND: u64 = 1_000_000;
/// The upper bounds of the histogram of elapsed times, in nanoseconds.
const DURATION_BOUNDS: [u64; 8] = [
    MILLISECOND,
    10 * MILLISECOND,
    100 * MILLISECOND,
    1000 * MILLISECOND,
    10_000 * MILLISECOND,
    60_000 * MILLISECOND,
    600_000 * MILLISECOND,
    3_600_000 * MILLISECOND,
];

/// Further pairs of database and user share one entry.
const MAX_OWNERS: usize = 100;
const OTHER: &str = "(other)";

/// An hour's worth.
const MAX_SAMPLES: usize = 720;

/// The top-level statements that have ended.
#[derive(Clone, Copy, Default)]
struct StatementCounts {
    done: u64,
    failed: u64,
    canceled: u64,
    /// How many of them were estimated from samples.
    estimated: u64,
    /// How many took up to each bound and longer than the one before, and then the rest.
    durations: [u64; DURATION_BOUNDS.len() + 1],
    elapsed_nanos: u128,
}

impl StatementCounts {
    const fn all(&self) -> u64 {
        self.done + self.failed + self.canceled
    }

    const fn add_outcome(&mut self, status: StatementStatus, calls: u64) {
        match status {
            StatementStatus::Failed => self.failed += calls,
            StatementStatus::Canceled => self.canceled += calls,
            _ => self.done += calls,
        }
    }

    fn add_duration(&mut self, nanos: u64, calls: u64) {
        self.durations[DURATION_BOUNDS.iter().take_while(|&&bound| bound < nanos).count()] += calls;
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct OwnerLabels {
    database: String,
    user: String,
}

/// The sessions at one time, and all that had been used by then.
#[derive(Clone, Copy)]
struct LoadSample {
    sessions: SessionLoad,
    statements: u64,
    estimated: u64,
    used: Usage,
}

#[derive(Default)]
struct CounterValues {
    statements: StatementCounts,
    owners: BTreeMap<OwnerLabels, Usage>,
    samples: VecDeque<LoadSample>,
}

/// The reading side of the counters.
#[derive(Default)]
pub struct StatementCounters(Arc<Mutex<CounterValues>>);

impl StatementCounters {
    /// Makes the subscriber that keeps these counters. There must be only one.
    pub fn subscriber(&self) -> impl StoreSubscriber + use<> {
        CountersSubscriber {
            shared: Arc::clone(&self.0),
            statements: StatementCounts::default(),
            has_counted: false,
        }
    }

    /// How many top-level statements have ended, not counting the agent's own.
    pub(crate) fn statements(&self) -> u64 {
        self.0.lock().statements.all()
    }

    pub(crate) fn totals(&self) -> RunningTotals {
        let values = self.0.lock();
        let counts = values.statements;
        let owners = values.owners.clone();
        drop(values);

        let mut durations = Vec::new();
        let mut statements = 0;
        for (bound, count) in DURATION_BOUNDS.into_iter().zip(counts.durations) {
            statements += count;
            durations.push(DurationBucket { up_to_seconds: bound as f64 / 1e9, statements });
        }
        let owners = owners.into_iter().map(|(OwnerLabels { database, user }, usage)| OwnerTotals {
            database,
            user,
            figures: figures(&usage, 1.0),
        });
        RunningTotals {
            done: counts.done,
            failed: counts.failed,
            canceled: counts.canceled,
            durations,
            elapsed_seconds: counts.elapsed_nanos as f64 / 1e9,
            owners: owners.collect(),
            estimated: counts.estimated,
            untimed: counts.all() - counts.durations.iter().sum::<u64>(),
        }
    }

    pub(crate) fn load(&self) -> Load {
        let samples = self.0.lock().samples.clone();
        let mut points = Vec::new();
        for (before, after) in samples.iter().zip(samples.iter().skip(1)) {
            // The clock has been set back.
            if after.sessions.at <= before.sessions.at {
                continue;
            }
            let seconds = after.sessions.at.since(before.sessions.at).as_secs_f64();
            points.push(LoadPoint {
                time: Some(time(after.sessions.at)),
                running: after.sessions.running,
                waiting: after.sessions.waiting,
                statements_per_second: after.statements.saturating_sub(before.statements) as f64 / seconds,
                rates: figures(&after.used.since(&before.used), seconds),
                is_estimated: after.estimated > before.estimated,
            });
        }
        Load { points }
    }
}

/// Each amount over `divisor`, by its metric's name.
fn figures(usage: &Usage, divisor: f64) -> HashMap<String, f64> {
    usage
        .iter()
        .map(|(metric, amount)| (metric.name().into(), real(metric, amount as f64 / divisor)))
        .collect()
}

/// It counts statements by itself and shares the counts after each batch, so that no statement takes a lock.
struct CountersSubscriber {
    shared: Arc<Mutex<CounterValues>>,
    statements: StatementCounts,
    /// Whether `statements` has changed in this batch.
    has_counted: bool,
}

impl StoreSubscriber for CountersSubscriber {
    fn on_finished(&mut self, query: FinishedQuery, _: QuerySerial) {
        let statement = query.statement;
        if statement.depth > 0 {
            return;
        }
        let counts = &mut self.statements;
        counts.add_outcome(statement.status, statement.calls);
        if let Some(nanos) = statement.nanos_per_call() {
            counts.add_duration(nanos, statement.calls);
        }
        counts.elapsed_nanos += u128::from(statement.metrics[Metric::Elapsed]);
        self.has_counted = true;
    }

    fn on_estimate(&mut self, estimate: &Bucket) {
        let counts = &mut self.statements;
        let calls = estimate.timing.calls;
        counts.add_outcome(estimate.status, calls);
        if estimate.quality.sampled.contains(Metric::Elapsed) {
            counts.estimated += calls;
        }
        // The bins' counts are rounded one by one, and the durations must not outnumber the calls.
        let mut calls_left = calls;
        for &(nanos, count) in estimate.histogram.bins() {
            let count = count.min(calls_left);
            counts.add_duration(nanos, count);
            calls_left -= count;
        }
        counts.elapsed_nanos += u128::from(estimate.metrics[Metric::Elapsed]);
        self.has_counted = true;
    }

    fn on_usage(&mut self, owner: &Owner, usage: &Usage) {
        let owners = &mut self.shared.lock().owners;
        let mut labels = OwnerLabels { database: owner.database.clone(), user: owner.user.clone() };
        if owners.len() >= MAX_OWNERS && !owners.contains_key(&labels) {
            labels = OwnerLabels { database: OTHER.into(), user: OTHER.into() };
        }
        owners.entry(labels).or_default().add(usage);
    }

    fn on_load(&mut self, sessions: SessionLoad) {
        let mut values = self.shared.lock();
        let mut used = Usage::default();
        for usage in values.owners.values() {
            used.add(usage);
        }
        if values.samples.len() == MAX_SAMPLES {
            values.samples.pop_front();
        }
        let counts = &self.statements;
        values.samples.push_back(LoadSample {
            sessions,
            statements: counts.all(),
            estimated: counts.estimated,
            used,
        });
    }

    fn on_batch_end(&mut self) {
        if std::mem::take(&mut self.has_counted) {
            self.shared.lock().statements = self.statements;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use yagpcc_model::{Login, Metrics, Quality, Report, SessionKey, SessionUsage, Statement, Timestamp};
    use yagpcc_store::Store;

    use super::*;

    #[test]
    fn batches_and_estimates_count_as_their_calls_and_an_untimed_call_has_no_duration() {
        let counters = StatementCounters::default();
        let mut store = Store::new(Duration::ZERO);
        store.subscribe(counters.subscriber());
        let example = |ccnt, nanos| {
            Statement::example(SessionKey { id: 1, epoch: 1 }.query(ccnt), "x", Timestamp(0), nanos)
        };
        let mut untimed = example(1, 0);
        untimed.quality.missing |= Metric::Elapsed;
        let batch = Statement { calls: 500, ..example(2, 1000 * MILLISECOND) };
        let mut estimate = Bucket::example_estimate(&example(3, MILLISECOND / 2), 2000, 0);
        estimate.histogram.add(50 * MILLISECOND, 1);
        store.apply(Report::Statement(Arc::new(untimed)));
        store.apply(Report::Statement(Arc::new(batch)));
        store.apply(Report::Estimate(Box::new(estimate)));

        let totals = counters.totals();
        assert_eq!((totals.done, totals.estimated, totals.untimed), (2501, 2000, 1));
        let durations: Vec<_> = totals.durations.iter().map(|bucket| bucket.statements).collect();
        assert_eq!(durations[..3], [2000, 2500, 2500]);
        assert!((totals.elapsed_seconds - 2.0).abs() < 1e-9);
    }

    #[test]
    fn any_number_of_users_takes_a_bounded_number_of_labels_and_counts_once() {
        let counters = StatementCounters::default();
        let mut store = Store::new(Duration::ZERO);
        store.subscribe(counters.subscriber());
        let keys = (0..1000).map(|id| SessionKey { id, epoch: 1 });
        for session in keys.clone() {
            let owner = Arc::new(Owner { user: session.id.to_string(), ..Owner::default() });
            store.apply(Report::SessionOpened(session, Box::new(Login { owner, ..Login::default() })));
            let mut metrics = Metrics::default();
            metrics[Metric::Cpu] = 7;
            store.apply(Report::Usage(Box::new(SessionUsage {
                session,
                observed: Timestamp::now(),
                metrics,
                quality: Quality::default(),
                lost_records: 0,
                in_transaction: false,
            })));
        }
        // A session's usage is published at a tick, and again at its end.
        store.apply(Report::Collector(Box::default()));
        for session in keys {
            store.apply(Report::SessionClosed(session));
        }
        let owners = &counters.0.lock().owners;
        assert_eq!((owners.len(), owners.values().map(Usage::cpu).sum::<u64>()), (MAX_OWNERS + 1, 7000));
    }
}
