//! Every way of sending statements gives the right count, text and rows.

use yagpcc_common::ProbeSet;

use super::{
    harness::{TableSubject, check},
    steps::Step::*,
};

/// Rows 1, 5, 7 and 10 of the transition table.
#[test]
fn a_simple_query_lasts_until_the_backend_is_ready() {
    #[rustfmt::skip]
    let steps = [
        Work(50), Begin("select 1"), Work(2), Execute(0), Work(3), Wait(4), Complete(1), Work(1), Ready,
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'select 1' time=10 cpu=6 rows=1 startup=2"]);
}

/// Row 2 of the transition table.
#[test]
fn parse_bind_and_execute_are_one_statement() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Work(1),
        Begin("select 1"), Work(1),
        Begin("select 1"), Execute(0), Work(1), Complete(1), Ready,
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'select 1' time=3 cpu=3 rows=1 startup=2"]);
}

/// Rows 9 and 2 of the transition table.
#[test]
fn the_clients_pause_after_a_parse_is_left_out() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Work(1), Ready,
        Wait(900), Tick,
        Begin("select 1"), Work(1), Execute(0), Work(1), Complete(1), Ready,
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'select 1' time=3 cpu=3 rows=1 startup=2"]);
}

/// Rows 4 and 13 of the transition table.
#[test]
fn a_bare_parse_is_no_statement_unless_it_is_slow() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Wait(99), Ready,
        Begin("select 2"), Wait(100), Ready,
        Wait(1001), Tick,
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'select 2' time=100 cpu=0 rows=0 startup=100"]);
}

/// Row 4 of the transition table.
#[test]
fn a_pipeline_is_split_even_where_its_text_repeats() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Execute(0), Work(1), Complete(1),
        Begin("select 1"), Execute(0), Work(2), Complete(1),
        Begin("select 2"), Execute(0), Work(3), Complete(4), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "1 Done 'select 1' time=1 cpu=1 rows=1",
            "2 Done 'select 1' time=2 cpu=2 rows=1",
            "3 Done 'select 2' time=3 cpu=3 rows=4",
        ],
    );
}

/// Row 8 of the transition table.
#[test]
fn a_string_is_split_into_its_statements() {
    #[rustfmt::skip]
    let steps = [
        Begin("select ';'; select 2"),
        Execute(0), Work(1), Complete(1),
        Execute(0), Work(2), Complete(5), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &["1 Done 'select ';'' time=1 cpu=1 rows=1", "2 Done 'select 2' time=2 cpu=2 rows=5"],
    );
}

/// Row 6 of the transition table.
#[test]
fn a_statement_past_the_end_of_a_cut_string_has_no_text() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Execute(0), Work(1), Complete(1),
        Execute(0), Work(2), Complete(5), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &["1 Done 'select 1' time=1 cpu=1 rows=1", "2 Done '' time=2 cpu=2 rows=5 cut"],
    );
}

/// Row 5 of the transition table.
#[test]
fn the_inner_portal_of_execute_is_no_new_execution() {
    #[rustfmt::skip]
    let steps = [
        InTransaction, Begin("execute p"), Execute(3), Work(1), Execute(0), Work(1), Ready,
        Wait(1001), Tick,
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'execute p /* select p */' time=2 cpu=2 rows=3"]);
}

/// Rows 3, 9 and 11 of the transition table.
#[test]
fn fetches_from_one_portal_are_one_statement() {
    #[rustfmt::skip]
    let steps = [
        InTransaction, Begin("select 1"), Execute(100), Work(1), Ready,
        Wait(500), Begin("select 1"), Execute(2), Work(1),
        Begin("select 1"), Execute(200), Work(1), Complete(48), Ready,
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'select 1' time=3 cpu=3 rows=150"]);
}

/// Row 12 of the transition table.
#[test]
fn a_bind_after_a_fetch_begins_a_new_run() {
    #[rustfmt::skip]
    let steps = [
        InTransaction, Begin("select 1"), Execute(5), Work(1), Ready,
        Wait(10), Begin("select 1"), Work(2), Begin("select 1"), Execute(0), Complete(9), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &["1 Done 'select 1' time=1 cpu=1 rows=5", "2 Done 'select 1' time=2 cpu=2 rows=9 startup=2"],
    );
}

/// Row 12 of the transition table.
#[test]
fn a_bind_that_blocks_after_a_fetch_is_a_new_run_too() {
    #[rustfmt::skip]
    let steps = [
        InTransaction, Begin("select 1"), Execute(5), Work(1), Ready,
        Begin("select 1"), Wait(1001), Tick,
        SamplePlanning("select 1"),
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "1 Done 'select 1' time=1 cpu=1 rows=5",
            "2 Submitted 'select 1' time=1001 cpu=0 rows=? startup=1001",
        ],
    );
}

/// Row 10 of the transition table.
#[test]
fn a_portal_ends_with_its_transaction() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Execute(5), Work(1), Ready,
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'select 1' time=1 cpu=1 rows=5"]);
}

#[test]
fn a_running_statement_keeps_its_key() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Wait(30), SamplePlanning("select 1"),
        Execute(0), Work(30), Sample("select 1"),
        Complete(1), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "1 Submitted 'select 1' time=30 cpu=0 rows=? startup=30",
            "1 Started 'select 1' time=60 cpu=30 rows=? startup=30",
            "1 Done 'select 1' time=60 cpu=30 rows=1 startup=30",
        ],
    );
}

/// Row 14 of the transition table.
#[test]
fn a_lean_round_trip_begins_when_it_is_received() {
    #[rustfmt::skip]
    let steps = [
        Probes(ProbeSet::Lean), ReadyWithNothing,
        Wait(50), Receive, Work(3), Reply("select 1", "D C1"),
        Work(2), Reply("select 2", "D D C2"),
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &["1 Done 'select 1' time=3 cpu=3 rows=1 lean", "2 Done 'select 2' time=2 cpu=2 rows=2 lean"],
    );
}

#[test]
fn a_lean_string_is_one_batch() {
    #[rustfmt::skip]
    let steps = [
        Probes(ProbeSet::Lean), ReadyWithNothing,
        Receive, Work(3), Reply("select 1; select 2", "C1 C2"),
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'select 1; select 2' time=3 cpu=3 rows=3 lean batch"]);
}

/// Rows 15 and 16 of the transition table.
#[test]
fn lean_fetches_are_one_statement_until_the_next_bind() {
    #[rustfmt::skip]
    let steps = [
        Probes(ProbeSet::Lean), ReadyWithNothing, InTransaction,
        Receive, Work(1), Reply("select 1", "1"),
        Wait(9), Receive, Work(1), Reply("select 1", "2 D D s"),
        Wait(9), Receive, Work(1), Reply("select 1", "D s"),
        Wait(9), Receive, Work(5), Reply("select 1", "2 C8"),
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &["1 Done 'select 1' time=3 cpu=3 rows=3 lean", "2 Done 'select 1' time=5 cpu=5 rows=8 lean"],
    );
}
