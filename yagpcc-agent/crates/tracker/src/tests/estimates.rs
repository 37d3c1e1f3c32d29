//! At `sampled`, what a backend's ticks, scans and windows make of its short statements.

use yagpcc_common::ProbeSet;

use super::{
    harness::{TableSubject, play},
    steps::{Step, Step::*},
};
use crate::{BackendState, Occasion};

const INSERT: &str = "insert into t";
/// The reply to one call of [`INSERT`].
const INSERTED: &str = "2 CINSERT_0_2,";

const fn tick(text: &'static str) -> Step {
    Observe(Occasion::Tick, BackendState::Executing, text)
}

fn estimates(steps: &[Step]) -> Vec<String> {
    let before = [Start, ReadyWithNothing, Probes(ProbeSet::Sampled), CloseWindow, ReadyWithNothing];
    let mut lines = play(TableSubject::Postgres, &[&before, steps, &[Estimate]].concat());
    lines.retain(|line| line.starts_with('~'));
    lines.sort();
    lines
}

#[track_caller]
fn check_estimates(steps: &[Step], expected: &[&str]) {
    assert_eq!(estimates(steps), expected);
}

/// A batch in which a tick follows each 20 calls, and an unseen flush each 200.
fn batch(flushes: usize) -> Vec<Step> {
    let ticks = [Work(2), Calls(20, INSERTED), tick(INSERT)].repeat(10);
    [&ticks[..], &[SendUnseen]].concat().repeat(flushes)
}

#[test]
fn a_batch_that_no_window_meets_has_its_calls_and_rows() {
    check_estimates(&batch(5), &["~ 'insert into t' x1000 time=~100 cpu=~100 read=~0 rows=~2000"]);
}

#[test]
fn a_flush_between_two_ticks_hides_no_calls() {
    // The send buffer is fuller at each tick than at the one before.
    let flushed =
        |calls| [Work(2), Calls(200 - calls, INSERTED), SendUnseen, Calls(calls, INSERTED), tick(INSERT)];
    let ticks = [40, 50, 60, 70, 80].map(flushed).concat();
    check_estimates(&ticks, &["~ 'insert into t' x0 time=~0+ cpu=~10 read=~0 rows=?"]);

    let flush = Observe(Occasion::Flush, BackendState::Executing, INSERT);
    let window = [OpenWindow(1), flush, SendUnseen, Work(2), Calls(200, INSERTED), tick(INSERT)];
    check_estimates(
        &[&ticks[..], &window].concat(),
        &["~ 'insert into t' x1200 time=~12 cpu=~12 read=~0 rows=~2400"],
    );
}

#[test]
fn a_pipeline_of_several_statements_is_no_batch_of_the_one_that_ticks_find() {
    let expected = ["~ 'insert into t' x10 time=~20+ cpu=~20 read=? rows=?"];
    check_estimates(&[&[Request("B,a,|E,|B,b,|E,")], &batch(1)[..]].concat(), &expected);
    let mixed = [Work(2), Calls(10, "2 CINSERT_0_2, 2 CDELETE_1,"), tick(INSERT)];
    check_estimates(&mixed.repeat(10), &expected);
}

#[test]
fn a_lone_tick_in_another_message_of_a_long_statement_is_no_further_call() {
    let call = [&[Calls(3, "")][..], &[Work(2), tick("select a")].repeat(10)].concat();
    let idle = BackendState::Idle { in_transaction: false };
    let stray = [Calls(1, ""), Work(2), Observe(Occasion::Tick, idle, "select a")];
    let lines = estimates(&[&call.repeat(6)[..], &stray].concat());
    assert!(
        lines.iter().any(|line| line.starts_with("~ 'select a' x6 ") && line.contains("cpu=~122 ")),
        "{lines:?}"
    );
}

#[test]
fn a_statement_that_only_scans_find_has_its_calls_and_time() {
    let call = [Calls(1, ""), Wait(75), Scan("select a"), Wait(50), Scan("select a"), Wait(25)];
    check_estimates(
        &[&call.repeat(4)[..], &[Work(1)]].concat(),
        &[
            "~ 'Other queries' x0 time=~0 cpu=~1 read=~0 rows=~0",
            "~ 'select a' x4 time=~600 cpu=~0 read=? rows=?",
        ],
    );
}

#[test]
fn a_window_gives_the_rows_of_a_statement_that_a_scan_has_counted() {
    let call = [Calls(1, ""), Wait(75), Scan("select a"), Wait(25)];
    check_estimates(
        &[&call.repeat(2)[..], &[OpenWindow(1), Reply("select a", "CSELECT_3,")]].concat(),
        &["~ 'select a' x2 time=~200 cpu=~0 read=? rows=~6"],
    );
}

#[test]
fn a_short_parallel_statement_has_all_that_its_workers_have_used() {
    let ticks = [Start, Work(1), tick("select a"), Work(2), tick("select a"), Work(1)];
    let end = [WorkerExit(4), Work(1), tick("select a"), WorkerExit(4), Work(1)];
    check_estimates(&[&ticks[..], &end].concat(), &["~ 'select a' x1 time=~6 cpu=~14 read=~8 rows=?"]);
    check_estimates(
        &[Start, Wait(2), Work(2), tick("select a"), Wait(1), WorkerExit(4), WorkerExit(4)],
        &["~ 'select a' x1 time=~5 cpu=~10 read=~8 rows=?"],
    );
}

