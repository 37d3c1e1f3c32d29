//! Estimates what the probes cost, lets the governor act on that, and says what was spent.

use nix::time::ClockId;
use yagpcc_common::{Probe, ProbeSet, Stats};
use yagpcc_model::{CollectorStatus, Level};
use yagpcc_tracker::output::nanos;

use super::{
    governor::{Governor, Load},
    hooks::{Group, HOOKS, Hook},
    probes::Probes,
};
use crate::SET_BY_HAND;

/// Typical nanoseconds per hit, the program included; docs/performance.md has the measurements.
const UPROBE_COST: f64 = 4_000.0;
const SINGLE_STEPPED_UPROBE_COST: f64 = 9_000.0;
const TRACEPOINT_COST: f64 = 300.0;
/// On top of that, for a socket hook that writes a record.
const ROUND_TRIP_COST: f64 = 2_200.0;

/// The first span, which holds the start-up, would otherwise be only moments long.
const SHORTEST_SPAN_NANOS: u64 = 1_000_000_000;

/// More than the agent's own polls cost in a span.
const BUSY_SPAN_COST: f64 = 50_000.0;

/// Statements that have ended without a hit at their start, and for how long, before that probe counts as dead.
const DEAD_AFTER: (u64, u64) = (10, 3_000_000_000);
const DEAD_PROBE: &str = "the probe on pgstat_report_activity never fires; the compiler may have inlined it";
const BLIND: &str = "statements are being missed, and --collector lean would see them";
const TIER_IS_STUCK: &str =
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

/// Figures that add up between two reports.
#[derive(Default)]
struct Spent {
    since: u64,
    own_cpu_at_start: u64,
    probe_cost: f64,
}

pub struct Control {
    /// `None` if the user fixed the level.
    governor: Option<Governor>,
    budget: f64,
    cpus: f64,
    last: (u64, Stats),
    spent: Spent,
    level_changes: u64,
    overhead: f64,
    skipped_hits: u64,
    floor_is_too_dear: bool,
    /// As of the newest server's arrival.
    doubted: Stats,
    /// Since when statements have been ending that no probe saw begin.
    unseen_since: Option<u64>,
    /// A level that was set by hand needs a probe that never fires.
    is_blind: bool,
    /// When the governor's choice last failed to attach, unless that is over.
    stuck_at: Option<u64>,
    /// A tier that is owed whatever the load, and has failed to attach.
    pending_tier: Option<ProbeSet>,
    /// Why there is no governor.
    fixed_because: &'static str,
    warning: std::sync::Once,
}

fn unit_cost(hook: &Hook, probes: &Probes) -> f64 {
    if !hook.is_uprobe() {
        TRACEPOINT_COST
    } else if probes.is_single_stepped(hook.probe) {
        SINGLE_STEPPED_UPROBE_COST
    } else {
        UPROBE_COST
    }
}

const fn describe(tier: ProbeSet) -> &'static str {
    match tier {
        ProbeSet::Nested => "every probe fits the overhead budget",
        ProbeSet::Statements => "following nested statements would pass the overhead budget",
        ProbeSet::Lean => "uprobes on every statement would pass the overhead budget",
    }
}

impl Control {
    pub fn new(governed: bool, budget: f64, now: u64) -> Self {
        // The host's, even if the agent itself is confined to fewer.
        let cpus = aya::util::online_cpus().map_or(1, |cpus| cpus.len()) as f64;
        Self {
            governor: governed.then(|| Governor::new(budget, cpus)),
            budget,
            cpus,
            last: (now, Stats::default()),
            spent: Spent {
                since: now,
                own_cpu_at_start: nanos(ClockId::CLOCK_PROCESS_CPUTIME_ID),
                probe_cost: 0.0,
            },
            level_changes: 0,
            overhead: 0.0,
            skipped_hits: 0,
            floor_is_too_dear: false,
            doubted: Stats::default(),
            unseen_since: None,
            is_blind: false,
            stuck_at: None,
            pending_tier: None,
            fixed_because: SET_BY_HAND,
            warning: std::sync::Once::new(),
        }
    }

    /// With no `tier`, a governor starts from the top.
    pub fn configure(&mut self, tier: Option<ProbeSet>, budget: f64, probes: &mut Probes) {
        (self.governor, self.budget) = (tier.is_none().then(|| Governor::new(budget, self.cpus)), budget);
        (self.fixed_because, self.stuck_at) = (SET_BY_HAND, None);
        self.pending_tier = None;
        let tier = tier.unwrap_or(ProbeSet::Nested);
        if tier != probes.mode().probe_set() {
            match probes.set_tier(tier) {
                Ok(()) => self.level_changes += 1,
                Err(error) => {
                    tracing::warn!("the collector level stays as it is until another try succeeds: {error}");
                    self.retry_tier(tier, self.last.0);
                }
            }
        }
    }

    /// Has that tier's probes attached as soon as they can be.
    pub const fn retry_tier(&mut self, tier: ProbeSet, now: u64) {
        self.pending_tier = Some(tier);
        self.stuck_at = Some(now);
    }

    /// Moves to `lean` for good, unless the level was set by hand.
    pub fn do_without_statement_probe(&mut self, probes: &mut Probes) {
        if self.governor.is_some() {
            tracing::warn!("collecting at lean: {DEAD_PROBE}");
            self.configure(Some(ProbeSet::Lean), self.budget, probes);
            self.fixed_because = DEAD_PROBE;
        }
    }

