//! Waits for locks and queues on Greenplum, and who caused them.

use std::time::{Duration, SystemTime};

use nix::sys::signal::Signal;
use yagpcc_proto::ext::v1::ListWaitsRequest;
use yagpcc_tests::{Postgres, eventually};

use super::{cluster_tests, watch, with_tables};
use crate::{
    blocking::{assert_prints, key_text, took, wait_of, waiter_key, waits},
    history::{incidents::moment, storing_in},
    rig::{Figures, Level, Rig, Setup, assert_near},
    transactions::{cpu, key, session_log, text},
};

cluster_tests! {
    together [a_queue_and_a_segments_lock_are_explained_after_a_restart]
    detail: Detail, lean: Lean, procfs: Procfs,
}

cluster_tests! {
    together [a_cursor_in_a_queue_is_the_root_of_those_behind_it_across_a_restart]
    at_detail: Detail,
}

const UPDATE: &str = "update small set m = 0 where n = 1";

/// At `lean`, history is in the cluster itself.
fn a_queue_and_a_segments_lock_are_explained_after_a_restart(level: Level) {
    let settings = ["gp_enable_global_deadlock_detector = on", "gp_resource_manager = queue"];
    let server = with_tables(Postgres::start_greenplum(&settings));
    let mut admin = server.connect();
    admin.run("create resource queue narrow with (active_statements = 1)");
    admin.run("create role analyst login resource queue narrow; grant select on big, small to analyst");
    let warehouse = Some(&server).filter(|_| level == Level::Lean);
    let agent = storing_in(Setup { major: 0, level }.launch(&server, ""), warehouse).start();
    agent.wait_for_first_poll();

    let [mut holder, mut waiter] = [(); 2].map(|()| server.connect());
    // With Greenplum 6's GPORCA, an update fails once the update that it has waited for commits.
    _ = [&mut holder, &mut waiter].map(|client| client.run("set optimizer = off"));
    let [mut running, mut queued] = [(); 2].map(|()| server.try_connect("analyst", "postgres").unwrap());
    let segment: i32 = admin.value("select gp_segment_id from small where n = 1");
    let endless = "select count(pg_sleep(0.2)) from big";
    _ = ["begin", super::JOIN].map(|sql| holder.run(sql));
    holder.run(&format!("{UPDATE}; select 42"));
    waiter.start(UPDATE);
    running.start(endless);
    let in_queue = "select count(*) from pg_locks where locktype = 'resource queue'";
    eventually("its place", || (admin.value::<u32>(in_queue) == 1).then_some(()));
    queued.start("select count(*) from small");

    let stored = || {
        agent
            .call(agent.history().list_waits(ListWaitsRequest::default()))
            .map(|it| it.waits)
            .unwrap_or_default()
    };
    eventually("both waits", || (stored().len() == 2).then_some(()));
    assert_prints(&agent, &["queries"], &["waiting for resource queue narrow", "queued"]);
    holder.run("commit");
    admin.run(&format!("select pg_cancel_backend({})", running.pid));
    assert_eq!([waiter.receive().error, queued.receive().error], [None, None]);
    eventually("their ends", || stored().iter().all(|wait| wait.is_over).then_some(()));
    let agent = agent.stop(Signal::SIGTERM).start();

    let log = session_log(&agent, holder.session);
    let stored = waits(&agent);
    let row = wait_of(&stored, &waiter);
    let root = row.root.as_ref().unwrap();
    assert_eq!(
        (&*row.relation, row.segindex, root.sess_id, took(root)),
        ("small", Some(segment), holder.session.into(), UPDATE)
    );
    let queue = wait_of(&stored, &queued);
    let root = queue.root.as_ref().unwrap();
    assert_eq!((&*queue.lock_type, &*queue.relation), ("resource queue", "narrow"));
    assert_eq!((root.sess_id, took(root)), (running.session.into(), endless));
    assert_prints(&agent, &["history", "locks"], &["resource queue narrow", "a row of small"]);
    assert_prints(
        &agent,
        &["query", &key_text(waiter_key(row)), "--related"],
        &[&format!("on segment {segment}"), UPDATE],
    );

    let [transaction] = &log.transactions[..] else { panic!("{log:?}") };
    assert!(transaction.has_blocked && transaction.is_complete == (level != Level::Procfs));
    if transaction.is_complete {
        let join = log.queries.iter().find(|query| text(query) == super::JOIN).unwrap();
        assert!(cpu(join.cost.as_ref()) > 0.01, "the segments have done the join: {join:?}");
        let stat = agent.query(key(join)).unwrap().query_stat.unwrap();
        assert_near("the join's CPU", cpu(join.cost.as_ref()), stat.cpu(), 0.01, 0.0);
        let sum = log
            .queries
            .iter()
            .skip_while(|query| text(query) != "begin")
            .map(|query| cpu(query.cost.as_ref()))
            .sum();
        assert_near("the transaction's CPU", cpu(transaction.cost.as_ref()), sum, 0.01, 0.0);
    }
}

/// A cursor has a queue's only place. A transaction waits for that, and has locked a table that a third session wants.
fn a_cursor_in_a_queue_is_the_root_of_those_behind_it_across_a_restart(level: Level) {
    let Rig { agent, server } =
        watch(level, with_tables(Postgres::start_greenplum(&["gp_resource_manager = queue"])), "");
    let mut behind = server.connect();
    behind.run("create resource queue narrow with (active_statements = 1)");
    behind.run("create role analyst login resource queue narrow; grant all on big, small to analyst");
    let [mut idle, mut queued] = [(); 2].map(|()| server.try_connect("analyst", "postgres").unwrap());
    let declare = "declare c cursor for select * from big";
    _ = ["select pg_sleep(0.5)", "begin", declare, "fetch 2 from c"].map(|sql| idle.run(sql));
    _ = ["begin", "lock table small"].map(|sql| queued.run(sql));
    queued.start("select count(*) from big");
    behind.start("select count(*) from small");
    eventually("both waits", || (waits(&agent).len() == 2).then_some(()));
    for wait in waits(&agent) {
        let root = wait.root.unwrap();
        assert_eq!((root.sess_id, took(&root)), (idle.session.into(), declare));
    }

    // The cursor's figures lack the time of the restart, and the later samples of the load lack nothing.
    let agent = agent.stop(Signal::SIGTERM).start();
    agent.wait_for_first_poll();
    let later = SystemTime::now() + Duration::from_secs(4);
    let sample = eventually("a later sample", || {
        let past = Some(later).filter(|&later| later < SystemTime::now())?;
        Some(moment(&agent, past)).filter(|moment| moment.sampled.is_some())
    });
    assert!(!sample.is_partial && sample.statements.len() == 2, "{sample:?}");

    idle.run("commit");
    assert_eq!(queued.receive().error, None);
    queued.run("commit");
    assert_eq!(behind.receive().error, None);
    let log = eventually("the commit", || {
        Some(session_log(&agent, idle.session))
            .filter(|log| log.queries.iter().any(|it| text(it) == "commit"))
    });
    assert!(log.totals.unwrap().cost.unwrap().figures["total"] >= 0.5);
}
