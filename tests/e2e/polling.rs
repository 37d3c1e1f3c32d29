//! The procfs level, reached as `auto` reaches it: as the server's own user, who cannot load eBPF.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use ::procfs::process::Process;
use nix::sys::signal::Signal;
use yagpcc_model::sql::{Analyzer, TextEnding};
use yagpcc_proto::QueryStatus;
use yagpcc_tests::{
    cpu_seconds, eventually,
    message::{bind, execute, extended, parse, query, sync},
    signal,
};

use crate::rig::{Described, Figures, Setup, assert_near, burn, tests_for};

tests_for! {
    together [
        totals_are_exact_and_statements_sampled,
        parallel_workers_count_toward_their_leader,
        a_running_statement_has_its_whole_text,
        a_statement_whose_last_work_no_poll_saw_is_partial,
        a_session_that_was_logging_in_at_a_poll_is_new,
    ]
    procfs: 15 Procfs, procfs_12: 12 Procfs, procfs_18: 18 Procfs,
}

/// The time between two polls, and a little more for a busy machine.
const INTERVAL: f64 = 0.6;

fn totals_are_exact_and_statements_sampled(setup: Setup) {
    let rig = setup.start_with(&["work_mem = 256kB", "log_temp_files = 0"], "");
    let status = rig.agent.status();
    assert!(
        status.collector_level == "procfs" && status.level_reason.contains("not permitted"),
        "{status:?}"
    );
    assert!(rig.agent.log().contains("falling back to procfs"));

    let (mut client, mut gate) = (rig.server.connect(), rig.server.connect());
    gate.run("select pg_advisory_lock(1)");
    client.run(&burn(1_000_000));
    rig.session_when(&client, "a quiet poll", |session| {
        session.text() == burn(1_000_000) && session.running_query_level == 0
    });
    let (before, started) = (cpu_seconds(client.pid), Instant::now());
    let sql = "select pg_advisory_lock(1), pg_sleep(1) from (select md5(generate_series(1, 500000)::text) order by 1 offset 499999) s";
    client.start(sql);

    let key = rig.running(&client).key();
    let live = rig.stat_when(key, "it to wait", |stat| stat.session_state == "blocked");
    assert_eq!((live.text(), &*live.quality().collector_level), (sql, "procfs"));
    assert!(
        live.quality().sampled.contains(&"runningTimeSeconds".into())
            && live.lacks("ntuples")
            && live.lacks("shared_blks_hit")
    );
    gate.run("select pg_advisory_unlock(1)");
    client.receive();
    let elapsed = started.elapsed().as_secs_f64();

    let done = rig.stat_when(key, "its end", |stat| stat.completed);
    assert!(
        done.query_status() == QueryStatus::Done && done.lacks("status"),
        "polling cannot tell a success from a failure"
    );
    assert_near("elapsed", done.executor().total, elapsed, 0.0, INTERVAL);
    assert_near("CPU", done.cpu(), cpu_seconds(client.pid) - before, 0.02, 0.002);
    let logged: f64 =
        rig.server.log().rsplit_once("size ").unwrap().1.lines().next().unwrap().parse().unwrap();
    assert_near("spill", done.spill().total_bytes as f64, logged, 0.0, 0.0);

    let (total, io) = (
        rig.agent.session(client.pid).unwrap().total_metrics.system(),
        Process::new(client.pid).unwrap().io().unwrap(),
    );
    assert_eq!(
        (total.rchar, total.wchar, total.syscw, total.write_bytes),
        (io.rchar, io.wchar, io.syscw, io.write_bytes)
    );
    assert_near("the session's CPU", total.running_time_seconds, cpu_seconds(client.pid), 0.0, 1e-6);

    let pid = client.pid;
    client.start("select pg_sleep(60)");
    let key = rig.running(&client).key();
    gate.run(&format!("select pg_terminate_backend({pid})"));
    rig.stat_when(key, "a statement to end with its backend", |stat| stat.completed);
    eventually("the session to go", || rig.agent.session(pid).is_none().then_some(()));
}