    /// A new server may run another executable, so earlier hits no longer show that the probes fire.
    pub fn doubt(&mut self, probes: &Probes) {
        self.doubted = probes.stats();
    }

    /// As of the last step.
    pub const fn stats(&self) -> &Stats {
        &self.last.1
    }

    /// True if the status may have changed.
    pub fn step(&mut self, probes: &mut Probes, now: u64) -> bool {
        let stats = probes.stats();
        let (then, before) = std::mem::replace(&mut self.last, (now, stats));
        let round_trips = stats.round_trips.saturating_sub(before.round_trips) as f64;
        let mut load = Load { elapsed: now.saturating_sub(then) as f64, ..Load::default() };
        for hook in HOOKS.iter().filter(|hook| probes.applies(hook)) {
            let (index, unit) = (hook.probe as usize, unit_cost(hook, probes));
            let cost = stats.hits[index].saturating_sub(before.hits[index]) as f64 * unit;
            load.cost += cost;
            if hook.group == Group::Detail(ProbeSet::Nested) {
                load.nested_cost += cost;
            }
            load.detail_cost += round_trips
                * unit
                * PER_STATEMENT.iter().filter(|&&probe| probe == hook.probe).count() as f64;
        }
        let current = probes.mode().probe_set();
        if current == ProbeSet::Lean {
            load.cost += round_trips * ROUND_TRIP_COST;
        }
        self.spent.probe_cost += load.cost;

        let hits =
            |probe: Probe| stats.hits[probe as usize].saturating_sub(self.doubted.hits[probe as usize]);
        let are_unseen = hits(Probe::Activity) == 0 && hits(Probe::Complete) >= DEAD_AFTER.0;
        self.unseen_since = self.unseen_since.or(Some(now)).filter(|_| are_unseen);
        let is_dead = self.unseen_since.is_some_and(|since| now - since > DEAD_AFTER.1);
        if is_dead && self.governor.is_some() {
            self.do_without_statement_probe(probes);
            return true;
        }
        let was_blind = std::mem::replace(&mut self.is_blind, is_dead && current != ProbeSet::Lean);
        if self.is_blind && !was_blind {
            tracing::warn!("{BLIND}: {DEAD_PROBE}");
        }

        if let Some(tier) = self.pending_tier {
            return self.move_to(tier, probes, now);
        }
        match self.governor.as_mut().map(|governor| governor.step(load)) {
            Some(tier) if tier != current => self.move_to(tier, probes, now),
            _ => self.stuck_at.take().is_some(),
        }
    }

    /// What makes an attachment fail, such as a shortage of descriptors, can pass.
    fn move_to(&mut self, tier: ProbeSet, probes: &mut Probes, now: u64) -> bool {
        if self.stuck_at.is_some_and(|at| now - at < RETRY_AFTER_NANOS) {
            return false;
        }
        if let Err(error) = probes.set_tier(tier) {
            if self.stuck_at.replace(now).is_none() {
                tracing::warn!("the collector level stays as it is until another try succeeds: {error}");
            }
        } else {
            self.stuck_at = None;
            self.level_changes += 1;
            let why =
                if self.pending_tier.take().is_some() { "its probes are attached" } else { describe(tier) };
            tracing::info!("collecting at {}: {why}", level(tier).name());
        }
        true
    }

    /// Closes the span that the overhead is averaged over.
    pub fn close_span(&mut self, probes: &Probes, now: u64) {
        let own_cpu = nanos(ClockId::CLOCK_PROCESS_CPUTIME_ID);
        let spent = std::mem::replace(
            &mut self.spent,
            Spent { since: now, own_cpu_at_start: own_cpu, probe_cost: 0.0 },
        );
        let capacity = now.saturating_sub(spent.since).max(SHORTEST_SPAN_NANOS) as f64 * self.cpus;
        self.overhead = (spent.probe_cost + own_cpu.saturating_sub(spent.own_cpu_at_start) as f64) / capacity;
        self.floor_is_too_dear =
            probes.mode().probe_set() == ProbeSet::Lean && spent.probe_cost / capacity > self.budget;
        if self.floor_is_too_dear {
            self.warning.call_once(|| {
                tracing::warn!("even lean costs more than the overhead budget; raise --overhead-budget, or use --collector procfs");
            });
        }
        // Reading it is dear, and a hit is skipped only when two come at once.
        if spent.probe_cost > BUSY_SPAN_COST {
            self.skipped_hits = probes.skipped_hits().max(self.skipped_hits);
        }
    }

    pub fn status(&self, probes: &Probes) -> CollectorStatus {
        let (tier, stats) = (probes.mode().probe_set(), *self.stats());
        let mut reason = String::from(match self.governor {
            Some(_) if self.stuck_at.is_some() => TIER_IS_STUCK,
            Some(_) => describe(tier),
            None => self.fixed_because,
        });
        if self.is_blind {
            reason = format!("{reason}; {BLIND}: {DEAD_PROBE}");
        }
        if self.floor_is_too_dear {
            reason.push_str("; even lean passes the budget, and nothing cheaper is exact");
        }
        CollectorStatus {
            level: level(tier),
            nested: tier == ProbeSet::Nested,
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

pub const fn level(tier: ProbeSet) -> Level {
    if matches!(tier, ProbeSet::Lean) { Level::Lean } else { Level::Detail }
}
