//! One execution of one statement.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use crate::{
    Distribution, ExecutorId, Failure, Generator, Metric, Metrics, NestedStep, Owner, Plan, Quality,
    QueryKey, SegmentKey, SegmentWork, SliceStats, SliceUpdate, StatementStatus, Timestamp, sql::SqlText,
};

/// One execution of one statement, as last seen. Its figures are cumulative, so a later report
/// with the same key replaces it.
#[derive(Clone, Debug)]
pub struct Statement {
    pub key: QueryKey,
    /// The `ccnt` of the statement that this one runs inside.
    pub parent: Option<i32>,
    /// How many statements this one runs inside. A top-level statement has 0.
    pub depth: u32,
    pub owner: Arc<Owner>,
    pub sql: SqlText,
    /// The server's own query id, or 0 if it computes none.
    pub server_query_id: i64,
    pub status: StatementStatus,
    pub failure: Option<Box<Failure>>,
    /// When the server received the statement.
    pub submitted: Timestamp,
    /// When execution began, after any queueing and planning.
    pub started: Option<Timestamp>,
    /// When the figures were read. For a finished statement, that is its end.
    pub observed: Timestamp,
    /// The `query_start` that `pg_stat_activity` shows while the statement runs. Actions recognise it by that.
    pub activity_start: Option<Timestamp>,
    pub quality: Quality,
    /// What the client's backend and its parallel workers have used. [`Self::total`] adds the segments.
    pub metrics: Metrics,
    /// `None` on PostgreSQL.
    pub distribution: Option<Box<Distribution>>,
    /// The plan as last read, if the statement has run long enough for that.
    pub plan: Option<Arc<Plan>>,
}

impl Statement {
    pub fn ended(&self) -> Option<Timestamp> {
        self.status.is_final().then_some(self.observed)
    }

    pub fn segment_work(&self) -> Option<&SegmentWork> {
        self.distribution.as_ref().map(|distribution| &distribution.work)
    }

    /// The memory that its texts, its error and its plan take.
    pub fn text_bytes(&self) -> usize {
        self.sql.bytes()
            + self.failure.as_ref().map_or(0, |failure| failure.message.len())
            + self.plan.as_deref().map_or(0, Plan::bytes)
    }

    /// The plan with what each node has counted. It is empty unless the server instruments the plan.
    pub fn analysis(&self) -> String {
        let Some(plan) = &self.plan else { return String::new() };
        plan.analyzed(|| self.segment_work().map(SegmentWork::nodes).unwrap_or_default(), self.key.ccnt)
    }

    /// What the backend and the segments have used together.
    pub fn total(&self) -> Cow<'_, Metrics> {
        let mut total = Cow::Borrowed(&self.metrics);
        if let Some(work) = self.segment_work() {
            work.add_to(total.to_mut());
        }
        total
    }

    pub fn generator(&self) -> Option<Generator> {
        self.distribution.as_ref().map_or(Some(Generator::Planner), |distribution| distribution.generator)
    }

    pub fn coordinator(&self) -> SegmentKey {
        self.distribution.as_ref().map_or(SegmentKey::COORDINATOR, |distribution| distribution.coordinator)
    }

    /// This statement's claim to the segments' work, if it is a nested statement on Greenplum.
    pub fn step(&self) -> Option<NestedStep> {
        if self.depth == 0 {
            return None;
        }
        let distribution = self.distribution.as_ref()?;
        Some(NestedStep {
            kind: distribution.step_kind,
            commands: distribution.commands,
            began: self.submitted,
            ended: if distribution.lingers { None } else { self.ended() },
        })
    }

    /// Applies news from the segments that has come after the statement's own report.
    pub fn amend(&mut self, ccnt: i32, update: &SliceUpdate) {
        let Some(distribution) = &mut self.distribution else { return };
        distribution.work.apply(ccnt, update);
        if let Some(quality) = update.quality() {
            self.quality.add_segments(&quality);
        }
    }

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
        let backend = ExecutorId { segment: self.coordinator(), pid: 0 };
        let backend_stats = self.backend_stats();
        let mut merged = BTreeMap::from([(group(backend, backend_stats.slice), Box::new(backend_stats))]);
        let Some(work) = self.segment_work() else { return merged };
        for (executor, stats) in work.iter_up_to(Metric::LAST) {
            let entry = merged.entry(group(executor, stats.slice));
            entry.and_modify(|sum| sum.merge(&stats)).or_insert_with(|| Box::new(stats));
        }
        merged
    }

    /// The backend's own figures, as slice -1.
    fn backend_stats(&self) -> SliceStats {
        SliceStats {
            slice: -1,
            status: self.status,
            began: self.submitted,
            observed: self.observed,
            metrics: self.metrics.clone(),
        }
    }

    /// Calls `each` for one segment after another, the coordinator first, with an entry for each of the
    /// segment's processes and slices. Thousands of segments are never unpacked all at once.
    pub fn for_each_segment(&self, mut each: impl FnMut(SegmentKey, &mut [SliceStats])) {
        let mut segment = self.coordinator();
        let mut entries = vec![self.backend_stats()];
        let mut previous = None;
        let mut all = self.segment_work().map(SegmentWork::sorted).unwrap_or_default();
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

    /// The number of slices. The backend's own work counts as one.
    pub fn slice_count(&self) -> usize {
        1 + self.segment_work().map_or(0, SegmentWork::slice_count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CommandRange, SessionKey, Slice};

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
            statement.amend(1, &(&Slice::example(index, slice, 1, status, cpu)).into());
        }
        let segments: Vec<_> = statement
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
        statement.for_each_segment(|segment, slices| {
            processes
                .extend(slices.iter().map(|stats| (segment.index, stats.slice, stats.metrics[Metric::Cpu])));
        });
        assert_eq!(processes, [(-1, -1, 0), (0, 1, 20), (0, 2, 40), (1, 1, 10)]);
        assert_eq!((statement.total()[Metric::Cpu], statement.total()[Metric::Rss]), (70, 40));
        assert_eq!(statement.slice_count(), 3);
    }
}
