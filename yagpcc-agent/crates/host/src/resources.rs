//! The whole host's CPU, load, memory and disks.

use std::{
    collections::BTreeMap,
    path::Path,
    time::{Duration, Instant},
};

use nix::sys::statvfs::statvfs;
use procfs::{CpuTime, Current, CurrentSI, KernelStats, LoadAverage, Meminfo, ProcResult};
use yagpcc_model::Timestamp;
use yagpcc_proto::{CpuUsage, GetHostStatResponse, HostResources, LoadAvg};

/// `/proc/diskstats` counts in sectors of this size, whatever a disk's own is.
const SECTOR_BYTES: u64 = 512;

/// The time of all CPUs since boot, in clock ticks.
#[derive(Clone, Copy)]
struct CpuTicks {
    busy: u64,
    /// It includes the waits for I/O, during which a CPU is free.
    idle: u64,
}

impl CpuTicks {
    /// A guest's time is left out, since `user` and `nice` have it already.
    fn of(time: &CpuTime) -> Self {
        let interrupts_and_steal: u64 = [time.irq, time.softirq, time.steal].into_iter().flatten().sum();
        Self {
            busy: time.user + time.nice + time.system + interrupts_and_steal,
            idle: time.idle + time.iowait.unwrap_or(0),
        }
    }

    /// `None` if a counter has gone back, as one can when a CPU is taken offline.
    fn since(self, earlier: Self) -> Option<Self> {
        Some(Self { busy: self.busy.checked_sub(earlier.busy)?, idle: self.idle.checked_sub(earlier.idle)? })
    }

    fn busy_share(self) -> Option<f64> {
        let total = self.busy + self.idle;
        (total > 0).then(|| self.busy as f64 / total as f64)
    }
}

/// What one disk has done since boot.
#[derive(Clone, Copy)]
struct DiskCounters {
    read_bytes: u64,
    written_bytes: u64,
    busy: Duration,
}

impl DiskCounters {
    /// `None` if a counter has gone back, as it does when a disk is replaced or its 32 bits run out.
    fn since(self, earlier: Self) -> Option<Self> {
        Some(Self {
            read_bytes: self.read_bytes.checked_sub(earlier.read_bytes)?,
            written_bytes: self.written_bytes.checked_sub(earlier.written_bytes)?,
            busy: self.busy.checked_sub(earlier.busy)?,
        })
    }
}

/// The disks, by their names.
type Disks = BTreeMap<String, DiskCounters>;

/// Reads the physical disks. Partitions, RAID arrays and logical volumes would count the same bytes again.
fn read_disks() -> Disks {
    let mut disks = Disks::new();
    for disk in procfs::diskstats().unwrap_or_default() {
        // Sysfs has `!` for a slash in a name.
        if Path::new("/sys/block").join(disk.name.replace('/', "!")).join("device").exists() {
            let counters = DiskCounters {
                read_bytes: disk.sectors_read * SECTOR_BYTES,
                written_bytes: disk.sectors_written * SECTOR_BYTES,
                busy: Duration::from_millis(disk.time_in_progress),
            };
            disks.insert(disk.name, counters);
        }
    }
    disks
}

/// Sets the disks' rates. They stay absent unless every disk was there for all of `elapsed`.
fn set_disk_rates(resources: &mut HostResources, disks: &Disks, earlier: &Disks, elapsed: Duration) {
    let changes = disks.iter().map(|(name, counters)| counters.since(*earlier.get(name)?));
    let Some(changes) = changes.collect::<Option<Vec<_>>>() else { return };
    let Some(longest_busy) = changes.iter().map(|change| change.busy).max() else { return };
    let rate = |bytes: u64| Some(bytes as f64 / elapsed.as_secs_f64());
    resources.disk_read_bytes_per_second = rate(changes.iter().map(|change| change.read_bytes).sum());
    resources.disk_written_bytes_per_second = rate(changes.iter().map(|change| change.written_bytes).sum());
    resources.disk_busy = Some(longest_busy.div_duration_f64(elapsed).min(1.0));
}

/// The size of a file system, and what a server may still write to it.
struct DiskSpace {
    total_bytes: u64,
    available_bytes: u64,
}

impl DiskSpace {
    /// Measures the file system of a postmaster's data directory, in whichever container that is.
    fn of_server(postmaster: i32) -> Option<Self> {
        let stats = statvfs(&*format!("/proc/{postmaster}/cwd")).ok()?;
        let total_bytes = stats.blocks().saturating_mul(stats.fragment_size());
        let available_bytes = stats.blocks_available().saturating_mul(stats.fragment_size());
        (total_bytes > 0).then_some(Self { total_bytes, available_bytes })
    }

