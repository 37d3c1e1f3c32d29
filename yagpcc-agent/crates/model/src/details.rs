//! Statements and sessions as replies and files show them. These values own what they hold, so
//! they are encoded with no lock held.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    Activity, Bucket, Failure, Generator, HostCoverage, JsonPlans, LockWait, Metric, Metrics, Owner, Plan,
    Quality, QueryKey, QueryRecord, SegmentConfig, SegmentKey, SegmentWork, SessionKey, Skew, Statement,
    StatementProcesses, StatementStatus, Timestamp, Timing,
    plan::{Figure, PlanSums, Progress, Stages, TableRead},
    sql::SqlText,
};

/// Where the agent says that it is.
#[derive(Clone, Debug, Default)]
pub struct AgentIdentity {
    pub cluster_id: String,
    pub hostname: String,
}

/// One statement or one bucket, from memory or from history alike.
#[derive(Clone, Debug)]
pub struct QueryDetails {
    pub key: QueryKey,
    /// How many statements it runs inside. For a bucket of nested statements it is 1.
    pub depth: u32,
    pub owner: Arc<Owner>,
    pub sql: SqlText,
    pub server_query_id: i64,
    pub status: StatementStatus,
    pub failure: Option<Failure>,
    /// When the server received the statement, or the first of the bucket's.
    pub submitted: Timestamp,
    /// When the statement's figures were read, or the bucket's first statement ended.
    pub observed: Timestamp,
    /// What the backend and the segments have used together.
    pub total: Metrics,
    pub quality: Quality,
    pub generator: Option<Generator>,
    pub slices: usize,
    pub is_distributed: bool,
    pub coverage: HostCoverage,
    pub kind: QueryKind,
}

/// What only a single statement has, or only a bucket.
#[derive(Clone, Debug)]
pub enum QueryKind {
    Precise(Box<Execution>),
    Aggregated(BucketCalls),
}

/// What is known of the statements in a bucket.
#[derive(Clone, Copy, Debug)]
pub struct BucketCalls {
    pub timing: Timing,
    /// When the last of them ended.
    pub last_end: Timestamp,
}

/// What is known of a single statement, and lost in a bucket.
#[derive(Clone, Debug)]
pub struct Execution {
    /// How many executions it stands for, which is more than 1 only for a driver's batch.
    pub calls: u64,
    /// The `ccnt` of the statement that this one runs inside.
    pub parent: Option<i32>,
    /// When execution began, after any queueing and planning.
    pub started: Option<Timestamp>,
    pub plan: Option<Arc<Plan>>,
    /// The plan with what each node has counted, or empty.
    pub analysis: String,
    /// What a server's extension has sent of the plan in JSON. History does not keep it.
    pub json_plans: Option<Arc<JsonPlans>>,
    pub skew: Option<Skew>,
    /// Each process's part. In a listing of history, the backend stands for them all.
    pub processes: StatementProcesses,
    /// The segments' hosts as history has them. It is empty for a statement in memory.
    pub stored_hosts: BTreeMap<SegmentKey, String>,
}

impl QueryDetails {
    /// What is known of it as a single statement. A bucket has none.
    pub fn execution(&self) -> Option<&Execution> {
        match &self.kind {
            QueryKind::Precise(execution) => Some(execution),
            QueryKind::Aggregated(_) => None,
        }
    }

    /// Its plan's nodes with the figures of all its processes, if the agent has read them.
    pub fn plan_sums(&self) -> Option<PlanSums<'_>> {
        let execution = self.execution()?;
        let mut sums =
            execution.plan.as_ref()?.reading.as_ref()?.sums(&execution.processes.work, self.key.ccnt);
        // A COPY is not sampled, since its one node does all its work.
        if sums.tree.nodes.first().is_some_and(|node| node.kind == "Copy") {
            sums.nodes[0].sum.set(Figure::Cpu, self.total[Metric::Cpu]);
        }
        Some(sums)
    }

    /// What the plan with these sums has read from each table and index.
    pub fn table_reads(&self, sums: &PlanSums) -> Vec<TableRead> {
        let Some(execution) = self.execution() else { return Vec::new() };
        sums.tables(&execution.processes.work, &execution.processes.backend.metrics, self.status)
    }

    /// How far it has got, if it is running and its plan has been read.
    pub fn progress(&self) -> Option<Progress> {
        let sums = (!self.status.is_final()).then(|| self.plan_sums())??;
        let age = self.execution()?.plan.as_ref()?.reading_age(self.observed);
        Some(Stages::new(&sums, self.generator).of_statement(&self.total, age))
    }

    pub fn of(record: &QueryRecord, coverage: HostCoverage) -> Self {
        match record {
            QueryRecord::Precise(statement) => Self::of_statement(statement, coverage),
            QueryRecord::Aggregated(key, bucket) => Self::of_bucket(*key, bucket, coverage),
        }
    }

    fn of_statement(statement: &Statement, coverage: HostCoverage) -> Self {
        let execution = Execution {
            calls: statement.calls,
            parent: statement.parent,
            started: statement.started,
            plan: statement.plan.clone(),
            analysis: statement.analysis(),
            json_plans: statement.json_plans().cloned(),
            skew: statement.segment_work().and_then(SegmentWork::skew),
            processes: statement.processes(),
            stored_hosts: BTreeMap::new(),
        };
        Self {
            key: statement.key,
            depth: statement.depth,
            owner: Arc::clone(&statement.owner),
            sql: statement.sql.clone(),
            server_query_id: statement.server_query_id,
            status: statement.status,
            failure: statement.failure.as_deref().cloned(),
            submitted: statement.submitted,
            observed: statement.observed,
            total: statement.total().into_owned(),
            quality: statement.quality,
            generator: statement.generator(),
            slices: statement.slice_count(),
            is_distributed: statement.distribution.is_some(),
            coverage,
            kind: QueryKind::Precise(Box::new(execution)),
        }
    }

    fn of_bucket(key: QueryKey, bucket: &Bucket, coverage: HostCoverage) -> Self {
        Self {
            key,
            depth: bucket.nested.into(),
            owner: Arc::clone(&bucket.owner),
            sql: bucket.sql.clone(),
            server_query_id: bucket.server_query_id,
            status: bucket.status,
            failure: bucket.failure.as_deref().cloned(),
            submitted: bucket.began,
            observed: bucket.first_end,
            total: bucket.metrics.clone(),
            quality: bucket.quality,
            generator: bucket.generator,
            slices: bucket.slices,
            is_distributed: bucket.is_distributed,
            coverage,
            kind: QueryKind::Aggregated(BucketCalls { timing: bucket.timing, last_end: bucket.ended }),
        }
    }
}

