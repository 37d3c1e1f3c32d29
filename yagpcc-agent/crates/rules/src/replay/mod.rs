//! Works out from history what rules would have done.
//!
//! History has statements' final figures, and waits and transactions of a second or more. `search` finds those that may have
//! met a rule. One of which history lacks a figure or a label is reported as possible, and is not counted as a hit.

mod blocker;
mod case;
mod search;

use std::{cmp::Reverse, ops::Range};

use case::Case;
use yagpcc_history::{HistoryError, Reader};
use yagpcc_model::{HitOutcome, RuleHit, Timestamp};

use crate::{
    definition::{Rule, Selection},
    handle::HitCounts,
    limit::ActionLimit,
};

/// What one rule would have done.
#[derive(Default)]
pub struct ReplayedRule {
    pub rule: Rule,
    pub hits: HitCounts,
    pub possible: u64,
    /// Whether history has more cases than were looked at.
    pub is_cut: bool,
}

pub struct ReplayedHit {
    pub hit: RuleHit,
    /// Whether history proves it. If not, its `reason` says what that lacks.
    pub is_certain: bool,
    /// Its rule's place in [`Replay::rules`].
    pub rule: usize,
}

#[derive(Default)]
pub struct Replay {
    pub rules: Vec<ReplayedRule>,
    /// The newest first.
    pub hits: Vec<ReplayedHit>,
}

/// Returns the hit that a case would have been, and whether that is certain. `None` if it certainly was none.
fn judge(rule: &Rule, case: &Case) -> Option<(RuleHit, bool)> {
    let mut lacking = Vec::new();
    match rule.selects(&case.labels()) {
        Selection::No => return None,
        Selection::Unknown => lacking.push("a label"),
        Selection::Yes => {}
    }
    let mut figures = Vec::new();
    for condition in &rule.conditions {
        let Some(figure) = case.figure(condition.measure) else {
            lacking.push(&condition.name);
            continue;
        };
        if figure.reading.value < condition.threshold {
            return None;
        }
        if !figure.is_as_live {
            lacking.push(&condition.name);
        }
        figures.push(condition.figure(figure.reading.value, figure.reading.bound));
    }
    let mut hit =
        RuleHit { rule: rule.name.clone(), action: rule.action.to_string(), figures, ..case.hit(rule) };
    if !lacking.is_empty() {
        hit.reason = format!("history does not have {} as the rule would have seen it", lacking.join(" or "));
    }
    Some((hit, lacking.is_empty()))
}

/// Tries rules on a period, as if none were a dry run.
pub fn replay(
    reader: &mut Reader,
    rules: Vec<Rule>,
    max_actions_per_minute: u32,
    period: &Range<Timestamp>,
) -> Result<Replay, HistoryError> {
    let mut replay = Replay::default();
    let max_cases = search::MAX_CASES / rules.len().max(1);
    for (place, rule) in rules.into_iter().enumerate() {
        let mut on_case = |case: Case| {
            let judged = judge(&rule, &case).filter(|(hit, _)| hit.time < period.end);
            replay.hits.extend(judged.map(|(hit, is_certain)| ReplayedHit { hit, is_certain, rule: place }));
        };
        let is_cut = search::find(reader, &rule, period, max_cases, &mut on_case)?;
        replay.rules.push(ReplayedRule { rule, is_cut, ..ReplayedRule::default() });
    }
    replay.hits.sort_by_key(|replayed| Reverse(replayed.hit.time));

    let mut limit = ActionLimit::default();
    for ReplayedHit { hit, is_certain, rule } in replay.hits.iter_mut().rev() {
        let replayed = &mut replay.rules[*rule];
        if !*is_certain {
            replayed.possible += 1;
            continue;
        }
        let would_act = replayed.rule.action.is_destructive() && hit.outcome == HitOutcome::Done;
        if would_act && !limit.try_take(max_actions_per_minute, hit.time) {
            hit.outcome = HitOutcome::Limited;
            hit.reason = ActionLimit::reason(max_actions_per_minute);
        }
        replayed.hits[hit.outcome as usize] += 1;
    }
    Ok(replay)
}
