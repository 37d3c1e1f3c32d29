//! The workload in `/metrics` at each level, against the server's views, its files and the kernel's counters.
//! One server has an agent at each level, and Prometheus scrapes the first.

use std::{fs, process::Stdio, thread};

use yagpcc_tests::{
    Agent, Client, Hook, Postgres, cpu_seconds, cpu_seconds_if_alive, eventually,
    prometheus::{Prometheus, Sample},
};

use super::shipped::{Queues, check_names, check_panels, show_a_hit, start_prometheus, with_a_rule};
use crate::{
    rig::{Described, Level, Setup, burn, printed},
    turns::together,
};

const LEVELS: [Level; 4] = [Level::Detail, Level::Lean, Level::Sampled, Level::Procfs];

/// A name that needs each of the escapes of a label.
const USER: &str = "a\"b\\\nc";
const SPILL_AND_SLEEP: &str =
    "select pg_sleep(600 + n) from (select n from generate_series(1, 100000) n order by -n offset 0) sorted";

fn start_agent(server: &Postgres, level: Level, hook: &Hook) -> Agent {
    let agent = with_a_rule(Setup { major: 15, level }.launch(server, ""), hook).start();
    agent.wait_for_first_poll();
    // What a shape has used before the first scrape is never in its own series.
    agent.scrape();
    agent
}

/// Sessions of which each has the largest value of one figure, in the order of their starts.
struct Culprits {
    /// It is idle in a transaction that has locked a table.
    holder: Client,
    /// It has used some CPU time, and sleeps.
    sleeper: Client,
    waiter: Client,
    spiller: Client,
}

fn wait_until_in(admin: &mut Client, pid: i32, wait_event: &str) {
    let sql =
        format!("select count(*) from pg_stat_activity where pid = {pid} and wait_event = '{wait_event}'");
    eventually(wait_event, || (admin.value::<u32>(&sql) == 1).then_some(()));
}

impl Culprits {
    fn start(server: &Postgres, admin: &mut Client) -> Self {
        let [mut holder, mut waiter, mut spiller] = [(); 3].map(|()| server.connect());
        let mut sleeper = server.try_connect(USER, "postgres").unwrap();
        holder.run("begin; lock secret_table");
        sleeper.start(&format!("select pg_sleep(600 + count) from ({}) counted", burn(10_000_000)));
        wait_until_in(admin, sleeper.pid, "PgSleep");
        waiter.start("select * from secret_table");
        wait_until_in(admin, waiter.pid, "relation");
        spiller.run("set work_mem = '64kB'");
        spiller.start(SPILL_AND_SLEEP);
        wait_until_in(admin, spiller.pid, "PgSleep");
        Self { holder, sleeper, waiter, spiller }
    }
}

/// Waits until the figure names that session, and checks that its key leads to a statement with that text.
#[track_caller]
pub fn culprit(agent: &Agent, figure: &str, session: &Client, text: &str) -> Sample {
    let info = eventually(figure, || agent.scrape().only(&format!("{figure}_info")));
    assert_eq!(info.labels["session"], session.session.to_string(), "{figure}");
    let shown = printed(&agent.cli(&["query", &info.labels["key"]])).unwrap();
    assert!(shown.contains(text), "{shown}");
    info
}

/// Checks that an age reaches what the server says now, and does not pass what it says after that.
#[track_caller]
fn check_age(agent: &Agent, admin: &mut Client, figure: &str, start: &str) {
    let sql = format!("select extract(epoch from clock_timestamp() - ({start}))");
    let before: f64 = admin.value(&sql);
    let ours = eventually(figure, || agent.scrape().only(figure).filter(|age| age.value >= before)).value;
    let after: f64 = admin.value(&sql);
    assert!(ours <= after + 1.0, "{figure} is {ours}, and the server says {after}");
}

fn check_gauges(agent: &Agent, server: &Postgres, culprits: &Culprits) {
    let Culprits { holder, sleeper, waiter, spiller } = culprits;
    let longest = culprit(agent, "longest_statement", sleeper, "counted");
    assert_eq!([&longest.labels["user"], &longest.labels["database"]], [USER, "postgres"]);
    let blocked = culprit(agent, "longest_lock_wait", waiter, "secret_table");
    assert_eq!(blocked.labels["blocker"], holder.session.to_string());
    culprit(agent, "largest_spill", spiller, "sorted");
    let oldest = eventually("the transaction", || agent.scrape().only("oldest_transaction_info"));
    assert_eq!(oldest.labels["session"], holder.session.to_string());

    let mut admin = server.connect();
    let activity =
        |column, client: &Client| format!("select {column} from pg_stat_activity where pid = {}", client.pid);
    check_age(agent, &mut admin, "longest_statement_seconds", &activity("query_start", sleeper));
    check_age(agent, &mut admin, "oldest_transaction_seconds", &activity("xact_start", holder));
    check_age(
        agent,
        &mut admin,
        "longest_lock_wait_seconds",
        "select waitstart from pg_locks where not granted",
    );

    let files = fs::read_dir(server.data().join("base/pgsql_tmp")).unwrap();
    let on_disk: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    eventually(&format!("a spill of {on_disk} bytes"), || {
        agent.scrape().only("largest_spill_bytes").filter(|spill| (spill.value - on_disk as f64).abs() < 1.0)
    });
    let scrape = eventually("one session in a lock and two asleep", || {
        let scrape = agent.scrape();
        let by_wait = ["Lock", "Timeout"].map(|wait| scrape.value_by("active_sessions", "wait", wait));
        (by_wait == [Some(1.0), Some(2.0)]).then_some(scrape)
    });
    assert!(!scrape.0.contains("secret_table") && !scrape.0.contains("pg_sleep"), "{}", scrape.0);
}

