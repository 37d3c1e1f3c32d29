//! `auto` moves between levels, and loses nothing on the way.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use yagpcc_tests::{
    eventually,
    message::{bind, execute, extended, parse, query, sync},
};

use crate::{
    history::{self, wait_for},
    rig::{Described, Figures, Level, Rig, Setup, assert_near, calls},
};

fn attached(rig: &Rig, name: &str) -> bool {
    rig.agent.status().probes.iter().any(|probe| probe.name == name && probe.attached)
}

#[test]
fn no_statement_is_lost_or_doubled_while_the_level_changes() {
    let _turn = crate::turns::alone();
    // This budget is enough for `lean`, and too little for uprobes on every statement.
    let rig = Setup::AUTO.start_with(&[], "--overhead-budget 8%");
    let (hurry, stop) = (AtomicBool::new(false), AtomicBool::new(false));
    let wait_for_level = |level: &str| {
        eventually(level, || Some(rig.agent.status()).filter(|status| status.collector_level == level))
    };
    let mut sleeper = rig.server.connect();
    sleeper.start("select pg_sleep(600)");
    let long = rig.running(&sleeper).key();

    let sent = thread::scope(|scope| {
        let requests = [
            query("select 1"),
            [extended("select 2"), sync()].concat(),
            [bind("kept"), execute(0), sync()].concat(),
        ];
        let senders = requests.map(|request| {
            let (mut client, hurry, stop) = (rig.server.connect(), &hurry, &stop);
            scope.spawn(move || {
                client.exchange(&[parse("kept", "select 3"), sync()]);
                let mut count = 0;
                while !stop.load(Ordering::Relaxed) {
                    client.exchange(std::slice::from_ref(&request));
                    count += 1;
                    // Even when calm there is nearly always a round trip under way.
                    if !hurry.load(Ordering::Relaxed) {
                        client.run("select pg_sleep(0.04)");
                        count += 1;
                    }
                    thread::sleep(Duration::from_micros(100));
                }
                (client, count)
            })
        });
        let changes = scope.spawn(|| {
            for _ in 0..2 {
                hurry.store(true, Ordering::Relaxed);
                wait_for_level("lean");
                thread::sleep(Duration::from_millis(300));
                hurry.store(false, Ordering::Relaxed);
                wait_for_level("detail");
            }
            hurry.store(true, Ordering::Relaxed);
            wait_for_level("lean");
        });
        let changed = changes.join();
        stop.store(true, Ordering::Relaxed);
        changed.map(|()| senders.map(|sender| sender.join().unwrap())).unwrap()
    });

    assert!(!attached(&rig, "pgstat_report_activity"));
    for (mut client, count) in sent {
        client.run("select 'end'");
        let session = rig.session_when(&client, "the last statement", |s| {
            s.text() == "select 'end'" && s.running_query_level == 0
        });
        assert_eq!(calls(&session), count + 1);
        rig.session_when(&client, "a row for each", |session| {
            session.total_metrics.rows() == (count + 1).cast_unsigned()
        });
    }
    assert_eq!(rig.agent.status().dropped_records, 0);

    rig.server.connect().run(&format!("select pg_cancel_backend({})", sleeper.pid));
    rig.stat_when(long, "the statement that lived through it all", |stat| stat.completed);
    assert_eq!(calls(&rig.agent.session(sleeper.pid).unwrap()), 1);
}

#[test]
fn a_hot_loop_sheds_only_the_nested_probes() {
    let _turn = crate::turns::alone();
    let rig = Setup::AUTO.start(&[]);
    assert!(
        !attached(&rig, "sock_send_length") && !attached(&rig, "sys_enter"),
        "host-wide hooks are for lean alone"
    );
    let mut client = rig.server.connect();
    client.run("do $$ begin for i in 1..300000 loop perform i; end loop; end $$");

    let status = rig.agent.status();
    let hits = status.probes.iter().find(|probe| probe.name == "standard_ExecutorStart").unwrap().hits;
    assert!(status.collector_level == "detail" && hits < 150_000, "{status:?}");
    let session = rig.session_when(&client, "its end", |session| calls(session) == 1);
    assert!(session.quality().partial.contains(&"inherited_calls".into()), "{session:?}");
    eventually("the nested probes to return", || rig.agent.status().nested_statements.then_some(()));
}

#[test]
fn a_load_past_the_budget_is_sampled_until_it_ends() {
    let _turn = crate::turns::alone();
    let rig = Setup::AUTO.start_with(&[], "");
    let mut client = rig.server.connect();
    let mut sent = 0;
    let mut send = || {
        (0..2000).for_each(|_| _ = client.run("select 1 as busy"));
        sent += 2000;
    };
    eventually("sampled", || {
        send();
        (rig.agent.status().collector_level == "sampled").then_some(())
    });
    let hits = || {
        let probes = rig.agent.status().probes.into_iter();
        probes.filter(|probe| probe.name == "sock_send_length").map(|probe| probe.hits).sum::<u64>()
    };
    let changes = rig.agent.status().level_changes;
    assert!(rig.agent.cli(&["cluster", "set", "overhead-budget=0.9%"]).status.success());
    let lowered = eventually("the lower budget", || {
        send();
        Some(rig.agent.status()).filter(|status| status.overhead_budget < 0.0095)
    });
    assert_eq!(lowered.level_changes, changes, "a lower budget must not bring the dearer probes back");
    let (before, began) = (hits(), Instant::now());
    let mut statements = 0;
    while began.elapsed() < Duration::from_secs(8) {
        send();
        statements += 2000;
    }
    // The client's sends are hits too.
    assert!(hits() - before < 2 * statements / 4, "most statements must pass with no hook");

    eventually("detail", || (rig.agent.status().collector_level == "detail").then_some(()));
    client.run("select 1 as end_of_load");
    wait_for(&rig.agent, "end_of_load", 1);
    assert_near("the calls", history::calls(&rig.agent, "as busy") as f64, f64::from(sent), 0.02, 0.0);
    assert_eq!(rig.agent.status().dropped_records, 0);
}

#[test]
fn the_agents_own_cpu_is_in_the_overhead_at_procfs() {
    let _turn = crate::turns::together();
    let rig = Setup { major: 15, level: Level::Procfs }.start(&[]);
    eventually("an overhead", || (rig.agent.status().overhead > 0.0).then_some(()));
}
