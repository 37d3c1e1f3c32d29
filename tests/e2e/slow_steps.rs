//! A slow statement keeps its steps and its whole text on a host that is too busy for uprobes on every statement.

use yagpcc_proto::QueryStat;
use yagpcc_tests::eventually;

use crate::rig::{Described, Figures, Setup, tests_for};

tests_for! {
    alone [the_steps_after_a_hot_loop_are_shown_while_they_run]
    auto: 15 Auto, lean: 15 Lean, sampled: 15 Sampled,
}

tests_for! {
    alone [the_quick_steps_of_a_slow_statement_are_exact]
    at_lean: 15 Lean, at_sampled: 15 Sampled,
}

fn the_steps_after_a_hot_loop_are_shown_while_they_run(setup: Setup) {
    let rig = setup.start(&[]);
    let (mut client, mut gate) = (rig.server.connect(), rig.server.connect());
    let steps = ["select pg_advisory_lock(1) as first", "select pg_advisory_lock(2) as second"];
    client.run(&format!(
        "create function job() returns void language plpgsql as $$ begin \
         for i in 1..50000 loop perform i; end loop; execute '{}'; execute '{}'; end $$",
        steps[0], steps[1]
    ));
    gate.run("select pg_advisory_lock(1), pg_advisory_lock(2)");
    client.start("select job()");
    for (lock, step) in (1..).zip(steps) {
        let session = rig.session_when(&client, step, |session| session.text() == step);
        let stack = session.running_queries_stack.iter();
        let texts: Vec<_> = stack.map(|running| &*running.query_info.as_ref().unwrap().query_text).collect();
        assert_eq!(texts, ["select job()", step]);
        gate.run(&format!("select pg_advisory_unlock({lock})"));
    }
    client.receive();
}

fn the_quick_steps_of_a_slow_statement_are_exact(setup: Setup) {
    let rig = setup.start(&[]);
    let (mut client, mut gate) = (rig.server.connect(), rig.server.connect());
    let padding = "x".repeat(5000);
    let job = format!(
        "do $$ begin perform pg_advisory_lock(1); \
         for i in 1..3 loop execute 'select pg_sleep(0.02) from generate_series(1, 2)'; end loop; end $$ -- {padding}"
    );
    gate.run("select pg_advisory_lock(1)");
    client.start(&job);
    // The uprobes of one process show in its own copy of the server's code.
    let patched = || {
        let maps = procfs::process::Process::new(client.pid).unwrap().smaps().unwrap();
        let code = maps.iter().filter(|map| map.perms.contains(procfs::process::MMPermissions::EXECUTE));
        code.map(|map| map.extension.map["Anonymous"]).sum::<u64>()
    };
    let before = patched();
    rig.session_when(&client, "the step that waits", |session| session.running_queries_stack.len() == 2);
    assert!(patched() > before);
    gate.run("select pg_advisory_unlock(1)");
    client.receive();

    let is_job = |stat: &QueryStat| stat.completed && stat.text() == job;
    let all = eventually("its end", || {
        Some(rig.agent.statements(client.session)).filter(|all| all.iter().any(is_job))
    });
    let sleeps: Vec<_> = all.iter().filter(|stat| stat.text().starts_with("select pg_sleep")).collect();
    assert_eq!(sleeps.iter().map(|stat| (stat.query_level, stat.rows())).collect::<Vec<_>>(), [(1, 2); 3]);
    for sleep in sleeps {
        assert!(sleep.executor().total >= 0.04 && !sleep.quality().is_partial, "{sleep:?}");
    }
    let steps: f64 = all.iter().filter(|stat| stat.query_level == 1).map(|stat| stat.executor().total).sum();
    assert!(steps <= all.iter().find(|stat| is_job(stat)).unwrap().executor().total);
}
