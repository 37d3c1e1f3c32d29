use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use crate::{
    Distribution, ExecutorId, Generator, Metric, Metrics, Owner, Plan, Quality, QueryKey, SegmentKey,
    SegmentWork, SliceStats, SliceUpdate, Timestamp, sql::SqlText,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatementStatus {
    /// Queued, or being parsed or planned.
    Submitted,
    Started,
    Cancelling,
    Done,
    Failed,
    Canceled,
}

impl StatementStatus {
    pub const fn is_final(self) -> bool {
        matches!(self, Self::Done | Self::Failed | Self::Canceled)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// Empty if the process died without raising an error.
    pub sqlstate: String,
    pub message: String,
}

impl Failure {
    /// `sqlstate` is as the server holds it, in six bits a character.
    pub fn from_packed(sqlstate: u64, message: String) -> Self {
        let character = |index: u32| char::from(b'0' + (sqlstate >> (6 * index)).to_le_bytes()[0] % 64);
        Self { sqlstate: (0..5).map(character).collect(), message }
    }

    /// A cancel request and `statement_timeout` raise the first code, and on a segment the second.
    pub fn status(&self) -> StatementStatus {
        if matches!(&*self.sqlstate, "57014" | "25M01") {
            StatementStatus::Canceled
        } else {
            StatementStatus::Failed
        }
    }

    pub fn is_syntax_error(&self) -> bool {
        self.sqlstate == "42601"
    }
}

/// One execution of one statement, as last seen. Its figures are cumulative, so a later one
/// with the same key replaces it.
#[derive(Clone, Debug)]
pub struct Statement {
    pub key: QueryKey,
    /// The `ccnt` of the statement that this one runs inside.
    pub parent: Option<i32>,
    pub depth: u32,
    pub owner: Arc<Owner>,
    pub sql: SqlText,
    /// 0 unless the server computes one.
    pub server_query_id: i64,
    pub status: StatementStatus,
    pub failure: Option<Box<Failure>>,
    pub submitted: Timestamp,
    pub started: Option<Timestamp>,
    /// When the figures were read; for a finished statement, its end.
    pub observed: Timestamp,
    /// While it runs, its `query_start` in `pg_stat_activity`, by which actions recognise it.
    pub activity_start: Option<Timestamp>,
    pub quality: Quality,
    /// Of the client's backend, its parallel workers included.
    pub metrics: Metrics,
    pub distribution: Option<Box<Distribution>>,
    /// As last read, if it has run long enough for that.
    pub plan: Option<Arc<Plan>>,
}

impl Statement {
    pub fn ended(&self) -> Option<Timestamp> {
        self.status.is_final().then_some(self.observed)
    }

    pub fn segment_work(&self) -> Option<&SegmentWork> {
        self.distribution.as_ref().map(|distribution| &distribution.work)
    }

    /// The memory that its texts and its error take.
    pub fn text_bytes(&self) -> usize {
        self.sql.bytes()
            + self.failure.as_ref().map_or(0, |failure| failure.message.len())
            + self.plan.as_deref().map_or(0, Plan::bytes)
    }

    /// Its plan with what each node has counted; empty unless the server instruments it.
    pub fn analysis(&self) -> String {
        let segments = || self.segment_work().map(SegmentWork::nodes).unwrap_or_default();
        self.plan.as_ref().map(|plan| plan.analyzed(segments, self.key.ccnt)).unwrap_or_default()
    }

    pub fn total(&self) -> Cow<'_, Metrics> {
        let mut total = Cow::Borrowed(&self.metrics);
        if let Some(shares) = self.segment_work() {
            shares.add_to(total.to_mut());
        }
        total
    }

    pub fn generator(&self) -> Option<Generator> {
        self.distribution.as_ref().map_or(Some(Generator::Planner), |distribution| distribution.generator)
    }

    pub fn coordinator(&self) -> SegmentKey {
        self.distribution.as_ref().map_or(SegmentKey::COORDINATOR, |distribution| distribution.coordinator)
    }

    /// Takes in news of its segments that has come after its own.
    pub fn amend(&mut self, ccnt: i32, change: &SliceUpdate) {
        if let Some(distribution) = &mut self.distribution {
            distribution.work.apply(ccnt, change);
            change.quality().iter().for_each(|quality| self.quality.add_segments(quality));
        }
    }

    /// Its shares, the backend's own among them, merged into one for each value of `group`.
    pub fn slices_by<K: Ord>(&self, group: impl Fn(SegmentKey, i32) -> K) -> BTreeMap<K, Box<SliceStats>> {
        self.slices_by_process(|executor, slice| group(executor.segment, slice))
    }

    /// The backend has pid 0 here.
    pub fn slices_by_process<K: Ord>(
        &self,
        group: impl Fn(ExecutorId, i32) -> K,
    ) -> BTreeMap<K, Box<SliceStats>> {
        let own = self.own_share();
        let mut merged = BTreeMap::from([(
            group(ExecutorId { segment: self.coordinator(), pid: 0 }, own.slice),
            Box::new(own),
        )]);
        for (executor, share) in
            self.segment_work().into_iter().flat_map(|shares| shares.iter_up_to(Metric::LAST))
        {
            let entry = merged.entry(group(executor, share.slice));
            entry.and_modify(|sum| sum.merge(&share)).or_insert_with(|| Box::new(share));
        }
        merged
    }

    fn own_share(&self) -> SliceStats {
        let (status, began, observed) = (self.status, self.submitted, self.observed);
        SliceStats { slice: -1, status, began, observed, metrics: self.metrics.clone() }
    }

    /// Gives `each` a share for every process and slice of one segment after another, the coordinator
    /// first. Thousands of segments are never unpacked all at once.
    pub fn for_each_segment(&self, mut each: impl FnMut(SegmentKey, &mut [SliceStats])) {
        let (mut segment, mut processes, mut last) = (self.coordinator(), vec![self.own_share()], None);
        let mut all = self.segment_work().map(SegmentWork::sorted).unwrap_or_default();
        all.sort_by_key(|share| share.executor.segment != segment);
        for packed in all {
            if packed.executor.segment != segment {
                each(std::mem::replace(&mut segment, packed.executor.segment), &mut processes);
                processes.clear();
            }
            let Some(share) = packed.unpack(Metric::LAST) else { continue };
            let is_same =
                last.replace((packed.executor, packed.slice)) == Some((packed.executor, packed.slice));
            match processes.last_mut().filter(|_| is_same) {
                Some(sum) => sum.merge(&share),
                None => processes.push(share),
            }
        }
        each(segment, &mut processes);
    }

    /// The backend's own counts as one.
    pub fn slice_count(&self) -> usize {
        1 + self.segment_work().map_or(0, SegmentWork::slice_count)
    }
}

impl Statement {
    /// A statement that succeeded `nanos` after `submitted`.
    pub fn example(key: QueryKey, text: &str, submitted: Timestamp, nanos: u64) -> Self {
        let mut metrics = Metrics::default();
        metrics[Metric::Elapsed] = nanos;
        Self {
            key,
            parent: None,
            depth: 0,
            owner: Arc::default(),
            sql: super::sql::Analyzer::new(false).analyze(text, false),
            server_query_id: 0,
            status: StatementStatus::Done,
            failure: None,
            submitted,
            started: Some(submitted),
            observed: submitted.plus_nanos(nanos),
            activity_start: None,
            quality: Quality::default(),
            metrics,
            distribution: None,
            plan: None,
        }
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
            .map(|(index, share)| {
                (index, share.status, share.metrics[Metric::Cpu], share.metrics[Metric::Rss])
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
        statement.for_each_segment(|segment, shares| {
            processes.extend(shares.iter().map(|it| (segment.index, it.slice, it.metrics[Metric::Cpu])));
        });
        assert_eq!(processes, [(-1, -1, 0), (0, 1, 20), (0, 2, 40), (1, 1, 10)]);
        assert_eq!((statement.total()[Metric::Cpu], statement.total()[Metric::Rss]), (70, 40));
        assert_eq!(statement.slice_count(), 3);
    }
}
