//! A round trip in the middle of which the level changes keeps its calls and rows, or marks them.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use yagpcc_model::Metric;
use yagpcc_proto::{
    DataQuality,
    ext::v1::{GroupQueriesRequest, HistoryFilter, Totals},
};
use yagpcc_tests::{
    Agent, Client, Postgres, eventually,
    message::{bind, execute, extended, flush, parse, sync},
};

use crate::{
    history::wait_for,
    rig::{Described, Figures, Level, Rig, Setup, assert_near},
    turns,
};

const INSERT: &str = "insert into events values (nextval('progress'))";
/// The send buffer holds the replies to this many calls of it.
const CALLS_PER_BUFFER: u64 = 390;

fn set_level(agent: &Agent, level: &str) {
    assert!(agent.cli(&["cluster", "set", &format!("collector={level}")]).status.success());
    eventually(level, || (agent.status().collector_level == level).then_some(()));
}

/// A client that sends its batches in parts.
struct Loader {
    client: Client,
    admin: Client,
    sent: u64,
}

impl Loader {
    fn new(server: &Postgres) -> Self {
        let (mut client, mut admin) = (server.connect(), server.connect());
        admin.run("create table events (n int); create sequence progress");
        client.exchange(&[parse("insert", INSERT), sync()]);
        Self { client, admin, sent: 0 }
    }

    /// Sends that many calls and then `ending`, and waits until the server asks for more.
    fn send(&mut self, calls: u64, ending: &[u8]) {
        let messages = [bind("insert"), execute(0)].concat().repeat(calls.try_into().unwrap());
        self.client.send(&[&messages, ending].concat());
        self.sent += calls;
        let has_run = format!(
            "select last_value = {} and wait_event = 'ClientRead' from progress, pg_stat_activity where pid = {}",
            self.sent, self.client.pid
        );
        eventually("the inserts", || (self.admin.value::<String>(&has_run) == "t").then_some(()));
    }

    /// History's totals of the inserts, once all that has been sent is stored.
    fn stored(&mut self, agent: &Agent) -> Totals {
        self.client.run("select 1 as end_of_load");
        wait_for(agent, "end_of_load", 1);
        let filter = HistoryFilter { text: "insert into events".into(), ..HistoryFilter::default() };
        let request = GroupQueriesRequest { filter: Some(filter), ..GroupQueriesRequest::default() };
        let mut groups = agent.call(agent.history().group_queries(request)).unwrap().groups;
        assert_eq!(groups.len(), 1, "{groups:?}");
        groups.remove(0).totals.unwrap()
    }
}

fn rows(totals: &Totals) -> f64 {
    totals.figures[Metric::Rows.name()]
}

fn marks(totals: &Totals) -> &DataQuality {
    totals.data_quality.as_ref().unwrap()
}

fn start(level: Level) -> Rig {
    Setup { major: 15, level }.start(&[])
}

#[test]
fn a_batch_that_waits_for_its_client_keeps_its_calls_and_rows() {
    let _turn = turns::together();
    let rig = start(Level::Detail);
    let mut loader = Loader::new(&rig.server);
    let falls = &["detail", "lean"][..];
    // The last tag of 391 calls is split between two flushes.
    let cases = [
        (falls, 700, vec![]),
        (falls, 20, vec![]),
        (falls, CALLS_PER_BUFFER + 1, vec![]),
        (falls, 20, flush()),
        (&["lean", "detail"], 700, vec![]),
        (&["detail", "lean", "detail"], 700, vec![]),
        (&["detail", "lean", "detail"], 20, vec![]),
    ];
    for (levels, calls_per_part, ending) in cases {
        for level in levels {
            set_level(&rig.agent, level);
            loader.send(calls_per_part, &ending);
        }
        loader.client.exchange(&[sync()]);
        let case = format!("{levels:?}, {calls_per_part} calls and {ending:?} at each");
        let statements = rig.since(&mut loader.client);
        assert!(statements.iter().all(|stat| stat.text() == INSERT), "{case}: {statements:?}");
        let calls: u64 = statements.iter().map(|stat| stat.calls).sum();
        let rows: u64 = statements.iter().map(Figures::rows).sum();
        let expected = levels.len() as u64 * calls_per_part;
        assert_eq!((calls, rows), (expected, expected), "{case}");
    }
}

