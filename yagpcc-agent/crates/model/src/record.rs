//! A statement as the agent keeps it: by itself, or in a bucket.

use std::sync::Arc;

use crate::{Bucket, Metric, QueryKey, Statement, WorkSpan};

/// A statement is slow from this elapsed time. History's files depend on the value.
pub const SLOW_NANOS: u64 = 100_000_000;

/// What is kept under a statement's key.
#[derive(Clone)]
pub enum QueryRecord {
    Precise(Arc<Statement>),
    /// A bucket, with the key of one of its statements.
    Aggregated(QueryKey, Box<Bucket>),
}

impl QueryRecord {
    pub fn key(&self) -> QueryKey {
        match self {
            Self::Precise(statement) => statement.key,
            Self::Aggregated(key, _) => *key,
        }
    }

    /// Whether it is a single statement that took [`SLOW_NANOS`] or longer.
    pub fn is_slow(&self) -> bool {
        matches!(self, Self::Precise(statement) if statement.metrics[Metric::Elapsed] >= SLOW_NANOS)
    }

    /// Whether it is a statement that has not ended.
    pub fn is_running(&self) -> bool {
        matches!(self, Self::Precise(statement) if !statement.status.is_final())
    }

    /// When segments may have worked for it. `None` on PostgreSQL.
    pub fn work_span(&self) -> Option<WorkSpan> {
        match self {
            Self::Precise(statement) => statement.work_span(),
            Self::Aggregated(_, bucket) => bucket.work_span(),
        }
    }
}
