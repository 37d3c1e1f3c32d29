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
pub use block::{Block, PackedShare, pack_metrics, unpack_metrics};
pub use breakdown::{Breakdown, PARTS, ProcessRole, Wait};
pub use distribution::{Counts, Distribution, Generator, Shares, Skew};
pub use executor::{Change, Executor, ExecutorId, SessionRef, Share, Source, Work};
pub use histogram::Histogram;
pub use host::{HostReport, HostWork, Progress, Roster, Watched};
pub use key::{BadQueryKey, QueryKey, SegmentKey, SessionKey, UNNUMBERED};
pub use metric::{Merge, Metric, MetricSet, Unit};
pub use metrics::{Metrics, PackedMetrics};
pub use plan::{Analysis, Counted, NodeCounts, Plan};
pub use problem::{Doubt, Problem, ProblemKind, ServerName};
pub use quality::{Level, Quality};
pub use report::{Report, Sink, Usage};
pub use server::{
    CollectorStatus, ExtensionCounts, Gap, ProbeStatus, Segment, ServerInfo, ServerStatus, describe_mirror,
    describe_server,
};
pub use session::{Activity, ActivitySnapshot, LockSnapshot, LockWait, Login, Owner};
pub use statement::{Failure, Statement, Status};
pub use step::{Step, StepKind};
pub use time::Timestamp;
pub use timing::Timing;
