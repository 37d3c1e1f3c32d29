//! Makes up thirty days of a heavy load, and writes them to a file through the writer's own code.
//!
//! The last day has the load in full. The earlier ones have the same shapes and owners in fewer rows, since the
//! size limit leaves only their sums and their costliest statements anyway.

use std::{
    path::Path,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use anyhow::Result;
use yagpcc_history::{Filler, HistorySettings, Location};
use yagpcc_model::{
    Blocker, BlockerSpan, BriefSql, Bucket, Cost, LockingStatement, LoggedStatement, Metric, MetricSet,
    Moment, ON_CPU, Owner, Plan, Precision, QueryRecord, RecordedWait, SessionKey, SessionRecords,
    SessionSample, Statement, Timestamp, Transaction, TransactionOutcome, WAITING_FOR_CPU,
};

use super::ensure_not_interrupted;

pub const DAYS: i64 = 30;
const FULL_HOURS: i64 = 26;
const SECOND: u64 = 1_000_000_000;
const WAITS: [&str; 6] =
    [ON_CPU, ON_CPU, WAITING_FOR_CPU, "IO:DataFileRead", "Lock:transactionid", "LWLock:WALWrite"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeavyLoad {
    /// 2,000 shapes, each with a bucket in every minute.
    Shapes,
    /// 50 slow statements a second, each with a text of its own, in 500 shapes.
    SlowStatements,
}

impl HeavyLoad {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Shapes => "2,000 shapes a minute",
            Self::SlowStatements => "50 slow statements a second",
        }
    }
}

struct Generator {
    load: HeavyLoad,
    /// A statement of each shape.
    examples: Vec<Statement>,
    waits: [Arc<str>; WAITS.len()],
    host: Arc<str>,
    count: u64,
    seed: u64,
}

/// A name for a number that does not look generated.
fn word(number: u64) -> String {
    number.to_string().bytes().map(|digit| char::from(digit - b'0' + b'k')).collect()
}

fn text(shape: u64, constant: u64) -> String {
    format!(
        "select o.id, o.placed_at, o.total, c.name, c.region from orders_{} o join customers c on c.id = o.customer_id \
         where o.customer_id = {constant} and o.status <> 'cancelled' order by o.placed_at desc limit 50",
        word(shape)
    )
}

impl Generator {
    fn new(load: HeavyLoad) -> Self {
        let example = |shape: u64| {
            let mut statement =
                Statement::example(SessionKey { id: 1, epoch: 1 }.query(1), &text(shape, 1), Timestamp(0), 0);
            statement.owner = Arc::new(Owner {
                user: format!("service_{}", shape % 5),
                database: "shop".into(),
                application: format!("application_{}", shape % 10),
                client_address: format!("10.0.0.{}", shape % 20),
                ..Owner::default()
            });
            statement.sql.tags = [("route".into(), format!("/route/{}", shape % 40))].into_iter().collect();
            let template = format!("Limit\n  ->  Index Scan on orders_{}\n", word(shape));
            let has_plan = load == HeavyLoad::SlowStatements && shape.is_multiple_of(10);
            statement.plan = has_plan.then(|| {
                Arc::new(Plan { id: shape + 1, text: template.clone(), template, ..Plan::default() })
            });
            statement
        };
        let shapes = if load == HeavyLoad::Shapes { 2000 } else { 500 };
        Self {
            load,
            examples: (0..shapes).map(example).collect(),
            waits: WAITS.map(Arc::from),
            host: "db".into(),
            count: 0,
            seed: 1,
        }
    }

    /// A number below `bound`, from a xorshift generator.
    const fn random(&mut self, bound: u64) -> u64 {
        self.seed ^= self.seed << 13;
        self.seed ^= self.seed >> 7;
        self.seed ^= self.seed << 17;
        self.seed % bound
    }

    fn pick(&mut self, count: usize) -> usize {
        self.random(count as u64).try_into().unwrap_or(0)
    }

