//! One configuration of the agent in a comparison, and what it says and spends.
//!
//! The agent is suspended outside its windows, since starting it anew would put seconds of drift between them.
//! That detaches the probes which statements hit, closes its connections and stops all its threads. But it does
//! some work as it stops and as it resumes, such as reading its ring and writing history, and no window holds
//! that. So it first runs undisturbed, and its windows are then corrected to the CPU time that it took there.
//!
//! An agent that is asked to suspend closes its connections, and goes on capturing while they end. A window that
//! fits is put in that time, which would otherwise be lost. Its polls and history's writes are then all charged
//! through the correction.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use yagpcc_proto::ext::v1::{AgentStatus, GroupQueriesRequest, Grouping, HistoryFilter};
use yagpcc_tests::{Agent, Client, Launch, Postgres, cpu_seconds, eventually};

use super::{
    alternation::{Span, seconds, window},
    comparison::{Load, SETTLE, SUPERUSER},
    statistics::mean,
};

/// The governor has this long under the load to choose a level.
const WARM_UP: Duration = Duration::from_secs(4);
const STEADY_SECONDS: u32 = 10;
/// How long an agent goes on capturing after it was asked to suspend.
const GRACE: Duration = Duration::from_millis(200);
/// The first part of that, in which it writes history and its backends exit.
const DISCONNECTING: Duration = Duration::from_millis(20);
/// An estimate is in history after the agent has run for this long.
const STORED_AFTER: Duration = Duration::from_secs(9);

/// Waits until the agent has polled the server, and returns the pid of the backend that it polls through.
pub fn polling_backend(observer: &mut Client) -> i32 {
    let polled = "select pid from pg_stat_activity where query like 'select encoding,%' and state = 'idle'";
    eventually("the agent's first poll", || observer.run(polled).rows.first()?[0].parse().ok())
}

/// Resumes the agent, and waits until it has connected again and polled once. An agent that is left to run
/// connects only once, so that cost must stay out of the windows.
pub fn resume_and_reconnect(agent: &Agent, observer: &mut Client) {
    agent.resume();
    polling_backend(observer);
}

pub fn hits(status: &AgentStatus) -> u64 {
    status.probes.iter().map(|probe| probe.hits).sum()
}

/// Counts the CPU time of all the agent's threads and of its polling backend.
pub struct CpuMeter {
    pids: [i32; 2],
    at_start: f64,
}

impl CpuMeter {
    pub fn start(agent: &Agent, backend: i32) -> Self {
        let pids = [agent.pid(), backend];
        Self { pids, at_start: pids.into_iter().map(cpu_seconds).sum() }
    }

    pub fn seconds(&self) -> f64 {
        self.pids.into_iter().map(cpu_seconds).sum::<f64>() - self.at_start
    }
}

/// What an agent does when it is left to run under the load.
pub struct SteadyState {
    /// The levels that it was at, in order.
    pub levels: Vec<String>,
    /// The mean of the overhead that it reported, as a share of the host.
    pub reported: f64,
    /// The CPU time of the agent and its connection, as a share of one core.
    pub cpu: f64,
    pub hits_per_second: f64,
    /// The statements that the clients ran, by their own count.
    pub statements: u64,
    pub dropped_records: u64,
}

/// Runs the load as `user`, who runs nothing else, and watches the agent meanwhile.
fn steady_state(agent: &Agent, observer: &mut Client, load: &dyn Load, user: &str) -> Result<SteadyState> {
    let backend = polling_backend(observer);
    load.run(SUPERUSER, &mut || {
        sleep(WARM_UP);
        Ok(())
    })?;
    let mut statuses = Vec::new();
    let mut cpu = 0.0;
    let mut elapsed = 0.0;
    let timeline = load.run(user, &mut || {
        // The first status must be of a second that the load has filled.
        sleep(Duration::from_secs(1));
        statuses.push(agent.status());
        let meter = CpuMeter::start(agent, backend);
        let started = Instant::now();
        for _ in 0..STEADY_SECONDS {
            sleep(Duration::from_secs(1));
            statuses.push(agent.status());
        }
        cpu = meter.seconds();
        elapsed = started.elapsed().as_secs_f64();
        Ok(())
    })?;
    let last = &statuses[statuses.len() - 1];
    let mut levels: Vec<_> = statuses.iter().map(|status| status.collector_level.clone()).collect();
    levels.dedup();
    Ok(SteadyState {
        levels,
        reported: mean(&statuses[1..].iter().map(|status| status.overhead).collect::<Vec<_>>()),
        cpu: cpu / elapsed,
        hits_per_second: (hits(last) - hits(&statuses[0])) as f64 / elapsed,
        statements: load.statements(timeline.total()),
        dropped_records: last.dropped_records,
    })
}

/// The agent's status, and how long it had run in its earlier turns.
struct Reading {
    status: AgentStatus,
    run_for: Duration,
}

