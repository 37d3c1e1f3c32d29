//! On a Greenplum coordinator, a statement's key is the count that its segments get.

use super::{
    harness::{TableSubject, check},
    steps::{DIVISION_BY_ZERO, SYNTAX_ERROR, Step::*},
};

#[test]
fn a_simple_query_counts_twice_and_an_extended_one_once() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Count(2), Plan(1, "select 1"), Execute(0), Complete(1), Ready,
        Begin("select 1"), Count(3), Plan(1, "select 1"), Execute(0), Complete(1), Ready,
    ];
    check(
        TableSubject::Coordinator,
        &steps,
        &[
            "2 Done 'select 1' time=0 cpu=0 rows=1 counts=1..=2",
            "3 Done 'select 1' time=0 cpu=0 rows=1 counts=3..=3",
        ],
    );
}

#[test]
fn a_string_stays_one_batch() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1; select 2"), Count(2), Execute(0), Complete(1),
        Count(3), Execute(0), Complete(1), Ready,
    ];
    check(
        TableSubject::Coordinator,
        &steps,
        &["2 Done 'select 1; select 2' time=0 cpu=0 rows=2 counts=1..=3 batch"],
    );
}

#[test]
fn nested_plans_have_counts_of_their_own_and_utility_commands_have_none() {
    #[rustfmt::skip]
    let steps = [
        Begin("call p()"), Count(1), Execute(0),
        Count(2), Plan(1, "select 2"), PlanEnd(1, 1),
        Utility(1, "analyze t"), UtilityReturn(1), Complete(0), Ready,
    ];
    check(
        TableSubject::Coordinator,
        &steps,
        &[
            "2 Done 'select 2' time=0 cpu=0 rows=1 in=1 depth=1 counts=2..=2",
            "u1 Done 'analyze t' time=0 cpu=0 rows=? in=1 depth=1 counts=2..=2",
            "1 Done 'call p()' time=0 cpu=0 rows=0 calls=2 counts=1..=2",
        ],
    );
}

#[test]
fn a_statement_that_fails_before_it_is_counted_takes_no_count() {
    #[rustfmt::skip]
    let steps = [
        Begin("selec"), Error(SYNTAX_ERROR), Ready,
    ];
    check(TableSubject::Coordinator, &steps, &["u1 Failed 'selec' time=0 cpu=0 rows=? counts=1..=0 (42601)"]);
}

#[test]
fn a_new_session_id_is_reported_as_soon_as_the_statement_is_over() {
    let steps = [Begin("select 1"), Count(2), Error(DIVISION_BY_ZERO), NewSessionId(8), Ready];
    check(
        TableSubject::Coordinator,
        &steps,
        &["2 Failed 'select 1' time=0 cpu=0 rows=? counts=1..=2 (22012)", "session is now 8"],
    );
}

#[test]
fn a_statement_that_loses_its_gang_ends_under_the_old_session_id() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Count(2), Execute(0), Error(DIVISION_BY_ZERO), NewSessionId(8), Ready,
        Begin("select 1"), Count(2), Execute(0), Complete(1), Ready,
    ];
    check(
        TableSubject::Coordinator,
        &steps,
        &[
            "2 Failed 'select 1' time=0 cpu=0 rows=? counts=1..=2 (22012)",
            "session is now 8",
            "2 Done 'select 1' time=0 cpu=0 rows=1 counts=1..=2",
        ],
    );
}
