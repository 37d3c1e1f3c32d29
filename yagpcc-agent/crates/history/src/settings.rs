//! Where history is kept, and how much of it.

use std::{fmt, path::PathBuf, time::Duration};

use yagpcc_model::Timestamp;
use yagpcc_pgconn::Dsn;

/// Where history is kept.
#[derive(Clone, Debug)]
pub enum Location {
    Off,
    File(PathBuf),
    /// A PostgreSQL or Greenplum database, and the name of the schema in it.
    Warehouse(Box<Dsn>, String),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => f.write_str("off"),
            Self::File(path) => path.display().fmt(f),
            Self::Warehouse(dsn, schema) => write!(f, "schema {schema} in {dsn}"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct HistorySettings {
    pub location: Location,
    pub retention: Duration,
    pub max_bytes: u64,
    /// The room to leave free on a file's disk. The default is a twentieth of the disk, and 1 GiB at most.
    pub min_free_bytes: Option<u64>,
    /// The time between snapshots of sessions. With zero, none is taken.
    pub snapshot_every: Duration,
    /// The name of this agent's host.
    pub hostname: String,
}

impl HistorySettings {
    /// The time before which rows are past their retention.
    pub(crate) fn cutoff(&self, now: Timestamp) -> Timestamp {
        let retention_nanos = self.retention.as_nanos().try_into().unwrap_or(i64::MAX);
        Timestamp(now.0.saturating_sub(retention_nanos).max(0))
    }
}
