//! Chooses the probe set: the most detailed one whose cost fits the budget.

use yagpcc_common::ProbeSet;

const SECOND: f64 = 1e9;

/// Unspent budget is kept this long, which lets a short burst pass at full detail.
const BURST_NANOS: f64 = SECOND;

/// The nested probes fall on the one backend that runs a loop, so on a large host a share of all
/// its CPUs would let them slow that backend many times over. They get the share of this many.
const NESTED_CPUS: f64 = 2.0;

/// How long the load must look light before a probe set is tried again. It doubles each time the probe set
/// has to be left soon after, since every try costs something.
const FIRST_WAIT_NANOS: f64 = 2.0 * SECOND;
const MAX_WAIT_NANOS: f64 = 64.0 * SECOND;
/// A probe set that is left after this long was not left "soon after".
const SETTLED_NANOS: f64 = 10.0 * SECOND;

/// The estimated cost of a span of time, all in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProbeLoad {
    pub elapsed: f64,
    /// The cost of every probe, the nested ones included.
    pub cost: f64,
    pub nested_cost: f64,
    /// What the same round trips would cost at full detail, with nothing nested in them.
    pub detail_cost: f64,
}

/// A budget that fills with time.
#[derive(Debug)]
struct Allowance {
    rate: f64,
    left: f64,
}

impl Allowance {
    fn new(rate: f64) -> Self {
        Self { rate, left: rate * BURST_NANOS }
    }

    /// Adds the income of `elapsed`, takes `cost` off, and says whether that was affordable.
    fn spend(&mut self, cost: f64, elapsed: f64) -> bool {
        let left = (self.left + self.rate * elapsed - cost).min(self.rate * BURST_NANOS);
        self.left = left.max(0.0);
        left >= 0.0
    }
}

/// Moves between probe sets, one step at a time. Its times are in nanoseconds.
#[derive(Debug)]
pub struct Governor {
    probe_set: ProbeSet,
    /// The budget of all probes.
    all: Allowance,
    /// The smaller budget of the nested probes alone.
    nested: Allowance,
    /// Half the budget, spent as if at full detail, so that a probe set returns only with room to spare.
    shadow_budget: Allowance,
    /// For how long the shadow budget has been kept.
    calm_for: f64,
    /// The time since the last change, or infinity if that was not toward more detail.
    since_raised: f64,
    /// How long `calm_for` must be before more detail is tried.
    wait: f64,
}

impl Governor {
    /// `budget` is a fraction of the host's CPU.
    pub fn new(budget: f64, cpus: f64) -> Self {
        Self {
            probe_set: ProbeSet::Nested,
            all: Allowance::new(budget * cpus),
            nested: Allowance::new(budget * cpus.min(NESTED_CPUS)),
            shadow_budget: Allowance::new(budget * cpus / 2.0),
            calm_for: 0.0,
            since_raised: f64::INFINITY,
            wait: FIRST_WAIT_NANOS,
        }
    }

    /// Accounts for the load since the last step, and returns the probe set to have now.
    pub fn step(&mut self, load: ProbeLoad) -> ProbeSet {
        let fits = self.all.spend(load.cost, load.elapsed);
        let nested_fits = self.nested.spend(load.nested_cost, load.elapsed);
        let calm = self.shadow_budget.spend(load.detail_cost, load.elapsed);
        self.calm_for = if calm { self.calm_for + load.elapsed } else { 0.0 };
        self.since_raised += load.elapsed;

        // Probes that were shed still fire until the kernel has removed them.
        let statements_overspend = !fits && load.cost - load.nested_cost > self.all.rate * load.elapsed;
        match self.probe_set {
            ProbeSet::Nested if !fits || !nested_fits => self.lower(ProbeSet::Statements),
            ProbeSet::Statements if statements_overspend => self.lower(ProbeSet::Lean),
            ProbeSet::Lean if self.calm_for >= self.wait => self.raise(ProbeSet::Statements),
            ProbeSet::Statements if self.calm_for >= self.wait => self.raise(ProbeSet::Nested),
            _ => {}
        }
        self.probe_set
    }

    fn lower(&mut self, probe_set: ProbeSet) {
        if self.since_raised < SETTLED_NANOS {
            self.wait = (2.0 * self.wait).min(MAX_WAIT_NANOS);
        } else if self.since_raised.is_finite() {
            self.wait = FIRST_WAIT_NANOS;
        }
        self.probe_set = probe_set;
        self.calm_for = 0.0;
        self.since_raised = f64::INFINITY;
    }

    fn raise(&mut self, probe_set: ProbeSet) {
        self.probe_set = probe_set;
        self.calm_for = 0.0;
        self.since_raised = 0.0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: f64 = SECOND / 10.0;

    /// Runs a load that would cost these fractions of one CPU, and returns the probe set after each
    /// tenth of a second and the fraction really spent.
    fn run(governor: &mut Governor, seconds: u32, statements: f64, nested: f64) -> (Vec<ProbeSet>, f64) {
        let mut spent = 0.0;
        let step = |_| {
            let nested_cost = if governor.probe_set == ProbeSet::Nested { nested * STEP } else { 0.0 };
            let cost =
                nested_cost + if governor.probe_set == ProbeSet::Lean { 0.0 } else { statements * STEP };
            spent += cost;
            governor.step(ProbeLoad { elapsed: STEP, cost, nested_cost, detail_cost: statements * STEP })
        };
        let probe_sets = (0..seconds * 10).map(step).collect();
        (probe_sets, spent / (f64::from(seconds) * SECOND))
    }

    #[test]
    fn it_sheds_nested_probes_first_and_comes_back_when_load_falls() {
        let mut governor = Governor::new(0.01, 2.0);
        assert!(run(&mut governor, 5, 0.015, 0.0).0.iter().all(|&probe_set| probe_set == ProbeSet::Nested));

        let (mut probe_sets, _) = run(&mut governor, 20, 0.5, 0.1);
        probe_sets.extend(run(&mut governor, 6, 0.001, 0.0).0);
        probe_sets.dedup();
        assert_eq!(
            probe_sets,
            [ProbeSet::Statements, ProbeSet::Lean, ProbeSet::Statements, ProbeSet::Nested]
        );
    }

    #[test]
    fn a_hot_loop_is_spared_even_on_a_large_host() {
        let (probe_sets, spent) = run(&mut Governor::new(0.01, 128.0), 600, 0.0, 1.0);
        assert!(!probe_sets.contains(&ProbeSet::Lean));
        assert!(spent < 0.01, "{spent}");
    }
}
