//! The handle through which the rest of the agent loads, drives and asks the rules.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use yagpcc_model::{AgentIdentity, HitOutcome, RuleHit, Timestamp};
use yagpcc_present::{rules as words, text::one_line};
use yagpcc_store::SharedStore;

use crate::{
    definition::{Rule, RuleSettings},
    engine::{Decision, Engine, Order, Refusal},
    ledger::Ledger,
    limit::ActionLimit,
    state_file::{FILE_NAME, SavedState},
    survey::{Baselines, RuleSet, Surveyor, WantedReadings},
    warnings::warnings,
    webhook::{Notification, Webhook, WebhookCounts},
};

const MAX_RECENT_HITS: usize = 1000;
const SWEEP_EVERY: Duration = Duration::from_secs(10);
/// A rule's conditions have ceased to hold once no survey has found them met for this long.
const CEASED_AFTER: Duration = Duration::from_millis(1600);

/// How many hits have had each outcome, in the order of [`HitOutcome::ALL`].
pub type HitCounts = [u64; HitOutcome::ALL.len()];

/// What the rules need to know of the agent that they run in.
pub struct RulesSurroundings {
    pub identity: AgentIdentity,
    /// The console's address, if there is a console.
    pub console_url: Option<String>,
    pub redacts_constants: bool,
    /// Stores a hit.
    pub keep_hit: Box<dyn Fn(&RuleHit) + Send + Sync>,
}

/// What one look at the sessions asks of its caller.
#[derive(Default)]
pub struct Review {
    pub orders: Vec<Order>,
    pub wanted: WantedReadings,
}

pub struct RulesStatus {
    /// The rules in force, each with its hits since the agent started.
    pub rules: Vec<(Arc<Rule>, HitCounts)>,
    pub loaded_at: Timestamp,
    pub reload_errors: Vec<String>,
    pub max_actions_per_minute: u32,
    pub is_limited: bool,
    /// `None` if there is no webhook.
    pub webhook: Option<WebhookCounts>,
}

#[derive(Default)]
struct State {
    rules: RuleSet,
    max_actions_per_minute: u32,
    console_url: Option<String>,
    loaded_at: Timestamp,
    reload_errors: Vec<String>,
    surveyor: Surveyor,
    engine: Engine,
    swept_at: Option<Instant>,
    /// The last hits, the oldest first.
    recent: VecDeque<RuleHit>,
    /// How many hits each rule in force has had, by the rule's name.
    counts: BTreeMap<String, HitCounts>,
    is_unsaved: bool,
    /// The warnings about the rules in force that have been logged.
    logged_warnings: BTreeSet<String>,
}

pub struct Rules {
    state: Mutex<State>,
    webhook: Webhook,
    surroundings: RulesSurroundings,
    path: PathBuf,
    /// Held while the file is written. It has whether the last write failed.
    saving: Mutex<bool>,
}

impl Rules {
    /// Loads the rules, with what the last agent has left in the state directory.
    pub fn open(settings: RuleSettings, state_directory: &Path, surroundings: RulesSurroundings) -> Self {
        let path = state_directory.join(FILE_NAME);
        let saved = SavedState::read(&path);
        let now = Timestamp::now();
        let limit = ActionLimit { times: saved.action_times.into_iter().map(Timestamp).collect() };
        let mut state =
            State { engine: Engine::restored(Ledger::restore(saved.marks, now), limit), ..State::default() };
        state.surveyor.baselines = Baselines::restore(saved.baselines, now);
        let webhook = Webhook::new(saved.notifications);
        let rules = Self { state: Mutex::new(state), webhook, surroundings, path, saving: Mutex::new(false) };
        rules.load(settings);
        rules
    }

    /// Puts these rules in force in place of the last ones.
    pub fn load(&self, mut settings: RuleSettings) {
        self.adapt(&mut settings.rules);
        let mut state = self.state.lock();
        state.counts.retain(|name, _| settings.rules.iter().any(|rule| rule.name == *name));
        state.rules = RuleSet::new(settings.rules);
        state.max_actions_per_minute = settings.max_actions_per_minute;
        state.console_url = settings.console_url.or_else(|| self.surroundings.console_url.clone());
        state.loaded_at = Timestamp::now();
        state.reload_errors.clear();
        state.logged_warnings.clear();
        state.swept_at = None;
        self.webhook.set_url(settings.webhook);
    }

    /// Makes rules allow for what this agent does not keep of statements.
    pub fn adapt(&self, rules: &mut [Rule]) {
        for rule in rules.iter_mut().filter(|_| self.surroundings.redacts_constants) {
            rule.matching.expect_redaction();
            rule.except.expect_redaction();
        }
    }

    /// Notes why a reload has been refused.
    pub fn refuse_reload(&self, errors: Vec<String>) {
        self.state.lock().reload_errors = errors;
    }

