//! Shares out the time that a statement's processes have slept. The kernel's counters say how long
//! that is, and samples what for.

use smallvec::SmallVec;
use yagpcc_model::{Metric, MetricSet, Metrics, Wait};

/// What each of the processes that a sample found asleep waits for.
pub type Sleepers = SmallVec<[Wait; 8]>;

/// How long a statement's processes have slept for each reason.
#[derive(Clone, Debug, Default)]
pub struct WaitTimes {
    nanos: [u64; Wait::ALL.len()],
    /// The reason that a sample found last.
    last: Option<Wait>,
}

impl WaitTimes {
    /// Lists the times under their metrics' names.
    pub(crate) fn by_name(&self) -> impl Iterator<Item = (&'static str, u64)> {
        MetricSet::WAITS.iter().map(Metric::name).zip(self.nanos)
    }

    /// Reads back the times that `find` has under their metrics' names.
    pub fn from_named(find: impl Fn(&str) -> Option<u64>) -> Self {
        let mut waits = Self::default();
        for (metric, nanos) in MetricSet::WAITS.iter().zip(&mut waits.nanos) {
            *nanos = find(metric.name()).unwrap_or(0);
        }
        waits.last = Wait::ALL.into_iter().find(|&wait| waits.nanos[wait as usize] != 0);
        waits
    }

    /// The sleep that has not been charged to any reason yet.
    fn unexplained(&self, used: &Metrics) -> u64 {
        let known = [used[Metric::Cpu], used[Metric::CpuWait]].into_iter().chain(self.nanos);
        known.fold(used[Metric::ProcessTime], u64::saturating_sub)
    }

    /// Charges the sleep since the last sample that found any to what this one found.
    pub fn on_sample(&mut self, used: &Metrics, sleepers: &Sleepers) {
        let Some(&first) = sleepers.first() else { return };
        let each = self.unexplained(used) / sleepers.len() as u64;
        for &wait in sleepers {
            self.nanos[wait as usize] += each;
        }
        self.last = Some(first);
    }

    /// Puts the times so far in `used`. The sleep since the last sample is left out, so that no figure ever
    /// falls.
    #[inline]
    pub fn report_running(&self, used: &mut Metrics) {
        if self.last.is_some() {
            write_times(self.nanos, used);
        }
    }

    /// Puts the final times in `used`. The sleep since the last sample goes to the reason that was seen last.
    #[inline]
    pub fn report_final(&self, used: &mut Metrics) {
        let Some(last) = self.last else { return };
        let mut nanos = self.nanos;
        nanos[last as usize] += self.unexplained(used);
        write_times(nanos, used);
    }
}

fn write_times(nanos: [u64; Wait::ALL.len()], used: &mut Metrics) {
    for (metric, nanos) in MetricSet::WAITS.iter().zip(nanos) {
        used[metric] = nanos;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn used([all, cpu, queued]: [u64; 3]) -> Metrics {
        let mut used = Metrics::default();
        used[Metric::ProcessTime] = all;
        used[Metric::Cpu] = cpu;
        used[Metric::CpuWait] = queued;
        used
    }

    #[test]
    fn only_time_asleep_is_shared_out_and_each_nanosecond_once() {
        let mut waits = WaitTimes::default();
        waits.on_sample(&used([100, 10, 10]), &[Wait::Lock][..].into());
        waits.on_sample(&used([200, 90, 10]), &Sleepers::new());
        waits.on_sample(&used([300, 150, 10]), &[Wait::Disk, Wait::Other][..].into());
        let mut running = used([320, 160, 10]);
        let mut ended = running.clone();
        waits.report_running(&mut running);
        waits.report_final(&mut ended);
        let shown = [Metric::LockWait, Metric::DiskWait, Metric::ClientWait];
        assert_eq!(shown.map(|metric| running[metric]), [80, 30, 0]);
        assert_eq!(shown.map(|metric| ended[metric]), [80, 40, 0]);
    }
}
