//! A statement's figures, process by process.

use std::collections::BTreeMap;

use crate::{ExecutorId, Metric, SegmentKey, SegmentWork, SliceStats};

/// What the client's backend and each executor have done for one statement.
#[derive(Clone, Debug)]
pub struct StatementProcesses {
    pub coordinator: SegmentKey,
    /// The backend's own figures, as slice -1.
    pub backend: SliceStats,
    pub work: SegmentWork,
}

impl StatementProcesses {
    /// Merges the slices, the backend's own among them, into one for each value of `group`, which is
    /// given a segment and a slice's number.
    pub fn slices_by<K: Ord>(&self, group: impl Fn(SegmentKey, i32) -> K) -> BTreeMap<K, Box<SliceStats>> {
        self.slices_by_process(|executor, slice| group(executor.segment, slice))
    }

    /// Like [`Self::slices_by`], but `group` is given the process. The backend has pid 0 here.
    pub fn slices_by_process<K: Ord>(
        &self,
        group: impl Fn(ExecutorId, i32) -> K,
    ) -> BTreeMap<K, Box<SliceStats>> {
        let backend = ExecutorId { segment: self.coordinator, pid: 0 };
        let backend_stats = self.backend.clone();
        let mut merged = BTreeMap::from([(group(backend, backend_stats.slice), Box::new(backend_stats))]);
        for (executor, stats) in self.work.iter_up_to(Metric::LAST) {
            let entry = merged.entry(group(executor, stats.slice));
            entry.and_modify(|sum| sum.merge(&stats)).or_insert_with(|| Box::new(stats));
        }
        merged
    }

    /// Calls `each` for one segment after another, the coordinator first, with an entry for each of the
    /// segment's processes and slices. Thousands of segments are never unpacked all at once.
    pub fn for_each_segment(&self, mut each: impl FnMut(SegmentKey, &mut [SliceStats])) {
        let mut segment = self.coordinator;
        let mut entries = vec![self.backend.clone()];
        let mut previous = None;
        let mut all = self.work.sorted();
        all.sort_by_key(|packed| packed.executor.segment != segment);
        for packed in all {
            if packed.executor.segment != segment {
                each(segment, &mut entries);
                segment = packed.executor.segment;
                entries.clear();
            }
            let Some(stats) = packed.unpack(Metric::LAST) else { continue };
            let process_and_slice = Some((packed.executor, packed.slice));
            match entries.last_mut() {
                Some(sum) if previous == process_and_slice => sum.merge(&stats),
                _ => entries.push(stats),
            }
            previous = process_and_slice;
        }
        each(segment, &mut entries);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CommandRange, Distribution, SessionKey, SliceReport, Statement, StatementStatus, Timestamp};

    #[test]
    fn slices_merge_into_segments_and_segments_into_the_total() {
        let mut statement = Statement::example(SessionKey { id: 1, epoch: 1 }.query(1), "", Timestamp(0), 0);
        statement.distribution = Some(Distribution::new(SegmentKey::COORDINATOR, CommandRange::NONE));
        for (index, slice, status, cpu) in [
            (1, 1, StatementStatus::Done, 3),
            (1, 1, StatementStatus::Failed, 7),
            (0, 1, StatementStatus::Done, 20),
            (0, 2, StatementStatus::Started, 40),
        ] {
            statement.amend(1, &(&SliceReport::example(index, slice, 1, status, cpu)).into());
        }
        let segments: Vec<_> = statement
            .processes()
            .slices_by(|segment, _| segment.index)
            .into_iter()
            .map(|(index, stats)| {
                (index, stats.status, stats.metrics[Metric::Cpu], stats.metrics[Metric::Rss])
            })
            .collect();
        assert_eq!(
            segments,
            [
                (-1, StatementStatus::Done, 0, 0),
                (0, StatementStatus::Started, 60, 40),
                (1, StatementStatus::Failed, 10, 7)
            ]
        );
        let mut processes = Vec::new();
        statement.processes().for_each_segment(|segment, slices| {
            processes
                .extend(slices.iter().map(|stats| (segment.index, stats.slice, stats.metrics[Metric::Cpu])));
        });
        assert_eq!(processes, [(-1, -1, 0), (0, 1, 20), (0, 2, 40), (1, 1, 10)]);
        assert_eq!((statement.total()[Metric::Cpu], statement.total()[Metric::Rss]), (70, 40));
        assert_eq!(statement.slice_count(), 3);
    }
}
