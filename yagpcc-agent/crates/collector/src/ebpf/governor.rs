//! Chooses the probe set: the most detailed one whose cost fits the budget.

use yagpcc_common::ProbeSet;

const SECOND: f64 = 1e9;

/// Unspent budget is kept this long, which lets a short burst pass at full detail.
const BURST_NANOS: f64 = SECOND;

/// At `lean` it is kept longer, since what passes at `sampled` is only estimated.
const LEAN_BURST_NANOS: f64 = 10.0 * SECOND;
/// `lean` returns once it would cost less than this share of what is allowed.
const LEAN_RETURN_SHARE: f64 = 0.7;

/// The nested probes fall on the one backend that runs a loop, so on a large host a share of all
/// its CPUs would let them slow that backend many times over. They get the share of this many.
pub const NESTED_CPUS: f64 = 2.0;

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
    /// The cost of every probe, the nested ones included, and of reading their records.
    pub cost: f64,
    pub nested_cost: f64,
    /// What the same round trips would cost at full detail, with nothing nested in them.
    pub detail_cost: f64,
    /// What they would cost at `lean`.
    pub lean_cost: f64,
    /// The part of the budget that the agent's other work has used.
    pub other_cost: f64,
}

/// A budget that fills with time.
#[derive(Debug)]
pub struct Allowance {
    /// In CPUs.
    rate: f64,
    capacity: f64,
    left: f64,
}

impl Allowance {
    /// An allowance that saves up for `burst` nanoseconds at most, and starts full.
    pub fn new(rate: f64, burst: f64) -> Self {
        Self { rate, capacity: rate * burst, left: rate * burst }
    }

    /// Adds the income of `elapsed`, takes `cost` off, and says whether that was affordable.
    pub fn spend(&mut self, cost: f64, elapsed: f64) -> bool {
        let left = (self.left + self.rate * elapsed - cost).min(self.capacity);
        self.left = left.max(0.0);
        left >= 0.0
    }

    /// Whether a tenth of what it can save up is there.
    pub fn has_savings(&self) -> bool {
        self.left >= self.capacity / 10.0
    }
}

