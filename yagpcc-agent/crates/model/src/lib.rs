//! Keys, metrics and their merge rules, statements and sessions. Nothing here does I/O.

mod annotation;
mod backend_time;
mod balance;
mod block;
mod breakdown;
mod distribution;
pub mod duration;
mod executor;
mod histogram;
mod host;
mod key;
mod metric;
mod metrics;
mod plan;
mod problem;
mod quality;
mod report;
mod server;
mod session;
pub mod sql;
mod statement;
mod step;
mod time;
mod timing;

pub use annotation::Annotation;
pub use backend_time::{BusiestProcesses, StatementTime};
pub use balance::{AUDIT_PATIENCE, CpuBalance, CpuSpent};
pub use block::{PackedSlices, PackedStats, pack_metrics, unpack_metrics};
pub use breakdown::{Breakdown, PARTS, ProcessRole, Wait};
pub use distribution::{CommandRange, Distribution, Generator, SegmentWork, Skew};
pub use executor::{Executor, ExecutorId, SessionRef, Slice, SliceSource, SliceStats, SliceUpdate};
pub use histogram::Histogram;
pub use host::{CollectorProgress, HostReport, HostSlices, SessionExecutors, WatchedSegment};
pub use key::{BadQueryKey, QueryKey, SegmentKey, SessionKey, UNNUMBERED};
pub use metric::{Merge, Metric, MetricSet, Unit};
pub use metrics::{Metrics, PackedMetrics};
pub use plan::{Analysis, NodeCount, NodeCounts, Plan};
pub use problem::{AuditMarks, Problem, ProblemKind, ServerName};
pub use quality::{Level, Quality};
pub use report::{Report, SessionUsage, Sink};
pub use server::{
    CollectorStatus, ExtensionCounts, Limitation, ProbeStatus, SegmentConfig, ServerInfo, ServerStatus,
    describe_mirror, describe_server,
};
pub use session::{Activity, ActivitySnapshot, LockSnapshot, LockWait, Login, Owner};
pub use statement::{Failure, Statement, StatementStatus};
pub use step::{NestedStep, StepKind};
pub use time::Timestamp;
pub use timing::Timing;
