//! One execution of one statement.

use std::{borrow::Cow, sync::Arc};

use crate::{
    Distribution, Failure, Generator, JsonPlans, Metric, Metrics, NestedStep, Owner, Plan, Quality, QueryKey,
    SegmentKey, SegmentWork, SliceStats, SliceUpdate, StatementProcesses, StatementStatus, Timestamp,
    WorkSpan,
    plan::{CountsAre, PlanSums, Progress, Stages},
    sql::SqlText,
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
    /// How many executions of its text the record stands for. It is 1, except for a driver's batch of one
    /// statement, whose metrics are sums over the calls.
    pub calls: u64,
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

    /// The elapsed time of each of its calls, which for a batch is their mean. `None` if it was not measured.
    #[inline]
    pub fn nanos_per_call(&self) -> Option<u64> {
        let is_measured = !self.quality.missing.contains(Metric::Elapsed);
        is_measured.then(|| self.metrics[Metric::Elapsed] / self.calls.max(1))
    }

    /// Whether it was read so soon after its start that some of its segments' processes may not have been yet.
    pub fn may_lack_processes(&self) -> bool {
        const REPORTED_WITHIN_NANOS: u64 = 1_000_000_000;
        let began = self.activity_start.unwrap_or(self.submitted);
        self.distribution.is_some() && self.observed.nanos_since(began) < REPORTED_WITHIN_NANOS
    }

    pub fn segment_work(&self) -> Option<&SegmentWork> {
        self.distribution.as_ref().map(|distribution| &distribution.work)
    }

    /// The memory that its texts, its error and its plan take.
    pub fn text_bytes(&self) -> usize {
        self.sql.bytes()
            + self.failure.as_ref().map_or(0, |failure| failure.message.len())
            + self.plan.as_deref().map_or(0, Plan::bytes)
            + self.json_plans().map_or(0, |json| json.bytes())
    }

    /// What a server's extension has sent of its plan in JSON.
    pub fn json_plans(&self) -> Option<&Arc<JsonPlans>> {
        self.distribution.as_ref()?.json_plans.as_ref()
    }

    /// The plan with what each node has counted. It is empty unless the server instruments the plan.
    pub fn analysis(&self) -> String {
        let Some(plan) = &self.plan else { return String::new() };
        let counts = if self.status.is_final() { CountsAre::AsLastRead } else { CountsAre::SoFar };
        plan.analyzed(&self.work_or_none(), self.key.ccnt, counts)
    }

    fn work_or_none(&self) -> Cow<'_, SegmentWork> {
        self.segment_work().map(Cow::Borrowed).unwrap_or_default()
    }

    /// Its plan's nodes with the figures of all its processes, if the agent has read them.
    pub fn plan_sums(&self) -> Option<PlanSums<'_>> {
        Some(self.plan.as_ref()?.reading.as_ref()?.sums(&self.work_or_none(), self.key.ccnt))
    }

    /// How far it has got, if it is running and its plan has been read.
    pub fn progress(&self) -> Option<Progress> {
        let sums = (!self.status.is_final()).then(|| self.plan_sums())??;
        let age = self.plan.as_ref()?.reading_age(self.observed);
        Some(Stages::new(&sums, self.generator()).of_statement(&self.metrics, age))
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

    /// The count of the statement before this one, if this one may dispatch under that too. Greenplum 7 gives a
    /// utility command in the extended protocol no count, until that starts a plan.
    pub fn inherited_count(&self) -> Option<i32> {
        let commands = self.distribution.as_ref()?.commands;
        let may_inherit = commands.first > commands.last || self.sql.is_utility_work();
        (self.depth == 0 && may_inherit).then(|| commands.first.saturating_sub(1))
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

    /// The part of each of its processes. It shares the slices' memory.
    pub fn processes(&self) -> StatementProcesses {
        let backend = SliceStats {
            slice: -1,
            status: self.status,
            began: self.submitted,
            observed: self.observed,
            metrics: self.metrics.clone(),
        };
        let work = self.segment_work().cloned().unwrap_or_default();
        StatementProcesses { coordinator: self.coordinator(), backend, work }
    }

    /// Short for [`StatementProcesses::slices_by`].
    pub fn slices_by<K: Ord>(
        &self,
        group: impl Fn(SegmentKey, i32) -> K,
    ) -> std::collections::BTreeMap<K, Box<SliceStats>> {
        self.processes().slices_by(group)
    }

    /// When segments may have worked for it. `None` on PostgreSQL.
    pub fn work_span(&self) -> Option<WorkSpan> {
        let distribution = self.distribution.as_ref()?;
        // A cursor's segments work on after its end.
        let is_at_work = distribution.lingers && distribution.work.is_running();
        let last_end = if is_at_work { None } else { self.ended() };
        Some(WorkSpan { began: self.submitted, first_end: self.observed, last_end })
    }

    /// The memory that the figures of its slices take.
    pub fn slice_bytes(&self) -> usize {
        self.segment_work().map_or(0, SegmentWork::bytes)
    }

    /// The number of slices. The backend's own work counts as one.
    pub fn slice_count(&self) -> usize {
        1 + self.segment_work().map_or(0, SegmentWork::slice_count)
    }
}