    /// Tests every rule on every session. It records the hits that need no action, and returns the actions.
    pub fn review(&self, store: &SharedStore, now: Timestamp) -> Review {
        let mut review = Review::default();
        let mut hits = Vec::new();
        let mut new_warnings = Vec::new();
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if state.rules.rules.is_empty() {
            return review;
        }
        let store = store.read();
        let survey = state.surveyor.survey(&mut state.rules, &store, &mut state.engine.ledger, now);
        if state.swept_at.is_none_or(|swept_at| swept_at.elapsed() >= SWEEP_EVERY) {
            state.swept_at = Some(Instant::now());
            state.engine.ledger.sweep(&store);
            state.surveyor.baselines.drop_unused(now);
            state.is_unsaved |= state.surveyor.baselines.has_older_than(SWEEP_EVERY, now);
            new_warnings = warnings(state.rules.rules.iter().map(|loaded| &*loaded.rule), &store);
            new_warnings.retain(|warning| state.logged_warnings.insert(warning.clone()));
        }
        drop(store);

        review.wanted = survey.wanted;
        for found in survey.reporting.into_iter().chain(survey.acting) {
            match state.engine.decide(found, state.max_actions_per_minute, now) {
                Decision::Hit(hit) => hits.push(hit),
                Decision::Order(order) => review.orders.push(order),
                Decision::Postponed => {}
            }
        }
        drop(guard);
        for hit in hits {
            self.record(hit);
        }
        for warning in new_warnings {
            tracing::warn!("{}", one_line(&warning));
        }
        review
    }

    /// Takes the result of an order. For a profile that is whether it has started, and [`Self::end_profile`] follows if so.
    pub fn settle(&self, order: &Order, result: Result<(), Refusal>) {
        let hit = self.state.lock().engine.settle(order, result, Timestamp::now());
        if let Some(hit) = hit {
            self.record(hit);
        }
    }

    /// Whether the conditions that led to an order still hold.
    pub fn still_holds(&self, order: &Order) -> bool {
        let last_met = self.state.lock().engine.ledger.last_met(&order.mark);
        last_met.is_some_and(|last_met| Timestamp::now().since(last_met) < CEASED_AFTER)
    }

    pub fn end_profile(&self, order: &Order) {
        let mut state = self.state.lock();
        state.engine.end_profile(order, Timestamp::now());
        state.is_unsaved = true;
    }

    /// Gives a hit its time, and then counts, stores, sends and logs it.
    fn record(&self, mut hit: RuleHit) {
        let mut state = self.state.lock();
        // History keeps microseconds, and tells hits apart by them.
        let after_last = state.recent.back().map_or(Timestamp(0), |last| last.time.plus_nanos(1000));
        hit.time = Timestamp(Timestamp::now().0 / 1000 * 1000).max(after_last);
        if state.recent.len() == MAX_RECENT_HITS {
            state.recent.pop_front();
        }
        state.recent.push_back(hit.clone());
        state.counts.entry(hit.rule.clone()).or_default()[hit.outcome as usize] += 1;
        state.is_unsaved = true;
        self.webhook
            .send(|| Notification::of(&hit, &self.surroundings.identity, state.console_url.as_deref()));
        drop(state);
        (self.surroundings.keep_hit)(&hit);
        log(&hit);
    }

    pub fn status(&self) -> RulesStatus {
        let state = self.state.lock();
        let counted = state.rules.rules.iter().map(|loaded| {
            (Arc::clone(&loaded.rule), state.counts.get(&loaded.rule.name).copied().unwrap_or_default())
        });
        RulesStatus {
            rules: counted.collect(),
            loaded_at: state.loaded_at,
            reload_errors: state.reload_errors.clone(),
            max_actions_per_minute: state.max_actions_per_minute,
            is_limited: state.engine.limit.is_reached(state.max_actions_per_minute, Timestamp::now()),
            webhook: self.webhook.counts(),
        }
    }

    /// All the hits from some time on, the oldest first. History has those before, and may lack the newest of these.
    pub fn recent_hits(&self) -> Vec<RuleHit> {
        self.state.lock().recent.iter().cloned().collect()
    }

    /// Whether something has happened since the last [`Self::save`] that the next agent should know.
    pub fn is_unsaved(&self) -> bool {
        self.state.lock().is_unsaved || self.webhook.has_changed()
    }

    /// Writes the state directory's file. It waits for the disk, and no rule waits for it.
    pub fn save(&self) {
        let mut has_failed = self.saving.lock();
        let saved = {
            let mut state = self.state.lock();
            state.is_unsaved = false;
            SavedState {
                marks: state.engine.ledger.save(),
                action_times: state.engine.limit.times.iter().map(|time| time.0).collect(),
                baselines: state.surveyor.baselines.save(),
                notifications: self.webhook.save(),
            }
        };
        let written = saved.write(&self.path);
        if let Err(error) = &written
            && !*has_failed
        {
            tracing::warn!(
                "cannot write {}, so after a restart a rule may hit a second time: {error}",
                self.path.display()
            );
        }
        *has_failed = written.is_err();
    }

    /// Gives the webhook a moment for what waits, and leaves the rest to the next agent.
    pub fn close(&self) {
        self.webhook.close();
        let has_rules = !self.state.lock().rules.rules.is_empty();
        if has_rules || self.is_unsaved() {
            self.save();
        }
    }
}

/// Logs a hit at every level, as a person's action is. The log is for more readers than may see SQL, and so has none.
fn log(hit: &RuleHit) {
    let shown = yagpcc_wire::rule_hit(hit);
    let line = format!(
        "rule {} {}; {} of {} in {}, pid {}; {}",
        hit.rule,
        words::deed(&shown),
        words::subject(&shown),
        hit.owner.user,
        hit.owner.database,
        hit.pid,
        words::figures_with_thresholds(&shown)
    );
    tracing::info!(target: "yagpcc::audit", "{}", one_line(line.trim_end_matches("; ")));
}
