//! What 100 rules cost over 5,000 real sessions, and how soon a rule acts among them.
//!
//! One agent runs all the while, and SIGHUP gives it the rules and takes them away in short turns.

use std::{
    fmt::Write,
    fs,
    ops::Range,
    path::PathBuf,
    sync::atomic::AtomicBool,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use yagpcc_tests::{Agent, Client, Launch, Postgres, cpu_seconds, eventually, signal};

use super::{ensure_not_interrupted, statistics::percentile};

const SESSIONS: usize = 5000;
const TURNS: usize = 8;
const TURN: Duration = Duration::from_secs(4);
const TRIALS: usize = 12;
const THRESHOLD: Duration = Duration::from_secs(5);

/// The conditions that the hundred rules take in turn. Busy sessions meet the first four, and only a rule's `match`
/// spares them.
const CONDITIONS: [&str; 10] = [
    "time: 1s",
    "transaction_age: 1s",
    "idle_in_transaction: 1s",
    "time: 2s, memory: 1KiB",
    "spill: 50GiB, time: 1s",
    "cpu: 1h",
    "waiting: 1min",
    "blocks: 5, blocking_time: 1min",
    "skew: 0.8, slices: 10",
    "read: 1TiB, wal_bytes: 1GiB",
];

/// These rules apply to every session, and none meets them. The others are each for one team's applications.
const RULES_FOR_ALL: Range<usize> = 4..10;

fn hundred_rules() -> String {
    let mut file = String::from("rules:\n");
    for (number, when) in CONDITIONS.iter().cycle().take(100).enumerate() {
        let applications = if RULES_FOR_ALL.contains(&number) {
            "'*'".into()
        } else {
            format!("[team{number}, 'job{number}-*']")
        };
        let labels =
            format!("match: {{database: postgres, application: {applications}}}, except: {{user: etl}}");
        writeln!(file, "  - {{name: rule{number}, {labels}, when: {{{when}}}, action: terminate}}")
            .expect("it is a string");
    }
    file
}

struct Site {
    agent: Agent,
    server: Postgres,
    file: PathBuf,
}

impl Site {
    fn load(&self, rules: &str) -> Result<()> {
        let reloads = || self.agent.log().matches("SIGHUP: reloaded").count();
        let before = reloads();
        fs::write(&self.file, rules)?;
        signal(self.agent.pid(), Signal::SIGHUP);
        eventually("the reload", || (reloads() > before).then_some(()));
        Ok(())
    }

    /// The CPU time of the agent's async runtime, on which the rules run, and that of all its threads.
    fn cpu(&self) -> Result<[f64; 2]> {
        let mut nanos = 0;
        for task in procfs::process::Process::new(self.agent.pid())?.tasks()?.flatten() {
            if task.stat().is_ok_and(|stat| stat.comm.starts_with("tokio")) {
                nanos += task.schedstat().map_or(0, |stat| stat.sum_exec_runtime);
            }
        }
        Ok([nanos as f64 / 1e9, cpu_seconds(self.agent.pid())])
    }

    /// The percentages of a core that those two take in one turn.
    fn measure_turn(&self, rules: &str) -> Result<[f64; 2]> {
        self.load(rules)?;
        let (before, began) = (self.cpu()?, Instant::now());
        sleep(TURN);
        let after = self.cpu()?;
        Ok([0, 1].map(|place| (after[place] - before[place]) / began.elapsed().as_secs_f64() * 100.0))
    }

    fn report_cost(&self, what: &str, stop: &AtomicBool) -> Result<()> {
        let rules = hundred_rules();
        let mut extra = [Vec::new(), Vec::new()];
        for _ in 0..TURNS {
            ensure_not_interrupted(stop)?;
            let (without, with) = (self.measure_turn("rules: []")?, self.measure_turn(&rules)?);
            for (place, differences) in extra.iter_mut().enumerate() {
                differences.push(with[place] - without[place]);
            }
        }
        let [runtime, whole] = extra.map(|differences| percentile(&differences, 50));
        println!(
            "| 100 rules over 5,000 sessions, {what} | {runtime:.2}% of a core more on their threads, and {whole:.2}% in the whole agent |"
        );
        Ok(())
    }

    /// Times, by the clients' clocks, how long after its condition each of three rules ends a session.
    fn report_delays(&self, what: &str) -> Result<()> {
        let conditions = ["time", "idle_in_transaction", "waiting"];
        let mut rules = format!("max_actions_per_minute: 1000\n{}", hundred_rules());
        for name in conditions {
            let when = format!("{name}: {}s", THRESHOLD.as_secs());
            writeln!(
                rules,
                "  - {{name: {name}, match: {{application: {name}}}, when: {{{when}}}, action: terminate}}"
            )?;
        }
        self.load(&rules)?;
        let mut holder = self.server.connect();
        holder.run("select pg_advisory_lock(1)");
        let mut figures = Vec::new();
        for name in conditions {
            let delays: Vec<_> = thread::scope(|scope| {
                let trials: Vec<_> =
                    (0..TRIALS).map(|trial| scope.spawn(move || self.time_trial(name, trial))).collect();
                trials
                    .into_iter()
                    .map(|trial| trial.join().expect("a trial does not panic"))
                    .collect::<Result<_>>()
            })?;
            figures.push(format!(
                "`{name}` {:.2} s ({:.2})",
                percentile(&delays, 50),
                percentile(&delays, 100)
            ));
        }
        println!("| From a condition to its action, median (worst), {what} | {} |", figures.join(", "));
        Ok(())
    }

    fn time_trial(&self, condition: &str, trial: usize) -> Result<f64> {
        let mut client = self.server.connect_with(&format!("-c application_name={condition}"))?;
        // The trials begin at different moments of the agent's cycles.
        sleep(Duration::from_millis(370) * trial.try_into()?);
        let began = Instant::now();
        match condition {
            "time" => client.start("select pg_sleep(60)"),
            "waiting" => client.start("set statement_timeout = '60s'; select pg_advisory_lock(1)"),
            _ => _ = client.run("set idle_in_transaction_session_timeout = '60s'; begin"),
        }
        let error = client.receive().error;
        ensure!(
            error.as_ref().is_some_and(|(code, _)| code == "57P01"),
            "the rule on {condition} did not act: {error:?}"
        );
        Ok(began.elapsed().as_secs_f64() - THRESHOLD.as_secs_f64())
    }
}

/// Has some sessions run a statement that sleeps, and as many others open a transaction.
fn occupy(clients: &mut [Client]) {
    for pair in clients.chunks_exact_mut(2) {
        pair[0].start("select pg_sleep(86400)");
        pair[1].run("begin");
    }
}

pub fn run(stop: &AtomicBool) -> Result<()> {
    let server = Postgres::start(15, &["max_connections = 5100"]);
    let launch = Launch::new(&server, "--insecure --collector lean");
    let file = launch.home().join("rules.yaml");
    fs::write(&file, "")?;
    let site = Site { agent: launch.with("--config", &file).start(), server, file };
    site.report_delays("on an idle server")?;

    let connect = |number| site.server.connect_with(&format!("-c application_name=service{}", number % 50));
    let mut clients = (0..SESSIONS).map(connect).collect::<Result<Vec<_>, _>>()?;
    eventually("every session", || site.agent.session(clients[SESSIONS - 1].pid));
    let (first, rest) = clients.split_at_mut(SESSIONS / 5);
    occupy(first);
    site.report_cost("500 in a statement and 500 idle in a transaction", stop)?;
    site.report_delays("among those")?;
    occupy(rest);
    sleep(THRESHOLD);
    site.report_cost("2,500 in a statement and 2,500 idle in a transaction", stop)?;
    site.report_delays("among those")
}
