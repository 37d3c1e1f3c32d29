//! A statement that outlives its agent, or its collector, stays one call under one key.

use std::time::Instant;

use nix::sys::signal::Signal;
use yagpcc_proto::{QueryKey, QueryStat, QueryStatus, ext::v1::HistoryFilter};
use yagpcc_tests::{Agent, Client, Postgres, cpu_seconds, eventually};

use crate::{
    history::{list, wait_for},
    rig::{Described, Figures, Level, Rig, Setup, assert_near, burn, printed, tests_for},
};

tests_for! {
    together [a_statement_outlives_a_stop_and_a_kill, files_from_before_the_agents_start_are_running_spill]
    detail: 15 Detail, lean: 12 Lean, procfs: 18 Procfs,
}

tests_for! {
    together [
        a_statement_outlives_a_pause_and_changes_of_source,
        a_statement_that_ends_unseen_is_stored_as_it_stood,
        parallel_workers_are_followed_across_a_restart,
        a_functions_later_steps_are_listed,
        an_agent_starts_while_the_killed_one_is_still_exiting,
    ]
    at_detail: 15 Detail,
}

/// A statement that waits for the test at each of its gates, which are advisory locks.
struct Gated {
    keeper: Client,
    passed: u32,
}

impl Gated {
    fn new(server: &Postgres, gates: u32) -> Self {
        let mut keeper = server.connect();
        keeper.run(&format!("select pg_advisory_lock(gate) from generate_series(1, {gates}) gate"));
        Self { keeper, passed: 0 }
    }

    /// Waits until the statement stands at its next gate.
    fn await_arrival(&mut self) {
        let waits =
            format!("select count(*) from pg_locks where objid = {} and not granted", self.passed + 1);
        eventually("the statement to reach its gate", || {
            (self.keeper.value::<u32>(&waits) > 0).then_some(())
        });
    }

    fn open_next(&mut self) {
        self.passed += 1;
        self.keeper.run(&format!("select pg_advisory_unlock({})", self.passed));
    }
}

/// It works before each gate and after the last.
fn work_and_wait(gates: u32) -> String {
    let work = burn(1_000_000);
    let steps: Vec<_> =
        (1..=gates).map(|gate| format!("({work}), pg_advisory_xact_lock_shared({gate})")).collect();
    format!("select 'outlives', {}, ({work})", steps.join(", "))
}

fn stored(agent: &Agent) -> Vec<QueryStat> {
    list(agent, HistoryFilter { text: "'outlives'".into(), ..HistoryFilter::default() }, "")
}

#[track_caller]
pub fn assert_running(rig: &Rig, client: &Client, key: QueryKey) {
    assert!(!rig.stat(key).completed, "{:?}", rig.stat(key));
    assert_eq!(rig.running(client).key(), key);
    assert_eq!(stored(&rig.agent), []);
}

/// Returns the statement once history has it as one call that has ended.
#[track_caller]
pub fn stored_once(agent: &Agent, key: QueryKey) -> QueryStat {
    let ended = eventually("its end", || agent.query(key).ok()?.query_stat.filter(|stat| stat.completed));
    let all = eventually("its end to be stored", || {
        Some(stored(agent))
            .filter(|all| all.iter().any(|it| (it.executor().total - ended.executor().total).abs() < 1e-3))
    });
    assert_eq!(all.iter().map(Described::key).collect::<Vec<_>>(), [key]);
    wait_for(agent, "'outlives'", 1);
    ended
}

/// It opens one gate, and returns the agent that runs afterwards.
type Interruption<'a> = &'a dyn Fn(Agent, &mut Gated) -> Agent;

/// Runs a statement through each interruption, and compares it with the kernel's figures.
fn check_through(mut rig: Rig, level: Level, interruptions: &[Interruption]) {
    let gates = u32::try_from(interruptions.len()).unwrap() + 1;
    let (mut gated, mut client) = (Gated::new(&rig.server, gates), rig.server.connect());
    eventually("the session", || rig.agent.session(client.session));
    let (began, cpu_before) = (Instant::now(), cpu_seconds(client.pid));
    client.start(&work_and_wait(gates));
    let key = rig.running(&client).key();
    gated.await_arrival();
    for interrupt in interruptions {
        rig.agent = interrupt(rig.agent, &mut gated);
        assert_running(&rig, &client, key);
    }
    let at_least = began.elapsed().as_secs_f64() - 0.1;
    gated.open_next();
    assert_eq!(client.receive().error, None);
    let (at_most, cpu) = (began.elapsed().as_secs_f64() + 0.1, cpu_seconds(client.pid) - cpu_before);

    let ended = stored_once(&rig.agent, key);
    assert_eq!(ended.query_status(), QueryStatus::Done);
    assert!(level == Level::Procfs || !ended.lacks("status"), "{ended:?}");
    assert!((at_least..at_most).contains(&ended.executor().total), "{at_least} to {at_most}: {ended:?}");
    assert_near("CPU", ended.cpu(), cpu, 0.02, 0.01);
}

fn work_on(gated: &mut Gated) {
    gated.open_next();
    gated.await_arrival();
}

fn a_statement_outlives_a_stop_and_a_kill(setup: Setup) {
    let restart = |agent: Agent, gated: &mut Gated, how| {
        let launch = agent.stop(how);
        work_on(gated);
        launch.start()
    };
    let stop = |agent, gated: &mut Gated| restart(agent, gated, Signal::SIGTERM);
    let kill = |agent, gated: &mut Gated| restart(agent, gated, Signal::SIGKILL);
    // The statement is then brief enough for a bucket, which could not replace what the first agent stored.
    let rig = setup.start_with(&[], "--min-precise-duration 1h");
    check_through(rig, setup.level, &[&kill, &stop, &kill]);
}

