//! The SQL that an `EXECUTE` is shown with.

use yagpcc_common::ProbeSet;

use super::{
    harness::{TableSubject, play},
    steps::{Step, Step::*},
};
use crate::{BackendState, Occasion};

const fn run(text: &'static str) -> [Step; 4] {
    [Begin(text), Execute(0), Complete(0), Ready]
}

/// The texts that the steps' `EXECUTE`s are reported under.
fn executed(steps: &[&[Step]]) -> Vec<String> {
    let lines = play(TableSubject::Postgres, &steps.concat());
    let texts = lines.iter().filter_map(|line| line.split('\'').nth(1));
    texts.filter(|text| text.starts_with("execute")).map(Into::into).collect()
}

#[test]
fn a_name_stands_for_what_was_last_prepared_under_it() {
    let script = [
        Begin("prepare gone as select b; execute gone"),
        Execute(0),
        Complete(0),
        Execute(0),
        Complete(0),
        Ready,
    ];
    let texts = executed(&[
        &run("prepare gone as select a"),
        &run("prepare other as select c"),
        &run("execute gone"),
        &[Begin("prepare gone as select refused"), Execute(0), Error("42P05"), Ready, Wait(5000)],
        &run("execute gone"),
        &run("deallocate gone"),
        &[Begin("execute gone"), Execute(0), Error("26000"), Ready],
        &script,
    ]);
    let [first, second] = ["execute gone /* select a */", "execute gone /* select b */"];
    assert_eq!(texts, [first, first, "execute gone", second]);
}

#[test]
fn the_backend_tells_what_was_prepared_unseen_unless_that_came_later() {
    let texts = executed(&[&run("execute early"), &run("execute later"), &run("execute gone")]);
    assert_eq!(texts, ["execute early /* select early */", "execute later", "execute gone"]);
}

#[test]
fn a_prepare_from_before_a_loss_is_not_trusted() {
    let texts = executed(&[&run("prepare gone as select a"), &[LoseRecord], &run("execute gone")]);
    assert_eq!(texts, ["execute gone"]);
}

#[test]
fn at_lean_a_string_prepares_each_of_its_names() {
    let texts = executed(&[
        &[Probes(ProbeSet::Lean)],
        &[Receive, Reply("prepare gone as select a; prepare later as select b", "CPREPARE, CPREPARE,")],
        &[Receive, Reply("execute later", "CSELECT_1,")],
        &[Receive, Reply("execute gone", "CSELECT_1,")],
    ]);
    assert_eq!(texts, ["execute later /* select b */", "execute gone /* select a */"]);
}

#[test]
fn at_sampled_only_the_backend_is_trusted() {
    let call = |text| [Calls(1, ""), Work(2), Observe(Occasion::Tick, BackendState::Executing, text)];
    let long = |text| [&call(text)[..], &call(text)[1..]].concat();
    let mut texts = executed(&[
        &run("prepare gone as select a"),
        &[Start, Probes(ProbeSet::Sampled), CloseWindow, ReadyWithNothing],
        &long("execute gone"),
        &long("execute early"),
        &[Estimate],
    ]);
    texts.sort();
    assert_eq!(texts, ["execute early /* select early */", "execute gone"]);
}
