//! Adds up what capture costs, from the programs' counts and the agent's own CPU time.

use yagpcc_common::{Probe, ProbeSet, Stats};

use super::{
    costs::HitCosts,
    governor::ProbeLoad,
    hooks::{HOOKS, HookGroup, hook_of},
    probes::Probes,
    windows::WindowCosts,
};

const SECOND: f64 = 1e9;

/// The hits of a plain statement at full detail, each of which writes a record.
const PER_STATEMENT: [Probe; 8] = [
    Probe::Activity,
    Probe::Activity,
    Probe::Execute,
    Probe::Complete,
    Probe::NestedStart,
    Probe::NestedEnd,
    Probe::DistributedEnd,
    Probe::Teardown,
];

/// However much of the budget the agent's other work takes, such as serving history, the probes keep the rest.
/// Cheaper probes would not make that work less.
const MAX_OTHER_SHARE: f64 = 0.75;
/// Windows are planned to leave this share of the budget unspent, for what the plan does not foresee.
const RESERVE_SHARE: f64 = 0.05;
/// Attaching a hook interrupts the other CPUs too, so it costs this many times what the agent's clock shows.
const SWITCH_COST_FACTOR: f64 = 1.5;
const SETTLING_NANOS: f64 = SECOND;
const TYPICAL_SWITCH_NANOS: f64 = 300_000.0;

/// A ratio of two sums, in which the past fades.
#[derive(Clone, Copy, Debug, Default)]
struct FadingRatio {
    amount: f64,
    over: f64,
}

impl FadingRatio {
    /// Adds to both sums after `elapsed` nanoseconds, in `memory` of which the past fades to a third.
    fn add(&mut self, amount: f64, over: f64, elapsed: f64, memory: f64) {
        let kept = (-elapsed / memory).exp();
        self.amount = self.amount * kept + amount;
        self.over = self.over * kept + over;
    }

    fn get(self) -> f64 {
        if self.over > 0.0 { self.amount / self.over } else { 0.0 }
    }
}

/// What the collector has done since the last step. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct CollectorWork {
    /// The CPU time of reading and applying records, and how many those were.
    pub reading: u64,
    pub records: u64,
    /// The CPU time of opening and closing windows, and how many were closed.
    pub switching: u64,
    pub windows: u64,
    /// How long windows have been open.
    pub in_windows: u64,
}

/// The costs since the last step, in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct MeteredLoad {
    pub load: ProbeLoad,
    /// What the probes have cost the processes that they fired in.
    pub in_probes: f64,
    /// What the probe on errors and messages has cost, with its records.
    pub in_error_probe: f64,
    /// The same for the probe on recovery from errors.
    pub in_recovery_probe: f64,
}

pub struct CostMeter {
    pub hits: HitCosts,
    /// The programs' counts at the last step.
    pub stats: Stats,
    pub work: CollectorWork,
    /// The CPU time of the agent and its connections at the last step.
    own_cpu: u64,
    /// For how many more nanoseconds the agent's other work is left out.
    settling: f64,
    /// The CPUs that the agent takes for anything but records and windows.
    other: FadingRatio,
    /// The CPUs that `lean` takes, or would.
    lean: FadingRatio,
    /// The CPUs that probes take at `sampled`, apart from the windows.
    outside_windows: FadingRatio,
    reading_per_record: FadingRatio,
    switch: FadingRatio,
}

impl CostMeter {
    pub fn new(now: u64) -> Self {
        Self {
            hits: HitCosts::new(now),
            stats: Stats::default(),
            work: CollectorWork::default(),
            own_cpu: 0,
            settling: SETTLING_NANOS,
            other: FadingRatio::default(),
            lean: FadingRatio::default(),
            outside_windows: FadingRatio::default(),
            reading_per_record: FadingRatio::default(),
            switch: FadingRatio { amount: TYPICAL_SWITCH_NANOS, over: 1.0 },
        }
    }

    /// Leaves out the agent's other work for a moment, in which it connects to the servers after a start or a
    /// suspension. That is done once, and must not take the probes' budget for the seconds after.
    pub const fn settle(&mut self) {
        self.settling = SETTLING_NANOS;
    }

