//! Changes of level and lost records charge nothing to the wrong statement, and are marked.

use yagpcc_common::ProbeSet;

use super::{
    harness::{TableSubject, check},
    steps::{Step, Step::*},
};

#[test]
fn a_statement_that_loses_its_uprobes_is_finished_from_the_reply() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1; select 2; select 3"), Execute(0), Complete(1),
        Execute(0), Work(2), Probes(ProbeSet::Lean), Work(3), Reply("", "C2 C3"),
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "1 Done 'select 1' time=0 cpu=0 rows=1",
            "2 Done 'select 2; select 3' time=5 cpu=5 rows=5 lean batch",
        ],
    );
}

#[test]
fn the_last_calls_of_a_batch_that_loses_its_uprobes_keep_their_shape() {
    #[rustfmt::skip]
    let steps = [
        Begin("BEGIN"), Execute(0), Complete(0),
        Begin("select a"), Execute(0), Work(2), Probes(ProbeSet::Lean), Work(3),
        Request("P,BEGIN,|B,,|E,|B,a,|E,|B,a,|E,|S"), Reply("select a", "CSELECT_1, 2 CSELECT_1,"),
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &["1 Done 'BEGIN' time=0 cpu=0 rows=0", "2 Done 'select a' time=5 cpu=5 rows=2 x2 lean"],
    );
}

/// pgJDBC opens a batch with such a round trip.
#[test]
fn a_statement_that_is_only_prepared_as_the_uprobes_go_is_no_call() {
    let rest = [Probes(ProbeSet::Lean), Request("P,BEGIN,|B,,|E,|Pa,select a,|DSa,|S"), Flush("")];
    let next = [Receive, Work(2), Request("B,a,|E,|S"), Reply("select a", "2 CSELECT_1,")];
    let begin = [Begin("BEGIN"), Execute(0)];
    let check_from = |start: &[Step], reply, first| {
        let steps = [start, &rest, &[Reply("select a", reply)], &next].concat();
        check(TableSubject::Postgres, &steps, &[first, "2 Done 'select a' time=2 cpu=2 rows=1 lean"]);
    };
    check_from(&begin, "CBEGIN, 1 t n", "1 Done 'BEGIN' time=0 cpu=0 rows=0 lean");
    let prepare = [Complete(0), Begin("select a")];
    check_from(&[&begin[..], &prepare].concat(), "1 t n", "1 Done 'BEGIN' time=0 cpu=0 rows=0");
}

#[test]
fn the_one_call_after_the_uprobes_is_not_taken_for_a_statement_that_is_only_prepared() {
    #[rustfmt::skip]
    let steps = [
        Begin("BEGIN"), Execute(0), Complete(0), Probes(ProbeSet::Lean), Work(3),
        Request("P,BEGIN,|B,,|E,|B,a,|E,|Pb,select b,|S"), Flush("CBEGIN,"), Reply("select b", "2 CSELECT_4, 1"),
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &["1 Done 'BEGIN' time=0 cpu=0 rows=0", "2 Done 'select a' time=3 cpu=3 rows=4 lean"],
    );
}

#[test]
fn a_statement_whose_parse_passed_before_the_uprobes_counts_from_its_receive() {
    #[rustfmt::skip]
    let steps = [
        Probes(ProbeSet::Lean), ReadyWithNothing,
        Wait(9), Receive, Work(2), Probes(ProbeSet::Nested),
        Begin("select 1"), Execute(0), Work(3), Complete(1), Ready,
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'select 1' time=5 cpu=5 rows=1 startup=2"]);
}

#[test]
fn nested_statements_are_given_up_when_the_probes_change() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Execute(0), Plan(1, "select 2"), Work(2),
        Probes(ProbeSet::Statements), Work(3), Complete(1), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "2 Done 'select 2' time=5+ cpu=5+ rows=? in=1 depth=1 no-outcome",
            "1 Done 'select 1' time=5 cpu=5 rows=1 calls=1+",
        ],
    );
}

/// Row 18 of the transition table.
#[test]
fn after_a_loss_the_next_lean_statement_has_no_counters() {
    #[rustfmt::skip]
    let steps = [
        Probes(ProbeSet::Lean), ReadyWithNothing,
        Receive, Work(30), Sample("select 1"), Work(70), LoseRecord,
        Receive, Work(2), Reply("select 2", "C1"),
        Receive, Work(3), Reply("select 3", "C1"),
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "1 Started 'select 1' time=30 cpu=30 rows=? lean",
            "1 Done 'select 1' time=30+ cpu=30+ rows=? lean no-outcome",
            "2 Done 'select 2' time=2 cpu=? rows=1 lean",
            "3 Done 'select 3' time=3 cpu=3 rows=1 lean",
        ],
    );
}

#[test]
fn a_sample_that_finds_the_backend_idle_makes_up_for_a_loss() {
    #[rustfmt::skip]
    let steps = [
        Probes(ProbeSet::Lean), ReadyWithNothing,
        Work(70), LoseRecord, SampleIdle,
        Receive, Work(2), Reply("select 2", "C1"),
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'select 2' time=2 cpu=2 rows=1 lean"]);
}

#[test]
fn a_lost_nested_record_leaves_the_top_level_statement_whole() {
    #[rustfmt::skip]
    let steps = [
        Begin("select 1"), Execute(0), Plan(1, "select 2"), Work(2), LoseNestedRecord,
        Work(3), Complete(1), Ready,
    ];
    check(
        TableSubject::Postgres,
        &steps,
        &[
            "2 Done 'select 2' time=0+ cpu=0+ rows=? in=1 depth=1 no-outcome",
            "1 Done 'select 1' time=5 cpu=5 rows=1 calls=1+",
        ],
    );
}

/// Row 18 of the transition table.
#[test]
fn a_receive_from_before_a_gap_dates_no_statement() {
    #[rustfmt::skip]
    let steps = [
        Receive, Work(70), Gap,
        Begin("select 1"), Execute(0), Work(2), Complete(1), Ready,
    ];
    check(TableSubject::Postgres, &steps, &["1 Done 'select 1' time=2 cpu=2 rows=1"]);
}
