//! Shares out the time that a statement's processes have slept. The kernel's counters say how long
//! that is, and samples what for.

use smallvec::SmallVec;
use yagpcc_model::{Metric, MetricSet, Metrics, Wait};

/// What each of the processes that a sample found asleep waits for.
pub type Sleepers = SmallVec<[Wait; 8]>;

#[derive(Clone, Debug, Default)]
pub struct Waits {
    nanos: [u64; Wait::ALL.len()],
    last: Option<Wait>,
}

impl Waits {
    pub fn by_name(&self) -> impl Iterator<Item = (&'static str, u64)> {
        MetricSet::WAITS.iter().map(Metric::name).zip(self.nanos)
    }

    pub fn from_named(find: impl Fn(&str) -> Option<u64>) -> Self {
        let mut waits = Self::default();
        for (metric, nanos) in MetricSet::WAITS.iter().zip(&mut waits.nanos) {
            *nanos = find(metric.name()).unwrap_or(0);
        }
        waits.last = Wait::ALL.into_iter().find(|&wait| waits.nanos[wait as usize] != 0);
        waits
    }

    fn unexplained(&self, used: &Metrics) -> u64 {
        let known = [used[Metric::Cpu], used[Metric::CpuWait]].into_iter().chain(self.nanos);
        known.fold(used[Metric::ProcessTime], u64::saturating_sub)
    }

    /// Charges the sleep since the last sample that found any to what this one found.
    pub fn observe(&mut self, used: &Metrics, sleepers: &Sleepers) {
        let each = self.unexplained(used).checked_div(sleepers.len() as u64).unwrap_or(0);
        sleepers.iter().for_each(|&wait| self.nanos[wait as usize] += each);
        self.last = sleepers.first().copied().or(self.last);
    }

    /// Only once it `is_over` does the last sleep go to what was seen last, so that no figure ever falls.
    #[inline]
    pub fn report(&self, used: &mut Metrics, is_over: bool) {
        let Some(last) = self.last else { return };
        let mut nanos = self.nanos;
        if is_over {
            nanos[last as usize] += self.unexplained(used);
        }
        MetricSet::WAITS.iter().zip(nanos).for_each(|(metric, nanos)| used[metric] = nanos);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn used([all, cpu, queued]: [u64; 3]) -> Metrics {
        let mut used = Metrics::default();
        (used[Metric::ProcessTime], used[Metric::Cpu], used[Metric::CpuWait]) = (all, cpu, queued);
        used
    }

    #[test]
    fn only_time_asleep_is_shared_out_and_each_nanosecond_once() {
        let mut waits = Waits::default();
        waits.observe(&used([100, 10, 10]), &[Wait::Lock][..].into());
        waits.observe(&used([200, 90, 10]), &Sleepers::new());
        waits.observe(&used([300, 150, 10]), &[Wait::Disk, Wait::Other][..].into());
        for (is_over, disk) in [(false, 30), (true, 40)] {
            let mut end = used([320, 160, 10]);
            waits.report(&mut end, is_over);
            assert_eq!(
                [Metric::LockWait, Metric::DiskWait, Metric::ClientWait].map(|it| end[it]),
                [80, disk, 0]
            );
        }
    }
}
