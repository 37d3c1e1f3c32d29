//! `auto` moves between levels, and loses nothing on the way.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use yagpcc_tests::{
    eventually,
    message::{bind, execute, extended, parse, query, sync},
};

use crate::rig::{Described, Figures, Rig, Setup, calls};

fn attached(rig: &Rig, name: &str) -> bool {
    rig.agent.status().probes.iter().any(|probe| probe.name == name && probe.attached)
}

#[test]
fn no_statement_is_lost_or_doubled_while_the_level_changes() {
    let _turn = crate::turns::alone();
    let rig = Setup::AUTO.start_with(&[], "");
    let (hurry, stop) = (AtomicBool::new(false), AtomicBool::new(false));
    let wait_for = |level: &str| {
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
                }
                (client, count)
            })
        });
        let changes = scope.spawn(|| {
            for _ in 0..2 {
                hurry.store(true, Ordering::Relaxed);
                wait_for("lean");
                thread::sleep(Duration::from_millis(300));
                hurry.store(false, Ordering::Relaxed);
                wait_for("detail");
            }
            hurry.store(true, Ordering::Relaxed);
            wait_for("lean");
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
fn it_says_when_even_lean_is_over_budget() {
    let _turn = crate::turns::alone();
    let rig = Setup::AUTO.start_with(&[], "--overhead-budget 0.001%");
    let mut client = rig.server.connect();
    let status = eventually("it to say so", || {
        (0..1000).for_each(|_| _ = client.run("select 1"));
        Some(rig.agent.status()).filter(|status| status.level_reason.contains("even lean"))
    });
    assert!(status.collector_level == "lean" && status.overhead > status.overhead_budget);
    assert!(rig.agent.log().contains("even lean costs more"));
}
