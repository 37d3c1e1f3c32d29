//! Chooses the tier: the most detailed one whose cost fits the budget.

use yagpcc_common::ProbeSet;

const SECOND: f64 = 1e9;

/// Unspent budget is kept this long, which lets a short burst pass at full detail.
const BURST_NANOS: f64 = SECOND;

/// The nested probes fall on the one backend that runs a loop, so on a large host a share of all
/// its CPUs would let them slow that backend many times over. They get the share of this many.
const NESTED_CPUS: f64 = 2.0;

/// How long the load must look light before a tier is tried again. It doubles each time the tier
/// has to be left soon after, since every try costs something.
const FIRST_WAIT_NANOS: f64 = 2.0 * SECOND;
const LONGEST_WAIT_NANOS: f64 = 64.0 * SECOND;
const SETTLED_NANOS: f64 = 10.0 * SECOND;

/// The estimated cost of a span of time, all in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub elapsed: f64,
    /// Of every probe, the nested ones included.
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

    /// False once it is used up.
    fn spend(&mut self, cost: f64, elapsed: f64) -> bool {
        let left = (self.left + self.rate * elapsed - cost).min(self.rate * BURST_NANOS);
        self.left = left.max(0.0);
        left >= 0.0
    }
}

#[derive(Debug)]
pub struct Governor {
    tier: ProbeSet,
    all: Allowance,
    nested: Allowance,
    /// Spent as if at full detail, at half the rate, so that a tier returns with room to spare.
    rehearsal: Allowance,
    calm_for: f64,
    since_raised: f64,
    wait: f64,
}

impl Governor {
    /// `budget` is a fraction of the host's CPU.
    pub fn new(budget: f64, cpus: f64) -> Self {
        Self {
            tier: ProbeSet::Nested,
            all: Allowance::new(budget * cpus),
            nested: Allowance::new(budget * cpus.min(NESTED_CPUS)),
            rehearsal: Allowance::new(budget * cpus / 2.0),
            calm_for: 0.0,
            since_raised: f64::INFINITY,
            wait: FIRST_WAIT_NANOS,
        }
    }

    pub fn step(&mut self, load: Load) -> ProbeSet {
        let fits = self.all.spend(load.cost, load.elapsed);
        let nested_fits = self.nested.spend(load.nested_cost, load.elapsed);
        let calm = self.rehearsal.spend(load.detail_cost, load.elapsed);
        self.calm_for = if calm { self.calm_for + load.elapsed } else { 0.0 };
        self.since_raised += load.elapsed;

        // Probes that were shed still fire until the kernel has removed them.
        let statements_overspend = !fits && load.cost - load.nested_cost > self.all.rate * load.elapsed;
        match self.tier {
            ProbeSet::Nested if !fits || !nested_fits => self.lower(ProbeSet::Statements),
            ProbeSet::Statements if statements_overspend => self.lower(ProbeSet::Lean),
            ProbeSet::Lean if self.calm_for >= self.wait => self.raise(ProbeSet::Statements),
            ProbeSet::Statements if self.calm_for >= self.wait => self.raise(ProbeSet::Nested),
            _ => {}
        }
        self.tier
    }

    fn lower(&mut self, tier: ProbeSet) {
        if self.since_raised < SETTLED_NANOS {
            self.wait = (2.0 * self.wait).min(LONGEST_WAIT_NANOS);
        } else if self.since_raised.is_finite() {
            self.wait = FIRST_WAIT_NANOS;
        }
        (self.tier, self.calm_for, self.since_raised) = (tier, 0.0, f64::INFINITY);
    }

    fn raise(&mut self, tier: ProbeSet) {
        (self.tier, self.calm_for, self.since_raised) = (tier, 0.0, 0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: f64 = SECOND / 10.0;

    /// Runs a load that would cost these fractions of one CPU, and returns the tier after each
    /// tenth of a second and the fraction really spent.
    fn run(governor: &mut Governor, seconds: u32, statements: f64, nested: f64) -> (Vec<ProbeSet>, f64) {
        let mut spent = 0.0;
        let step = |_| {
            let nested_cost = if governor.tier == ProbeSet::Nested { nested * STEP } else { 0.0 };
            let cost = nested_cost + if governor.tier == ProbeSet::Lean { 0.0 } else { statements * STEP };
            spent += cost;
            governor.step(Load { elapsed: STEP, cost, nested_cost, detail_cost: statements * STEP })
        };
        let tiers = (0..seconds * 10).map(step).collect();
        (tiers, spent / (f64::from(seconds) * SECOND))
    }

    #[test]
    fn it_sheds_nested_probes_first_and_comes_back_when_load_falls() {
        let mut governor = Governor::new(0.01, 2.0);
        assert!(run(&mut governor, 5, 0.015, 0.0).0.iter().all(|&tier| tier == ProbeSet::Nested));

        let (mut tiers, _) = run(&mut governor, 20, 0.5, 0.1);
        tiers.extend(run(&mut governor, 6, 0.001, 0.0).0);
        tiers.dedup();
        assert_eq!(tiers, [ProbeSet::Statements, ProbeSet::Lean, ProbeSet::Statements, ProbeSet::Nested]);
    }

    #[test]
    fn a_hot_loop_is_spared_even_on_a_large_host() {
        let (tiers, spent) = run(&mut Governor::new(0.01, 128.0), 600, 0.0, 1.0);
        assert!(!tiers.contains(&ProbeSet::Lean));
        assert!(spent < 0.01, "{spent}");
    }
}
