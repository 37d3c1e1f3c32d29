//! Finds the sessions that meet a rule now.
//!
//! `subject` is one session that rules may touch, with its figures. `statement` has those of the running statement, and
//! `blockers` says who is in whose way. `scopes` has the rules that can apply to each owner. Every figure is as it was last
//! read, and none is worked out from the clock.

mod baselines;
mod blockers;
mod scopes;
mod statement;
mod subject;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

pub use baselines::{Baselines, SavedBaseline};
pub use blockers::Blockers;
use scopes::Scopes;
use smallvec::SmallVec;
pub use statement::{MIN_SKEWED_CPU_NANOS, bound_of};
use subject::Subject;
use yagpcc_model::{Bound, ExpectedActivity, RuleHit, Timestamp};
use yagpcc_store::Store;

use crate::{
    definition::{Measure, Rule, Selection},
    ledger::{Ledger, MarkKey},
};

/// A figure that was read longer ago than this is stale.
const MAX_AGE: Duration = Duration::from_secs(4);

/// One survey returns this many matches at most, of the rules that only report and again of the others. The rest are
/// found by the next.
const MAX_MATCHES: usize = 100;

/// One figure of a session.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    /// It is 0, which meets no condition, if the figure is missing or stale.
    pub value: u64,
    pub bound: Bound,
    /// What the figure has probably become since it was read. It only decides whether to ask for a new reading.
    pub projected: u64,
}

/// The rules in force, in the form that is quickest to test.
#[derive(Default)]
pub struct RuleSet {
    pub rules: Vec<LoadedRule>,
    /// Each figure that some rule needs.
    measures: Vec<Measure>,
    scopes: Scopes,
}

pub struct LoadedRule {
    pub rule: Arc<Rule>,
    identity: u64,
    is_about_statements: bool,
    /// Each condition's place in [`RuleSet::measures`], with its threshold.
    thresholds: SmallVec<[(usize, u64); 2]>,
}

impl RuleSet {
    pub fn new(rules: Vec<Rule>) -> Self {
        let mut set = Self::default();
        for rule in rules {
            let thresholds =
                rule.conditions.iter().map(|it| (set.place_of(it.measure), it.threshold)).collect();
            let is_about_statements = rule.is_about_statements();
            set.rules.push(LoadedRule {
                identity: rule.identity(),
                is_about_statements,
                thresholds,
                rule: Arc::new(rule),
            });
        }
        set
    }

    fn place_of(&mut self, measure: Measure) -> usize {
        self.measures.iter().position(|&known| known == measure).unwrap_or_else(|| {
            self.measures.push(measure);
            self.measures.len() - 1
        })
    }
}

/// A session that meets a rule which has yet to act on it.
pub struct Match {
    pub rule: Arc<Rule>,
    pub mark: MarkKey,
    /// The hit, without its time and its outcome.
    pub hit: RuleHit,
    pub expected: ExpectedActivity,
}

/// The readings that would probably meet a rule if they were taken now.
#[derive(Debug, Default)]
pub struct WantedReadings {
    pub statements: bool,
    /// The postmasters whose sessions and locks should be polled.
    pub polls: BTreeSet<i32>,
}

#[derive(Default)]
pub struct Survey {
    /// The matches of the rules that do something to a session.
    pub acting: Vec<Match>,
    /// Those of dry runs, and of rules that notify.
    pub reporting: Vec<Match>,
    pub wanted: WantedReadings,
}

/// What surveys remember from one to the next.
#[derive(Default)]
pub struct Surveyor {
    blockers: Blockers,
    pub baselines: Baselines,
}

impl Surveyor {
    pub fn survey(
        &mut self,
        rules: &mut RuleSet,
        store: &Store,
        ledger: &mut Ledger,
        now: Timestamp,
    ) -> Survey {
        let mut survey = Survey::default();
        if rules.measures.iter().any(|measure| measure.is_of_blocker()) {
            self.blockers.update(store, now);
        } else {
            self.blockers = Blockers::default();
        }
        let has_session_rules = rules.rules.iter().any(|loaded| !loaded.is_about_statements);
        let mut readings = vec![Reading::default(); rules.measures.len()];
        for session in store.sessions().filter(|session| has_session_rules || !session.stack.is_empty()) {
            let Some(subject) = Subject::new(session, store, &self.blockers, now) else { continue };
            let scope = rules.scopes.of(&subject.owner_labels(), &rules.rules);
            for &place in &scope.measures {
                readings[place] = subject.read(rules.measures[place], &mut self.baselines);
            }
            survey.test(&subject, &readings, scope.rules.iter().map(|&place| &rules.rules[place]), ledger);
        }
        survey
    }
}

impl Survey {
    /// Tests some rules on one session. The figures that they need are in the order of the set's measures.
    fn test<'a>(
        &mut self,
        subject: &Subject,
        readings: &[Reading],
        rules: impl Iterator<Item = &'a LoadedRule>,
        ledger: &mut Ledger,
    ) {
        let is_running = subject.running.is_some();
        let mut labels = None;
        for loaded in rules {
            let is_near = (is_running || !loaded.is_about_statements)
                && loaded.thresholds.iter().all(|&(place, threshold)| readings[place].projected >= threshold);
            if !is_near {
                continue;
            }
            match loaded.rule.selects(labels.get_or_insert_with(|| subject.labels())) {
                Selection::Yes => self.consider(subject, readings, loaded, ledger),
                Selection::Unknown => subject.want_labels(&mut self.wanted),
                Selection::No => {}
            }
        }
    }

    /// Looks closely at a rule that applies to a session, and whose conditions hold or are about to.
    fn consider(
        &mut self,
        subject: &Subject,
        readings: &[Reading],
        loaded: &LoadedRule,
        ledger: &mut Ledger,
    ) {
        let rule = &loaded.rule;
        let Some(episode) = subject.episode(rule) else { return };
        let mark = MarkKey { rule: loaded.identity, session: subject.session.key, episode };
        let conditions =
            || rule.conditions.iter().zip(loaded.thresholds.iter().map(|&(place, _)| readings[place]));
        let is_met = conditions().all(|(condition, reading)| reading.value >= condition.threshold);
        let is_proven = conditions().all(|(_, reading)| reading.bound != Bound::AtMost);
        if is_met {
            ledger.note_met(&mark, subject.now);
        }
        if !ledger.is_due(&mark, is_proven, subject.now) {
            return;
        }
        if !is_met {
            for (condition, _) in
                conditions().filter(|(condition, reading)| reading.value < condition.threshold)
            {
                subject.want(condition.measure, &mut self.wanted);
            }
            return;
        }
        let is_reporting = rule.dry_run || rule.action == crate::Action::Notify;
        let matches = if is_reporting { &mut self.reporting } else { &mut self.acting };
        if matches.len() < MAX_MATCHES
            && let Some(expected) = subject.expected(rule)
        {
            let figures =
                conditions().map(|(condition, reading)| condition.figure(reading.value, reading.bound));
            matches.push(Match {
                rule: Arc::clone(rule),
                mark,
                hit: subject.hit(rule, figures.collect()),
                expected,
            });
        }
    }
}
