//! Lets the governor act on what capture costs, and says what was spent.

use yagpcc_common::{Probe, ProbeSet, Stats};
use yagpcc_model::{CollectorStatus, Level};

use super::{
    error::EbpfError,
    governor::{Allowance, Governor, NESTED_CPUS},
    meter::{CostMeter, MeteredLoad},
    probes::Probes,
    storms::{Storm, StormWatch},
};
use crate::{
    clock::{MILLISECOND, SECOND},
    overhead::host_cpus,
};

/// The reason that is shown for a level which the user has chosen.
pub const SET_BY_HAND: &str = "set with --collector or `cluster set`";

/// Ticks come this far apart, which no load is likely to keep in step with, unless that would take more than
/// this share of the budget.
const TICK_NANOS: u64 = 2_003_000;
const MAX_TICK_NANOS: u64 = 20 * MILLISECOND + 30_000;
const MAX_TICK_SHARE: f64 = 0.4;

const ERROR_STORM: &str = "errors go unseen for now, since the server reports too many errors or messages";
const GREENPLUM_NEEDS_LEAN: &str = "Greenplum is never sampled";

/// A span is busy if its probes cost this much, which is more than the agent's own polls cost in a span.
const BUSY_SPAN_COST: f64 = 50_000.0;

/// The probe on statements' starts counts as dead once this many have ended without a hit of it, and it has
/// had none for this long after that.
const DEAD_AFTER_STATEMENTS: u64 = 10;
const DEAD_AFTER_NANOS: u64 = 3_000_000_000;
const DEAD_PROBE: &str = "the probe on pgstat_report_activity never fires; the compiler may have inlined it";
const BLIND: &str = "statements are being missed, and --collector lean would see them";
const PROBES_ARE_STUCK: &str =
    "the probes could not be changed, so the overhead budget is not kept; see the log";
const RETRY_AFTER_NANOS: u64 = 2_000_000_000;

/// Who chooses the probe set.
enum ProbeChoice {
    Governed(Governor),
    /// The user has.
    Fixed(ProbeSet),
}

impl ProbeChoice {
    fn new(fixed_probe_set: Option<ProbeSet>, budget: f64, cpus: f64) -> Self {
        match fixed_probe_set {
            Some(probe_set) => Self::Fixed(probe_set),
            None => Self::Governed(Governor::new(budget, cpus)),
        }
    }

    const fn is_governed(&self) -> bool {
        matches!(self, Self::Governed(_))
    }
}

/// Keeps the probes within the overhead budget, and reports what they and the agent cost.
pub struct OverheadControl {
    choice: ProbeChoice,
    budget: f64,
    cpus: f64,
    stepped_at: u64,
    pub meter: CostMeter,
    /// The cheapest probe set that the servers allow.
    floor: ProbeSet,
    /// What the probes have cost since [`Self::take_probe_cost`], in nanoseconds.
    probe_cost: f64,
    /// The budget of the uprobes on single processes' nested statements.
    focused_nested: Allowance,
    has_nested_overspent: bool,
    storms: StormWatch,
    level_changes: u64,
    skipped_hits: u64,
    /// The programs' counts when the newest server arrived.
    at_last_new_server: Stats,
    /// Since when statements have been ending that no probe saw begin.
    unseen_since: Option<u64>,
    /// A level that was set by hand needs a probe that never fires.
    is_blind: bool,
    /// When the governor's choice last failed to attach, unless that is over.
    stuck_at: Option<u64>,
    /// A probe set that is owed whatever the load, and has failed to attach.
    pending: Option<ProbeSet>,
}

/// Half of what the nested probes get at `detail`, since they come on top of the others.
fn nested_allowance(budget: f64, cpus: f64) -> Allowance {
    Allowance::new(budget * cpus.min(NESTED_CPUS) / 2.0, SECOND as f64)
}

const fn reason_for(probe_set: ProbeSet) -> &'static str {
    match probe_set {
        ProbeSet::Nested => "every probe fits the overhead budget",
        ProbeSet::Statements => "following nested statements would pass the overhead budget",
        ProbeSet::Lean => "uprobes on every statement would pass the overhead budget",
        ProbeSet::Sampled => "a hook on every statement would pass the overhead budget",
    }
}

impl OverheadControl {
    pub fn new(fixed_probe_set: Option<ProbeSet>, budget: f64, now: u64) -> Self {
        let cpus = host_cpus();
        Self {
            choice: ProbeChoice::new(fixed_probe_set, budget, cpus),
            budget,
            cpus,
            stepped_at: now,
            meter: CostMeter::new(now),
            floor: ProbeSet::Sampled,
            probe_cost: 0.0,
            storms: StormWatch::new(budget * cpus),
            focused_nested: nested_allowance(budget, cpus),
            has_nested_overspent: false,
            level_changes: 0,
            skipped_hits: 0,
            at_last_new_server: Stats::default(),
            unseen_since: None,
            is_blind: false,
            stuck_at: None,
            pending: None,
        }
    }

