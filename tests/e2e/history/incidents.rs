//! Staged incidents, each explained from history alone after a restart of the agent.

use std::{
    fs,
    process::Command,
    thread::sleep,
    time::{Duration, SystemTime},
};

use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, CpuSet, sched_setaffinity, unshare},
    sys::signal::Signal,
    unistd::Pid,
};
use yagpcc_proto::{
    QueryKey, QueryStatus,
    ext::v1::{
        ActiveSessions, Contention, GetActiveSessionsRequest, GetInterferenceRequest, GetMomentRequest,
        GroupQueriesRequest, HistoryFilter, Moment,
    },
};
use yagpcc_tests::{Agent, Client, Postgres, copy_program, cpu_seconds, eventually, give_away};

use super::{groups, list, storing_in, wait_for, with_text};
use crate::{
    rig::{Described, Level, Rig, Setup, assert_near, printed, seconds},
    turns::together,
};

pub fn during(since: SystemTime, until: SystemTime) -> HistoryFilter {
    HistoryFilter { since: Some(since.into()), until: Some(until.into()), ..HistoryFilter::default() }
}

#[track_caller]
pub fn load(agent: &Agent, filter: &HistoryFilter, by: &str, step_seconds: u64) -> ActiveSessions {
    let request = GetActiveSessionsRequest {
        filter: Some(filter.clone()),
        dimensions: by.split(',').map(Into::into).collect(),
        step: Duration::from_secs(step_seconds).try_into().ok(),
        limit: 100,
    };
    agent.call(agent.history().get_active_sessions(request)).unwrap()
}

/// The seconds that the groups were active for whose values, joined by spaces, begin with this.
pub fn active_seconds(load: &ActiveSessions, name: &str) -> f64 {
    let groups = load.groups.iter().filter(|group| group.values.join(" ").starts_with(name));
    groups.map(|group| group.active_sessions * load.watched_seconds).sum()
}

#[track_caller]
pub fn moment(agent: &Agent, time: SystemTime) -> Moment {
    let request = GetMomentRequest { time: Some(time.into()), ..GetMomentRequest::default() };
    agent.call(agent.history().get_moment(request)).unwrap()
}

#[track_caller]
pub fn contention_for_cpu(agent: &Agent, key: QueryKey) -> Contention {
    let request = GetInterferenceRequest { query_key: Some(key), limit: 100 };
    let all = agent.call(agent.history().get_interference(request)).unwrap().contentions;
    all.into_iter().find(|contention| contention.resource == "CPU").expect("it waited for a CPU")
}

fn connect_as(server: &Postgres, application: &str) -> Client {
    let mut client = server.connect();
    client.run(&format!("set application_name = '{application}'"));
    client
}

fn unix_time(time: SystemTime) -> String {
    prost_types::Timestamp::from(time).to_string()
}

/// Whether history has sums of the load yet.
fn has_rolled_up(agent: &Agent, warehouse: Option<&Postgres>) -> bool {
    let select = "select count(*) from rollups where kind = 'load of shapes by hour'";
    if let Some(warehouse) = warehouse {
        return warehouse.connect().value::<u32>(&select.replace("rollups", "yagpcc.rollups")) > 0;
    }
    let flags = rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY;
    let file = rusqlite::Connection::open_with_flags(agent.history_status().location, flags).unwrap();
    file.query_row(select, [], |row| row.get::<_, u32>(0)).unwrap() > 0
}