/// Checks the CPU time of the sleeper's shape and of the whole server, once the shape has that many calls.
fn check_counters(agent: &Agent, level: Level, server: &Postgres, sleeper: &Client, calls: f64) {
    let shape = agent.session(sleeper.session).unwrap().info().query_id.to_string();
    let used = cpu_seconds(sleeper.pid);
    // Up to 0.1 s can have been used before the shape had earned a series.
    let least = 0.8 * used - 0.1;
    let ours = eventually(&format!("the shape's {used} s at {level:?}"), || {
        let scrape = agent.scrape();
        let figure = |name| scrape.value_by(name, "query_id", &shape);
        figure("shape_cpu_seconds_total")
            .filter(|&cpu| cpu > least && figure("shape_calls_total") == Some(calls))
    });
    assert!(ours < 1.05 * used, "the shape has {ours} s of {used} s at {level:?}");

    let whole = eventually("the server's CPU time", || {
        agent.scrape().only("segment_cpu_seconds_total").filter(|cpu| cpu.value > 0.95 * used)
    });
    assert_eq!(whole.labels["segment"], "-1");
    let clients = server.children().into_iter().filter(|(_, title)| title.contains("[local]"));
    let by_kernel: f64 = clients.filter_map(|(pid, _)| cpu_seconds_if_alive(pid)).sum();
    assert!(whole.value < 1.05 * by_kernel + 0.1, "{whole:?}, and the clients have used {by_kernel} s");
}

fn check_alerts(prometheus: &Prometheus, agent: &Agent) {
    for (alert, figure) in [
        ("YagpccLongStatement", "longest_statement_info"),
        ("YagpccOldTransaction", "oldest_transaction_info"),
        ("YagpccLongLockWait", "longest_lock_wait_info"),
        ("YagpccLargeSpill", "largest_spill_info"),
    ] {
        let info = eventually(figure, || agent.scrape().only(figure));
        let command = format!("`yagpcc query {}`", info.labels["key"]);
        eventually(alert, || prometheus.alert(alert).filter(|summary| summary.contains(&command)));
    }
}

#[test]
fn each_level_names_the_culprits_and_prometheus_fills_every_panel() {
    let _turn = together();
    let server = Postgres::start(15, &[]);
    let mut admin = server.connect();
    admin.run(&format!(
        "create table secret_table (n int); create role \"{}\" login",
        USER.replace('"', "\"\"")
    ));
    // The server shows this as the oldest of all the active statements.
    let mut receiver = server.tool("pg_receivewal");
    let mut receiver = receiver.args(["--no-loop", "--directory=."]).stderr(Stdio::null()).spawn().unwrap();
    let streaming =
        "select count(*) from pg_stat_activity where state = 'active' and query like 'START_REPL%'";
    eventually("the WAL to stream", || (admin.value::<u32>(streaming) == 1).then_some(()));

    let hook = Hook::start(None);
    let agents = LEVELS.map(|level| start_agent(&server, level, &hook));
    let prometheus = start_prometheus(&agents[0]);
    let mut culprits = Culprits::start(&server, &mut admin);
    thread::scope(|scope| {
        for (agent, level) in agents.iter().zip(LEVELS) {
            let (server, culprits) = (&server, &culprits);
            let check = move || {
                check_gauges(agent, server, culprits);
                check_counters(agent, level, server, &culprits.sleeper, 0.0);
            };
            thread::Builder::new().name(format!("{level:?}")).spawn_scoped(scope, check).unwrap();
        }
    });
    check_names(&agents[0].scrape(), Queues::Absent);
    check_alerts(&prometheus, &agents[0]);

    // Prometheus has seen the sleeper's shape with no call, and now sees it end. It must not count again.
    admin.run(&format!("select pg_cancel_backend({})", culprits.sleeper.pid));
    assert!(culprits.sleeper.receive().error.is_some());
    for (agent, level) in agents.iter().zip(LEVELS) {
        check_counters(agent, level, &server, &culprits.sleeper, 1.0);
    }
    // Prometheus may have begun too late to see that shape's CPU time grow.
    eventually("a shape's CPU time to grow", || {
        admin.run(&burn(300_000));
        prometheus.query("rate(yagpcc_shape_cpu_seconds_total[5m]) > 0").pop()
    });
    show_a_hit(&prometheus, &mut admin);
    check_panels(&prometheus, Queues::Absent);

    culprits.holder.run("commit");
    eventually("the wait to end", || {
        let scrape = agents[0].scrape();
        let has_ended = scrape.only("longest_lock_wait_seconds")?.value == 0.0;
        (has_ended && scrape.only("longest_lock_wait_info").is_none()).then_some(())
    });
    receiver.kill().unwrap();
    receiver.wait().unwrap();
}
