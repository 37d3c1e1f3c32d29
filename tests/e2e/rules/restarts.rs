//! Rules through a restart of the agent.

use std::{fs, thread::sleep, time::Duration};

use nix::sys::signal::Signal;
use yagpcc_present::units;
use yagpcc_tests::{Hook, eventually};

use super::{CANCELED, NAP, TERMINATED, connect, ending, file_of, hit_of, hits_on, start, webhook_line};
use crate::rig::{Level, Rig, Setup, printed, tests_for};

tests_for! {
    together [a_rule_acts_after_a_restart_and_does_not_repeat_itself]
    detail: 15 Detail, procfs: 15 Procfs,
}

const NOTICES: &str = "\
rules:
  - {name: running, match: {application: job}, when: {time: 300ms}, action: notify}
  - {name: open, match: {application: idler}, when: {transaction_age: 300ms}, action: notify}
";
const ACTIONS: &str = "  - {name: long, match: {application: job}, when: {time: 1s}, action: cancel}
  - {name: forgotten, match: {application: idler}, when: {idle_in_transaction: 1s}, action: terminate}
";

fn a_rule_acts_after_a_restart_and_does_not_repeat_itself(setup: Setup) {
    let hook = Hook::start(None);
    let Rig { agent, server } = start(setup, &(webhook_line(&hook) + NOTICES));
    let [mut job, mut idler] = ["job", "idler"].map(|name| connect(&server, name));
    job.start(NAP);
    idler.run("begin");
    let key = hit_of(&agent, &job, "running").statement.unwrap().query_key;
    hit_of(&agent, &idler, "open");
    eventually("both notifications", || (hook.requests().len() == 2).then_some(()));

    // An agent that is killed has only what it has saved by then.
    let is_killed = setup.level == Level::Detail;
    if is_killed {
        let saved = || fs::read_to_string(agent.launch.state().join("rules.json")).unwrap_or_default();
        eventually("the marks", || {
            (saved().matches("ssid").count() == 2 && saved().contains("\"notifications\":[]")).then_some(())
        });
        let history = rusqlite::Connection::open(agent.launch.state().join("history.db")).unwrap();
        let stored =
            || history.query_row("select count(*) from rule_hits", [], |row| row.get::<_, u32>(0)).ok();
        eventually("the hits' rows", || (stored() == Some(2)).then_some(()));
    }
    let launch = agent.stop(if is_killed { Signal::SIGKILL } else { Signal::SIGTERM });
    // The conditions of these come to hold while no agent runs.
    fs::write(file_of(&launch), webhook_line(&hook) + NOTICES + ACTIONS).unwrap();
    sleep(Duration::from_secs(1));
    let agent = launch.start();

    assert_eq!([ending(&mut job), ending(&mut idler)], [CANCELED, TERMINATED]);
    assert_eq!(hit_of(&agent, &job, "long").statement.unwrap().query_key, key);
    hook.first_accepted("forgotten");
    let rules = |client| hits_on(&agent, client).into_iter().map(|hit| hit.rule).collect::<Vec<_>>();
    assert_eq!([rules(&job), rules(&idler)], [["running", "long"], ["open", "forgotten"]]);
    assert_eq!(["running", "open"].map(|rule| hook.accepted(rule).len()), [1, 1]);
    let shown = printed(&agent.cli(&["query", &units::key(key)])).unwrap();
    assert!(
        shown.contains("the rule running matched. It had time ") && shown.contains("the rule long cancelled"),
        "{shown}"
    );
}
