//! Whom statements are charged to, while a session changes its application and its role.

use yagpcc_common::ProbeSet;

use super::{
    harness::{TableSubject, play},
    steps::{Step, Step::*},
};
use crate::{BackendState, Occasion, UnfinishedWork};

const USER: u32 = 10;
const REPORTS: u32 = 20;
const ROLES: Step = Roles(&[(USER, "app"), (REPORTS, "reports")]);
const SAMPLED: [Step; 5] =
    [Start, ReadyWithNothing, Probes(ProbeSet::Sampled), CloseWindow, ReadyWithNothing];

/// The text and the labels of each report, for a session that has begun under the application `web`.
fn charged(steps: &[Step]) -> Vec<String> {
    let lines = play(TableSubject::Postgres, &[&[Labels("web", USER), ROLES], steps].concat());
    let shorten = |line: String| {
        let labels = line.split_once(" by=").map_or("unknown", |(_, labels)| labels);
        format!("{} {labels}", line.split('\'').nth(1).unwrap())
    };
    lines.into_iter().map(shorten).collect()
}

#[test]
fn each_statement_of_a_string_has_the_labels_that_it_began_with() {
    let steps = [
        Begin("set a; select b; set c"),
        Execute(0),
        Labels("job", REPORTS),
        Complete(0),
        Execute(0),
        Plan(1, "select inner from t"),
        PlanEnd(1, 1),
        Complete(1),
        Execute(0),
        Labels("web", USER),
        Complete(0),
        Ready,
    ];
    let expected = [
        "set a app/web/",
        "select inner from t app/job/reports",
        "select b app/job/reports",
        "set c app/job/reports",
    ];
    assert_eq!(charged(&steps), expected);
}

#[test]
fn at_lean_the_labels_after_a_round_trip_are_those_of_the_next() {
    let trip = |text| [Receive, Work(1), Reply(text, "CSET,")];
    let steps =
        [&[Probes(ProbeSet::Lean)], &trip("set a")[..], &[Labels("job", USER)], &trip("select b")].concat();
    assert_eq!(charged(&steps), ["set a app/web/", "select b app/job/"]);
}

#[test]
fn after_a_loss_the_labels_are_unknown_until_they_are_sent_again() {
    let run = |text| [Begin(text), Execute(0), Complete(0), Ready];
    let steps = [&[LoseRecord], &run("select a")[..], &[Labels("job", USER)], &run("select b")].concat();
    assert_eq!(charged(&steps), ["select a unknown", "select b app/job/"]);
}

#[test]
fn a_running_statement_follows_the_names_of_its_roles() {
    let steps = [
        Labels("web", 30),
        Begin("select a"),
        Execute(0),
        Sample("select a"),
        Roles(&[(USER, "renamed"), (30, "new")]),
        Complete(0),
        Ready,
    ];
    assert_eq!(charged(&steps), ["select a app/web/(unknown)", "select a renamed/web/new"]);
}

#[test]
fn a_statement_that_is_resumed_keeps_the_labels_that_it_began_with() {
    let steps = [
        Begin("select a"),
        Execute(0),
        Sample("select a"),
        UnseenLabels("step 2", USER),
        Stop(UnfinishedWork::Discarded),
        Restart("select a"),
        Complete(0),
        Ready,
        Begin("select b"),
        Execute(0),
        Complete(0),
        Ready,
    ];
    assert_eq!(charged(&steps)[2..], ["select a /web/", "select b /step 2/"]);
}

#[test]
fn a_slow_statement_at_sampled_has_the_labels_that_no_probe_has_seen() {
    let steps = [UnseenLabels("job", REPORTS), Start, Wait(300), Sample("select a")];
    assert_eq!(charged(&[&SAMPLED[..], &steps].concat()), ["select a app/job/reports"]);
}

#[test]
fn a_shapes_estimate_is_divided_among_its_labels() {
    let tick = Observe(Occasion::Tick, BackendState::Executing, "select a");
    let call = |ticks| [&[Calls(1, "")][..], &[Work(2), tick].repeat(ticks)].concat();
    let scanned = [UnseenLabels("cron", USER), Calls(1, ""), Wait(75), Scan("select a"), Wait(25)];
    let steps = [
        &[Labels("web", USER), ROLES],
        &SAMPLED[..],
        &call(3).repeat(2),
        &[Labels("job", REPORTS)],
        &call(10),
        &scanned,
        &[Estimate],
    ];
    let mut lines = play(TableSubject::Postgres, &steps.concat());
    lines.sort();
    let expected = [
        "~ 'select a' x1 time=~100 cpu=~0 read=~0 rows=? by=app/cron/",
        "~ 'select a' x1 time=~21 cpu=~20 read=~0 rows=? by=app/job/reports",
        "~ 'select a' x2 time=~14 cpu=~12 read=~0 rows=? by=app/web/",
    ];
    assert_eq!(lines, expected);
}

#[test]
fn work_that_nothing_explains_has_an_application_only_if_that_has_not_changed() {
    let quiet = [&SAMPLED[..], &[Start, Work(1)]].concat();
    assert_eq!(charged(&[&quiet[..], &[Estimate]].concat()), ["Other queries app/web/"]);
    assert_eq!(charged(&[&quiet[..], &[Labels("job", USER), Estimate]].concat()), ["Other queries unknown"]);
}
