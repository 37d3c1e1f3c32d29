//! Upstream's own extension in a Greenplum cluster, and some statements with what the server says of them.

use std::path::Path;

use serde::{Deserialize, Serialize};
use yagpcc_paths::{UPSTREAM_EXTENSION, has_upstream_extension};

use crate::{
    Client, Postgres, eventually,
    greenplum_log::{LOG_FIGURES, Logs, sums},
    message::{extended, sync},
};

/// The files in `tests/traces` with the extension's frames, one to a line in Base64, and with the [`Workload`].
pub const RECORDED_FRAMES: &str = "upstream-extension.frames";
pub const RECORDED_WORKLOAD: &str = "upstream-extension.json";

/// The only user whose statements the extension reports.
const USER: &str = "analyst";

const TABLES: &str = "\
    create table big as select n, n % 1000 as m, md5(n::text) as s from generate_series(1, 50000) n distributed by (n); \
    create table small (n int, m int) distributed by (n); insert into small select n, n from generate_series(1, 100) n; \
    create table copied (like big) distributed by (m); \
    create function total() returns numeric language plpgsql as $$ begin return (select avg(m) from big); end $$; analyze";

/// A statement that the extension reports as nested, when `total()` runs.
pub const NESTED: &str = "SELECT (select avg(m) from big)";

#[derive(Clone, Copy)]
enum Run {
    Simple,
    Extended,
    /// As a simple query that another session cancels.
    Canceled,
}

const STATEMENTS: [(&str, Run); 7] = [
    ("select count(*) from big a join big b on a.s = b.s", Run::Simple),
    ("select m, count(*) from big group by m", Run::Extended),
    ("insert into copied select * from big", Run::Simple),
    ("select total()", Run::Simple),
    ("select 'Grüße', n from small where m < 4", Run::Simple),
    ("select 1 / (n - 40001) from big", Run::Simple),
    ("select pg_sleep(600) from small", Run::Canceled),
];

/// A figure that a process has logged.
#[derive(Debug, Deserialize, Serialize)]
pub struct LoggedFigure {
    pub segment: i32,
    pub slice: i64,
    pub name: String,
    pub value: u64,
}

/// What the server has said of one statement, apart from its extension.
#[derive(Debug, Deserialize, Serialize)]
pub struct Witnessed {
    pub text: String,
    /// The nodes that `EXPLAIN VERBOSE` has printed for it.
    pub plan: Vec<String>,
    /// How many rows the client has received.
    pub rows: u64,
    /// The SQLSTATE and the message that the client has received.
    pub error: Option<(String, String)>,
    /// What its processes have sent and received through motions.
    pub logged: Vec<LoggedFigure>,
}

/// One session's statements.
#[derive(Debug, Deserialize, Serialize)]
pub struct Workload {
    pub session: i32,
    /// How many frames the extension has sent, by its own count.
    pub frames: u64,
    /// When the last statement had ended, in seconds since 1970.
    pub ended: i64,
    pub statements: Vec<Witnessed>,
}

/// Starts a cluster that has been created, with the extension sending to `socket`, and makes its tables.
pub fn launch(cluster: &mut Postgres, socket: &Path) {
    assert!(has_upstream_extension(), "GPHOME has no {UPSTREAM_EXTENSION}.so");
    let library = format!("shared_preload_libraries = '{UPSTREAM_EXTENSION}'");
    let path = format!("yagpcc.uds_path = '{}'", socket.display());
    for node in cluster.cluster() {
        node.configure(&[&library, &path, "yagpcc.ignored_users_list = 'postgres'"]);
    }
    cluster.launch_cluster();
    let mut client = cluster.connect();
    client.run(&format!("create extension {UPSTREAM_EXTENSION}; create role {USER} login superuser"));
    client.run(TABLES);
}

fn explain(client: &mut Client, sql: &str) -> Vec<String> {
    let lines = client.run(&format!("explain verbose {sql}")).rows.concat();
    lines
        .into_iter()
        .take_while(|line| !line.starts_with("Optimizer") && !line.starts_with("Settings"))
        .collect()
}

/// Starts a statement, and cancels it once the coordinator has reported its submission and its start.
fn start_and_cancel(observer: &mut Client, client: &mut Client, sql: &str) {
    let sent = "select total_messages from yagpcc.stat_messages where segid = -1";
    let before: u64 = observer.value(sent);
    client.start(sql);
    eventually("the statement to start", || (observer.value::<u64>(sent) >= before + 2).then_some(()));
    observer.run(&format!("select pg_cancel_backend({})", client.pid));
}

/// How many frames the cluster has sent. It must have failed to send none.
fn frames_sent(observer: &mut Client) -> u64 {
    let failures = "select sum(send_failures + connection_failures + other_errors) from yagpcc.stat_messages";
    assert_eq!(observer.value::<u64>(failures), 0, "the extension has lost frames");
    observer.value("select sum(total_messages) from yagpcc.stat_messages")
}

/// Runs the statements in a cluster that [`launch`] has started. The client is returned so that its session lasts.
pub fn run_workload(cluster: &Postgres) -> (Workload, Client) {
    let mut observer = cluster.connect();
    let mut client = cluster.connect_as(USER, "").expect("the server takes connections");
    // Showing the id is a utility command, which the extension does not report.
    client.session = client.value("show gp_session_id");
    client.run(LOG_FIGURES);
    let mut logs = Logs::default();
    let mut statements = Vec::new();
    for (sql, run) in STATEMENTS {
        let plan = explain(&mut observer, sql);
        logs.new_lines(cluster);
        match run {
            Run::Extended => client.send(&[extended(sql), sync()].concat()),
            Run::Simple => client.start(sql),
            Run::Canceled => start_and_cancel(&mut observer, &mut client, sql),
        }
        let reply = client.receive();
        let lines = logs.new_lines(cluster);
        let figures = sums(lines.iter().filter(|line| line.session == client.session)).into_iter();
        let logged = figures
            .filter(|((_, name), _)| name.starts_with("sent.") || name.starts_with("received."))
            .map(|(((segment, slice), name), value)| LoggedFigure { segment, slice, name, value });
        statements.push(Witnessed {
            text: sql.into(),
            plan,
            rows: reply.rows.len() as u64,
            error: reply.error,
            logged: logged.collect(),
        });
    }
    let frames = frames_sent(&mut observer);
    let ended = observer.value("select extract(epoch from now())::bigint");
    (Workload { session: client.session, frames, ended, statements }, client)
}
