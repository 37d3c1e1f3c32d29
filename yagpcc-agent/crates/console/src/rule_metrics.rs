//! What `/metrics` says of the rules and of their notifications.

use yagpcc_model::HitOutcome;
use yagpcc_rules::RulesStatus;

use crate::exposition::Exposition;

pub fn add_rules(out: &mut Exposition, status: &RulesStatus) {
    out.single("rules", "Rules in force", status.rules.len() as f64);
    out.single(
        "rules_reload_failed",
        "1 if the last SIGHUP found a bad file, so that the earlier rules are still in force",
        f64::from(!status.reload_errors.is_empty()),
    );
    out.single(
        "rules_limited",
        "1 while the rules are at their limit of actions a minute",
        f64::from(status.is_limited),
    );
    // Every series starts at 0, so that Prometheus sees the first hit as an increase.
    let hits = status.rules.iter().flat_map(|(rule, counts)| {
        let by_outcome = HitOutcome::ALL.into_iter().zip(counts);
        by_outcome.map(|(outcome, &count)| ([&*rule.name, rule.action.name(), outcome.name()], count as f64))
    });
    out.labelled("rule_hits_total", "Hits of each rule", ["rule", "action", "outcome"], hits);
    if let Some(webhook) = &status.webhook {
        let outcomes = [("sent", webhook.sent), ("failed", webhook.failed), ("dropped", webhook.dropped)];
        out.by_label(
            "webhook_notifications_total",
            "Notifications that have left the queue",
            "outcome",
            outcomes.map(|(name, count)| (name, count as f64)),
        );
        out.single("webhook_notifications_waiting", "Notifications in the queue", webhook.waiting as f64);
    }
}