/// What a statement's session and cluster are like now. Only the store knows it, even for a stored statement.
#[derive(Clone, Debug, Default)]
pub struct QueryContext {
    /// The state of the session, or empty once that has ended.
    pub session_state: String,
    /// The lock that the session waits for.
    pub lock: Option<LockWait>,
    pub stale: StaleSources,
    pub hosts: SegmentHosts,
}

/// Which of the polls of a server have stopped answering.
#[derive(Clone, Copy, Debug, Default)]
pub struct StaleSources {
    pub activity: bool,
    pub locks: bool,
}

/// The names of the hosts of a cluster's segments.
#[derive(Clone, Debug, Default)]
pub struct SegmentHosts {
    /// The cluster's `gp_segment_configuration`, in the order of the keys.
    pub configured: Arc<[SegmentConfig]>,
    /// The name of the other agent that follows, or has followed, each segment.
    pub agents: Arc<BTreeMap<SegmentKey, Arc<str>>>,
}

impl SegmentHosts {
    /// Returns the cluster's name for a segment's host, or else its agent's.
    pub fn name(&self, segment: SegmentKey) -> Option<&str> {
        match self.configured.binary_search_by_key(&segment, |config| config.key) {
            Ok(index) => Some(&self.configured[index].host),
            Err(_) => self.agents.get(&segment).map(|name| &**name),
        }
    }
}

/// Which of a session's running statements stands for it, when one runs inside another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StackEnd {
    Outermost,
    Innermost,
}

/// A live session at one time.
#[derive(Clone, Debug)]
pub struct SessionDetails {
    pub key: SessionKey,
    pub pid: i32,
    pub owner: Arc<Owner>,
    pub application: String,
    pub client_address: String,
    pub client_port: i32,
    pub started: Option<Timestamp>,
    pub backend_type: String,
    pub state: String,
    /// "lock", "replication", "resgroup", "resqueue" or empty.
    pub waiting_reason: String,
    pub lock: Option<LockWait>,
    /// The session's last row of `pg_stat_activity`.
    pub activity: Option<Arc<Activity>>,
    /// Whether the wait that `activity` shows can still be going on.
    pub is_activity_current: bool,
    /// The running statements, outermost first.
    pub stack: Vec<Arc<Statement>>,
    /// How many statements deep the session is: 0 when idle.
    pub depth: u32,
    /// The running statement that was asked for, or else the last one.
    pub shown: Option<Arc<Statement>>,
    /// The text of what the session ran before it was watched, while there is nothing else to show.
    pub earlier_sql: Option<SqlText>,
    /// The start of the shown statement, or else the server's own record of one.
    pub query_start: Option<Timestamp>,
    /// The hosts that have their part in the shown statement.
    pub coverage: HostCoverage,
    pub stale: StaleSources,
    /// The elapsed times of its finished top-level statements.
    pub timing: Timing,
    pub total: Metrics,
    pub last_hour: Metrics,
    /// Whether the last hour reaches back to before the session was watched.
    pub is_last_hour_partial: bool,
    /// The quality of `total`.
    pub quality: Quality,
    pub lost_records: u64,
}

impl SessionDetails {
    /// The server's row, if the wait that it shows can still be going on.
    pub fn current_activity(&self) -> Option<&Activity> {
        if self.is_activity_current { self.activity.as_deref() } else { None }
    }
}
