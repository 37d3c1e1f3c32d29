//! At `sampled`, slow and failed statements are reported by themselves, and no others.

use yagpcc_common::ProbeSet;

use super::{
    harness::{TableSubject, check},
    steps::{DIVISION_BY_ZERO, Step, Step::*},
};
use crate::{BackendState, Occasion};

const fn tick(text: &'static str) -> Step {
    Observe(Occasion::Tick, BackendState::Executing, text)
}

#[track_caller]
fn check_sampled(steps: &[Step], expected: &[&str]) {
    // The earlier statements' CPU must be in none of the figures.
    let before =
        [Probes(ProbeSet::Sampled), CloseWindow, Start, Work(50), tick("select earlier"), Work(1), Start];
    let lines = super::harness::play(TableSubject::Postgres, &[&before, steps].concat());
    // The estimates take keys too.
    let lines: Vec<_> = lines.iter().map(|line| line.split_once(' ').unwrap().1).collect();
    assert_eq!(lines, expected);
}

#[test]
fn a_slow_statement_counts_from_its_first_tick_to_the_end_that_its_uprobe_sees() {
    check_sampled(
        &[
            Work(1),
            tick("select a"),
            Work(299),
            Sample("select a"),
            Work(700),
            Reply("select a", "CSELECT_4,"),
        ],
        &[
            "Started 'select a' time=300 cpu=~299 rows=? sampled",
            "Done 'select a' time=1000 cpu=~999 rows=4 sampled",
        ],
    );
}

#[test]
fn a_slow_statement_whose_end_is_not_seen_has_none_of_the_next_ones_cost() {
    check_sampled(
        &[
            Wait(300),
            Sample("select a"),
            Work(700),
            tick("select a"),
            Work(2),
            Start,
            Work(90),
            tick("select b"),
        ],
        &[
            "Started 'select a' time=300 cpu=~0 rows=? sampled",
            "Done 'select a' time=~1001 cpu=~700 rows=? sampled",
        ],
    );
}

#[test]
fn a_short_statement_is_not_reported_by_itself() {
    check_sampled(
        &[Work(100), tick("select a"), Sample("select a"), OpenWindow(1), Reply("select a", "C1")],
        &[],
    );
}

#[test]
fn an_error_is_reported_at_once_and_only_once() {
    let failure = Observe(Occasion::Failure, BackendState::Executing, "select 1/0");
    check_sampled(
        &[Work(1), failure, Error(DIVISION_BY_ZERO), OpenWindow(1), Reply("select 1/0", "E")],
        &["Failed 'select 1/0' time=1 cpu=? rows=? (22012) sampled"],
    );
}

#[test]
fn a_statement_keeps_its_key_and_its_figures_through_changes_of_level() {
    #[rustfmt::skip]
    let steps = [
        Probes(ProbeSet::Lean), ReadyWithNothing, Receive, Work(300), Sample("select a"),
        Probes(ProbeSet::Sampled), CloseWindow, Work(300), tick("select a"),
        Probes(ProbeSet::Lean), OpenWindow(1), Work(300), Reply("select a", "C4"),
        Receive, Work(2), Reply("select b", "C1"),
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "1 Started 'select a' time=300 cpu=300 rows=? lean",
            "1 Done 'select a' time=900 cpu=900 rows=4 lean",
            "2 Done 'select b' time=2 cpu=2 rows=1 lean",
        ],
    );
}

#[test]
fn the_first_statement_after_the_level_has_none_of_the_unseen_ones_cost() {
    let idle = BackendState::Idle { in_transaction: false };
    let back = [Work(70), Probes(ProbeSet::Lean), OpenWindow(1)];
    let next = [Receive, Work(2), Reply("select b", "C1")];
    check_sampled(&[&back[..], &next].concat(), &["Done 'select b' time=2 cpu=? rows=1 lean"]);
    check_sampled(
        &[&back[..], &[Observe(Occasion::Request, idle, "")], &next].concat(),
        &["Done 'select b' time=2 cpu=2 rows=1 lean"],
    );
}

#[test]
fn a_slow_statement_in_a_pipeline_has_its_own_rows() {
    let slow = [Wait(300), Sample("select a"), Wait(700)];
    let expected = [
        "Started 'select a' time=300 cpu=~0 rows=? sampled",
        "Done 'select a' time=1000 cpu=~0 rows=4 sampled",
    ];
    let next_message = Observe(Occasion::NextMessage, BackendState::Preparing, "select b");
    check_sampled(
        &[&slow[..], &[Request("B,b,|E,|B,a,|E,|S"), Reply("select a", "2 CSELECT_1, 2 CSELECT_4,")]]
            .concat(),
        &expected,
    );
    let slow =
        [Calls(1, "2 CSELECT_1, 2 CSELECT_4,"), Wait(300), Sample("select a"), Wait(700), next_message];
    check_sampled(&slow, &expected);
}

#[test]
fn scans_narrow_the_end_of_a_slow_statement() {
    check_sampled(
        &[
            Wait(210),
            Sample("select a"),
            Wait(150),
            Scan("select a"),
            Wait(20),
            Start,
            Work(1),
            tick("select b"),
        ],
        &[
            "Started 'select a' time=210 cpu=~0 rows=? sampled",
            "Done 'select a' time=~370 cpu=~0 rows=? sampled",
        ],
    );
}
