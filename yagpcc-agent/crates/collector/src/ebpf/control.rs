//! Estimates what the probes cost, lets the governor act on that, and says what was spent.

use nix::time::ClockId;
use yagpcc_common::{Probe, ProbeSet, Stats};
use yagpcc_model::{CollectorStatus, Level};

use super::{
    governor::{Governor, ProbeLoad},
    hooks::{HOOKS, Hook, HookGroup},
    probes::Probes,
};
use crate::clock::nanos;

/// The reason that is shown for a level which the user has chosen.
pub const SET_BY_HAND: &str = "set with --collector or `cluster set`";

/// Typical nanoseconds per hit, the program included; docs/performance.md has the measurements.
const UPROBE_COST: f64 = 4_000.0;
const SINGLE_STEPPED_UPROBE_COST: f64 = 9_000.0;
const TRACEPOINT_COST: f64 = 300.0;
/// The further cost of a socket hook that writes a record.
const ROUND_TRIP_COST: f64 = 2_200.0;

/// The overhead is averaged over this long at least. The first span, which holds the start-up, would
/// otherwise be only moments long.
const MIN_SPAN_NANOS: u64 = 1_000_000_000;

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

/// The hits of a plain statement at full detail.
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

/// The costs that add up between two reports of the overhead.
#[derive(Default)]
struct OverheadSpan {
    since: u64,
    own_cpu_at_start: u64,
    probe_cost: f64,
}

/// Who chooses the probe set.
enum ProbeChoice {
    Governed(Governor),
    /// It stays as it is, for this reason.
    Fixed(&'static str),
}

impl ProbeChoice {
    fn new(fixed_probe_set: Option<ProbeSet>, budget: f64, cpus: f64) -> Self {
        match fixed_probe_set {
            Some(_) => Self::Fixed(SET_BY_HAND),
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
    /// The programs' counts at the last step.
    stats: Stats,
    span: OverheadSpan,
    level_changes: u64,
    /// The fraction of the host's CPU that the last span cost.
    overhead: f64,
    skipped_hits: u64,
    lean_is_over_budget: bool,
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
    over_budget_warning: std::sync::Once,
}

/// The nanoseconds that one hit of a probe costs.
fn unit_cost(hook: &Hook, probes: &Probes) -> f64 {
    if !hook.is_uprobe() {
        TRACEPOINT_COST
    } else if probes.is_single_stepped(hook.probe) {
        SINGLE_STEPPED_UPROBE_COST
    } else {
        UPROBE_COST
    }
}

const fn reason_for(probe_set: ProbeSet) -> &'static str {
    match probe_set {
        ProbeSet::Nested => "every probe fits the overhead budget",
        ProbeSet::Statements => "following nested statements would pass the overhead budget",
        ProbeSet::Lean => "uprobes on every statement would pass the overhead budget",
    }
}

impl OverheadControl {
    pub fn new(fixed_probe_set: Option<ProbeSet>, budget: f64, now: u64) -> Self {
        // The host's, even if the agent itself is confined to fewer.
        let cpus = aya::util::online_cpus().map_or(1, |cpus| cpus.len()) as f64;
        Self {
            choice: ProbeChoice::new(fixed_probe_set, budget, cpus),
            budget,
            cpus,
            stepped_at: now,
            stats: Stats::default(),
            span: OverheadSpan {
                since: now,
                own_cpu_at_start: nanos(ClockId::CLOCK_PROCESS_CPUTIME_ID),
                probe_cost: 0.0,
            },
            level_changes: 0,
            overhead: 0.0,
            skipped_hits: 0,
            lean_is_over_budget: false,
            at_last_new_server: Stats::default(),
            unseen_since: None,
            is_blind: false,
            stuck_at: None,
            pending: None,
            over_budget_warning: std::sync::Once::new(),
        }
    }