    /// A statement whose figures are all independent of each other, which is the worst case for its sums.
    fn statement(&mut self, shape: usize, ended: Timestamp, nanos: u64) -> Statement {
        self.count += 1;
        let session = SessionKey { id: (self.count % 200).try_into().unwrap_or(0), epoch: 1 };
        let submitted = Timestamp(ended.0.saturating_sub_unsigned(nanos));
        let key = session.query((self.count / 200 + 1).try_into().unwrap_or(0));
        let mut statement = Statement {
            key,
            submitted,
            started: Some(submitted),
            observed: ended,
            ..self.examples[shape].clone()
        };
        let counters = [Metric::SharedHit, Metric::SharedRead, Metric::SharedDirtied, Metric::Rows];
        for metric in (MetricSet::IO
            | MetricSet::MEMORY
            | MetricSet::FAULTS
            | MetricSet::WAL
            | MetricSet::of(&counters))
        .iter()
        {
            statement.metrics[metric] = self.random(100_000);
        }
        for metric in (MetricSet::CPU | Metric::CpuWait | Metric::DiskWait | Metric::StartupTime).iter() {
            statement.metrics[metric] = self.random(nanos / 2);
        }
        statement.metrics[Metric::Elapsed] = nanos;
        statement.metrics[Metric::ProcessTime] = nanos;
        statement
    }

    fn bucket(&mut self, shape: usize, ended: Timestamp, minutes: u64) -> QueryRecord {
        let mut call = self.statement(shape, ended, 500_000);
        call.calls = minutes;
        let mut bucket = Bucket::like(&call, Timestamp::at_minute(ended.minute()));
        for _ in 0..if minutes == 1 { 10 } else { 60 } {
            call.metrics[Metric::Elapsed] = minutes * (100_000 + self.random(2_000_000));
            bucket.add(&call);
        }
        QueryRecord::Aggregated(bucket.first_key, Box::new(bucket))
    }

    fn slow_statement(&mut self, ended: Timestamp) -> QueryRecord {
        let (shape, nanos) = (self.pick(self.examples.len()), SECOND / 10 + self.random(SECOND / 2));
        let mut statement = self.statement(shape, ended, nanos);
        statement.sql.text = text(shape as u64, self.count).into();
        QueryRecord::Precise(Arc::new(statement))
    }

    /// The records of some minutes. Those of more than one minute stand for the load in fewer rows.
    fn records(&mut self, start: Timestamp, minutes: u64) -> Vec<QueryRecord> {
        let count = if self.load == HeavyLoad::Shapes { 2000 } else { 3000 };
        let record = |index: usize| {
            let ended = start.plus_nanos(minutes * 60 * SECOND / count as u64 * index as u64 + 1000);
            if self.load == HeavyLoad::Shapes {
                self.bucket(index, ended, minutes)
            } else {
                self.slow_statement(ended)
            }
        };
        (0..count).map(record).collect()
    }

    /// A statement of any shape that ends in some minutes, and takes from one to two times `nanos`.
    fn any_statement(&mut self, start: Timestamp, minutes: u64, nanos: u64) -> Statement {
        let shape = self.pick(self.examples.len());
        let ended = start.plus_nanos(self.random(minutes * 60 * SECOND));
        let nanos = nanos + self.random(nanos);
        self.statement(shape, ended, nanos)
    }

    /// A wait for a row, with a blocker of its own.
    fn wait(&mut self, start: Timestamp, minutes: u64) -> RecordedWait {
        let waiter = self.any_statement(start, minutes, SECOND);
        let holder = self.any_statement(start, minutes, SECOND);
        let blocker = Blocker {
            session: holder.key.session.id,
            user: holder.owner.user.clone(),
            application: holder.owner.application.clone(),
            state: "idle in transaction".into(),
            mode: "ExclusiveLock".into(),
            transaction_start: Some(waiter.submitted),
            statement: Some(LockingStatement {
                key: holder.key,
                sql: BriefSql::of(&holder.sql),
                is_guess: false,
            }),
            ..Blocker::default()
        };
        RecordedWait {
            key: waiter.key,
            sql: BriefSql::of(&waiter.sql),
            owner: waiter.owner,
            began: waiter.submitted,
            ended: waiter.observed,
            is_over: true,
            precision: Precision::Exact,
            earliest_start: waiter.submitted,
            lock_type: "transactionid".into(),
            mode: "ShareLock".into(),
            relation: "orders".into(),
            is_relation_guessed: false,
            segment: None,
            holder_count: 1,
            blockers: vec![BlockerSpan {
                blocker: Arc::new(blocker),
                held_until: Some(waiter.observed),
                root_during: Some(waiter.submitted..waiter.observed),
            }],
        }
    }