/// Four sessions wait for five seconds behind one that has locked a table and gone idle.
pub fn check_pile_up(level: Level, warehouse: Option<&Postgres>) {
    let server = Postgres::start(15, &[]);
    let mut agent = storing_in(Setup { major: 15, level }.launch(&server, ""), warehouse).start();
    agent.wait_for_first_poll();
    let mut holder = connect_as(&server, "billing");
    holder.run("create table orders (n int)");
    holder.run("begin; lock table orders");
    let mut victims = [(); 4].map(|()| connect_as(&server, "shop"));
    let began = SystemTime::now();
    for victim in &mut victims {
        victim.start("select count(*) from orders /*route='%2Fcart'*/");
    }
    sleep(Duration::from_secs(5));
    holder.run("commit");
    let ended = SystemTime::now();
    for victim in &mut victims {
        victim.receive();
    }
    wait_for(&agent, "from orders", 4);
    let middle = began + Duration::from_secs(3);
    let waited = 4.0 * ended.duration_since(began).unwrap().as_secs_f64();

    // The second agent's clock is far enough ahead for it to roll all of that up.
    for hours_later in [0, 3] {
        agent = agent.stop(Signal::SIGTERM).with_clock_ahead(hours_later * 3600).start();
        if hours_later > 0 {
            eventually("the roll-up", || has_rolled_up(&agent, warehouse).then_some(()));
        }
        let hours = during(began - Duration::from_hours(2), ended + Duration::from_hours(2));
        for (by, name) in [
            ("wait", "Lock:relation"),
            ("application,tag:route", "shop /cart"),
            ("shape", "select count(*) from orders"),
        ] {
            assert_near(name, active_seconds(&load(&agent, &hours, by, 3600), name), waited, 0.0, 4.5);
        }
        let by_second =
            load(&agent, &during(began + Duration::from_secs(2), began + Duration::from_secs(4)), "wait", 1);
        let peaks: Vec<_> = by_second.points.iter().map(|point| point.by_group[0]).collect();
        assert!(
            !peaks.is_empty() && peaks.iter().all(|&sessions| (sessions - 4.0).abs() < 0.01),
            "{by_second:?}"
        );

        let running = moment(&agent, middle).statements;
        let blockers: Vec<_> = running
            .iter()
            .map(|it| (it.blocked_by_sess_id, &*it.blocker_application, &*it.waits[0].wait))
            .collect();
        let roots = running.iter().filter_map(|it| Some(it.root_blocker.as_ref()?.sess_id));
        assert_eq!(roots.collect::<Vec<_>>(), [i64::from(holder.session); 4]);
        assert_eq!(blockers, [(holder.session.into(), "billing", "Lock:relation"); 4]);

        let overlapping = list(&agent, during(middle, middle + Duration::from_millis(1)), "time");
        assert_eq!(overlapping.iter().filter(|stat| stat.text().contains("from orders")).count(), 4);
        let by_route = GroupQueriesRequest {
            filter: Some(hours),
            dimensions: vec!["tag:route".into()],
            ..Default::default()
        };
        let costliest = groups(&agent, by_route).remove(0);
        assert_eq!((&*costliest.name, costliest.totals.unwrap().calls), ("/cart", 4));
    }

    let history = |arguments: &[&str]| printed(&agent.cli(&[&["history"], arguments].concat()));
    let at = history(&["at", &unix_time(middle)]).unwrap();
    assert_eq!(
        at.lines().filter(|line| line.contains("Lock:relation") && line.contains("billing")).count(),
        4,
        "{at}"
    );
    assert!(at.contains(&format!("Root: session {} (", holder.session)), "{at}");
    let sums = history(&["top", "--since", "4h", "--tag", "route=%2Fcart", "--format", "csv"]).unwrap();
    assert!(sums.contains("\n4,0,"), "{sums}");
    assert_eq!(sums.contains("failures:partial"), level == Level::Procfs, "{sums}");
    let by_event = history(&["load", "--since", "4h", "--wait", "relation"]).unwrap();
    assert!(by_event.contains("Lock:relation"), "{by_event}");
    let period = ["--since", &unix_time(began), "--until", &unix_time(ended)];
    let chart = history(&[&["load"], &period[..]].concat()).unwrap();
    assert!(chart.contains("Lock:relation 4.00") && chart.contains("████"), "{chart}");
    let csv =
        history(&[&["load", "--by", "application,shape", "--format", "csv"], &period[..]].concat()).unwrap();
    assert!(
        csv.starts_with("from,watched_seconds,active_sessions,application,query_id,query,marks\n")
            && csv.contains(",4,shop,"),
        "{csv}"
    );
    let compared = history(&["compare", "--since", "4h"]).unwrap();
    assert!(
        compared.contains("nothing to compare with") && compared.contains("history has nothing"),
        "{compared}"
    );
    for (arguments, why) in [
        (&["load", "--by", "colour"][..], "use one of shape, user"),
        (&["top", "--by", "wait"], "only the load"),
        (&["load", "--step", "500ms"], "whole number of seconds"),
        (&["--tag", "route"], "KEY=VALUE"),
        (&["load", "--sort", "cpu"], "--sort is for"),
    ] {
        let refused = agent.cli(&[&["history"], arguments].concat());
        assert!(printed(&refused).unwrap_err().contains(why), "{arguments:?}");
        assert_eq!(refused.status.code(), Some(2), "{arguments:?}");
    }
}

