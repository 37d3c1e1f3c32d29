//! What the processes that run no client's statement use of this host's CPUs and disks.

use std::{
    collections::BTreeMap,
    fs,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use procfs::{
    FromRead,
    process::{Io, Process, Stat},
};
use yagpcc_model::sql::mask_label;
use yagpcc_proto::cluster::v1::Outsider;

use crate::title::ProcessTitle;

/// A reading names this many by CPU time, and as many by their use of the disks.
const MAX_NAMED: usize = 6;

struct Counters {
    /// The process's start, which tells it from an earlier one with its pid.
    started: u64,
    cpu_ticks: u64,
    disk_bytes: u64,
    /// The faults of the children that it has waited for. Their bytes are then added to its own.
    children_faults: u64,
    name: String,
}

/// What is known of a pid since the last reading.
enum Known {
    /// Its work is in the samples of the sessions.
    Sampled,
    Outsider(Counters),
}

/// Reads every process, and works out rates from one reading to the next.
#[derive(Default)]
pub struct OutsiderMeter {
    known: HashMap<i32, Known>,
    read_at: Option<Instant>,
}

/// The name of a process, or `None` if it works for a session.
fn name_of(stat: &Stat, postmasters: &[i32]) -> Option<String> {
    if !postmasters.contains(&stat.ppid) {
        // A kernel's worker has its number and its present work in its name.
        let name = if stat.comm.starts_with("kworker/") { "kworker" } else { &stat.comm };
        return Some(mask_label(name.into()));
    }
    let title = ProcessTitle::read(&Process::new(stat.pid).ok()?)?;
    let is_session = title.has_client || title.leader.is_some() || title.text.contains("autovacuum worker");
    // The rest of a title changes, as the archiver's does with each file.
    (!is_session).then(|| title.text.split_whitespace().take(3).collect::<Vec<_>>().join(" "))
}

fn disk_bytes(pid: i32) -> u64 {
    Io::from_file(format!("/proc/{pid}/io")).map_or(0, |io| io.read_bytes.saturating_add(io.write_bytes))
}

impl OutsiderMeter {
    /// Reads one process, and returns what is known of it now with the ticks and the bytes that it has used since.
    fn read_process(
        &mut self,
        pid: i32,
        postmasters: &[i32],
        seen: &HashMap<i32, Known>,
    ) -> Option<(Known, u64, u64)> {
        let earlier = match self.known.remove(&pid) {
            Some(Known::Sampled) => return Some((Known::Sampled, 0, 0)),
            Some(Known::Outsider(counters)) => Some(counters),
            None => None,
        };
        let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
        let earlier = earlier.filter(|earlier| earlier.started == stat.starttime);
        let cpu_ticks = stat.utime + stat.stime;
        if let Some(earlier) =
            earlier.as_ref().filter(|earlier| earlier.cpu_ticks == cpu_ticks && stat.state != 'D')
        {
            return Some((Known::Outsider(Counters { name: earlier.name.clone(), ..*earlier }), 0, 0));
        }
        // The programs that a statement runs are in its own figures.
        let is_program = matches!(seen.get(&stat.ppid).or(self.known.get(&stat.ppid)), Some(Known::Sampled));
        let Some(name) = name_of(&stat, postmasters).filter(|_| !is_program) else {
            return Some((Known::Sampled, 0, 0));
        };
        let now = Counters {
            started: stat.starttime,
            cpu_ticks,
            disk_bytes: disk_bytes(pid),
            children_faults: stat.cminflt,
            name,
        };
        let (ticks, bytes) = match earlier {
            Some(earlier) if earlier.children_faults != now.children_faults => {
                (cpu_ticks.saturating_sub(earlier.cpu_ticks), 0)
            }
            Some(earlier) => (
                cpu_ticks.saturating_sub(earlier.cpu_ticks),
                now.disk_bytes.saturating_sub(earlier.disk_bytes),
            ),
            None => (cpu_ticks, now.disk_bytes),
        };
        Some((Known::Outsider(now), ticks, bytes))
    }

    /// Returns what the busiest have used in each second since the last reading, or `None` if this is the first.
    pub fn read(&mut self, postmasters: &[i32]) -> Option<Vec<Outsider>> {
        let earlier = self.read_at.replace(Instant::now());
        let entries = fs::read_dir("/proc").ok()?.flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok());
        let mut seen = HashMap::default();
        let mut by_name = BTreeMap::<String, (Outsider, u64)>::new();
        for pid in pids.filter(|pid| !postmasters.contains(pid)) {
            let Some((known, ticks, bytes)) = self.read_process(pid, postmasters, &seen) else { continue };
            if let Known::Outsider(Counters { name, .. }) = &known
                && (ticks, bytes) != (0, 0)
            {
                let (sum, most_ticks) = by_name.entry(name.clone()).or_default();
                sum.cpu_seconds += ticks as f64 / procfs::ticks_per_second() as f64;
                sum.disk_bytes += bytes as f64;
                if ticks >= *most_ticks {
                    *most_ticks = ticks;
                    sum.pid = pid;
                }
            }
            seen.insert(pid, known);
        }
        self.known = seen;
        Some(busiest(
            by_name.into_iter().map(|(name, (sum, _))| Outsider { name, ..sum }).collect(),
            earlier?.elapsed(),
        ))
    }
}

fn busiest(mut all: Vec<Outsider>, elapsed: Duration) -> Vec<Outsider> {
    all.sort_by(|one, other| other.cpu_seconds.total_cmp(&one.cpu_seconds));
    let mut rest = all.split_off(all.len().min(MAX_NAMED));
    rest.sort_by(|one, other| other.disk_bytes.total_cmp(&one.disk_bytes));
    all.extend(rest.into_iter().take(MAX_NAMED).filter(|outsider| outsider.disk_bytes > 0.0));
    for outsider in &mut all {
        outsider.cpu_seconds /= elapsed.as_secs_f64();
        outsider.disk_bytes /= elapsed.as_secs_f64();
    }
    all
}