    fn available_share(&self) -> f64 {
        self.available_bytes as f64 / self.total_bytes as f64
    }
}

fn read_load() -> ProcResult<LoadAvg> {
    let load = LoadAverage::current()?;
    // The kernel gives two decimals, which a plain conversion of the `f32` would blur.
    let widen = |average: f32| (f64::from(average) * 100.0).round() / 100.0;
    Ok(LoadAvg { avg1: widen(load.one), avg5: widen(load.five), avg15: widen(load.fifteen) })
}

/// The counters at one reading.
struct HostCounters {
    taken: Instant,
    cpu: Option<CpuTicks>,
    disks: Disks,
}

/// Reads the host's resources, with the rates since its last reading.
#[derive(Default)]
pub struct ResourceMeter {
    earlier: Option<HostCounters>,
}

impl ResourceMeter {
    /// `postmasters` are the pids of the servers whose data directories count.
    pub fn read(&mut self, postmasters: &[i32]) -> HostResources {
        let kernel = KernelStats::current().ok();
        let cpu = kernel.as_ref().map(|kernel| CpuTicks::of(&kernel.total));
        let now = HostCounters { taken: Instant::now(), cpu, disks: read_disks() };
        let memory = Meminfo::current().ok();
        let spaces = postmasters.iter().filter_map(|&postmaster| DiskSpace::of_server(postmaster));
        let fullest = spaces.min_by(|a, b| a.available_share().total_cmp(&b.available_share()));
        let disk_sum = |bytes: fn(&DiskCounters) -> u64| now.disks.values().map(bytes).reduce(|a, b| a + b);

        let mut resources = HostResources {
            collect_time: Some(yagpcc_wire::time(Timestamp::now())),
            cpus: kernel.and_then(|kernel| kernel.cpu_time.len().try_into().ok()),
            cpu_busy_seconds: cpu.map(|cpu| cpu.busy as f64 / procfs::ticks_per_second() as f64),
            load_avg: read_load().ok(),
            memory_total_bytes: memory.as_ref().map(|memory| memory.mem_total),
            memory_available_bytes: memory.and_then(|memory| memory.mem_available),
            disk_read_bytes: disk_sum(|disk| disk.read_bytes),
            disk_written_bytes: disk_sum(|disk| disk.written_bytes),
            data_total_bytes: fullest.as_ref().map(|space| space.total_bytes),
            data_available_bytes: fullest.map(|space| space.available_bytes),
            ..HostResources::default()
        };
        if let Some(earlier) = &self.earlier {
            resources.cpu_busy = cpu.zip(earlier.cpu).and_then(|(now, then)| now.since(then)?.busy_share());
            set_disk_rates(&mut resources, &now.disks, &earlier.disks, now.taken - earlier.taken);
        }
        self.earlier = Some(now);
        resources
    }
}

/// Reads the load, and the CPUs' busy share since boot, as `GetHostStat` gives them.
pub fn host_stat() -> ProcResult<GetHostStatResponse> {
    let busy = CpuTicks::of(&KernelStats::current()?.total).busy_share();
    Ok(GetHostStatResponse {
        load_avg: Some(read_load()?),
        cpu_usage: busy.map(|cpu_usage| CpuUsage { cpu_usage }),
        resources: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn disks(all: &[(&str, u64, u64)]) -> Disks {
        let disk = |&(name, bytes, busy_millis): &(&str, u64, u64)| {
            let busy = Duration::from_millis(busy_millis);
            (name.to_owned(), DiskCounters { read_bytes: bytes, written_bytes: 2 * bytes, busy })
        };
        all.iter().map(disk).collect()
    }

    #[test]
    fn disks_have_rates_only_while_they_stay_the_same() {
        let earlier = disks(&[("a", 100, 0), ("b", 100, 1000)]);
        let rates = |now: &[(&str, u64, u64)]| {
            let mut resources = HostResources::default();
            set_disk_rates(&mut resources, &disks(now), &earlier, Duration::from_secs(2));
            [
                resources.disk_read_bytes_per_second,
                resources.disk_written_bytes_per_second,
                resources.disk_busy,
            ]
        };
        assert_eq!(rates(&[("a", 300, 500), ("b", 500, 2000)]), [300.0, 600.0, 0.5].map(Some));
        assert_eq!(rates(&[("a", 300, 500), ("new", 500, 2000)]), [None; 3]);
        assert_eq!(rates(&[("a", 300, 500), ("b", 0, 0)]), [None; 3]);
        assert_eq!(rates(&[]), [None; 3]);
    }
}