fn a_statement_outlives_a_pause_and_changes_of_source(setup: Setup) {
    let pause = |agent: Agent, gated: &mut Gated| {
        agent.suspend();
        work_on(gated);
        agent.resume();
        agent
    };
    let change = |agent: Agent, gated: &mut Gated, level: &str| {
        printed(&agent.cli(&["cluster", "set", &format!("collector={level}")])).unwrap();
        eventually(level, || (agent.status().collector_level == level).then_some(()));
        work_on(gated);
        agent
    };
    let poll = |agent, gated: &mut Gated| change(agent, gated, "procfs");
    let probe = |agent, gated: &mut Gated| change(agent, gated, "detail");
    check_through(setup.start(&[]), setup.level, &[&pause, &poll, &probe]);
}

fn a_statement_that_ends_unseen_is_stored_as_it_stood(setup: Setup) {
    let rig = setup.start(&[]);
    let (mut gated, mut client) = (Gated::new(&rig.server, 2), rig.server.connect());
    client.start(&work_and_wait(1));
    let key = rig.running(&client).key();
    let launch = rig.agent.stop(Signal::SIGTERM);
    gated.open_next();
    client.receive();
    client.start("select pg_advisory_xact_lock_shared(2)");
    gated.await_arrival();

    let rig = Rig { agent: launch.start(), ..rig };
    assert_ne!(rig.running(&client).key(), key);
    assert!(stored_once(&rig.agent, key).lacks("status"));
}

fn parallel_workers_are_followed_across_a_restart(setup: Setup) {
    let mut rig = setup.start(&[]);
    // PostgreSQL 12 lets no worker take an advisory lock, so its gate is a table.
    let (mut keeper, mut client) = (rig.server.connect(), rig.server.connect());
    keeper.run("create table gate ()");
    keeper.run("begin; lock table gate");
    client.run(
        "select set_config(name, 'on', false) from pg_settings \
         where name in ('force_parallel_mode', 'debug_parallel_query')",
    );
    client.run(&format!(
        "create function work() returns void language plpgsql parallel safe as $$ begin \
            perform ({}); perform from gate; end $$",
        burn(3_000_000)
    ));
    client.start("select 'outlives', work()");
    let key = rig.running(&client).key();
    eventually("the worker to reach its gate", || {
        (keeper.value::<u32>("select count(*) from pg_locks where not granted") > 0).then_some(())
    });
    let children = rig.server.children();
    let (worker, _) = children.iter().find(|(_, title)| title.contains("parallel worker")).unwrap();
    let used = cpu_seconds(*worker);

    rig.agent = rig.agent.stop(Signal::SIGKILL).start();
    keeper.run("commit");
    assert_eq!(client.receive().error, None);
    assert_near("CPU", stored_once(&rig.agent, key).cpu(), used, 0.05, 0.05);
}

fn files_from_before_the_agents_start_are_running_spill(setup: Setup) {
    let mut rig = setup.start(&["work_mem = 64kB"]);
    let mut client = rig.server.connect();
    client.start("select pg_sleep(600) from generate_series(1, 300000)");
    let key = rig.running(&client).key();
    let sleepers = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
    let mut admin = rig.server.connect();
    eventually("its sleep", || (admin.value::<u32>(sleepers) == 1).then_some(()));
    let on_disk: i64 = admin.value("select sum(size) from pg_ls_tmpdir()");
    assert!(on_disk > 1 << 20, "{on_disk}");
    rig.stat_when(key, "its file", |stat| stat.spill().total_bytes == on_disk);

    rig.agent = rig.agent.stop(Signal::SIGTERM).start();
    assert_eq!(rig.running(&client).key(), key);
    rig.stat_when(key, "its file again", |stat| stat.spill().total_bytes == on_disk);
}

fn an_agent_starts_while_the_killed_one_is_still_exiting(setup: Setup) {
    let rig = setup.start(&[]);
    yagpcc_tests::signal(rig.agent.pid(), Signal::SIGKILL);
    assert_eq!(rig.agent.launch.clone().start().status().collector_level, "detail");
}

fn a_functions_later_steps_are_listed(setup: Setup) {
    let mut rig = setup.start(&[]);
    let (mut gated, mut client) = (Gated::new(&rig.server, 1), rig.server.connect());
    client.run(
        "create function steps() returns setof int language plpgsql as $$ begin \
            perform pg_advisory_xact_lock_shared(1); perform pg_sleep(0.5); perform generate_series(1, 7); \
            for n in 1..7 loop return next n; end loop; end $$",
    );
    client.start("select 'outlives', steps()");
    let key = rig.running(&client).key();
    gated.await_arrival();
    rig.agent = rig.agent.stop(Signal::SIGKILL).start();
    gated.open_next();
    client.receive();

    let all = rig.all_since(&mut client);
    let [top, sleep, series] = &all[..] else { panic!("{all:?}") };
    assert_eq!((top.key(), top.rows(), &*top.quality().collector_level), (key, 7, "detail"));
    assert!(top.quality().partial.contains(&"inherited_calls".into()), "{top:?}");
    assert_eq!([sleep.parent_key, series.parent_key], [Some(key); 2]);
    assert!(sleep.executor().total >= 0.5 && series.rows() == 7, "{all:?}");
}
