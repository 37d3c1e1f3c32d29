//! However a statement ends, it ends exactly once, and the next starts clean.

use yagpcc_common::ProbeSet;

use super::{
    harness::{TableSubject, check},
    steps::{CANCELED, DIVISION_BY_ZERO, SYNTAX_ERROR, Step::*},
};
use crate::{ProcessExit, UnfinishedWork};

/// Row 10 of the transition table.
#[test]
fn an_error_ends_only_its_own_statement() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1; select 1 / 0; select 3"), Execute(0), Complete(1),
        Execute(0), Work(2), Error(DIVISION_BY_ZERO), Work(1), Ready,
        Begin("select 1"), Execute(0), Complete(1), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "1 Done 'select 1' time=0 cpu=0 rows=1",
            "2 Failed 'select 1 / 0' time=3 cpu=3 rows=? (22012)",
            "3 Done 'select 1' time=0 cpu=0 rows=1",
        ],
    );
}

#[test]
fn a_syntax_error_fails_the_whole_string() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1; selec 2"), Error(SYNTAX_ERROR), Ready,
    ];
    check(TableSubject::Postgres, &steps, &["1 Failed 'select 1; selec 2' time=0 cpu=0 rows=? (42601)"]);
}

#[test]
fn at_lean_an_error_fails_the_whole_string() {
    #[rustfmt::skip]
    let steps = [
        Probes(ProbeSet::Lean), ReadyWithNothing,
        Receive, Error(DIVISION_BY_ZERO), Reply("select 1; select 1 / 0; select 3", "C1"),
        Receive, Error(SYNTAX_ERROR), Reply("select 1; selec 2", ""),
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "1 Failed 'select 1; select 1 / 0; select 3' time=0 cpu=0 rows=? (22012) lean batch",
            "2 Failed 'select 1; selec 2' time=0 cpu=0 rows=? (42601) lean batch",
        ],
    );
}

#[test]
fn an_error_at_commit_fails_a_completed_statement() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Execute(0), Complete(2), Error(DIVISION_BY_ZERO), Ready,
    ];
    check(TableSubject::Postgres, &steps, &["1 Failed 'select 1' time=0 cpu=0 rows=? (22012)"]);
}

/// Row 14 of the transition table.
#[test]
fn a_message_that_is_refused_has_no_text_and_no_time() {
    #[rustfmt::skip]
    let steps = [
        Work(1), Error(DIVISION_BY_ZERO), ReadyWithNothing,
    ];
    check(TableSubject::Postgres, &steps, &["1 Failed '' time=? cpu=1 rows=? (22012) lean"]);
}

#[test]
fn a_cancel_shows_before_it_takes_effect() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Execute(0), Wait(30), SampleCancelling("select 1"),
        Error(CANCELED), Wait(1), Sample("select 1"),
        Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "1 Cancelling 'select 1' time=30 cpu=0 rows=?",
            "1 Cancelling 'select 1' time=31 cpu=0 rows=?",
            "1 Canceled 'select 1' time=31 cpu=0 rows=? (57014)",
        ],
    );
}

/// Row 17 of the transition table.
#[test]
fn a_backend_that_exits_with_a_code_fails_its_statement() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Execute(0), Work(4), Exit(ProcessExit::Code(2)), Close,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &["1 Failed 'select 1' time=4 cpu=4 rows=? (the backend exited with code 2)"],
    );
}

/// Rows 14 and 17 of the transition table.
#[test]
fn a_killed_backend_fails_even_a_statement_that_was_never_seen() {
    #[rustfmt::skip]
    let steps = [
        Probes(ProbeSet::Lean), ReadyWithNothing,
        Receive, Work(4), Exit(ProcessExit::Signal(9)), Close,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &["1 Failed '' time=4 cpu=4 rows=? (the backend was killed by signal 9) lean"],
    );
}

/// Rows 14 and 17 of the transition table.
#[test]
fn a_fatal_error_at_lean_keeps_its_text() {
    #[rustfmt::skip]
    let steps = [
        Probes(ProbeSet::Lean), ReadyWithNothing,
        Receive, Work(4), Interrupted("select 1"), Error("57P01"), Exit(ProcessExit::Code(1)),
    ];
    check(TableSubject::Postgres, &steps, &["1 Failed 'select 1' time=4 cpu=4 rows=? (57P01) lean"]);
}

/// Row 17 of the transition table.
#[test]
fn a_paused_statement_outlives_its_backend_unharmed() {
    #[rustfmt::skip]
    let steps = [
        InTransaction, Begin("select 1"), Execute(5), Work(1), Ready,
        Wait(9), Exit(ProcessExit::Signal(9)), Close,
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'select 1' time=1 cpu=1 rows=5"]);
}

/// Row 18 of the transition table.
#[test]
fn a_statement_whose_end_is_never_seen_has_no_outcome() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Work(4), Execute(0), Work(50), Close,
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'select 1' time=4+ cpu=4+ rows=? startup=4 no-outcome"]);
}

/// Row 19 of the transition table.
#[test]
fn the_next_agent_goes_on_after_a_kill() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Execute(0), Work(30), Sample("select 1"),
        Work(100), Restart("select 1"),
        Work(5), Complete(1), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &["1 Started 'select 1' time=30 cpu=30 rows=?", "1 Done 'select 1' time=135 cpu=135+ rows=1"],
    );
}

#[test]
fn a_statement_that_nobody_has_seen_is_left_to_the_next_agent() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Execute(0), Work(5), Stop(UnfinishedWork::Discarded),
        Work(10), Restart("select 1"),
        Work(5), Reply("select 1", "C1"),
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'select 1' time=20 cpu=5+ rows=1 lean"]);
}
