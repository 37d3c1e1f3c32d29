//! Which figures a rule acts on.

use std::sync::Arc;

use yagpcc_model::{
    Blocker, Bound, HitOutcome, Level, LockSnapshot, LockWait, Metric, MetricSet, Owner, Precision, Report,
    Statement, UNKNOWN_LABEL,
};

use super::{POSTMASTER, SECOND, Site, rule, session};

const MIB: u64 = 1 << 20;

fn spilling(site: &Site, level: Level, seconds: u64, mebibytes: u64) -> Statement {
    let mut statement = site.statement(7, level, seconds);
    statement.metrics[Metric::SpillBytes] = mebibytes * MIB;
    if level == Level::Procfs {
        statement.quality.sampled = MetricSet::COUNTERS;
    }
    statement
}

fn spill_site(level: Level) -> Site {
    Site::new(level, vec![rule("cancel", &[("spill", "10MiB")])])
}

#[test]
fn a_figure_that_is_too_low_is_acted_on_and_a_missing_one_is_not() {
    let mut site = spill_site(Level::Detail);
    assert_eq!(site.orders_for(spilling(&site, Level::Detail, 1, 9)), 0);
    let mut unmeasured = spilling(&site, Level::Detail, 2, 50);
    unmeasured.quality.missing = MetricSet::SPILL;
    assert_eq!(site.orders_for(unmeasured), 0);

    let mut partial = spilling(&site, Level::Detail, 3, 10);
    partial.quality.partial = MetricSet::SPILL;
    site.report(partial);
    assert_eq!(site.review(3).orders[0].hit.figures[0].bound, Bound::AtLeast);
}

#[test]
fn a_stale_figure_is_not_acted_on() {
    let mut site = spill_site(Level::Detail);
    site.report(spilling(&site, Level::Detail, 1, 50));
    assert!(site.review(6).orders.is_empty());
    assert_eq!(site.review(4).orders.len(), 1);

    let mut site = Site::new(Level::Detail, vec![rule("terminate", &[("transaction_age", "1s")])]);
    site.report(site.statement(7, Level::Detail, 2));
    assert!(site.review(7).orders.is_empty());
    site.store.apply(Report::ConnectionLost(POSTMASTER, "refused".into()));
    assert!(site.review(2).orders.is_empty());
    site.poll(site.at(8));
    assert_eq!(site.review(8).orders[0].expected.transaction_start, Some(site.at(0)));
}

#[test]
fn the_clock_alone_meets_no_condition_and_only_asks_for_a_reading() {
    let rules = vec![rule("cancel", &[("time", "3s")]), rule("terminate", &[("transaction_age", "4s")])];
    let mut site = Site::new(Level::Detail, rules);
    site.report(site.statement(7, Level::Detail, 1));
    let asked = [2, 3, 4]
        .map(|seconds| site.review(seconds))
        .map(|it| (it.orders.len(), it.wanted.statements, it.wanted.polls.len()));
    assert_eq!(asked, [(0, false, 0), (0, true, 0), (0, true, 1)]);
}

#[test]
fn without_probes_a_statement_has_run_only_as_long_as_a_poll_has_shown() {
    let mut site = Site::new(Level::Procfs, vec![rule("notify", &[("time", "3s")])]);
    site.report(site.statement(7, Level::Procfs, 2));
    site.store.apply(Report::Statement(Arc::new(site.statement(7, Level::Procfs, 4))));
    site.review(4);
    assert!(site.hits().is_empty());
    site.poll(site.at(4));
    site.review(4);
    assert_eq!(site.hits().len(), 1);
}

#[test]
fn an_upper_estimate_only_notifies_until_a_true_figure_comes() {
    let mut site = spill_site(Level::Detail);
    for seconds in [1, 2] {
        let mut estimated = spilling(&site, Level::Detail, seconds, 50);
        estimated.quality.sampled = Metric::SpillBytes.into();
        assert_eq!(site.orders_for(estimated), 0);
    }
    assert!(site.hits().iter().map(|hit| hit.outcome).eq([HitOutcome::Withheld]));
    assert_eq!(site.orders_for(spilling(&site, Level::Detail, 3, 50)), 1);
}