/// How an agent's windows differed from its steady state, and what it made of the steady load.
pub struct Outcome {
    pub steady: SteadyState,
    /// The share of a core that it takes when left to run, less the share that it took in its windows.
    pub cpu_outside_windows: f64,
    /// The rate of its probes' hits in its turns, over their steady rate.
    pub relative_hits: f64,
    /// The share of its turns in which it had stopped by the end of the window.
    pub cut_share: f64,
    /// How often it changed its level in its turns, and the records that it dropped in them.
    pub level_changes: u64,
    pub dropped_records: u64,
    /// The calls that history has for the steady load.
    pub stored_calls: u64,
}

pub struct Contender {
    agent: Agent,
    observer: Client,
    /// The user who ran the steady load.
    user: String,
    steady: SteadyState,
    /// How long it has captured in its turns, in their windows and around them.
    run_for: Duration,
    turns: u32,
    /// The turns in which it had stopped by the end of the window.
    cut_turns: u32,
    window_seconds: f64,
    window_cpu: f64,
    /// The agent's CPU seconds when it was last suspended.
    cpu_when_suspended: f64,
    /// The readings from its first turn and from its last.
    readings: Vec<Reading>,
}

impl Contender {
    /// Starts an agent, measures its steady state, and leaves it suspended.
    pub fn start(server: &Postgres, arguments: &str, load: &dyn Load) -> Result<Self> {
        let agent = Launch::new(server, arguments).start();
        let mut observer = server.connect();
        let user = format!("counted_by_{}", agent.pid());
        observer.run(&format!("create role {user} superuser login"));
        let steady = steady_state(&agent, &mut observer, load, &user)?;
        agent.suspend();
        Ok(Self {
            cpu_when_suspended: cpu_seconds(agent.pid()),
            agent,
            observer,
            user,
            steady,
            run_for: Duration::ZERO,
            turns: 0,
            cut_turns: 0,
            window_seconds: 0.0,
            window_cpu: 0.0,
            readings: Vec::new(),
        })
    }

    fn metered_window(&mut self, length: Duration) -> Span {
        let before = cpu_seconds(self.agent.pid());
        let span = window(length);
        self.window_cpu += cpu_seconds(self.agent.pid()) - before;
        self.window_seconds += seconds(&span);
        span
    }

    /// Lets the agent run for one window.
    pub fn take_turn(&mut self, length: Duration, is_last_round: bool) -> Result<Span> {
        // A few microseconds pass between the stop of its first thread and that of its last.
        let while_suspended = cpu_seconds(self.agent.pid()) - self.cpu_when_suspended;
        ensure!(while_suspended < 0.002, "the agent used {while_suspended} s of CPU while it was suspended");

        let resumed = Instant::now();
        resume_and_reconnect(&self.agent, &mut self.observer);
        if self.readings.is_empty() || is_last_round {
            self.readings.push(Reading { status: self.agent.status(), run_for: self.run_for });
        }
        let fits_in_grace = length + DISCONNECTING + SETTLE * 2 <= GRACE;
        let span = if fits_in_grace {
            self.agent.ask_to_suspend();
            self.run_for += resumed.elapsed() + GRACE;
            sleep(DISCONNECTING);
            self.metered_window(length)
        } else {
            sleep(SETTLE);
            let span = self.metered_window(length);
            self.agent.ask_to_suspend();
            self.run_for += resumed.elapsed() + GRACE;
            span
        };
        self.turns += 1;
        self.cut_turns += u32::from(self.agent.is_suspended());
        eventually("the agent to stop", || self.agent.is_suspended().then_some(()));
        self.cpu_when_suspended = cpu_seconds(self.agent.pid());
        Ok(span)
    }

    /// Asks history about the steady load, and ends the agent. It must have had its turns.
    pub fn finish(self) -> Result<Outcome> {
        self.agent.resume();
        sleep(STORED_AFTER.saturating_sub(self.run_for));
        let request = GroupQueriesRequest {
            filter: Some(HistoryFilter { users: vec![self.user], ..HistoryFilter::default() }),
            by: Grouping::User.into(),
            ..GroupQueriesRequest::default()
        };
        let groups = self.agent.call(self.agent.history().group_queries(request))?.groups;
        self.agent.stop(Signal::SIGTERM);

        let first = &self.readings[0];
        let last = &self.readings[self.readings.len() - 1];
        let between = last.run_for.saturating_sub(first.run_for).as_secs_f64();
        Ok(Outcome {
            cpu_outside_windows: self.steady.cpu - self.window_cpu / self.window_seconds,
            relative_hits: (hits(&last.status) - hits(&first.status)) as f64
                / between
                / self.steady.hits_per_second,
            cut_share: f64::from(self.cut_turns) / f64::from(self.turns),
            level_changes: last.status.level_changes - first.status.level_changes,
            dropped_records: last.status.dropped_records - self.steady.dropped_records,
            stored_calls: groups
                .into_iter()
                .filter_map(|group| group.totals)
                .map(|totals| totals.calls)
                .sum(),
            steady: self.steady,
        })
    }
}
