//! Statements inside functions have their parents, their depths and their own figures.

use yagpcc_common::ProbeSet;

use super::{
    harness::{TableSubject, check},
    steps::{DIVISION_BY_ZERO, Step::*},
};

#[test]
fn parents_include_their_children() {
    #[rustfmt::skip]
    let steps = [
        Begin("call p()"), Execute(0), Work(1),
        Plan(1, "select f()"), Work(2),
        Plan(2, "select 2"), Work(30), Sample("call p()"), PlanEnd(2, 7),
        PlanEnd(1, 1), Complete(0), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "1 Started 'call p()' time=33 cpu=33 rows=? calls=2",
            "2 Started 'select f()' time=32 cpu=32 rows=? in=1 depth=1 calls=1",
            "3 Started 'select 2' time=30 cpu=30 rows=? in=2 depth=2",
            "3 Done 'select 2' time=30 cpu=30 rows=7 in=2 depth=2",
            "2 Done 'select f()' time=32 cpu=32 rows=1 in=1 depth=1 calls=1",
            "1 Done 'call p()' time=33 cpu=33 rows=0 calls=2",
        ],
    );
}

#[test]
fn the_top_level_plan_is_no_nested_statement() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Plan(1, "select 1"), Execute(0), PlanEnd(1, 1), Complete(1), Ready,
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'select 1' time=0 cpu=0 rows=1"]);
}

#[test]
fn a_cursor_has_none_of_what_its_siblings_use() {
    #[rustfmt::skip]
    let steps = [
        Begin("call p()"), Execute(0),
        Cursor(1, "select n"), Work(1),
        Plan(1, "select 2"), Work(20), PlanEnd(1, 1),
        Work(2), CursorEnd(5), Complete(0), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "3 Done 'select 2' time=20 cpu=20 rows=1 in=1 depth=1",
            "2 Done 'select n' time=3 cpu=3 rows=5 in=1 depth=1",
            "1 Done 'call p()' time=23 cpu=23 rows=0 calls=2",
        ],
    );
}

#[test]
fn a_utility_command_and_its_plan_are_one_statement() {
    #[rustfmt::skip]
    let steps = [
        Begin("call p()"), Execute(0),
        Utility(1, "create table t as select"), Plan(2, "create table t as select"),
        Work(2), PlanEnd(2, 9), Work(1), UtilityReturn(1),
        Work(5), Complete(0), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "2 Done 'create table t as select' time=3 cpu=3 rows=9 in=1 depth=1",
            "1 Done 'call p()' time=8 cpu=8 rows=0 calls=1",
        ],
    );
}

#[test]
fn a_utility_command_whose_return_is_not_probed_ends_with_its_next_sibling() {
    #[rustfmt::skip]
    let steps = [
        Begin("call p()"), Execute(0),
        Utility(1, "analyze t"), Work(2),
        Plan(1, "select 2"), PlanEnd(1, 1), Complete(0), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "2 Done 'analyze t' time=2+ cpu=2+ rows=? in=1 depth=1",
            "3 Done 'select 2' time=0 cpu=0 rows=1 in=1 depth=1",
            "1 Done 'call p()' time=2 cpu=2 rows=0 calls=2",
        ],
    );
}

#[test]
fn a_caught_error_fails_only_what_it_unwinds() {
    #[rustfmt::skip]
    let steps = [
        Begin("call p()"), Execute(0),
        Plan(1, "select f()"), Plan(2, "select 1 / 0"), Work(2), Catch(2, DIVISION_BY_ZERO),
        Work(1), PlanEnd(1, 1), Complete(0), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "3 Failed 'select 1 / 0' time=2 cpu=2 rows=? in=2 depth=2 (22012)",
            "2 Done 'select f()' time=3 cpu=3 rows=1 in=1 depth=1 calls=1",
            "1 Done 'call p()' time=3 cpu=3 rows=0 calls=2",
        ],
    );
}

#[test]
fn an_error_fails_the_whole_stack_from_the_inside() {
    #[rustfmt::skip]
    let steps = [
        Begin("call p()"), Execute(0),
        Plan(1, "select f()"), Plan(2, "select 1 / 0"), Work(2), Error(DIVISION_BY_ZERO),
        Work(1), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "3 Failed 'select 1 / 0' time=2 cpu=2 rows=? in=2 depth=2 (22012)",
            "2 Failed 'select f()' time=2 cpu=2 rows=? in=1 depth=1 calls=1 (22012)",
            "1 Failed 'call p()' time=3 cpu=3 rows=? calls=2 (22012)",
        ],
    );
}

#[test]
fn a_step_that_starts_while_the_probes_leave_is_not_shown_for_ever() {
    #[rustfmt::skip]
    let steps = [
        Begin("call p()"), Execute(0), Work(1), Probes(ProbeSet::Statements), NestedProbesGone,
        Plan(1, "select 1"), Work(2), SampleWithNothingNested("call p()"),
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "2 Done 'select 1' time=0+ cpu=0+ rows=? in=1 depth=1 no-outcome",
            "1 Started 'call p()' time=3 cpu=3 rows=? calls=1+",
        ],
    );
}