#[test]
fn a_polled_figure_counts_from_its_first_reading_also_after_a_restart() {
    let mut site = spill_site(Level::Procfs);
    // All of this may be the work of the statement before.
    assert_eq!(site.orders_for(spilling(&site, Level::Procfs, 1, 100)), 0);
    assert_eq!(site.orders_for(spilling(&site, Level::Procfs, 2, 109)), 0);
    site.restart(Level::Procfs);
    assert_eq!(site.orders_for(spilling(&site, Level::Procfs, 3, 110)), 1);
}

#[test]
fn a_pipelines_statement_counts_from_its_own_start_and_is_the_only_one_to_be_hit() {
    let mut site = spill_site(Level::Lean);
    let in_pipeline = |site: &Site, began: u64, seconds, mebibytes| Statement {
        activity_start: Some(site.at(began)),
        ..spilling(site, Level::Lean, seconds, mebibytes)
    };
    for (began, seconds, mebibytes) in [(0, 1, 8), (2, 3, 12), (2, 4, 20), (5, 6, 24)] {
        assert_eq!(site.orders_for(in_pipeline(&site, began, seconds, mebibytes)), 0);
    }
    site.report(in_pipeline(&site, 5, 7, 34));
    assert_eq!(site.review(7).orders[0].expected.query_start, Some(site.at(5)));
}

#[test]
fn a_label_that_is_not_known_may_be_an_exception() {
    let mut guarded = rule("cancel", &[("time", "1s")]);
    guarded.except.add("application", vec!["backup".into()]).unwrap();
    guarded.except.add("tag", vec!["job=*nightly*".into()]).unwrap();
    let mut site = Site::new(Level::Detail, vec![guarded]);
    let mut unlabelled = site.statement(1, Level::Detail, 2);
    unlabelled.owner =
        Arc::new(Owner { application: UNKNOWN_LABEL.into(), ..Owner::clone(&unlabelled.owner) });
    assert_eq!(site.orders_for(unlabelled), 0);
    let mut cut = site.statement(2, Level::Detail, 2);
    cut.sql.cut = true;
    assert_eq!(site.orders_for(cut), 0);
    for (id, job, orders) in [(3, "the-nightly-load", 0), (4, "nightl", 1)] {
        let mut tagged = site.statement(id, Level::Detail, 2);
        tagged.sql.tags = [("job".to_owned(), job.to_owned())].into_iter().collect();
        assert_eq!(site.orders_for(tagged), orders, "{job}");
    }
}

/// Reports that session 1 has waited since the site's start, and is now behind `holder`.
fn report_wait(site: &Site, holder: i32, seconds: u64, begun_by: u64) {
    let holder = Blocker { session: holder, transaction_start: Some(site.at(0)), ..Blocker::default() };
    let wait = LockWait {
        lock_type: "relation".into(),
        began: site.at(0),
        begun_by: site.at(begun_by),
        start_precision: if begun_by == 0 { Precision::Exact } else { Precision::Estimated },
        holders: vec![Arc::new(holder)],
        ..LockWait::default()
    };
    site.poll(site.at(seconds));
    let waits = vec![(session(1), wait)];
    site.store.apply(Report::Locks(LockSnapshot {
        postmaster: POSTMASTER,
        taken: site.at(seconds),
        waits,
        lacks_segments: false,
    }));
}

#[test]
fn a_new_holder_is_not_blamed_for_the_time_behind_the_last_one() {
    let mut site = Site::new(Level::Detail, vec![rule("terminate", &[("blocking_time", "10s")])]);
    for id in 1..=3 {
        site.report(site.statement(id, Level::Detail, 1));
    }
    for (holder, seconds) in [(2, 1), (2, 9), (3, 10), (3, 19)] {
        report_wait(&site, holder, seconds, 0);
        assert!(site.review(seconds).orders.is_empty(), "at {seconds} s");
    }
    report_wait(&site, 3, 20, 0);
    assert!(site.review(20).orders.iter().map(|order| order.hit.pid).eq([3]));
}

#[test]
fn a_wait_whose_start_is_a_guess_counts_from_the_poll_that_found_it() {
    let mut site = Site::new(Level::Detail, vec![rule("cancel", &[("waiting", "5s")])]);
    for (seconds, orders) in [(5, 0), (6, 1)] {
        let mut waiter = site.statement(1, Level::Detail, seconds);
        waiter.metrics[Metric::Elapsed] = seconds * SECOND;
        site.report(waiter);
        report_wait(&site, 2, seconds, 1);
        assert_eq!(site.review(seconds).orders.len(), orders);
    }
}