    /// The budget in CPUs.
    pub fn budget_cpus(&self) -> f64 {
        self.budget * self.cpus
    }

    /// The CPU time between two ticks that the budget allows.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
    pub fn tick_nanos(&self) -> u64 {
        ((self.meter.tick_cost() / (MAX_TICK_SHARE * self.budget)) as u64).clamp(TICK_NANOS, MAX_TICK_NANOS)
    }

    /// Keeps the probe set from going below `floor`, and raises it at once if it has.
    pub fn set_floor(&mut self, floor: ProbeSet, probes: &mut Probes) {
        self.floor = floor;
        if probes.probe_set() < floor {
            self.stuck_at = None;
            self.pending = Some(floor);
            self.move_to(floor, probes, self.stepped_at);
        }
    }

    fn change_probes(&mut self, probe_set: ProbeSet, probes: &mut Probes) -> Result<(), EbpfError> {
        if probes.probe_set() != ProbeSet::Sampled {
            probes.set_tick_nanos(self.tick_nanos());
            self.meter.begin_sampling();
        }
        probes.change_to(probe_set)
    }

    /// Fixes the probe set, or with `None` has a new governor start from the most detailed one. If the budget has only
    /// been lowered, it starts from the present one, since a load that was too much for the others still is.
    pub fn configure(&mut self, probe_set: Option<ProbeSet>, budget: f64, probes: &mut Probes) {
        let is_lowered = self.choice.is_governed() && budget < self.budget;
        let first = if is_lowered { probes.probe_set() } else { ProbeSet::Nested };
        self.choice = ProbeChoice::new(probe_set, budget, self.cpus);
        if let ProbeChoice::Governed(governor) = &mut self.choice {
            governor.start_from(first);
        }
        self.budget = budget;
        self.stuck_at = None;
        self.pending = None;
        self.focused_nested = nested_allowance(budget, self.cpus);
        self.storms = StormWatch::new(self.budget_cpus());
        let probe_set = probe_set.unwrap_or(first).max(self.floor);
        if probe_set != probes.probe_set() {
            match self.change_probes(probe_set, probes) {
                Ok(()) => self.level_changes += 1,
                Err(error) => {
                    tracing::warn!("the collector level stays as it is until another try succeeds: {error}");
                    self.retry_later(probe_set, self.stepped_at);
                }
            }
        }
    }

    /// Has that probe set's probes attached as soon as they can be.
    pub const fn retry_later(&mut self, probe_set: ProbeSet, now: u64) {
        self.pending = Some(probe_set);
        self.stuck_at = Some(now);
    }

    /// Goes no higher than `lean` from now on, unless the level was set by hand.
    pub fn do_without_statement_probe(&mut self) {
        if let ProbeChoice::Governed(governor) = &mut self.choice
            && governor.ceiling() > ProbeSet::Lean
        {
            tracing::warn!("collecting at lean: {DEAD_PROBE}");
            governor.set_ceiling(ProbeSet::Lean);
        }
    }

    /// A new server may run another executable, so earlier hits no longer show that the probes fire.
    pub fn on_new_server(&mut self, probes: &Probes) {
        self.at_last_new_server = probes.stats();
    }

    /// The programs' counts as of the last step.
    pub const fn stats(&self) -> &Stats {
        &self.meter.stats
    }

    /// Leaves out a time of that many nanoseconds in which no probe was attached.
    pub const fn skip_by(&mut self, nanos: u64) {
        self.stepped_at += nanos;
        self.meter.settle();
    }

    /// Whether the nested probes have passed their budget since the last call.
    pub const fn take_nested_overspend(&mut self) -> bool {
        std::mem::replace(&mut self.has_nested_overspent, false)
    }

    /// Leaves out all that was used until `now`.
    pub const fn skip_to(&mut self, now: u64) {
        self.stepped_at = now;
        self.meter.settle();
    }

