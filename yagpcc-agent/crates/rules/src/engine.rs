//! Decides what each match leads to: a hit at once, or an order that somebody else carries out.

use std::sync::Arc;

use yagpcc_model::{Bound, ExpectedActivity, HitOutcome, RuleHit, Timestamp};

use crate::{
    definition::{Action, Rule},
    ledger::{Ledger, MarkKey, Progress},
    limit::ActionLimit,
    survey::Match,
};

/// Rules take this many profiles at once. The master runs four, and people need the rest.
const MAX_PROFILES: usize = 2;

const UPPER_ESTIMATE: &str =
    "a figure is only an upper estimate, as that of a string of several statements is";

/// An action that is to be carried out.
pub struct Order {
    pub rule: Arc<Rule>,
    /// The hit, without its time and its outcome. Its key names the statement, or else the session.
    pub hit: RuleHit,
    pub expected: ExpectedActivity,
    pub(crate) mark: MarkKey,
    ordered_at: Timestamp,
}

/// Why an order has not been carried out.
#[derive(Debug)]
pub enum Refusal {
    /// The session had ended or gone on to something else, so no hit is recorded.
    Gone,
    /// The server could not be asked, for this reason. It is worth asking again.
    Unavailable(String),
    /// It cannot be done, for this reason.
    Failed(String),
}

/// What a match has led to.
pub enum Decision {
    Hit(RuleHit),
    Order(Order),
    /// Nothing yet. The next survey finds the match again.
    Postponed,
}

#[derive(Default)]
pub struct Engine {
    pub ledger: Ledger,
    pub limit: ActionLimit,
    /// How many of the limit's actions have been ordered and not settled. Each may yet be given back.
    unsettled: usize,
    profiles: usize,
}

impl Engine {
    pub fn restored(ledger: Ledger, limit: ActionLimit) -> Self {
        Self { ledger, limit, ..Self::default() }
    }

    pub fn decide(&mut self, found: Match, max_actions_per_minute: u32, now: Timestamp) -> Decision {
        let Match { rule, mark, hit, expected } = found;
        let is_destructive = rule.action.is_destructive();
        let is_estimate = hit.figures.iter().any(|figure| figure.bound == Bound::AtMost);
        let (outcome, reason) = if is_destructive && is_estimate {
            (HitOutcome::Withheld, UPPER_ESTIMATE.into())
        } else if rule.dry_run {
            (HitOutcome::DryRun, String::new())
        } else if rule.action == Action::Notify {
            (HitOutcome::Done, String::new())
        } else if is_destructive && self.ledger.is_acting_on(mark.session) {
            // The first action may well settle the matter.
            return Decision::Postponed;
        } else if self.reserve(&rule.action, max_actions_per_minute, now) {
            self.ledger.set(&mark, if is_destructive { Progress::Acting } else { Progress::Profiling }, now);
            return Decision::Order(Order { rule, hit, expected, mark, ordered_at: now });
        } else if !is_destructive {
            (HitOutcome::Limited, format!("rules are taking {MAX_PROFILES} profiles already"))
        } else if self.limit.times.len() - self.unsettled.min(self.limit.times.len())
            < max_actions_per_minute as usize
        {
            return Decision::Postponed;
        } else {
            (HitOutcome::Limited, ActionLimit::reason(max_actions_per_minute))
        };
        let progress = if outcome == HitOutcome::Withheld { Progress::Withheld } else { Progress::Finished };
        self.ledger.set(&mark, progress, now);
        Decision::Hit(RuleHit { outcome, reason, ..hit })
    }

    /// Takes a place for one more action, if there is room.
    fn reserve(&mut self, action: &Action, max_actions_per_minute: u32, now: Timestamp) -> bool {
        if action.is_destructive() {
            let has_room = self.limit.try_take(max_actions_per_minute, now);
            self.unsettled += usize::from(has_room);
            return has_room;
        }
        let has_room = self.profiles < MAX_PROFILES;
        self.profiles += usize::from(has_room);
        has_room
    }

    /// Notes what has become of an order, and returns the hit if there is one to tell of.
    pub fn settle(&mut self, order: &Order, result: Result<(), Refusal>, now: Timestamp) -> Option<RuleHit> {
        let is_destructive = order.rule.action.is_destructive();
        self.unsettled -= usize::from(is_destructive);
        let Err(refusal) = result else {
            if is_destructive {
                self.ledger.set(&order.mark, Progress::Finished, now);
            }
            return Some(order.hit.clone());
        };
        if is_destructive {
            self.limit.give_back(order.ordered_at);
        } else {
            self.profiles -= 1;
        }
        let mark = self.ledger.set(&order.mark, Progress::Finished, now);
        let reason = match refusal {
            Refusal::Gone => {
                mark.retry_later(now);
                return None;
            }
            Refusal::Unavailable(reason) => {
                mark.retry_later(now);
                reason
            }
            Refusal::Failed(reason) => reason,
        };
        let is_news = !std::mem::replace(&mut mark.has_failed, true);
        is_news.then(|| RuleHit { outcome: HitOutcome::Failed, reason, ..order.hit.clone() })
    }

    /// Notes that a profile which had started is over.
    pub fn end_profile(&mut self, order: &Order, now: Timestamp) {
        self.profiles -= 1;
        self.ledger.set(&order.mark, Progress::Finished, now);
    }
}