#[test]
fn the_workers_of_a_statement_that_no_tick_has_found_are_not_those_of_the_one_before() {
    check_estimates(
        &[Start, Work(2), tick("select a"), Work(2), tick("select a"), Start, Wait(30), WorkerExit(20)],
        &[
            "~ 'Other queries' x2 time=~0+ cpu=~19 read=~20 rows=~0+",
            "~ 'select a' x1 time=~5 cpu=~5 read=~0 rows=?",
        ],
    );
}

#[test]
fn two_calls_of_a_quiet_session_are_not_one_that_has_lasted_from_the_first_to_the_second() {
    let call =
        [Calls(1, ""), Work(2), Observe(Occasion::Tick, BackendState::Preparing, "select a"), Wait(500)];
    check_estimates(&call.repeat(8), &["~ 'select a' x8 time=~16+ cpu=~16 read=? rows=?"]);
}

#[test]
fn each_statement_of_a_pipeline_in_a_window_has_its_own_rows() {
    let request = Request("B,a,|E,|B,b,|E,|B,a,|E,|S");
    let reply = Reply("select a", "2 CSELECT_3, 2 CSELECT_10, 2 CSELECT_5,");
    let (first, second) =
        ([Start, Work(2), tick("select b"), Work(2), tick("select b")], [Start, request, reply]);
    check_estimates(
        &[&[OpenWindow(1), ReadyWithNothing], &first[..], &second].concat(),
        &["~ 'select a' x2 time=~0 cpu=? read=? rows=~8", "~ 'select b' x1 time=~5 cpu=~4 read=~0 rows=~10"],
    );
}

#[test]
fn a_slow_statement_is_not_counted_again_with_its_pipeline() {
    let next_message = Observe(Occasion::NextMessage, BackendState::Preparing, "select b");
    let end = [OpenWindow(1), Request("B,a,|E,|B,b,|E,|S"), Reply("select b", "2 CSELECT_3, 2 CSELECT_1,")];
    check_estimates(
        &[&[Calls(1, ""), Wait(300), Sample("select a"), next_message, Calls(1, "")], &end[..]].concat(),
        &["~ 'select b' x1 time=~0 cpu=? read=? rows=~1"],
    );
}

#[test]
fn a_scan_adds_no_time_to_a_statement_that_ticks_have_followed_to_its_end() {
    let ticks = [Work(2), tick("select a")].repeat(30);
    check_estimates(
        &[&[Calls(1, "")], &ticks[..], &[Scan("select a"), Work(2), tick("select a")]].concat(),
        &["~ 'select a' x1 time=~63 cpu=~62 read=~0 rows=?"],
    );
}

#[test]
fn a_tick_in_a_worker_counts_a_known_statement_whose_leader_only_waits() {
    let known = [
        Calls(1, ""),
        Work(2),
        tick("select a"),
        Work(2),
        tick("select a"),
        Calls(1, ""),
        Work(2),
        tick("begin"),
    ];
    let parallel = |text| [Calls(1, ""), Wait(10), WorkerTick(text), Wait(10), WorkerExit(18)];
    check_estimates(
        &[&known[..], &parallel("select a"), &parallel("select nested")].concat(),
        &[
            "~ 'Other queries' x0 time=~0 cpu=~14 read=~0 rows=~0",
            "~ 'select a' x2 time=~25 cpu=~27 read=~36 rows=?",
        ],
    );
}

#[test]
fn a_batch_that_follows_another_has_its_calls_at_once() {
    let updates = [Work(2), Calls(20, "2 CUPDATE_1,"), tick("update t")].repeat(10);
    check_estimates(
        &[&batch(1)[..], &updates].concat(),
        &[
            "~ 'insert into t' x200 time=~20 cpu=~20 read=~0 rows=~400",
            "~ 'update t' x200 time=~20 cpu=~20 read=~0 rows=~200",
        ],
    );
}

#[test]
fn a_batch_has_the_rows_of_the_parts_in_which_no_calls_were_counted() {
    let matching_nothing = [Work(2), SendUnseen, Calls(20, "2 CINSERT_0_0,"), tick(INSERT)].repeat(10);
    let lines = estimates(&[&batch(1)[..], &matching_nothing].concat());
    let rows: u64 = lines[0].rsplit_once("rows=~").unwrap().1.parse().unwrap();
    assert!(lines[0].contains(" x400 ") && (340..=460).contains(&rows), "{lines:?}");
}

#[test]
fn a_long_run_of_an_earlier_pipeline_hides_no_call_of_one_that_a_window_cuts() {
    let earlier = [Calls(1, ""), Work(2), tick("select a"), Work(2), tick("select a"), Calls(4, "")];
    let cut = [OpenWindow(1), Request("B,a,|E,|B,b,|E,|S"), Reply("select b", "2 CSELECT_3, 2 CSELECT_1,")];
    let lines = estimates(&[&earlier[..], &cut].concat());
    assert!(lines[0].starts_with("~ 'select a' x2 "), "{lines:?}");
}

#[test]
fn a_pipeline_whose_start_has_left_the_buffer_has_the_statements_of_its_like() {
    let reply = Reply("select b", "2 CSELECT_3, 2 CSELECT_1,");
    let whole = [Start, Work(1), Request("B,a,|E,|B,b,|E,|S"), reply].repeat(2);
    let cut = [CloseWindow, Start, OpenWindow(1), Request("B,b,|E,|S"), reply];
    let lines = estimates(&[&[OpenWindow(1), ReadyWithNothing], &whole[..], &cut].concat());
    let calls: Vec<_> = lines.iter().filter(|line| line.contains("select")).map(|line| &line[..15]).collect();
    assert_eq!(calls, ["~ 'select a' x3", "~ 'select b' x3"]);
}
