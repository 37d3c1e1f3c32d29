//! Where a Greenplum statement's time went.
//!
//! Only the client's backend is there from the statement's start to its end, so the breakdown is the
//! backend's own. The time that it waits for its segments is replaced by what they were doing.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::{Breakdown, Metric, Metrics, PARTS, SegmentKey, SliceStats};

/// The process of one slice that spent the most time on anything but the interconnect.
#[derive(Debug)]
struct Busiest {
    segment: SegmentKey,
    own_time: u64,
    metrics: Metrics,
}

/// The busiest process of each of a statement's slices.
#[derive(Debug, Default)]
pub struct BusiestProcesses {
    by_slice: BTreeMap<i32, Busiest>,
}

/// A statement's elapsed time, divided among the parts of a breakdown.
#[derive(Debug)]
pub struct StatementTime {
    /// The parts, which with a rest add up to `ProcessTime`.
    pub times: Metrics,
    /// The segment and the slice of the executor that has most of the time, unless the backend has more.
    pub slowest: Option<(SegmentKey, i32)>,
}

impl BusiestProcesses {
    pub fn add(&mut self, segment: SegmentKey, stats: &SliceStats) {
        let own_time = stats.own_time();
        if self.by_slice.get(&stats.slice).is_none_or(|busiest| own_time >= busiest.own_time) {
            self.by_slice.insert(stats.slice, Busiest { segment, own_time, metrics: stats.metrics.clone() });
        }
    }

    /// Divides the elapsed time of the statement whose backend has these figures.
    pub fn divide(&self, backend: &Metrics) -> StatementTime {
        let elapsed = backend[Metric::Elapsed];
        let mut times = Metrics::default();
        add_parts(&mut times, backend, elapsed);
        if backend[Metric::ProcessTime] != 0 {
            times[Metric::ProcessTime] = elapsed;
        }
        let waited = std::mem::take(&mut times[Metric::InterconnectWait]);

        // Slices can take turns, so the next one explains what the busiest does not.
        let mut slices: Vec<_> = self.by_slice.iter().collect();
        slices.sort_by_key(|(_, busiest)| Reverse(busiest.own_time));
        let mut unexplained = waited;
        for (_, busiest) in &slices {
            let mut own = busiest.metrics.clone();
            let on_interconnect = std::mem::take(&mut own[Metric::InterconnectWait]);
            own[Metric::ProcessTime] = own[Metric::ProcessTime].saturating_sub(on_interconnect);
            let explained = busiest.own_time.min(unexplained);
            add_parts(&mut times, &own, explained);
            unexplained -= explained;
        }

        // What is left may be the start of a gang, or work that no agent has reported. It is the
        // interconnect's only as far as an executor waited too.
        times[Metric::InterconnectWait] = unexplained.min(self.longest_stall());

        let backends_own = elapsed - waited;
        let slowest = slices
            .first()
            .filter(|(_, busiest)| busiest.own_time.min(waited) > backends_own)
            .map(|(slice, busiest)| (busiest.segment, **slice));
        StatementTime { times, slowest }
    }

    /// The longest that an executor waited for the interconnect while no other slice can have been busy.
    fn longest_stall(&self) -> u64 {
        let all_busy = self.by_slice.values().map(|busiest| busiest.own_time).fold(0, u64::saturating_add);
        let stall = |busiest: &Busiest| {
            let others_busy = all_busy - busiest.own_time;
            busiest.metrics[Metric::InterconnectWait].saturating_sub(others_busy)
        };
        self.by_slice.values().map(stall).max().unwrap_or(0)
    }
}

/// Adds a process's parts to `times`, scaled down so that they take no more than `nanos`.
fn add_parts(times: &mut Metrics, process: &Metrics, nanos: u64) {
    let breakdown = Breakdown::new(process, nanos);
    for (metric, part) in PARTS.into_iter().zip(breakdown.parts) {
        times.add(metric, part);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Metric::{DiskWait, InterconnectWait, LockWait, UserCpu},
        StatementStatus, Timestamp,
    };

    type Parts<'a> = &'a [(Metric, u64)];

    fn process(total: u64, parts: Parts) -> Metrics {
        let mut metrics = Metrics::default();
        metrics[Metric::Elapsed] = total;
        metrics[Metric::ProcessTime] = total;
        for &(metric, nanos) in parts {
            metrics[metric] = nanos;
        }
        metrics
    }

    /// Each executor is its segment, its slice, its time and that time's parts. The statement takes 100.
    fn divide(backend: Parts, executors: &[(i32, i32, u64, Parts)]) -> StatementTime {
        let mut busiest = BusiestProcesses::default();
        for &(index, slice, total, parts) in executors {
            let stats = SliceStats {
                slice,
                status: StatementStatus::Done,
                began: Timestamp(0),
                observed: Timestamp(0).plus_nanos(total),
                metrics: process(total, parts),
            };
            busiest.add(SegmentKey { index, dbid: index + 2 }, &stats);
        }
        busiest.divide(&process(100, backend))
    }

    #[track_caller]
    fn assert_parts(time: &StatementTime, expected: Parts) {
        let expected = process(100, expected);
        assert_eq!(PARTS.map(|part| time.times[part]), PARTS.map(|part| expected[part]));
    }

    #[test]
    fn time_before_the_segments_began_is_the_coordinators() {
        let executors: [(_, _, _, Parts); 2] =
            [(0, 1, 60, &[(UserCpu, 20), (InterconnectWait, 40)]), (1, 1, 60, &[(UserCpu, 60)])];
        let locked = divide(&[(LockWait, 40), (InterconnectWait, 60)], &executors);
        assert_parts(&locked, &[(LockWait, 40), (UserCpu, 60)]);
        assert_eq!(locked.slowest.map(|(segment, slice)| (segment.index, slice)), Some((1, 1)));

        assert_parts(&divide(&[(InterconnectWait, 60)], &executors), &[(UserCpu, 60)]);
        let planned = divide(&[(UserCpu, 70), (InterconnectWait, 30)], &executors);
        assert_parts(&planned, &[(UserCpu, 100)]);
        assert_eq!(planned.slowest, None);
    }

    #[test]
    fn slices_that_take_turns_each_have_their_time() {
        let loading: Parts = &[(DiskWait, 45)];
        let joining: Parts = &[(InterconnectWait, 45), (UserCpu, 55)];
        let time = divide(&[(InterconnectWait, 100)], &[(0, 1, 45, loading), (0, 2, 100, joining)]);
        assert_parts(&time, &[(DiskWait, 45), (UserCpu, 55)]);
    }

    #[test]
    fn only_time_in_which_every_process_waited_is_the_interconnects() {
        let waiting: Parts = &[(InterconnectWait, 100)];
        let stalled = divide(waiting, &[(0, 1, 100, &[(UserCpu, 10), (InterconnectWait, 90)])]);
        assert_parts(&stalled, &[(UserCpu, 10), (InterconnectWait, 90)]);

        let slow_to_start =
            divide(waiting, &[(0, 1, 30, &[(LockWait, 30)]), (0, 2, 30, &[(InterconnectWait, 30)])]);
        assert_parts(&slow_to_start, &[(LockWait, 30)]);
    }
}
