//! Turns what the store publishes into amounts by shape.
//!
//! A statement's CPU time comes in up to three ways: while it runs, at its end, and from other hosts after that. Each
//! later figure includes the earlier ones, so what has been counted ahead of it is taken off.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use yagpcc_model::{
    Bucket, FinishedQuery, Metric, PackedSlices, QuerySerial, SegmentWork, SessionKey, SessionLoad,
    Statement, StoreSubscriber, Timestamp,
};

use super::table::{ShapeCost, ShapeSeries, ShapeTable};

/// Late work of the segments finds this many of the last Greenplum statements.
const MAX_AWAITING: usize = 100_000;
/// A running statement that the store has not told of for this long has ended unseen.
const FORGET_RUNNING_AFTER: Duration = Duration::from_mins(10);

/// The reading side of the counters by shape.
pub struct ShapeCounters(Arc<Mutex<ShapeTable>>);

impl Default for ShapeCounters {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(ShapeTable::new(Instant::now()))))
    }
}

impl ShapeCounters {
    /// Makes the subscriber that keeps these counters. There must be only one.
    pub fn subscriber(&self) -> impl StoreSubscriber + use<> {
        ShapeSubscriber {
            table: Arc::clone(&self.0),
            began: Timestamp::now(),
            batch: Vec::new(),
            running: HashMap::default(),
            awaiting: VecDeque::new(),
        }
    }

    /// Returns the series for one scrape. The set of shapes changes only here.
    pub fn scrape(&self) -> Vec<ShapeSeries> {
        self.0.lock().scrape(Instant::now())
    }
}

/// A session's top-level statement, of which some has been counted while it runs.
struct Running {
    ccnt: i32,
    submitted: Timestamp,
    counted_nanos: u64,
    seen: Instant,
}

impl Running {
    /// On Greenplum a statement's count can change while it runs, and at a change of level its start can.
    fn is(&self, statement: &Statement) -> bool {
        self.ccnt == statement.key.ccnt || self.submitted == statement.submitted
    }
}

/// A finished Greenplum statement, whose segments may yet report.
struct Awaiting {
    serial: QuerySerial,
    shape: u64,
    /// What has been counted of the slices that have not been reported as finished.
    counted_nanos: u64,
}

struct ShapeSubscriber {
    table: Arc<Mutex<ShapeTable>>,
    /// When the counting began. What a statement had used by then is left out.
    began: Timestamp,
    /// The amounts of this batch of reports by shape, so that no statement takes a lock.
    batch: Vec<(u64, ShapeCost)>,
    running: HashMap<SessionKey, Running>,
    /// In the order of the serial numbers.
    awaiting: VecDeque<Awaiting>,
}

/// The CPU time of a statement's slices that are still reported as running.
fn cpu_of_running_slices(statement: &Statement) -> u64 {
    let running = statement.segment_work().into_iter().flat_map(SegmentWork::running);
    running.fold(0, |sum, (_, slices)| sum.saturating_add(slices.total[Metric::Cpu]))
}

impl ShapeSubscriber {
    /// What is taken as counted of a statement that has not been seen before, and has used `cpu_nanos`.
    fn skipped_nanos(&self, statement: &Statement, cpu_nanos: u64) -> u64 {
        if statement.submitted < self.began { cpu_nanos } else { 0 }
    }

    fn add_cpu(&mut self, shape: u64, cpu_nanos: u64) {
        if cpu_nanos > 0 {
            self.batch.push((shape, ShapeCost { cpu_nanos, ..ShapeCost::default() }));
        }
    }
}

impl StoreSubscriber for ShapeSubscriber {
    fn on_running(&mut self, statement: &Statement) {
        // A batch may end as statements of other shapes, or in the estimates.
        if statement.quality.batch || statement.calls > 1 {
            return;
        }
        let cpu_nanos = statement.total()[Metric::Cpu];
        let known = self.running.get(&statement.key.session).filter(|running| running.is(statement));
        let counted = known.map_or_else(|| self.skipped_nanos(statement, cpu_nanos), |it| it.counted_nanos);
        self.add_cpu(statement.sql.shape.id, cpu_nanos.saturating_sub(counted));
        let running = Running {
            ccnt: statement.key.ccnt,
            submitted: statement.submitted,
            counted_nanos: counted.max(cpu_nanos),
            seen: Instant::now(),
        };
        self.running.insert(statement.key.session, running);
    }

    fn on_finished(&mut self, query: FinishedQuery, serial: QuerySerial) {
        let statement = query.statement;
        if statement.depth > 0 {
            return;
        }
        let cpu_nanos = statement.total()[Metric::Cpu];
        let known = self.running.remove(&statement.key.session).filter(|running| running.is(statement));
        let counted = known.map_or_else(|| self.skipped_nanos(statement, cpu_nanos), |it| it.counted_nanos);
        let shape = statement.sql.shape.id;
        let cost = ShapeCost {
            cpu_nanos: cpu_nanos.saturating_sub(counted),
            calls: statement.calls,
            elapsed_nanos: statement.metrics[Metric::Elapsed].into(),
        };
        self.batch.push((shape, cost));

        if statement.distribution.is_some() {
            if self.awaiting.len() == MAX_AWAITING {
                self.awaiting.pop_front();
            }
            let finished_nanos = cpu_nanos.saturating_sub(cpu_of_running_slices(statement));
            let counted_nanos = counted.max(cpu_nanos) - finished_nanos;
            self.awaiting.push_back(Awaiting { serial, shape, counted_nanos });
        }
    }

    fn on_late_work(&mut self, serial: QuerySerial, work: &PackedSlices) {
        // A nested statement is not found, and its top-level one gets the same work.
        let Ok(index) = self.awaiting.binary_search_by_key(&serial, |it| it.serial) else { return };
        let statement = &mut self.awaiting[index];
        let repeated = work.total[Metric::Cpu].min(statement.counted_nanos);
        statement.counted_nanos -= repeated;
        let shape = statement.shape;
        self.add_cpu(shape, work.total[Metric::Cpu] - repeated);
    }

    fn on_estimate(&mut self, estimate: &Bucket) {
        let cost = ShapeCost {
            cpu_nanos: estimate.metrics[Metric::Cpu],
            calls: estimate.timing.calls,
            elapsed_nanos: estimate.metrics[Metric::Elapsed].into(),
        };
        self.batch.push((estimate.sql.shape.id, cost));
    }

    fn on_load(&mut self, _: SessionLoad) {
        let now = Instant::now();
        self.running.retain(|_, running| now.duration_since(running.seen) < FORGET_RUNNING_AFTER);
        self.table.lock().advance(now);
    }

    fn on_batch_end(&mut self) {
        if self.batch.is_empty() {
            return;
        }
        let mut table = self.table.lock();
        for (shape, cost) in self.batch.drain(..) {
            table.add(shape, cost);
        }
    }
}