    fn transaction(&mut self, start: Timestamp, minutes: u64) -> Transaction {
        // One in ten is important enough to outlast the others.
        let nanos = if self.random(10) == 0 { 10 * SECOND } else { SECOND / 5 };
        let first = self.any_statement(start, minutes, nanos);
        Transaction {
            session: first.key.session,
            sql: BriefSql::of(&first.sql),
            cost: Cost::of(&first),
            owner: first.owner,
            first_ccnt: first.key.ccnt,
            began: first.submitted,
            ended: first.observed,
            outcome: TransactionOutcome::Committed,
            statements: 5,
            idle_nanos: self.random(nanos),
            is_complete: true,
            has_blocked: false,
        }
    }

    /// The listings of some minutes: in each second a transaction and five logged statements, and in each tenth a wait.
    /// Only the waits are at their full rate in more than one minute.
    fn listings(&mut self, start: Timestamp, minutes: u64) -> SessionRecords {
        SessionRecords {
            totals: None,
            waits: (0..6 * minutes).map(|_| self.wait(start, minutes)).collect(),
            transactions: (0..60).map(|_| self.transaction(start, minutes)).collect(),
            statements: (0..300)
                .map(|_| LoggedStatement::of(&self.any_statement(start, minutes, SECOND / 5)))
                .collect(),
        }
    }

    /// Sixty moments that cover some minutes, with as many sessions active as the load keeps busy.
    fn moments(&mut self, start: Timestamp, minutes: u64) -> Vec<Moment> {
        let sessions = if self.load == HeavyLoad::Shapes { 4 } else { 18 };
        let mut moments = Vec::new();
        for step in 1..=60 {
            let taken = start.plus_nanos(step * minutes * SECOND);
            let sample = |_| {
                let (shape, wait) = (self.pick(self.examples.len()), self.pick(WAITS.len()));
                let age = self.random(SECOND / 3);
                let Statement { key, submitted, sql, owner, .. } = self.statement(shape, taken, age + 2);
                let (host, wait) = (Arc::clone(&self.host), Arc::clone(&self.waits[wait]));
                let started = Some(submitted);
                SessionSample {
                    key,
                    started,
                    shape: sql.shape,
                    tags: sql.tags,
                    owner,
                    host,
                    wait,
                    millis: 1000,
                    disk_bytes: age % 9999,
                    blocker: None,
                }
            };
            let samples = (0..sessions * minutes).map(sample).collect();
            moments.push(Moment {
                taken,
                millis: (minutes * 1000).try_into().unwrap_or(0),
                samples,
                ..Moment::default()
            });
        }
        moments
    }
}

/// Fills a file of the default size with a load that has gone on for the default retention, up to `end`.
pub fn fill(path: &Path, load: HeavyLoad, end: Timestamp, stop: &AtomicBool) -> Result<()> {
    let mut filler = Filler::open(&HistorySettings {
        location: Location::File(path.into()),
        retention: Duration::from_hours(24 * DAYS.unsigned_abs()),
        max_bytes: 1 << 30,
        min_free_bytes: None,
        snapshot_every: Duration::ZERO,
        hostname: "db".into(),
    })?;
    let mut generator = Generator::new(load);
    let mut minute = (end.minute() / 60 - DAYS * 24) * 60;
    while minute < end.minute() {
        let minutes = if end.minute() - minute > (FULL_HOURS + 1) * 60 { 60 } else { 1 };
        let start = Timestamp::at_minute(minute);
        minute += minutes;
        let (records, moments) = (
            generator.records(start, minutes.unsigned_abs()),
            generator.moments(start, minutes.unsigned_abs()),
        );
        filler.add_listings(&generator.listings(start, minutes.unsigned_abs()))?;
        filler.add(records, &moments, Timestamp::at_minute(minute))?;
        ensure_not_interrupted(stop)?;
    }
    Ok(())
}
