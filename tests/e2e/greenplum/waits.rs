//! Each wait of a statement is shown as what it is, wherever its segments' work falls.

use std::{
    fs::File,
    io::Write,
    process::{Child, Stdio},
    thread,
};

use nix::{
    sys::{signal::Signal, stat::Mode},
    unistd::mkfifo,
};
use yagpcc_proto::{QueryKey, TimeBreakdown};
use yagpcc_tests::{Client, Postgres, eventually, free_port, greenplum::UTILITY_MODE};

use super::{cluster_tests, start};
use crate::{
    investigating::breakdown::parts,
    rig::{Described, Figures, Level, Rig, assert_near},
};

cluster_tests! {
    together [no_other_wait_is_shown_as_interconnect]
    detail: Detail, procfs: Procfs,
}

/// How long each statement waits at least, in seconds.
const WAIT: f64 = 2.5;

/// Keeps one segment's process asleep for longer than the wait, as work would but without needing a CPU.
const THEN_SLOW: &str = "a.n <> 1 or pg_sleep(3 + a.n - a.n) is not null";

/// A gpfdist that serves the server's directory, until it is dropped.
struct Gpfdist {
    process: Child,
    port: u16,
}

impl Gpfdist {
    fn start(server: &Postgres) -> Self {
        let port = free_port();
        let mut command = server.tool("gpfdist");
        command
            .args(["-b", "127.0.0.1", "-p", &port.to_string(), "-d"])
            .arg(server.directory())
            .stdout(Stdio::null());
        let gpfdist = Self { process: command.spawn().unwrap(), port };
        eventually("gpfdist to listen", || std::net::TcpStream::connect(("127.0.0.1", port)).ok());
        gpfdist
    }
}

impl Drop for Gpfdist {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// A statement, and the part of its breakdown that its wait belongs in.
struct Case {
    sql: String,
    part: &'static str,
    /// The least that the part must have once the statement has ended.
    seconds: f64,
    client: Client,
    key: QueryKey,
}

impl Case {
    fn start(rig: &Rig, mut client: Client, part: &'static str, sql: &str) -> Self {
        client.start(sql);
        let session = rig.session_when(&client, "it to run", |it| {
            it.running_query_info.as_ref().is_some_and(|info| info.query_text == sql)
        });
        Self { sql: sql.into(), part, seconds: WAIT, client, key: session.key() }
    }

    #[track_caller]
    fn check(&self, breakdown: Option<TimeBreakdown>, at_least: f64) {
        let breakdown = breakdown.unwrap();
        let parts = parts(&breakdown);
        let named = parts.iter().find(|part| part.0 == self.part).unwrap().1;
        // Polls are half a second apart, and a wait's start is known no better.
        let waited = named + breakdown.cpu_wait + 0.7;
        assert!(waited >= at_least, "{} is short in {parts:?} for {}", self.part, self.sql);
        assert!(breakdown.interconnect < 0.7, "{parts:?} for {}", self.sql);
        assert_near("the sum", parts.iter().map(|part| part.1).sum(), breakdown.elapsed, 0.0, 1e-6);
    }
}

fn no_other_wait_is_shown_as_interconnect(level: Level) {
    let mut rig = start(level, &["gp_resource_manager = queue", "gp_resqueue_priority = off"]);
    let gpfdist = Gpfdist::start(&rig.server);
    let pipe = rig.server.directory().join("rows");
    mkfifo(&pipe, Mode::S_IRWXU | Mode::S_IROTH).unwrap();
    let mut rows = File::options().read(true).write(true).open(&pipe).unwrap();

    let mut holder = rig.server.connect();
    for sql in [
        "create table held as select * from small distributed by (n)",
        "create table held_on_segment as select * from small distributed by (n)",
        "create table loaded (n int) distributed by (n)",
        "create external web table slow (n int) execute 'sleep 4; echo 1' format 'text'",
        &format!(
            "create external table served (n int) location ('gpfdist://127.0.0.1:{}/rows') format 'text'",
            gpfdist.port
        ),
        "create resource queue single with (active_statements = 1)",
        "create role queued login resource queue single",
        "grant select on small to queued",
        "begin; lock held",
    ] {
        holder.run(sql);
    }
    let mut segment_holder = rig.server.segments[1].connect_with(UTILITY_MODE).unwrap();
    segment_holder.run("begin; lock held_on_segment");
    let as_queued = || rig.server.try_connect("queued", "postgres").unwrap();
    let mut queue_holder = as_queued();
    queue_holder.run("begin; declare c cursor for select * from small");

    let join =
        |table: &str| format!("select count(*) from {table} a join small b on a.n = b.m where {THEN_SLOW}");
    let case = |part, sql: &str| Case::start(&rig, rig.server.connect(), part, sql);
    let mut cases = [
        case("locks", &join("held")),
        case("locks", &join("held_on_segment")),
        Case::start(&rig, as_queued(), "locks", &join("small")),
        case("disk", &join("served")),
        case("disk", &join("slow")),
        case("disk", "copy loaded from program 'sleep 4; echo 1'"),
        case("client", "select repeat(s, 10) from big"),
        // A quarter of a second is also how long the interconnect waits at a time.
        Case {
            seconds: 7.0,
            ..case(
                "rest",
                &format!(
                    "do $$ begin for i in 1..16 loop perform pg_sleep(0.25); end loop; perform * from ({}) x; end $$",
                    join("small")
                ),
            )
        },
    ];
    for case in &cases {
        let stat = rig.stat_when(case.key, "its wait", |stat| stat.executor().total > WAIT);
        case.check(stat.time_breakdown, WAIT - 0.5);
    }

    for holder in [&mut holder, &mut segment_holder, &mut queue_holder] {
        holder.run("commit");
    }
    rows.write_all(b"1\n").unwrap();
    drop(rows);
    thread::scope(|scope| {
        for case in &mut cases {
            scope.spawn(|| assert_eq!(case.client.receive().error, None, "{}", case.sql));
        }
    });
    let at_the_end = cases.each_ref().map(|case| {
        let breakdown = rig.ended(&case.client, &case.sql).time_breakdown;
        case.check(breakdown, case.seconds);
        breakdown.unwrap()
    });

    rig.agent = rig.agent.stop(Signal::SIGTERM).start();
    for (case, before) in cases.iter().zip(at_the_end) {
        let stored = rig.stat(case.key).time_breakdown.unwrap();
        for (stored, before) in parts(&stored).into_iter().zip(parts(&before)) {
            assert_near(&format!("{} of {}", stored.0, case.sql), stored.1, before.1, 0.0, 0.05);
        }
    }
}