/// Moves between probe sets, one step at a time. Its times are in nanoseconds.
#[derive(Debug)]
pub struct Governor {
    probe_set: ProbeSet,
    /// The cheapest probe set that the servers allow.
    floor: ProbeSet,
    /// The most detailed one whose probes fire.
    ceiling: ProbeSet,
    /// The budget of all probes.
    all: Allowance,
    /// The budget of the probes that are not nested ones, so that a hot loop does not use up their burst.
    statements: Allowance,
    /// The budget of all probes, saved up for longer.
    lean: Allowance,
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
            floor: ProbeSet::Sampled,
            ceiling: ProbeSet::Nested,
            all: Allowance::new(budget * cpus, BURST_NANOS),
            statements: Allowance::new(budget * cpus, BURST_NANOS),
            lean: Allowance::new(budget * cpus, LEAN_BURST_NANOS),
            nested: Allowance::new(budget * cpus.min(NESTED_CPUS), BURST_NANOS),
            shadow_budget: Allowance::new(budget * cpus / 2.0, BURST_NANOS),
            calm_for: 0.0,
            since_raised: f64::INFINITY,
            wait: FIRST_WAIT_NANOS,
        }
    }

    pub const fn start_from(&mut self, probe_set: ProbeSet) {
        self.probe_set = probe_set;
    }

    /// Keeps the probe set from going below `floor`.
    pub fn set_floor(&mut self, floor: ProbeSet) {
        self.floor = floor;
        self.probe_set = self.probe_set.max(floor);
    }

    pub const fn ceiling(&self) -> ProbeSet {
        self.ceiling
    }

    /// Keeps the probe set from going above `ceiling`.
    pub const fn set_ceiling(&mut self, ceiling: ProbeSet) {
        self.ceiling = ceiling;
    }

    /// Accounts for the load since the last step, and returns the probe set to have now.
    pub fn step(&mut self, load: ProbeLoad) -> ProbeSet {
        let fits = self.all.spend(load.cost + load.other_cost, load.elapsed);
        let lean_fits = self.lean.spend(load.cost + load.other_cost, load.elapsed);
        let nested_fits = self.nested.spend(load.nested_cost, load.elapsed);
        let allowed = self.all.rate * load.elapsed - load.other_cost;
        let mut calm = self.shadow_budget.spend(load.detail_cost + load.other_cost / 2.0, load.elapsed);
        if self.probe_set == ProbeSet::Sampled {
            calm = load.lean_cost <= LEAN_RETURN_SHARE * allowed;
        }
        self.calm_for = if calm { self.calm_for + load.elapsed } else { 0.0 };
        self.since_raised += load.elapsed;

        // Probes that were shed still fire until the kernel has removed them.
        let statements_fit =
            self.statements.spend(load.cost - load.nested_cost + load.other_cost, load.elapsed);
        match self.probe_set {
            ProbeSet::Nested if !fits || !nested_fits => self.lower(ProbeSet::Statements),
            ProbeSet::Statements if !statements_fit => self.lower(ProbeSet::Lean),
            ProbeSet::Lean if !lean_fits && load.lean_cost > allowed && self.floor == ProbeSet::Sampled => {
                self.lower(ProbeSet::Sampled);
            }
            ProbeSet::Sampled if self.calm_for >= self.wait => self.raise(ProbeSet::Lean),
            ProbeSet::Lean if self.calm_for >= self.wait => self.raise(ProbeSet::Statements),
            ProbeSet::Statements if self.calm_for >= self.wait => self.raise(ProbeSet::Nested),
            _ => {}
        }
        self.probe_set = self.probe_set.min(self.ceiling);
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
            let detail_cost = statements * STEP;
            governor.step(ProbeLoad { elapsed: STEP, cost, nested_cost, detail_cost, ..ProbeLoad::default() })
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

    /// Runs a load that would cost this fraction of one CPU at `lean`, beside other work of the agent's.
    fn run_busy(governor: &mut Governor, seconds: u32, lean: f64, other: f64) -> Vec<ProbeSet> {
        let step = |_| {
            let (lean_cost, detail_cost) = (lean * STEP, 5.0 * lean * STEP);
            let cost = match governor.probe_set {
                ProbeSet::Sampled => 0.0,
                ProbeSet::Lean => lean_cost,
                _ => detail_cost,
            };
            let other_cost = other * STEP;
            governor.step(ProbeLoad {
                elapsed: STEP,
                cost,
                nested_cost: 0.0,
                detail_cost,
                lean_cost,
                other_cost,
            })
        };
        let mut probe_sets: Vec<_> = (0..seconds * 10).map(step).collect();
        probe_sets.dedup();
        probe_sets
    }

    #[test]
    fn a_burst_passes_at_lean_and_a_lasting_load_is_sampled() {
        let mut governor = Governor::new(0.01, 2.0);
        assert_eq!(run_busy(&mut governor, 1, 0.08, 0.0), [ProbeSet::Statements, ProbeSet::Lean]);
        assert_eq!(run_busy(&mut governor, 60, 0.08, 0.0), [ProbeSet::Lean, ProbeSet::Sampled]);
        assert_eq!(run_busy(&mut governor, 60, 0.01, 0.0), [ProbeSet::Sampled, ProbeSet::Lean]);
    }

    #[test]
    fn the_agents_other_work_counts() {
        assert_eq!(run_busy(&mut Governor::new(0.01, 2.0), 600, 0.015, 0.0).last(), Some(&ProbeSet::Lean));
        assert_eq!(
            run_busy(&mut Governor::new(0.01, 2.0), 600, 0.015, 0.01).last(),
            Some(&ProbeSet::Sampled)
        );
    }

    #[test]
    fn it_stays_above_the_floor() {
        let mut governor = Governor::new(0.01, 2.0);
        assert_eq!(run_busy(&mut governor, 60, 0.5, 0.0).last(), Some(&ProbeSet::Sampled));
        governor.set_floor(ProbeSet::Lean);
        assert_eq!(run_busy(&mut governor, 60, 0.5, 0.0), [ProbeSet::Lean]);
    }

    #[test]
    fn a_statement_just_after_a_hot_loop_does_not_cost_the_uprobes() {
        let mut governor = Governor::new(0.01, 2.0);
        let hot = ProbeLoad {
            elapsed: STEP / 2.0,
            cost: STEP / 2.0,
            nested_cost: STEP / 2.0,
            ..ProbeLoad::default()
        };
        assert_eq!(governor.step(hot), ProbeSet::Statements);
        let brief = ProbeLoad { elapsed: 3e6, cost: 2e5, ..ProbeLoad::default() };
        assert_eq!(governor.step(brief), ProbeSet::Statements);
    }

    #[test]
    fn a_hot_loop_is_spared_even_on_a_large_host() {
        let (probe_sets, spent) = run(&mut Governor::new(0.01, 128.0), 600, 0.0, 1.0);
        assert!(!probe_sets.contains(&ProbeSet::Lean));
        assert!(spent < 0.01, "{spent}");
    }
}