#[test]
fn batches_that_run_while_the_uprobes_come_and_go_keep_their_calls_and_rows() {
    let _turn = turns::alone();
    let rig = Setup { major: 15, level: Level::Detail }.start_with(&[], "");
    let mut loader = Loader::new(&rig.server);
    // At full speed the inserts would overflow the ring at `detail`.
    loader.admin.run("alter table events add check (length(repeat('x', 100000 + n % 2)) > 0)");
    let has_ended = AtomicBool::new(false);
    thread::scope(|scope| {
        let changes =
            scope.spawn(|| ["lean", "detail"].repeat(4).iter().for_each(|it| set_level(&rig.agent, it)));
        scope.spawn(|| {
            let batch = [[bind("insert"), execute(0)].concat().repeat(500), sync()];
            while !has_ended.load(Ordering::Relaxed) {
                loader.client.exchange(&batch);
                loader.sent += 500;
            }
        });
        let changed = changes.join();
        has_ended.store(true, Ordering::Relaxed);
        changed.unwrap();
    });
    let totals = loader.stored(&rig.agent);
    assert_eq!(rig.agent.status().dropped_records, 0);
    assert_eq!((totals.calls, rows(&totals)), (loader.sent, loader.sent as f64));
}

#[test]
fn a_batch_that_passes_through_sampled_has_its_calls_estimated() {
    const CALLS_PER_PART: u64 = 20_000;
    let _turn = turns::alone();
    let rig = Setup { major: 15, level: Level::Lean }.start_with(&[], "");
    let mut loader = Loader::new(&rig.server);
    let mut replies = loader.client.duplicate();
    thread::scope(|scope| {
        scope.spawn(move || replies.receive());
        for level in ["lean", "sampled", "lean"] {
            set_level(&rig.agent, level);
            loader.send(CALLS_PER_PART, &[]);
        }
        loader.client.send(&sync());
    });
    let totals = loader.stored(&rig.agent);
    assert_near("the calls", totals.calls as f64, loader.sent as f64, 0.05, 0.0);
    assert_near("the rows", rows(&totals), loader.sent as f64, 0.05, 0.0);
    assert!(marks(&totals).sampled.contains(&Metric::Elapsed.name().into()), "{totals:?}");
}

#[test]
fn a_batch_that_began_before_the_agent_counts_from_then_and_is_marked() {
    let _turn = turns::together();
    let server = Postgres::start(15, &[]);
    let mut loader = Loader::new(&server);
    loader.send(1000, &[]);
    let agent = Setup { major: 15, level: Level::Lean }.launch(&server, "").start();
    loader.send(3000, &[]);
    loader.client.exchange(&[sync()]);
    let totals = loader.stored(&agent);
    assert!((3000..=3000 + CALLS_PER_BUFFER).contains(&totals.calls), "{totals:?}");
    for figure in [Metric::Elapsed, Metric::Cpu, Metric::Rows] {
        assert!(marks(&totals).partial.contains(&figure.name().into()), "{totals:?}");
    }
}

/// Waits until the client is blocked on that advisory lock.
fn wait_for_lock(admin: &mut Client, lock: u32) {
    let waiters = format!("select count(*) from pg_locks where not granted and objid = {lock}");
    eventually("a wait for the lock", || (admin.value::<u32>(&waiters) == 1).then_some(()));
}

#[test]
fn the_rest_of_a_string_has_only_its_own_rows() {
    let _turn = turns::together();
    let rig = start(Level::Detail);
    let (mut client, mut admin) = (rig.server.connect(), rig.server.connect());
    admin.run("select pg_advisory_lock(1)");
    client.start("select generate_series(1, 5); select pg_advisory_lock(1); select generate_series(1, 2)");
    wait_for_lock(&mut admin, 1);
    set_level(&rig.agent, "lean");
    admin.run("select pg_advisory_unlock(1)");
    client.receive();
    assert_eq!(rig.since(&mut client).iter().map(Figures::rows).collect::<Vec<_>>(), [5, 3]);
}

#[test]
fn a_statement_that_ends_while_the_uprobes_are_away_is_not_charged_for_the_next() {
    let _turn = turns::together();
    let rig = start(Level::Detail);
    let (mut client, mut admin) = (rig.server.connect(), rig.server.connect());
    let [first, second] = ["select pg_advisory_lock(1)", "select pg_advisory_lock(2), generate_series(1, 4)"];
    admin.run("select pg_advisory_lock(1), pg_advisory_lock(2)");
    client.send(&[extended(first), extended(second), sync()].concat());
    for (lock, level) in [(1, "lean"), (2, "detail")] {
        wait_for_lock(&mut admin, lock);
        set_level(&rig.agent, level);
        admin.run(&format!("select pg_advisory_unlock({lock})"));
    }
    client.receive();
    let statements = rig.since(&mut client);
    let [pipeline] = &statements[..] else { panic!("{statements:?}") };
    assert!(pipeline.text().contains(first) && pipeline.text().contains(second), "{pipeline:?}");
    assert_eq!(pipeline.rows(), 5);
}