    /// Fixes the probe set, or with `None` has a new governor start from the most detailed one.
    pub fn configure(&mut self, probe_set: Option<ProbeSet>, budget: f64, probes: &mut Probes) {
        self.choice = ProbeChoice::new(probe_set, budget, self.cpus);
        self.budget = budget;
        self.stuck_at = None;
        self.pending = None;
        let probe_set = probe_set.unwrap_or(ProbeSet::Nested);
        if probe_set != probes.probe_set() {
            match probes.change_to(probe_set) {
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

    /// Moves to `lean` for good, unless the level was set by hand.
    pub fn do_without_statement_probe(&mut self, probes: &mut Probes) {
        if self.choice.is_governed() {
            tracing::warn!("collecting at lean: {DEAD_PROBE}");
            self.configure(Some(ProbeSet::Lean), self.budget, probes);
            self.choice = ProbeChoice::Fixed(DEAD_PROBE);
        }
    }

    /// A new server may run another executable, so earlier hits no longer show that the probes fire.
    pub fn on_new_server(&mut self, probes: &Probes) {
        self.at_last_new_server = probes.stats();
    }

    /// The programs' counts as of the last step.
    pub const fn stats(&self) -> &Stats {
        &self.stats
    }

    /// Adds up the cost since the last step, and changes the probe set if need be. Returns whether the status
    /// may have changed.
    pub fn step(&mut self, probes: &mut Probes, now: u64) -> bool {
        let current = probes.probe_set();
        let load = self.measure_load(probes, now);
        self.span.probe_cost += load.cost;

        let is_dead = self.is_statement_probe_dead(now);
        if is_dead && self.choice.is_governed() {
            self.do_without_statement_probe(probes);
            return true;
        }
        let was_blind = self.is_blind;
        self.is_blind = is_dead && current != ProbeSet::Lean;
        if self.is_blind && !was_blind {
            tracing::warn!("{BLIND}: {DEAD_PROBE}");
        }

        if let Some(pending) = self.pending {
            return self.move_to(pending, probes, now);
        }
        if let ProbeChoice::Governed(governor) = &mut self.choice {
            let chosen = governor.step(load);
            if chosen != current {
                return self.move_to(chosen, probes, now);
            }
        }
        self.stuck_at.take().is_some()
    }

    /// Reads the programs' counts, and estimates what their hits have cost since the last step.
    fn measure_load(&mut self, probes: &Probes, now: u64) -> ProbeLoad {
        let before = std::mem::replace(&mut self.stats, probes.stats());
        let mut load =
            ProbeLoad { elapsed: now.saturating_sub(self.stepped_at) as f64, ..ProbeLoad::default() };
        self.stepped_at = now;
        let round_trips = self.stats.round_trips.saturating_sub(before.round_trips) as f64;
        for hook in HOOKS.iter().filter(|hook| probes.applies(hook)) {
            let index = hook.probe as usize;
            let unit = unit_cost(hook, probes);
            let cost = self.stats.hits[index].saturating_sub(before.hits[index]) as f64 * unit;
            load.cost += cost;
            if hook.group == HookGroup::Detail(ProbeSet::Nested) {
                load.nested_cost += cost;
            }
            let hits_per_statement = PER_STATEMENT.iter().filter(|&&probe| probe == hook.probe).count();
            load.detail_cost += round_trips * unit * hits_per_statement as f64;
        }
        if probes.probe_set() == ProbeSet::Lean {
            load.cost += round_trips * ROUND_TRIP_COST;
        }
        load
    }

    /// Whether statements have been ending for a while, and none has been seen to begin.
    fn is_statement_probe_dead(&mut self, now: u64) -> bool {
        let hits = |probe: Probe| {
            self.stats.hits[probe as usize].saturating_sub(self.at_last_new_server.hits[probe as usize])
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
        if let Err(error) = probes.change_to(probe_set) {
            if self.stuck_at.replace(now).is_none() {
                tracing::warn!("the collector level stays as it is until another try succeeds: {error}");
            }
        } else {
            self.stuck_at = None;
            self.level_changes += 1;
            let why =
                if self.pending.take().is_some() { "its probes are attached" } else { reason_for(probe_set) };
            tracing::info!("collecting at {}: {why}", level_of(probe_set).name());
        }
        true
    }

    /// Closes the span that the overhead is averaged over.
    pub fn close_span(&mut self, probes: &Probes, now: u64) {
        let own_cpu = nanos(ClockId::CLOCK_PROCESS_CPUTIME_ID);
        let span = std::mem::replace(
            &mut self.span,
            OverheadSpan { since: now, own_cpu_at_start: own_cpu, probe_cost: 0.0 },
        );
        let capacity = now.saturating_sub(span.since).max(MIN_SPAN_NANOS) as f64 * self.cpus;
        self.overhead = (span.probe_cost + own_cpu.saturating_sub(span.own_cpu_at_start) as f64) / capacity;
        self.lean_is_over_budget =
            probes.probe_set() == ProbeSet::Lean && span.probe_cost / capacity > self.budget;
        if self.lean_is_over_budget {
            self.over_budget_warning.call_once(|| {
                tracing::warn!("even lean costs more than the overhead budget; raise --overhead-budget, or use --collector procfs");
            });
        }
        // Reading it is dear, and a hit is skipped only when two come at once.
        if span.probe_cost > BUSY_SPAN_COST {
            self.skipped_hits = probes.skipped_hits().max(self.skipped_hits);
        }
    }

    pub fn status(&self, probes: &Probes) -> CollectorStatus {
        let probe_set = probes.probe_set();
        let stats = self.stats;
        let mut reason = String::from(match self.choice {
            ProbeChoice::Governed(_) if self.stuck_at.is_some() => PROBES_ARE_STUCK,
            ProbeChoice::Governed(_) => reason_for(probe_set),
            ProbeChoice::Fixed(reason) => reason,
        });
        if self.is_blind {
            reason = format!("{reason}; {BLIND}: {DEAD_PROBE}");
        }
        if self.lean_is_over_budget {
            reason.push_str("; even lean passes the budget, and nothing cheaper is exact");
        }
        CollectorStatus {
            level: level_of(probe_set),
            nested: probe_set == ProbeSet::Nested,
            reason,
            level_changes: self.level_changes,
            budget: self.budget,
            overhead: self.overhead,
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
    if matches!(probe_set, ProbeSet::Lean) { Level::Lean } else { Level::Detail }
}
