//! What a statement of one shape uses on average, by its samples.

use yagpcc_model::{Metric, MetricSet, Statement};

/// The metrics that samples give in proportion to their calls, apart from the rows and the elapsed time.
pub const SCALED: MetricSet = MetricSet::COUNTERS.with(MetricSet::TIMES);

/// Earlier samples weigh as much as this many new ones, so that a rare shape has a steady mean and a common one
/// a current mean.
const MAX_PAST_SAMPLES: f64 = 32.0;

/// This is added to a sample's CPU time before its logarithm is taken, so that one near zero does not weigh much.
const LOGARITHM_OFFSET_NANOS: f64 = 10_000.0;

/// An amount of each metric, which need not be whole.
pub type Amounts = [f64; Metric::COUNT];

pub fn add_amounts(sums: &mut Amounts, more: &Amounts) {
    for (sum, more) in sums.iter_mut().zip(more) {
        *sum += more;
    }
}

/// A sum, and how many executions it is over.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mean {
    sum: f64,
    executions: f64,
}

impl Mean {
    pub fn add(&mut self, amount: f64, executions: f64) {
        self.sum += amount;
        self.executions += executions;
    }

    pub fn get(self) -> Option<f64> {
        (self.executions > 0.0).then(|| self.sum / self.executions)
    }

    pub fn scale(&mut self, factor: f64) {
        self.sum *= factor;
        self.executions *= factor;
    }
}

/// The means of a shape's brief statements, or of its long ones. A sample need not tell them all.
#[derive(Debug, Default)]
pub struct Profile {
    /// The share of the executions that are successful calls, and the share that are failed ones.
    pub calls: Mean,
    pub failures: Mean,
    pub rows: Mean,
    pub elapsed: Mean,
    pub changes: Mean,
    /// How many samples have told their changes.
    samples_of_changes: u64,
    /// The CPU time that decides whether a tick falls in the statement.
    pub ticked_cpu: Mean,
    /// The logarithm of `ticked_cpu`, for its geometric mean.
    logarithm_of_cpu: Mean,
    /// The sums of [`SCALED`], over the executions of `ticked_cpu`.
    used: Option<Box<Amounts>>,
    samples: f64,
}

impl Profile {
    pub fn is_empty(&self) -> bool {
        self.samples == 0.0
    }

    pub fn add_calls(&mut self, executions: f64, calls: f64, rows: Option<u64>, changes: Option<f64>) {
        self.samples += 1.0;
        self.calls.add(calls, executions);
        if let Some(rows) = rows {
            self.rows.add(rows as f64, executions);
        }
        if let Some(changes) = changes {
            // The first may be of the call that prepared the statement, which makes up to twice the usual changes. All
            // counts are fitted by this mean, so that sample stands only until there is another.
            if self.samples_of_changes == 1 {
                self.changes = Mean::default();
            }
            self.samples_of_changes += 1;
            self.changes.add(changes, executions);
        }
    }

    /// Adds a sample's counters. `cpu` stands in for its CPU time, and ticks can fall in `ticked_cpu` of that.
    pub fn add_counters(&mut self, sample: &Statement, cpu: f64, ticked_cpu: f64) {
        let used = self.used.get_or_insert_with(|| Box::new([0.0; Metric::COUNT]));
        for metric in SCALED.without(Metric::Cpu.into()).iter() {
            used[metric as usize] += sample.metrics[metric] as f64;
        }
        used[Metric::Cpu as usize] += cpu;
        let calls = sample.calls as f64;
        self.ticked_cpu.add(ticked_cpu, calls);
        self.logarithm_of_cpu.add(calls * (ticked_cpu / calls.max(1.0) + LOGARITHM_OFFSET_NANOS).ln(), calls);
    }

    /// The samples' mean CPU time divided by their geometric mean, which an outlier hardly moves. One sample in
    /// which the host has stalled can make this ten.
    pub fn mean_over_typical_cpu(&self) -> f64 {
        let (Some(mean), Some(logarithm)) = (self.ticked_cpu.get(), self.logarithm_of_cpu.get()) else {
            return 1.0;
        };
        let typical = logarithm.exp() - LOGARITHM_OFFSET_NANOS;
        (mean / typical.max(1.0)).max(1.0)
    }

    /// What that many executions use. `None` if no sample has had counters.
    pub fn used_by(&self, executions: f64) -> Option<Amounts> {
        let factor = executions / self.ticked_cpu.executions;
        self.used.as_ref().map(|used| used.map(|sum| sum * factor))
    }

    /// Lets the samples so far count as the past.
    pub fn age(&mut self) {
        let factor = (MAX_PAST_SAMPLES / self.samples).min(1.0);
        self.samples *= factor;
        for mean in [
            &mut self.calls,
            &mut self.failures,
            &mut self.rows,
            &mut self.elapsed,
            &mut self.changes,
            &mut self.ticked_cpu,
            &mut self.logarithm_of_cpu,
        ] {
            mean.scale(factor);
        }
        for sum in self.used.iter_mut().flat_map(|used| used.iter_mut()) {
            *sum *= factor;
        }
    }
}