#[test]
fn a_pile_up_is_explained_from_a_file() {
    let _turn = together();
    check_pile_up(Level::Sampled, None);
}

#[test]
fn a_pile_up_is_explained_from_a_warehouse_without_probes() {
    let _turn = together();
    check_pile_up(Level::Procfs, Some(&Postgres::start(12, &[])));
}

pub fn pin_to_first_cpu(pid: i32) {
    let mut first = CpuSet::new();
    first.set(0).unwrap();
    sched_setaffinity(Pid::from_raw(pid), &first).unwrap();
}

/// A program with a name of its own, which keeps the first CPU busy until it is dropped.
pub struct Hog {
    child: std::process::Child,
    _directory: tempfile::TempDir,
}

impl Hog {
    pub const NAME: &str = "nightly-backup";

    pub fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let program = directory.path().join(Self::NAME);
        copy_program("/bin/sh".as_ref(), &program);
        let child = Command::new(program).args(["-c", "while :; do :; done"]).spawn().unwrap();
        pin_to_first_cpu(child.id().cast_signed());
        Self { child, _directory: directory }
    }
}

impl Drop for Hog {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Keeps a CPU busy for that long, however much of it there is to be had.
pub fn spin(name: &str, seconds: u32) -> String {
    format!(
        "do $$ <<{name}>> begin while clock_timestamp() < now() + interval '{seconds} s' loop end loop; end $$"
    )
}

#[test]
fn a_statement_that_waited_for_a_cpu_names_the_statement_and_the_program_that_had_it() {
    let _turn = together();
    let Rig { agent, server } = Setup { major: 15, level: Level::Lean }.start_with(&[], "");
    let [mut victim, mut rival, mut twin, mut sleeper] =
        ["shop", "analytics", "analytics", "idler"].map(|name| connect_as(&server, name));
    for client in [&victim, &rival, &twin] {
        pin_to_first_cpu(client.session);
    }
    let pid = victim.session;
    let queued = || procfs::process::Process::new(pid).unwrap().schedstat().unwrap().run_delay as f64 / 1e9;
    let (began, queued_before) = (SystemTime::now(), queued());
    let hog = Hog::start();
    sleeper.start("select pg_sleep(5)");
    rival.start(&spin("rival", 5));
    twin.start(&spin("rival", 5));
    victim.run(&spin("victim", 5));
    let waited = queued() - queued_before;
    let true_ratio =
        (cpu_seconds(rival.session) + cpu_seconds(twin.session)) / cpu_seconds(hog.child.id().cast_signed());
    drop(hog);
    wait_for(&agent, "<<victim>>", 1);
    let agent = agent.stop(Signal::SIGTERM).start();

    let of_victim = HistoryFilter { applications: vec!["shop".into()], ..during(began, SystemTime::now()) };
    assert_near(
        "the wait for a CPU",
        active_seconds(&load(&agent, &of_victim, "wait", 1), "CPU wait"),
        waited,
        0.1,
        1.2,
    );
    let key = list(&agent, with_text("<<victim>>"), "")[0].key();
    let contention = contention_for_cpu(&agent, key);
    assert_near("the wait that is explained", contention.waited_seconds, waited, 0.05, 0.1);
    let statements: Vec<_> = contention
        .competitors
        .iter()
        .filter_map(|it| Some((&*it.query_info.as_ref()?.application_name, it.sessions, it.used)))
        .collect();
    let program = contention.competitors.iter().find(|it| it.process == Hog::NAME);
    let ([("analytics", 2, used)], Some(program)) = (&statements[..], program) else {
        panic!("{contention:?}")
    };
    assert!((0.4..2.5).contains(&(used / program.used / true_ratio)), "{true_ratio} {contention:?}");
    let page = printed(&agent.cli(&["query", &format!("{}-{}-{}", key.tmid, key.ssid, key.ccnt)])).unwrap();
    assert!(page.contains("\nApplication    shop\n"), "{page}");
    assert!(page.contains("an estimate") && page.contains("analytics"), "{page}");
}

#[test]
fn a_statement_that_filled_the_disk_is_found_though_history_could_not_be_written_meanwhile() {
    let (_turn, disk) = (together(), tempfile::tempdir().unwrap());
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
    mount(Some("tmpfs"), disk.path(), Some("tmpfs"), MsFlags::empty(), Some("size=16m,mode=755")).unwrap();
    let tablespace = disk.path().join("tables");
    fs::create_dir(&tablespace).unwrap();
    give_away(&tablespace);
    let setup = Setup { major: 15, level: Level::Detail };
    let Rig { agent, server } =
        setup.start_with(&[], &format!("--history {}/history.db", disk.path().display()));
    let mut loader = connect_as(&server, "loader");
    loader.run(&format!("create tablespace small location '{}'", tablespace.display()));
    loader.run("create unlogged table staged (line text) tablespace small");
    wait_for(&agent, "create unlogged", 1);

    loader.start("insert into staged select repeat('x', 1000) from generate_series(1, 100000)");
    assert!(loader.receive().error.is_some());
    let full_since = SystemTime::now();
    connect_as(&server, "shop").run("select pg_sleep(3)");
    assert!(!agent.history_status().error.is_empty());
    loader.run("drop table staged");
    wait_for(&agent, "drop table", 1);
    let agent = agent.stop(Signal::SIGTERM).start();

    let culprit = list(&agent, HistoryFilter::default(), "written").remove(0);
    assert_eq!(
        (culprit.query_status(), &*culprit.sqlstate, &*culprit.info().application_name),
        (QueryStatus::Error, "53100", "loader")
    );
    assert!(seconds(culprit.end_time) <= seconds(Some(full_since.into())));
    let meanwhile =
        load(&agent, &during(full_since - Duration::from_secs(2), SystemTime::now()), "application,wait", 1);
    assert_near(
        "the load while the disk was full",
        active_seconds(&meanwhile, "shop Timeout:PgSleep"),
        3.0,
        0.0,
        1.1,
    );
    drop((agent, server));
    umount2(disk.path(), MntFlags::MNT_DETACH).unwrap();
}

#[test]
fn a_short_statements_page_tells_its_own_figures_from_its_buckets() {
    let _turn = together();
    let Rig { agent, server } =
        Setup { major: 15, level: Level::Detail }.start_with(&[], "--min-precise-duration 1h");
    let mut client = server.connect();
    for rows in [3, 5, 7] {
        client.run(&format!("select generate_series(1, {rows})"));
    }
    client.run("select 'last'");
    wait_for(&agent, "select $1", 1);
    let key = format!("0-{}-1", client.session);
    let agent = agent.stop(Signal::SIGTERM).start();
    let page = printed(&agent.cli(&["query", &key])).unwrap();
    let (own, sum) = page.split_once("the sum of a minute's statements").expect(&page);
    assert!(own.contains(" 3 select generate_series(1, 3)\n"), "{page}");
    assert!(sum.contains("select generate_series($1, $2)") && !sum.contains("(1, 3)"), "{page}");
}
