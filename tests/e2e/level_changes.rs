//! A round trip in the middle of which the level changes keeps its calls and rows, or marks them.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use yagpcc_model::{
    Metric,
    sql::{Analyzer, TextEnding},
};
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

/// A batch that is sent in two parts, with a change of level between them.
#[derive(Clone, Copy, Debug)]
struct Split {
    /// It opens with `BEGIN` and the Parse of its statement, as a driver's first one does.
    is_first: bool,
    calls_before: usize,
    /// How many bytes of the next call the first part has too.
    bytes_of_next: usize,
    /// The calls that end in the second part.
    calls_after: usize,
}

impl Split {
    fn all() -> Vec<Self> {
        let bind = bind("insert").len();
        let mut all = Vec::new();
        for is_first in [true, false] {
            for calls_before in [0, 1, 2, 20] {
                let split =
                    |bytes_of_next, calls_after| Self { is_first, calls_before, bytes_of_next, calls_after };
                all.extend([1, 2, 3, 300].map(|after| split(0, after)));
                all.extend([1, 2, 3, 300].map(|after| split(bind, after)));
                // A Bind that is cut in two can be seen by no probe, so it takes four other calls to tell its shape.
                all.extend([1, 5, 300].map(|after| split(7, after)));
            }
        }
        all
    }

    /// A statement with a shape of its own.
    fn sql(self, level: &str) -> String {
        let digits = format!("{} {} {}", self.calls_before, self.bytes_of_next, self.calls_after);
        format!("insert into events as \"to {level} {} {digits}\" values (1)", self.is_first)
    }

    fn parts(self, sql: &str) -> [Vec<u8>; 2] {
        let opening = [extended("BEGIN"), parse("insert", sql)].concat();
        let call = [bind("insert"), execute(0)].concat();
        let mut first = if self.is_first { opening } else { Vec::new() };
        let end = first.len() + self.calls_before * call.len() + self.bytes_of_next;
        first.extend(call.repeat(self.calls_before + self.calls_after));
        first.extend(sync());
        let second = first.split_off(end);
        [first, second]
    }
}

/// Runs each batch in a session of its own, which ends as soon as the batch has.
fn run_split(rig: &Rig, splits: &[Split], level: &str) {
    let mut admin = rig.server.connect();
    let mut clients: Vec<_> = splits.iter().map(|_| rig.server.connect()).collect();
    for (client, split) in clients.iter_mut().zip(splits) {
        let sql = split.sql(level);
        if !split.is_first {
            client.exchange(&[parse("insert", &sql), sync()]);
        }
        client.send(&split.parts(&sql)[0]);
    }
    let busy = "select count(*) from pg_stat_activity where usename = user and wait_event is null";
    eventually("the backends to wait", || (admin.value::<u32>(busy) == 1).then_some(()));
    set_level(&rig.agent, level);
    for (mut client, split) in clients.into_iter().zip(splits) {
        client.exchange(&split.parts(&split.sql(level))[1..]);
    }
}

#[test]
fn a_batch_keeps_its_shape_wherever_the_level_changes() {
    let _turn = turns::together();
    let rig = start(Level::Detail);
    rig.server.connect().run("create table events (n int)");
    let splits = Split::all();
    let levels = ["lean", "detail"];
    for level in levels {
        run_split(&rig, &splits, level);
    }
    rig.server.connect().run("select 1 as end_of_load");
    wait_for(&rig.agent, "end_of_load", 1);

    let filter = HistoryFilter { text: "insert into events".into(), ..HistoryFilter::default() };
    let request = GroupQueriesRequest { filter: Some(filter), limit: 1000, ..GroupQueriesRequest::default() };
    let groups = rig.agent.call(rig.agent.history().group_queries(request)).unwrap().groups;
    let line = |sql: &str, calls: u64, rows: f64| format!("{sql}: {calls} calls, {rows} rows");
    let stored: BTreeSet<_> = groups
        .iter()
        .map(|group| group.totals.as_ref().map(|it| line(&group.name, it.calls, rows(it))).unwrap())
        .collect();
    let sent = |level: &str, split: &Split| {
        let calls = (split.calls_before + split.calls_after) as u64;
        line(
            &Analyzer::default().analyze(&split.sql(level), TextEnding::Whole).shape.template,
            calls,
            calls as f64,
        )
    };
    let sent: BTreeSet<_> = levels.iter().flat_map(|level| splits.iter().map(|it| sent(level, it))).collect();
    let differences: Vec<_> = stored.symmetric_difference(&sent).collect();
    assert!(differences.is_empty(), "{differences:#?}");
}

#[test]
fn batches_that_run_while_the_uprobes_come_and_go_keep_their_calls_and_rows() {
    let _turn = turns::alone();
    let rig = Setup { major: 15, level: Level::Detail }.start_with(&[], "");
    let mut loader = Loader::new(&rig.server);
    // At full speed the inserts would overflow the ring at `detail`.
    loader.admin.run("alter table events add check (length(repeat('x', 400000 + n % 2)) > 0)");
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
