//! How some processes have spent their time since their counters were last read.

use std::hash::Hash;

use foldhash::HashMap;
use yagpcc_model::{Metric, Metrics};

/// A reading that has not been asked for in this many samples is forgotten.
const MAX_IDLE_SAMPLES: u64 = 10;

const TIMES: [Metric; 6] = [
    Metric::Cpu,
    Metric::CpuWait,
    Metric::DiskWait,
    Metric::LockWait,
    Metric::InterconnectWait,
    Metric::ClientWait,
];

/// The counters that say where time went, in nanoseconds, and the bytes of the disks.
#[derive(Clone, Copy, Debug, Default)]
pub struct TimeCounters {
    whole: u64,
    parts: [u64; TIMES.len()],
    disk_bytes: u64,
}

impl TimeCounters {
    pub fn of(metrics: &Metrics) -> Self {
        Self {
            whole: metrics[Metric::ProcessTime],
            parts: TIMES.map(|metric| metrics[metric]),
            disk_bytes: metrics[Metric::ReadBytes].saturating_add(metrics[Metric::WriteBytes]),
        }
    }

    /// What they have gained. `None` if they have fallen, as a sum does when one of its processes finishes.
    fn since(self, earlier: Self) -> Option<Self> {
        Some(Self {
            whole: self.whole.checked_sub(earlier.whole)?,
            parts: std::array::from_fn(|index| self.parts[index].saturating_sub(earlier.parts[index])),
            disk_bytes: self.disk_bytes.saturating_sub(earlier.disk_bytes),
        })
    }
}

/// Shares of one process's time, which add up to 1.
#[derive(Clone, Copy, Debug)]
pub struct Shares {
    pub cpu: f64,
    pub cpu_wait: f64,
    pub disk: f64,
    pub lock: f64,
    pub interconnect: f64,
    pub client: f64,
    pub other: f64,
    /// The share of a wait for a CPU in the time in which it could run.
    pub runnable_wait: f64,
    pub disk_bytes_per_second: f64,
}

impl Shares {
    /// Those of a process of which nothing is known but that it is active.
    const UNMEASURED: Self = Self {
        cpu: 1.0,
        cpu_wait: 0.0,
        disk: 0.0,
        lock: 0.0,
        interconnect: 0.0,
        client: 0.0,
        other: 0.0,
        runnable_wait: 0.0,
        disk_bytes_per_second: 0.0,
    };

    fn of(spent: TimeCounters) -> Self {
        let parts = spent.parts.map(|nanos| nanos as f64);
        let whole = parts.iter().sum::<f64>().max(spent.whole as f64);
        let [cpu, cpu_wait, disk, lock, interconnect, client] = parts.map(|nanos| nanos / whole);
        // At `sampled` a session's CPU time is exact, and its other times are those of the statements that were seen.
        let awake = spent.whole as f64 - parts[2..].iter().sum::<f64>();
        let runnable = (parts[0] + parts[1]).min(awake).max(parts[1]).max(1.0);
        Self {
            cpu,
            cpu_wait,
            disk,
            lock,
            interconnect,
            client,
            other: (1.0 - cpu - cpu_wait - disk - lock - interconnect - client).max(0.0),
            runnable_wait: parts[1] / runnable,
            disk_bytes_per_second: spent.disk_bytes as f64 * 1e9 / whole,
        }
    }
}

struct Reading {
    counters: TimeCounters,
    shares: Shares,
    /// The number of the sample that last asked for it.
    asked: u64,
}

/// The last readings of some counters, each under a `K`.
pub struct Readings<K> {
    by_key: HashMap<K, Reading>,
    samples: u64,
}

impl<K> Default for Readings<K> {
    fn default() -> Self {
        Self { by_key: HashMap::default(), samples: 0 }
    }
}

impl<K: Eq + Hash> Readings<K> {
    /// The shares since the last reading that differed. With no such reading, they are those of all the time so far.
    pub fn shares(&mut self, key: K, counters: TimeCounters) -> Shares {
        let first = Reading { counters: TimeCounters::default(), shares: Shares::UNMEASURED, asked: 0 };
        let reading = self.by_key.entry(key).or_insert(first);
        let spent = counters.since(reading.counters).unwrap_or(counters);
        if spent.whole > 0 {
            reading.shares = Shares::of(spent);
            reading.counters = counters;
        }
        reading.asked = self.samples;
        reading.shares
    }

    pub fn end_sample(&mut self) {
        self.samples += 1;
        self.by_key.retain(|_, reading| self.samples - reading.asked <= MAX_IDLE_SAMPLES);
    }
}
