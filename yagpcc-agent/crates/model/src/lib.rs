//! Keys, metrics and their merge rules, statements and sessions. Nothing here does I/O.

mod annotation;
mod backend_time;
mod balance;
mod breakdown;
mod brief;
mod bucket;
mod collector_status;
mod coverage;
mod details;
mod distribution;
pub mod duration;
mod effects;
mod example;
mod executor;
mod histogram;
mod host;
mod key;
mod label_room;
mod load;
mod locks;
mod metric;
mod owner;
mod packed_slices;
pub mod plan;
mod problem;
mod processes;
mod record;
mod recorded_wait;
mod report;
mod roles;
mod rule_hit;
mod segment_work;
mod server;
mod session;
mod session_log;
mod session_records;
mod shape_room;
mod slice;
mod span_counts;
pub mod sql;
mod statement;
mod status;
mod step;
mod subscriber;
mod tags;
mod time;
mod timing;
mod workload;

pub use annotation::Annotation;
pub use backend_time::{BusiestProcesses, StatementTime};
pub use balance::{AUDIT_PATIENCE, CpuBalance, CpuSpent};
pub use breakdown::{Breakdown, PARTS, ProcessRole, Wait};
pub use brief::{BriefSql, Cost};
pub use bucket::{Bucket, OVERFLOW_TEXT};
pub use collector_status::{CollectorStatus, ExtensionCounts, ProbeStatus, ServerStatus};
pub use coverage::{HostCoverage, HostProgress, WorkSpan};
pub use details::{
    AgentIdentity, BucketCalls, Execution, QueryContext, QueryDetails, QueryKind, SegmentHosts,
    SessionDetails, StackEnd, StaleSources,
};
pub use distribution::{Distribution, Generator, JsonPlans};
pub use effects::{Reach, SessionCommand, TableUse, has_one_working_statement, summarize};
pub use executor::{Executor, ExecutorId, SessionRef};
pub use histogram::Histogram;
pub use host::{CollectorProgress, HostReport, HostSlices, SessionExecutors, WatchedSegment};
pub use key::{BadQueryKey, CommandRange, QueryKey, SegmentKey, SessionKey, UNNUMBERED};
pub use label_room::{LabelRoom, SumLabels};
pub use load::{
    IO_WAIT_TYPE, LoadSource, Moment, ON_CPU, Outsider, SampledBlocker, SessionSample, WAITING_FOR_CPU,
    wait_type,
};
pub use locks::{Blocker, LockSnapshot, LockWait, LockingStatement, Precision, PreparedTransaction};
pub use metric::{
    Level, Merge, Metric, MetricGroup, MetricSet, Metrics, PackedMarks, PackedMetrics, Quality, Unit,
    pack_metrics, take_varint, unpack_metrics,
};
pub use owner::{OTHER_LABEL, Owner, UNKNOWN_LABEL};
pub use packed_slices::{PackedSlices, PackedStats};
pub use plan::{NodeReadings, Plan};
pub use problem::{AuditMarks, Problem, ProblemKind};
pub use processes::StatementProcesses;
pub use record::{QueryRecord, SLOW_NANOS};
pub use recorded_wait::{BlockerSpan, RecordedWait};
pub use report::{Report, SessionUsage, Sink, WhenBusy};
pub use roles::{ResourceManager, Role, RoleDirectory};
pub use rule_hit::{Bound, ExpectedActivity, FigureUnit, HitFigure, HitOutcome, RuleHit};
pub use segment_work::{SegmentWork, Skew, SliceSource, SliceUpdate, SplitUpdate};
pub use server::{Limitation, SegmentConfig, ServerInfo, ServerName, describe_mirror, describe_server};
pub use session::{Activity, ActivitySnapshot, Login};
pub use session_log::{Importance, LoggedStatement, Place, SessionTotals, Transaction, TransactionOutcome};
pub use session_records::SessionRecords;
pub use shape_room::{ShapeRoom, ShapeSpace};
pub use slice::{SliceReport, SliceStats};
pub use span_counts::SpanCounts;
pub use statement::Statement;
pub use status::{Failure, StatementStatus};
pub use step::{NestedStep, StepKind};
pub use subscriber::{
    BusySessions, FinishedQuery, LiveState, QuerySerial, ReadHosts, Retention, SessionLoad, StoreSubscriber,
    Usage,
};
pub use tags::Tags;
pub use time::Timestamp;
pub use timing::Timing;
pub use workload::{Culprit, Largest, QueueLoad, SegmentCpu, Workload};
