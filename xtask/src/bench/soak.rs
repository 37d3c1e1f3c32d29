//! Mixed load with faults, for a long time.
//!
//! Each round has a fault in the middle of its load, and some another after it. The clients of one role
//! count what they send, and after each round history must have exactly that many.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use yagpcc_proto::ext::v1::{GroupQueriesRequest, HistoryFilter};
use yagpcc_tests::{Agent, Client, Launch, Postgres, cpu_seconds, eventually, message, signal};

use super::{Background, footprint::resident_mebibytes, go_on, statistics::median};

const ROUND: Duration = Duration::from_secs(20);
const ROWS: usize = 10;
/// The last third's memory over the middle third's.
const MOST_GROWTH: f64 = 1.1;

fn statement(number: u64) -> Vec<Vec<u8>> {
    let sql = match number % 1000 {
        0 => "select count(*) from (select generate_series(1, 300000) order by 1 desc) spilled".into(),
        1 => {
            "do $$ begin for n in 1..50 loop perform 1 from pgbench_branches where bid = n; end loop; end $$"
                .into()
        }
        2..30 => format!("select 1 / 0 as failure_{}", number % 7),
        30..60 => format!("select 1 as shape_{number}"),
        60..400 => {
            let update = format!("update pgbench_accounts set abalance = 1 where aid = {}", number % 100_000);
            return vec![message::extended(&update), message::sync()];
        }
        _ => format!("select abalance from pgbench_accounts where aid = {}", number % 100_000),
    };
    vec![message::query(sql)]
}

fn stored_calls(agent: &Agent) -> Option<u64> {
    let filter = Some(HistoryFilter { users: vec!["counted".into()], ..HistoryFilter::default() });
    let request = GroupQueriesRequest {
        filter,
        by: yagpcc_proto::ext::v1::Grouping::User.into(),
        ..GroupQueriesRequest::default()
    };
    Some(agent.call(agent.history().group_queries(request)).ok()?.groups.pop()?.totals?.calls)
}

struct Soak {
    agent: Agent,
    server: Postgres,
    sent: AtomicU64,
    /// The most that a session's CPU time has differed from the kernel's figure, as a fraction.
    worst_cpu: f64,
}

impl Soak {
    fn connect(&self) -> Client {
        eventually("a connection", || self.server.try_connect("counted", "postgres").ok())
    }

    /// With `is_brief`, each statement has a connection of its own.
    fn work(&self, until: Instant, is_brief: bool) -> Client {
        let mut client = self.connect();
        while Instant::now() < until {
            client.exchange(&statement(self.sent.fetch_add(1, Ordering::Relaxed)));
            sleep(Duration::from_millis(if is_brief { 50 } else { 2 }));
            if is_brief {
                client = self.connect();
            }
        }
        client
    }

    fn disturb(&self, round: usize) -> Result<()> {
        let command = |arguments: &[&str]| {
            let output = self.agent.cli(arguments);
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            Ok(())
        };
        match round % 5 {
            0 => {
                signal(self.agent.pid(), Signal::SIGSTOP);
                sleep(Duration::from_millis(500));
                signal(self.agent.pid(), Signal::SIGCONT);
                Ok(())
            }
            1 => {
                let mut victim = self.server.connect();
                victim.start("select pg_sleep(60)");
                sleep(Duration::from_secs(2));
                command(&["terminate", "--yes", &victim.pid.to_string()])
            }
            other => command(&[
                "cluster",
                "set",
                ["collector=detail", "collector=lean", "collector=auto"][other - 2],
            ]),
        }
    }

    fn round(&mut self, round: usize) -> Result<()> {
        let until = Instant::now() + ROUND;
        let load = Background::spawn(self.server.tool("pgbench").args([
            "-n",
            "-S",
            "-Mprepared",
            "-c2",
            "-R1000",
            "-T86400",
        ]))?;
        let this = &*self;
        let clients = thread::scope(|scope| {
            let workers =
                [false, false, true].map(|is_brief| scope.spawn(move || this.work(until, is_brief)));
            sleep(ROUND / 2);
            let listed = this.agent.cli(&["sessions"]).status.success();
            this.disturb(round)?;
            ensure!(listed, "the sessions cannot be listed");
            Ok(workers.map(|worker| worker.join().expect("a client does not panic")))
        })?;
        drop(load);

        let (sent, waited) = (self.sent.load(Ordering::Relaxed), Instant::now());
        while stored_calls(&self.agent) != Some(sent) {
            ensure!(
                waited.elapsed() < ROUND,
                "{sent} were sent, and {:?} stored: {:?}",
                stored_calls(&self.agent),
                self.agent.status()
            );
            sleep(Duration::from_millis(200));
        }
        for client in &clients[..2] {
            let total = self.agent.session(client.pid).and_then(|it| it.total_metrics?.system_stat);
            let ours = total.context("a session is gone")?.running_time_seconds;
            self.worst_cpu = self.worst_cpu.max((ours / cpu_seconds(client.pid) - 1.0).abs());
        }

        match round % 12 {
            5 => signal(self.server.connect().pid, Signal::SIGKILL),
            11 => {
                self.server.stop(Signal::SIGINT);
                self.server.launch();
            }
            _ => return Ok(()),
        }
        sleep(Duration::from_secs(2));
        drop(self.connect());
        Ok(())
    }
}

pub fn run(minutes: u64, stop: &AtomicBool) -> Result<()> {
    let mut server = Postgres::create(15, &["work_mem = 1MB", "log_min_messages = fatal"]);
    // Other servers on this host are spared its probes for all that time.
    server.copy_executable();
    server.launch();
    server.pgbench("-i -q");
    server.connect().run("create role counted superuser login");
    let mut soak = Soak { agent: Launch::new(&server, "").start(), server, sent: 0.into(), worst_cpu: 0.0 };
    println!(
        "\n| Minute | Statements seen | Counted by their clients, and in history | Memory | Descriptors |\n|---|---|---|---|---|"
    );
    let (began, length, mut memory) = (Instant::now(), Duration::from_mins(minutes), Vec::new());
    let rounds_per_row = usize::try_from(length.as_secs() / ROUND.as_secs())?.div_ceil(ROWS);
    while began.elapsed() < length {
        go_on(stop)?;
        soak.round(memory.len())?;
        memory.push(resident_mebibytes(&soak.agent)?);
        if memory.len() % rounds_per_row == 0 || began.elapsed() >= length {
            println!(
                "| {:.0} | {} | {} | {:.0} MiB | {} |",
                began.elapsed().as_secs_f64() / 60.0,
                soak.agent.status().statements,
                soak.sent.load(Ordering::Relaxed),
                memory[memory.len() - 1],
                procfs::process::Process::new(soak.agent.pid())?.fd_count()?
            );
        }
    }
    let third = memory.len() / 3;
    let (middle, last) = (median(&memory[third..2 * third]), median(&memory[2 * third..]));
    println!(
        "\n{} rounds. Memory was {middle:.1} MiB in the middle third and {last:.1} MiB in the last. \
         Sessions' CPU was within {:.2}% of the kernel's, and {} records were dropped.",
        memory.len(),
        soak.worst_cpu * 100.0,
        soak.agent.status().dropped_records
    );
    ensure!(last <= middle * MOST_GROWTH && soak.worst_cpu < 0.02, "memory grows, or CPU times are off");
    Ok(())
}
