use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use smallvec::SmallVec;

use super::{Metrics, Owner, Quality, QueryKey, SegmentKey, Timestamp, sql::SqlText};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Queued, or being parsed or planned.
    Submitted,
    Started,
    Cancelling,
    Done,
    Failed,
    Canceled,
}

impl Status {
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
    /// A cancel request and `statement_timeout` raise the same code.
    pub fn status(&self) -> Status {
        if self.sqlstate == "57014" { Status::Canceled } else { Status::Failed }
    }

    pub fn is_syntax_error(&self) -> bool {
        self.sqlstate == "42601"
    }
}

/// What one slice of a statement cost on one segment.
#[derive(Clone, Debug)]
pub struct Share {
    pub segment: SegmentKey,
    pub slice: i32,
    pub metrics: Metrics,
}

impl Share {
    /// All that a statement on PostgreSQL has, its parallel workers included.
    pub const fn coordinator(metrics: Metrics) -> Self {
        Self { segment: SegmentKey::COORDINATOR, slice: -1, metrics }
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
    pub status: Status,
    pub failure: Option<Box<Failure>>,
    pub submitted: Timestamp,
    pub started: Option<Timestamp>,
    /// When the figures were read; for a finished statement, its end.
    pub observed: Timestamp,
    /// While it runs, its `query_start` in `pg_stat_activity`, by which actions recognise it.
    pub activity_start: Option<Timestamp>,
    pub quality: Quality,
    pub shares: SmallVec<[Share; 1]>,
}

impl Statement {
    pub fn ended(&self) -> Option<Timestamp> {
        self.status.is_final().then_some(self.observed)
    }

    pub fn total(&self) -> Cow<'_, Metrics> {
        if let [only] = &self.shares[..] {
            return Cow::Borrowed(&only.metrics);
        }
        let mut total = Metrics::default();
        self.shares.iter().for_each(|share| total.merge(&share.metrics));
        Cow::Owned(total)
    }

    pub fn by_segment(&self) -> BTreeMap<SegmentKey, Metrics> {
        let mut segments = BTreeMap::<_, Metrics>::new();
        self.shares.iter().for_each(|share| segments.entry(share.segment).or_default().merge(&share.metrics));
        segments
    }

    pub fn slices(&self) -> usize {
        let mut slices: SmallVec<[i32; 8]> = self.shares.iter().map(|share| share.slice).collect();
        slices.sort_unstable();
        slices.dedup();
        slices.len()
    }
}

#[cfg(test)]
impl Statement {
    /// A statement that succeeded `nanos` after `submitted`.
    pub fn example(key: QueryKey, text: &str, submitted: Timestamp, nanos: u64) -> Self {
        let mut metrics = Metrics::default();
        metrics[super::Metric::Elapsed] = nanos;
        Self {
            key,
            parent: None,
            depth: 0,
            owner: Arc::default(),
            sql: super::sql::Analyzer::new(false).analyze(text, false),
            server_query_id: 0,
            status: Status::Done,
            failure: None,
            submitted,
            started: Some(submitted),
            observed: submitted.plus_nanos(nanos),
            activity_start: None,
            quality: Quality::default(),
            shares: [Share::coordinator(metrics)].into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Metric, SessionKey};

    #[test]
    fn slices_merge_into_segments_and_segments_into_the_total() {
        let mut statement = Statement::example(SessionKey { id: 1, epoch: 1 }.query(1), "", Timestamp(0), 0);
        for (index, slice, cpu, rss) in [(1, 1, 10, 7), (0, 1, 20, 3), (0, 2, 40, 5)] {
            let mut metrics = Metrics::default();
            (metrics[Metric::Cpu], metrics[Metric::Rss]) = (cpu, rss);
            statement.shares.push(Share { segment: SegmentKey { index, dbid: index + 2 }, slice, metrics });
        }
        let segments: Vec<_> = statement
            .by_segment()
            .iter()
            .map(|(key, m)| (key.index, m[Metric::Cpu], m[Metric::Rss]))
            .collect();
        assert_eq!(segments, [(-1, 0, 0), (0, 60, 5), (1, 10, 7)]);
        assert_eq!((statement.total()[Metric::Cpu], statement.total()[Metric::Rss]), (70, 7));
        assert_eq!(statement.slices(), 3);
    }
}
