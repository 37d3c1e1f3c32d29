//! What the agent costs its host in all: its own threads, its connections' backends, and the probes.

use foldhash::HashMap;
use nix::time::ClockId;
use yagpcc_model::ActivitySnapshot;
use yagpcc_target::Postmaster;

use crate::{
    clock::{SECOND, nanos},
    procfs::counters::cpu_time,
};

/// The overhead is averaged over about this long, since windows and history's writes come in steps.
const MEMORY_NANOS: f64 = 4.0 * SECOND as f64;

/// How many CPUs the host has, even if the agent itself is confined to fewer.
pub fn host_cpus() -> f64 {
    aya::util::online_cpus().map_or(1, |cpus| cpus.len()) as f64
}

/// The backend of one of the agent's own connections.
struct OwnBackend {
    /// The host's pid, or `None` if it was not found.
    pid: Option<i32>,
    cpu: u64,
}

pub struct OverheadMeter {
    cpus: f64,
    /// The backends of the agent's connections, keyed by the postmaster's pid and the pid that the server shows.
    backends: HashMap<(i32, i32), OwnBackend>,
    /// The CPU nanoseconds of those backends, past and present.
    in_backends: u64,
    /// The time and [`Self::own_cpu`] when the last span ended.
    span_end: (u64, u64),
    /// The cost and the length of the recent spans, which fade.
    recent: (f64, f64),
}

impl OverheadMeter {
    pub fn new(now: u64) -> Self {
        let mut meter = Self {
            cpus: host_cpus(),
            backends: HashMap::default(),
            in_backends: 0,
            span_end: (0, 0),
            recent: (0.0, 0.0),
        };
        meter.skip_to(now);
        meter
    }

    /// Leaves out what has been used until `now`, as in starting up.
    pub fn skip_to(&mut self, now: u64) {
        self.span_end = (now, self.own_cpu());
    }

    /// Finds the agent's own backends in a server, and reads what they have used.
    pub fn on_activity(&mut self, snapshot: &ActivitySnapshot, postmaster: &Postmaster) {
        let own: Vec<_> = snapshot.rows.iter().filter(|row| row.own).map(|row| row.login.pid).collect();
        self.backends.retain(|(server, pid), _| *server != postmaster.pid || own.contains(pid));
        for own_pid in own {
            let backend = self.backends.entry((postmaster.pid, own_pid)).or_insert_with(|| {
                let is_it = |&pid: &i32| postmaster.own_pid_of(pid) == Some(own_pid);
                let children = postmaster.children();
                let pid = children.contains(&own_pid).then_some(own_pid).filter(is_it);
                OwnBackend { pid: pid.or_else(|| children.into_iter().find(is_it)), cpu: 0 }
            });
            if let Some(cpu) = backend.pid.and_then(cpu_time) {
                self.in_backends += cpu.saturating_sub(std::mem::replace(&mut backend.cpu, cpu));
            }
        }
    }

    /// Forgets the backends of the servers that have stopped.
    pub fn retain_servers(&mut self, is_running: impl Fn(i32) -> bool) {
        self.backends.retain(|&(server, _), _| is_running(server));
    }

    /// The CPU nanoseconds of the agent and of its connections' backends.
    pub fn own_cpu(&self) -> u64 {
        nanos(ClockId::CLOCK_PROCESS_CPUTIME_ID) + self.in_backends
    }

    /// Ends a span, in which the probes have cost that many nanoseconds.
    pub fn close_span(&mut self, now: u64, in_probes: f64) {
        let own_cpu = self.own_cpu();
        let (began, own_before) = std::mem::replace(&mut self.span_end, (now, own_cpu));
        let length = now.saturating_sub(began) as f64;
        let kept = (-length / MEMORY_NANOS).exp();
        let cost = in_probes + own_cpu.saturating_sub(own_before) as f64;
        self.recent = (self.recent.0 * kept + cost, self.recent.1 * kept + length);
    }

    /// The fraction of the host's CPU that the recent spans have cost. A first one of moments counts as a second.
    pub fn overhead(&self) -> f64 {
        self.recent.0 / (self.recent.1.max(SECOND as f64) * self.cpus)
    }
}