    /// Reads the programs' counts, and works out the costs of the last `elapsed` nanoseconds. `own_cpu` is the
    /// CPU time of the agent and its connections, and `budget` is in CPUs.
    pub fn step(
        &mut self,
        probes: &Probes,
        now: u64,
        elapsed: f64,
        own_cpu: u64,
        budget: f64,
    ) -> MeteredLoad {
        let before = std::mem::replace(&mut self.stats, probes.stats());
        self.hits.update(&before, &self.stats, now);
        let work = std::mem::take(&mut self.work);
        let risen = |count: &dyn Fn(&Stats) -> u64| count(&self.stats).saturating_sub(count(&before)) as f64;
        let records = risen(&|stats| stats.records);
        let round_trips = risen(&|stats| stats.round_trips);
        self.reading_per_record.add(work.reading as f64, work.records as f64, elapsed, 5.0 * SECOND);
        let per_record = self.hits.record() + self.reading_per_record.get();

        let mut metered = MeteredLoad { in_probes: records * self.hits.record(), ..MeteredLoad::default() };
        let load = &mut metered.load;
        let mut in_sockets = round_trips * per_record;
        let mut in_rare = 0.0;
        for hook in HOOKS.iter().filter(|hook| probes.applies(hook)) {
            let unit = self.hits.hit(hook, probes.is_single_stepped(hook.probe));
            let hits = risen(&|stats| stats.hits[hook.probe as usize]);
            metered.in_probes += hits * unit;
            match hook.group {
                HookGroup::Detail(ProbeSet::Nested) => load.nested_cost += hits * (unit + per_record),
                HookGroup::Sockets | HookGroup::Syscalls => in_sockets += hits * unit,
                HookGroup::Rare | HookGroup::Packets => in_rare += hits * unit,
                _ => {}
            }
            // An error makes two records at `sampled`.
            let with_errors = hits * unit + (2.0 * hits).min(records) * per_record;
            match hook.probe {
                Probe::Error => metered.in_error_probe = with_errors,
                Probe::Recovery => metered.in_recovery_probe = with_errors,
                _ => {}
            }
            let hits_per_statement = PER_STATEMENT.iter().filter(|&&probe| probe == hook.probe).count();
            load.detail_cost += round_trips * (unit + per_record) * hits_per_statement as f64;
        }
        let switching = work.switching as f64 * SWITCH_COST_FACTOR;
        metered.in_probes += switching - work.switching as f64;
        load.elapsed = elapsed;
        // Records are read a step after they are counted, so their reading goes by its mean.
        load.cost = metered.in_probes + records * self.reading_per_record.get() + work.switching as f64;
        load.nested_cost = load.nested_cost.min(load.cost);

        let own = own_cpu.saturating_sub(std::mem::replace(&mut self.own_cpu, own_cpu));
        let other = (own as f64 - (work.reading + work.switching) as f64).min(budget * SECOND);
        if self.settling > 0.0 {
            self.settling -= elapsed;
        } else {
            self.other.add(other, elapsed, elapsed, 5.0 * SECOND);
        }
        load.other_cost = self.other.get().clamp(0.0, MAX_OTHER_SHARE * budget) * elapsed;
        if probes.probe_set() == ProbeSet::Sampled {
            self.lean.add(in_sockets, work.in_windows as f64, elapsed, 2.0 * SECOND);
            self.switch.add(switching, work.windows as f64, elapsed, 10.0 * SECOND);
            self.outside_windows.add(load.cost - in_sockets - switching, elapsed, elapsed, 2.0 * SECOND);
            load.lean_cost = self.lean.get() * elapsed + in_rare;
        } else {
            load.lean_cost = in_sockets + in_rare;
            self.lean.add(in_sockets, elapsed, elapsed, SECOND / 4.0);
        }
        metered
    }

    /// Lets what `lean` has cost until now weigh no more than one window, so that windows soon correct it.
    pub fn begin_sampling(&mut self) {
        const WINDOW_NANOS: f64 = 2e7;
        self.lean = FadingRatio { amount: self.lean.get() * WINDOW_NANOS, over: WINDOW_NANOS };
    }

    /// What a tick costs, with its record.
    pub fn tick_cost(&self) -> f64 {
        self.hits.hit(hook_of(Probe::Tick), false) + 1.5 * self.hits.record()
    }

    /// What windows cost, and what is left for them of a budget of that many CPUs.
    pub fn window_costs(&self, budget: f64) -> WindowCosts {
        let other = self.other.get().clamp(0.0, MAX_OTHER_SHARE * budget);
        WindowCosts {
            while_open: self.lean.get(),
            switch: self.switch.get(),
            allowed: (budget * (1.0 - RESERVE_SHARE) - other - self.outside_windows.get()).max(0.0),
        }
    }
}
