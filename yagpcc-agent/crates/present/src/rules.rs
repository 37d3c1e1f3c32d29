//! Rules and their hits in words, for the command line, the console, the log and notifications.

use std::{collections::HashMap, hash::BuildHasher};

use yagpcc_model::{Bound, FigureUnit, HitOutcome, Metric};
use yagpcc_proto::ext::v1::{ListRulesResponse, Rule, RuleFigure, RuleHit, RuleLabel};

use crate::{Mark, local_time, units};

/// The outcome, in a test of rules, of a case that history does not know enough of.
pub const POSSIBLE: &str = "possible";

fn amount(unit: &str, value: f64) -> String {
    match FigureUnit::named(unit).unwrap_or_default() {
        FigureUnit::Seconds => units::seconds(value).readable,
        FigureUnit::Bytes => units::amount(Metric::SpillBytes, value, 0).readable,
        FigureUnit::Count => value.to_string(),
        FigureUnit::Ratio => format!("{value:.2}"),
    }
}

/// A figure with its mark, as in "spill 51.2 GiB+".
pub fn figure(figure: &RuleFigure) -> String {
    let value = amount(&figure.unit, figure.value);
    let marked = match Bound::named(&figure.bound).unwrap_or_default() {
        Bound::Exact => value,
        Bound::Sampled => Mark::Sampled.sign(&value),
        Bound::AtLeast => Mark::Partial.sign(&value),
        Bound::AtMost => format!("up to {value}"),
    };
    format!("{} {marked}", figure.name)
}

pub fn figures(hit: &RuleHit) -> String {
    hit.figures.iter().map(figure).collect::<Vec<_>>().join(", ")
}

/// The figures with their thresholds, as in "spill 51.2 GiB (limit 50.0 GiB)".
pub fn figures_with_thresholds(hit: &RuleHit) -> String {
    let described =
        hit.figures.iter().map(|it| format!("{} (limit {})", figure(it), amount(&it.unit, it.threshold)));
    described.collect::<Vec<_>>().join(", ")
}

/// What a rule has done, as words that follow its name.
pub fn deed(hit: &RuleHit) -> String {
    let (present, past) = match hit.action.split_once(": ") {
        Some((_, group)) => {
            (format!("move the statement to {group}"), format!("moved the statement to {group}"))
        }
        None => match &*hit.action {
            "cancel" => ("cancel the statement".into(), "cancelled the statement".into()),
            "terminate" => ("end the session".into(), "ended the session".into()),
            "profile" => ("profile the statement".into(), "started a profile".into()),
            _ => ("notify".into(), "matched".into()),
        },
    };
    match HitOutcome::named(&hit.outcome) {
        Some(HitOutcome::Done) => past,
        Some(HitOutcome::DryRun) => format!("would have {past}, but is a dry run"),
        Some(HitOutcome::Limited | HitOutcome::Withheld) => {
            format!("did not {present}, since {}", hit.reason)
        }
        Some(HitOutcome::Failed) | None => format!("could not {present}: {}", hit.reason),
    }
}

/// The key of a hit's statement, or the id of its session if no statement was seen.
pub fn subject(hit: &RuleHit) -> String {
    let key = hit.statement.as_ref().and_then(|statement| statement.query_key);
    match key {
        Some(key) if key.ccnt == 0 => format!("session {}", key.ssid),
        _ => units::key(key),
    }
}

pub fn text(hit: &RuleHit) -> &str {
    hit.statement.as_ref().map_or("", |statement| &statement.query_text)
}

/// A hit in one sentence, for its statement's page.
pub fn describe_hit(hit: &RuleHit) -> String {
    let figures = if hit.figures.is_empty() {
        String::new()
    } else {
        format!(" It had {}.", figures_with_thresholds(hit))
    };
    format!("At {} the rule {} {}.{figures}", local_time::cell(hit.time).readable, hit.rule, deed(hit))
}

fn labels(labels: &[RuleLabel], separator: &str) -> String {
    let described = labels.iter().map(|label| format!("{} {}", label.name, label.values.join("|")));
    described.collect::<Vec<_>>().join(separator)
}

/// Whom a rule applies to, as in "database sales; except user gpadmin".
pub fn applies_to(rule: &Rule) -> String {
    let matched = if rule.r#match.is_empty() { "all".into() } else { labels(&rule.r#match, ", ") };
    if rule.except.is_empty() {
        matched
    } else {
        format!("{matched}; except {}", labels(&rule.except, " or "))
    }
}

pub fn conditions(rule: &Rule) -> String {
    let described = rule.when.iter().map(|condition| format!("{} {}", condition.name, condition.threshold));
    let described = described.collect::<Vec<_>>().join(", ");
    if described.is_empty() { "always".into() } else { described }
}

pub fn action(rule: &Rule) -> String {
    if rule.dry_run { format!("{} (dry run)", rule.action) } else { rule.action.clone() }
}

/// Counts of hits by their outcomes, as in "3 done, 1 limited".
pub fn outcomes(hits: &HashMap<String, u64, impl BuildHasher>) -> String {
    let counted = HitOutcome::ALL.into_iter().filter_map(|outcome| {
        let count = hits.get(outcome.name()).filter(|&&count| count > 0)?;
        Some(format!("{count} {}", outcome.name()))
    });
    counted.collect::<Vec<_>>().join(", ")
}

/// A sentence for each thing that keeps the rules from working as their file says.
pub fn problems(reply: &ListRulesResponse) -> Vec<String> {
    let mut problems = Vec::new();
    if !reply.reload_errors.is_empty() {
        let loaded = local_time::cell(reply.loaded_time).readable;
        problems.push(format!("The last reload was refused, so the rules of {loaded} are still in force:"));
        problems.extend(reply.reload_errors.iter().cloned());
    }
    problems.extend(reply.warnings.iter().cloned());
    if reply.is_limited {
        let limit = reply.max_actions_per_minute;
        problems.push(format!(
            "The rules have reached their limit of {limit} actions a minute, and only notify for now."
        ));
    }
    if let Some(webhook) = reply.webhook.as_ref().filter(|webhook| !webhook.error.is_empty()) {
        problems.push(format!("The webhook fails: {}.", webhook.error));
    }
    problems
}

/// What has become of the notifications.
pub fn describe_webhook(reply: &ListRulesResponse) -> String {
    match &reply.webhook {
        None => "There is no webhook, so hits are only logged and stored.".into(),
        Some(webhook) => format!(
            "Notifications since the agent started: {} sent, {} waiting, {} failed, {} dropped.",
            webhook.sent, webhook.waiting, webhook.failed, webhook.dropped
        ),
    }
}