fn parallel_workers_count_toward_their_leader(setup: Setup) {
    let rig = setup.start_with(
        &[
            "parallel_setup_cost = 0",
            "min_parallel_table_scan_size = 0",
            "parallel_leader_participation = off",
        ],
        "",
    );
    let mut client = rig.server.connect();
    client.run("create table t as select generate_series(1, 20000) n; analyze t");
    rig.session_when(&client, "a quiet poll", |session| session.info().end_time.is_some());
    client.start("select count(*) from t a, t b, t c where a.n + b.n + c.n < 0");
    let key = rig.running(&client).key();
    let stat = rig.stat_when(key, "the workers' time", |stat| stat.cpu() > 1.0);
    assert!(cpu_seconds(client.pid) < 0.5 && stat.quality().is_partial);
}

/// A statement of exactly `bytes` that waits for an advisory lock, and ends in the name `ending`.
fn long_statement(bytes: usize, ending: &str) -> String {
    let mut sql = String::from("select pg_advisory_xact_lock(1)");
    while sql.len() + 100 < bytes {
        sql.push_str(", 'é' as padding");
    }
    format!("{sql}{}, 1 as {ending}", " ".repeat(bytes - sql.len() - ", 1 as ".len() - ending.len()))
}

fn a_running_statement_has_its_whole_text(setup: Setup) {
    let rig = setup.start(&[]);
    let (mut client, mut gate) = (rig.server.connect(), rig.server.connect());
    let [simple, unnamed, named] = ["simple", "unnamed", "named"].map(|ending| long_statement(8192, ending));
    // This one fills the status entry, which cannot show that nothing follows.
    let just_fitting = long_statement(1023, "fitting");
    client.exchange(&[parse("kept", &named), sync()]);
    for (sql, request) in [
        (&simple, query(&simple)),
        (&unnamed, [extended(&unnamed), sync()].concat()),
        (&named, [bind("kept"), execute(0), sync()].concat()),
        (&just_fitting, query(&just_fitting)),
    ] {
        gate.run("select pg_advisory_lock(1)");
        client.send(&request);
        let key = rig.running(&client).key();
        gate.run("select pg_advisory_unlock(1)");
        client.receive();

        let done = rig.stat_when(key, "its end", |stat| stat.completed);
        let query_id = Analyzer::default().analyze(sql, TextEnding::Whole).shape.id;
        assert_eq!((done.text().len(), done.info().query_text_cut), (sql.len(), false));
        assert_eq!((done.text(), done.info().query_id), (sql.as_str(), query_id));
    }
}

/// Stopping the agent makes a long pause between two polls, as a slow pace does.
fn a_statement_whose_last_work_no_poll_saw_is_partial(setup: Setup) {
    let rig = setup.start(&[]);
    let (mut client, mut gate) = (rig.server.connect(), rig.server.connect());
    gate.run("select pg_advisory_lock(1)");
    eventually("the session", || rig.agent.session(client.session));
    let began = Instant::now();
    client.start(&format!("select pg_advisory_xact_lock(1), pg_sleep(1), ({})", burn(1_000_000)));
    let running = rig.running(&client);
    assert!(!running.quality().is_partial, "{running:?}");

    signal(rig.agent.pid(), Signal::SIGSTOP);
    gate.run("select pg_advisory_unlock(1)");
    client.receive();
    client.run("select 1");
    // The later statement has the greater part of the pause, and so gets all of its work.
    sleep(began.elapsed() + Duration::from_millis(100));
    signal(rig.agent.pid(), Signal::SIGCONT);

    let done = rig.stat_when(running.key(), "its end", |stat| stat.completed);
    assert!(done.quality().partial.contains(&"runningTimeSeconds".into()), "{:?}", done.quality());
}

/// A backend has its start time from its fork, and shows in `pg_stat_activity` only once it has logged in.
fn a_session_that_was_logging_in_at_a_poll_is_new(setup: Setup) {
    let rig = setup.start(&[]);
    let mut admin = rig.server.connect();
    admin.run("alter system set pre_auth_delay = 2");
    admin.run("select pg_reload_conf()");
    eventually("the setting", || (admin.value::<String>("show pre_auth_delay") == "2s").then_some(()));

    let mut client = rig.server.connect();
    client.run("select 'first'");
    let session = rig.session_when(&client, "its text", |session| session.text() == "select 'first'");
    assert!(session.info().end_time.is_some(), "{session:?}");
}
