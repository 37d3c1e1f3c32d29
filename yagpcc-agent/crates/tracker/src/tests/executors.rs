//! A Greenplum executor's work goes to the message that caused it, and is counted once.

use super::{
    harness::{TableSubject, check},
    steps::Step::*,
};
use crate::{ProcessExit, UnfinishedWork};

#[test]
fn the_first_message_pays_for_the_start_of_the_process() {
    #[rustfmt::skip]
    let steps = [
        Work(7), Receive, Count(2), Work(3), Answer(1),
        Receive, Count(3), Work(30), Sample(""), Work(1), Answer(2),
        Receive, Exit(ProcessExit::Clean), Close,
    ];
    check(
        TableSubject::Executor,
        &steps,
        &["2 Done slice=1 cpu=10", "3 Started slice=1 cpu=30", "3 Done slice=2 cpu=31"],
    );
}

#[test]
fn an_error_or_a_death_ends_only_its_own_message() {
    #[rustfmt::skip]
    let steps = [
        Receive, Count(2), Error("25M01"), Answer(1),
        Receive, Count(3), Answer(1),
        Receive, Count(4), Work(1), Exit(ProcessExit::Signal(9)), Close,
    ];
    check(
        TableSubject::Executor,
        &steps,
        &["2 Canceled slice=1 cpu=0", "3 Done slice=1 cpu=0", "4 Failed slice=1 cpu=1"],
    );
}

#[test]
fn work_across_a_loss_goes_to_no_statement() {
    #[rustfmt::skip]
    let steps = [
        Receive, Count(2), Work(30), Sample(""), LoseRecord,
        Receive, Count(5), Work(70), Answer(1),
        Receive, Count(6), Work(1), Answer(1),
    ];
    check(
        TableSubject::Executor,
        &steps,
        &[
            "2 Started slice=1 cpu=30",
            "2 Done slice=1 cpu=30+",
            "0 Done slice=0 cpu=70+",
            "5 Done slice=1 cpu=0+",
            "6 Done slice=1 cpu=1",
        ],
    );
}

#[test]
fn the_next_agent_reports_only_the_rest_of_delivered_work() {
    #[rustfmt::skip]
    let steps = [
        Receive, Count(2), Work(30), Sample(""), Stop(UnfinishedWork::Delivered),
        Work(10), Restart(""), Work(5), Answer(1),
    ];
    check(
        TableSubject::Executor,
        &steps,
        &["2 Started slice=1 cpu=30", "2 Done slice=1 cpu=30+", "2 Done slice=1 cpu=15+"],
    );
}

#[test]
fn the_next_agent_reports_all_of_discarded_work_again() {
    #[rustfmt::skip]
    let steps = [
        Receive, Count(2), Work(30), Sample(""), Stop(UnfinishedWork::Discarded),
        Work(10), Restart(""), Work(5), Answer(1),
    ];
    check(
        TableSubject::Executor,
        &steps,
        &["2 Started slice=1 cpu=30", "2 Done slice=1 cpu=30+", "2 Done slice=1 cpu=45+"],
    );
}