    /// Adds up the cost since the last step, and changes the probe set if need be. Returns whether the status
    /// may have changed. `own_cpu` is the CPU time of the agent and its connections.
    pub fn step(&mut self, probes: &mut Probes, now: u64, own_cpu: u64) -> bool {
        let current = probes.probe_set();
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.stepped_at, now)) as f64;
        let metered = self.meter.step(probes, now, elapsed, own_cpu, self.budget_cpus());
        self.probe_cost += metered.in_probes;
        self.has_nested_overspent |= !self.focused_nested.spend(metered.load.nested_cost, elapsed);
        let has_shed = self.weather_storm(&metered, probes, now);

        let is_dead = self.is_statement_probe_dead(now);
        if is_dead {
            self.do_without_statement_probe();
        }
        let was_blind = self.is_blind;
        self.is_blind = is_dead && current > ProbeSet::Lean && !self.choice.is_governed();
        if self.is_blind && !was_blind {
            tracing::warn!("{BLIND}: {DEAD_PROBE}");
        }

        if let Some(pending) = self.pending {
            return self.move_to(pending, probes, now);
        }
        let chosen = match &mut self.choice {
            ProbeChoice::Governed(governor) => {
                governor.set_floor(self.floor);
                governor.step(metered.load)
            }
            ProbeChoice::Fixed(probe_set) => self.floor.max(*probe_set),
        };
        if chosen != current {
            return self.move_to(chosen, probes, now);
        }
        self.stuck_at.take().is_some() || has_shed
    }

    /// Detaches the probes on errors while they cost too much at `sampled`. Returns whether that has changed.
    fn weather_storm(&mut self, metered: &MeteredLoad, probes: &mut Probes, now: u64) -> bool {
        let storm = self.storms.step(metered, now);
        let storm = if probes.probe_set() == ProbeSet::Sampled { storm } else { Storm::None };
        if storm == probes.storm() {
            return false;
        }
        if let Err(error) = probes.shed_for(storm) {
            tracing::warn!("errors go unseen until another try succeeds: {error}");
            self.retry_later(probes.probe_set(), now);
        }
        true
    }

    /// Whether statements have been ending for a while, and none has been seen to begin.
    fn is_statement_probe_dead(&mut self, now: u64) -> bool {
        let hits = |probe: Probe| {
            self.meter.stats.hits[probe as usize].saturating_sub(self.at_last_new_server.hits[probe as usize])
        };
        if hits(Probe::Activity) != 0 || hits(Probe::Complete) < DEAD_AFTER_STATEMENTS {
            self.unseen_since = None;
            return false;
        }
        now - *self.unseen_since.get_or_insert(now) > DEAD_AFTER_NANOS
    }

    /// Tries to change the probe set, unless that has just failed, and says whether it has tried.
    /// What makes an attachment fail, such as a shortage of descriptors, can pass.
    fn move_to(&mut self, probe_set: ProbeSet, probes: &mut Probes, now: u64) -> bool {
        if self.stuck_at.is_some_and(|at| now - at < RETRY_AFTER_NANOS) {
            return false;
        }
        if let Err(error) = self.change_probes(probe_set, probes) {
            if self.stuck_at.replace(now).is_none() {
                tracing::warn!("the collector level stays as it is until another try succeeds: {error}");
            }
        } else {
            self.stuck_at = None;
            self.level_changes += 1;
            let why = if self.pending.take().is_some() {
                "its probes are attached"
            } else {
                self.reason(probe_set)
            };
            tracing::info!("collecting at {}: {why}", level_of(probe_set).name());
        }
        true
    }

    /// What the probes have cost since the last call, in nanoseconds.
    pub fn take_probe_cost(&mut self, probes: &Probes) -> f64 {
        // Reading it is dear, and a hit is skipped only when two come at once.
        if self.probe_cost > BUSY_SPAN_COST && probes.probe_set() != ProbeSet::Sampled {
            self.skipped_hits = probes.skipped_hits().max(self.skipped_hits);
        }
        std::mem::take(&mut self.probe_cost)
    }

    fn reason(&self, probe_set: ProbeSet) -> &'static str {
        match &self.choice {
            ProbeChoice::Governed(governor)
                if probe_set == ProbeSet::Lean && governor.ceiling() == probe_set =>
            {
                DEAD_PROBE
            }
            ProbeChoice::Governed(_) => reason_for(probe_set),
            ProbeChoice::Fixed(fixed) if *fixed < probe_set => GREENPLUM_NEEDS_LEAN,
            ProbeChoice::Fixed(_) => SET_BY_HAND,
        }
    }

    /// Why the governor does no more about an overhead that passes the budget. `None` if the user has chosen.
    pub fn why_over_budget(&self, probes: &Probes) -> Option<&'static str> {
        match probes.probe_set() {
            _ if !self.choice.is_governed() => None,
            ProbeSet::Lean if self.floor == ProbeSet::Lean => Some("and Greenplum is never sampled"),
            _ => Some("through a burst, or work that no level lessens"),
        }
    }

    pub fn status(&self, probes: &Probes) -> CollectorStatus {
        let probe_set = probes.probe_set();
        let stats = self.meter.stats;
        let is_stuck = self.stuck_at.is_some() && self.choice.is_governed();
        let mut reason = String::from(if is_stuck { PROBES_ARE_STUCK } else { self.reason(probe_set) });
        if self.is_blind {
            reason = format!("{reason}; {BLIND}: {DEAD_PROBE}");
        }
        if probes.misses_errors() {
            reason = format!("{reason}; {ERROR_STORM}");
        }
        CollectorStatus {
            level: level_of(probe_set),
            nested: probe_set == ProbeSet::Nested,
            reason,
            level_changes: self.level_changes,
            budget: self.budget,
            dropped: stats.dropped + self.skipped_hits,
            skipped_hits: self.skipped_hits,
            untracked: stats.untracked,
            probes: probes.status(&stats),
            ..CollectorStatus::default()
        }
    }
}

/// The level that a probe set gives.
pub const fn level_of(probe_set: ProbeSet) -> Level {
    match probe_set {
        ProbeSet::Sampled => Level::Sampled,
        ProbeSet::Lean => Level::Lean,
        ProbeSet::Statements | ProbeSet::Nested => Level::Detail,
    }
}
