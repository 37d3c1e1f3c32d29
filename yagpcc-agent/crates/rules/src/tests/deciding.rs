//! What a match leads to: once, within the limit, and again after a failure that may pass.

use std::net::TcpListener;

use yagpcc_model::{HitOutcome, Level};

use super::{Site, rule};
use crate::{Refusal, RuleSettings};

fn site_with_limit(max_actions_per_minute: u32) -> Site {
    let rules = vec![rule("cancel", &[("time", "1s")])];
    Site::with(Level::Detail, RuleSettings { rules, max_actions_per_minute, ..RuleSettings::default() })
}

fn outcomes(site: &Site) -> Vec<HitOutcome> {
    site.hits().iter().map(|hit| hit.outcome).collect()
}

#[test]
fn the_limit_counts_what_was_done_outlasts_a_restart_and_lifts_after_a_minute() {
    let mut site = site_with_limit(1);
    for id in [1, 2, 3] {
        site.report(site.statement(id, Level::Detail, 2));
    }
    // While the one action is under way, it is not known whether the others are past the limit.
    let missed = site.review(2).orders;
    assert!(missed.len() == 1 && site.hits().is_empty());
    site.rules.settle(&missed[0], Err(Refusal::Failed("denied".into())));
    let done = site.review(2).orders;
    site.rules.settle(&done[0], Ok(()));
    assert!(site.review(2).orders.is_empty());
    assert_eq!(outcomes(&site), [HitOutcome::Failed, HitOutcome::Done, HitOutcome::Limited]);

    site.restart(Level::Detail);
    assert_eq!(site.orders_for(site.statement(4, Level::Detail, 61)), 0);
    assert_eq!(outcomes(&site), [HitOutcome::Limited]);
    // A statement that was past the limit is not come back to.
    assert_eq!(site.orders_for(site.statement(4, Level::Detail, 63)), 0);
    assert_eq!(site.orders_for(site.statement(5, Level::Detail, 63)), 1);
}

#[test]
fn an_action_is_tried_again_while_the_server_is_out_of_reach_and_told_of_once() {
    let mut site = site_with_limit(10);
    for seconds in [100, 200, 300] {
        site.report(site.statement(1, Level::Detail, seconds));
        let orders = site.review(seconds).orders;
        let result = if seconds < 300 { Err(Refusal::Unavailable("no connection".into())) } else { Ok(()) };
        site.rules.settle(&orders[0], result);
    }
    assert_eq!(site.orders_for(site.statement(1, Level::Detail, 400)), 0);
    assert_eq!(outcomes(&site), [HitOutcome::Failed, HitOutcome::Done]);
}

#[test]
fn an_action_that_was_under_way_at_a_stop_is_left_to_the_next_agent() {
    let mut site = site_with_limit(10);
    assert_eq!(site.orders_for(site.statement(1, Level::Detail, 2)), 1);
    assert_eq!(site.orders_for(site.statement(1, Level::Detail, 3)), 0);
    site.restart(Level::Detail);
    assert_eq!(site.orders_for(site.statement(1, Level::Detail, 4)), 1);
}

#[test]
fn two_rules_do_not_signal_one_session_at_once() {
    let mut site = Site::new(
        Level::Detail,
        vec![rule("cancel", &[("time", "1s")]), rule("terminate", &[("time", "1s")])],
    );
    site.report(site.statement(1, Level::Detail, 2));
    let first = site.review(2).orders;
    assert!(first.iter().map(|order| &order.hit.rule).eq(["cancel"]));
    site.rules.settle(&first[0], Ok(()));
    // The statement has not heeded the cancel.
    assert!(site.review(3).orders.iter().map(|order| &order.hit.rule).eq(["terminate"]));
}

#[test]
fn a_damaged_state_file_keeps_no_rule_from_working() {
    let mut site = site_with_limit(10);
    std::fs::write(site.directory.path().join("rules.json"), "{\"marks\": [").unwrap();
    site.rules = super::open_rules(&site.settings, &site.directory);
    assert_eq!(site.orders_for(site.statement(1, Level::Detail, 2)), 1);
}

#[test]
fn a_webhook_that_never_answers_is_owed_a_bounded_number_and_actions_are_dropped_last() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut stopper = rule("cancel", &[("time", "1s")]);
    stopper.matching.add("query_id", vec!["1".into()]).unwrap();
    let notices = (0..100)
        .map(|number| crate::Rule { name: format!("n{number}"), ..rule("notify", &[("time", "1s")]) });
    let settings = RuleSettings {
        rules: notices.chain([stopper]).collect(),
        webhook: Some(format!("http://{}/", silent.local_addr().unwrap()).parse().unwrap()),
        ..RuleSettings::default()
    };
    let mut site = Site::with(Level::Detail, settings);
    let mut stopped = site.statement(1, Level::Detail, 2);
    stopped.sql.shape = std::sync::Arc::new(yagpcc_model::sql::Shape { id: 1, template: "".into() });
    site.report(stopped);
    site.rules.settle(&site.review(2).orders[0], Ok(()));
    for id in 2..=15 {
        site.report(site.statement(id, Level::Detail, 2));
        site.review(2);
    }
    let counts = site.rules.status().webhook.unwrap();
    assert!(counts.waiting <= 1001 && counts.waiting + counts.dropped == 1501, "{counts:?}");
    site.rules.save();
    let saved = std::fs::read_to_string(site.directory.path().join("rules.json")).unwrap();
    assert_eq!(saved.matches("\"is_of_action\":true").count(), 1);
}
