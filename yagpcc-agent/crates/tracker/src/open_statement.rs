//! A top-level statement that has begun and not yet ended.

use std::borrow::Cow;

use yagpcc_common::{ProbeGeneration, ProbeSet};
use yagpcc_model::{Metric, MetricSet, Metrics, Timestamp, sql::SqlText};

use crate::{
    builder::StatementBuilder,
    coordinator::KeyOccasion,
    counters::{MEMORY, ProcessCounters},
    nested::NestedStack,
    output::Reporter,
    plans::StatementPlans,
    protocol::{ExecutionEnd, RoundTripSummary},
    script::QueryScript,
    session::ProbedSession,
    snapshot::CounterSnapshot,
    waits::{Sleepers, WaitTimes},
};

/// How far the execution of an open statement has got.
#[derive(Debug)]
pub enum ExecutionStage {
    /// It is being parsed, bound or planned, or no uprobe has seen it get further.
    Preparing,
    /// Its portal is running. A `row_limit` of 0 means all rows.
    Executing { row_limit: u64 },
    /// It has returned its row limit, and may be fetched from again.
    Suspended,
    /// It has run to its end, at that snapshot if a uprobe saw it. The commit and the clean-up that follow
    /// still belong to it.
    Completed(Option<Box<CounterSnapshot>>),
}

/// The quality marks that a statement has gathered while it ran.
#[derive(Debug, Default)]
pub struct GatheredMarks {
    pub missing: MetricSet,
    pub partial: MetricSet,
    pub sampled: MetricSet,
    /// It stands for several statements.
    pub batch: bool,
}

/// All that is known of a top-level statement so far.
#[derive(Debug)]
pub struct OpenStatement {
    /// The count in its key. It is given out at the first report, so that a bare Parse uses up no number.
    pub ccnt: Option<i32>,
    pub sql: SqlText,
    /// The string of several statements that this one is a part of.
    pub script: Option<Box<QueryScript>>,
    /// The snapshot from which its figures count.
    pub begin: CounterSnapshot,
    /// When its execution began, if a uprobe saw that.
    pub started: Option<u64>,
    pub stage: ExecutionStage,
    /// A sample has found it past planning.
    pub seen_executing: bool,
    /// Uprobes saw its latest message begin.
    pub traced: bool,
    /// It runs by the extended protocol, whose portal lasts until the next Bind or the end of the transaction.
    pub keeps_portal: bool,
    /// How long it has been paused in all, in nanoseconds.
    paused_nanos: u64,
    /// The part of `paused_nanos` that came before its execution began.
    paused_before_start: u64,
    /// The rows of the executions that have ended.
    pub rows: u64,
    /// How many executions of its text it stands for.
    pub calls: u64,
    pub server_query_id: i64,
    /// The largest memory figures seen while it ran.
    pub peaks: Option<Box<ProcessCounters>>,
    pub marks: GatheredMarks,
    pub nested: NestedStack,
    /// `None` until it has been sampled.
    pub waits: Option<Box<WaitTimes>>,
    /// `None` until its plans have been read.
    pub plans: Option<Box<StatementPlans>>,
    /// The server's own start time for it, as the last sample showed it.
    pub query_start: Option<Timestamp>,
    /// What it had used before `begin`, under an earlier source.
    pub used_earlier: Option<Box<ProcessCounters>>,
}

impl OpenStatement {
    /// A statement whose beginning no uprobe saw.
    pub fn untraced(sql: SqlText, begin: &CounterSnapshot) -> Self {
        Self {
            ccnt: None,
            sql,
            script: None,
            begin: *begin,
            started: None,
            stage: ExecutionStage::Preparing,
            seen_executing: false,
            traced: false,
            keeps_portal: false,
            paused_nanos: 0,
            paused_before_start: 0,
            rows: 0,
            calls: 1,
            server_query_id: 0,
            peaks: None,
            marks: GatheredMarks::default(),
            nested: NestedStack::default(),
            waits: None,
            plans: None,
            query_start: None,
            used_earlier: None,
        }
    }

    /// The first statement of `sql`, which uprobes saw begin.
    pub fn traced(
        sql: SqlText,
        begin: &CounterSnapshot,
        session: &ProbedSession,
        out: &mut Reporter,
    ) -> Self {
        let mut open = Self { traced: true, ..Self::untraced(sql, begin) };
        if session.coordinator.is_some() {
            // Greenplum gives a string's utility commands the count of their neighbours, so the
            // segments' work could not be split.
            open.marks.batch = open.sql.several;
        } else if open.sql.several {
            let mut script = Box::new(QueryScript::new(open.sql.clone()));
            open.sql = script.advance(out);
            open.script = Some(script);
        }
        open
    }

    /// The statement after this one in its string, which takes the script over.
    pub fn next_in_script(&mut self, begin: &CounterSnapshot, out: &mut Reporter) -> Option<Self> {
        let mut script = self.script.take_if(|script| script.has_more())?;
        let sql = script.advance(out);
        Some(Self { traced: true, script: Some(script), ..Self::untraced(sql, begin) })
    }

    /// Lets this statement stand for all that is left of its string.
    pub fn cover_rest_of_script(&mut self, out: &mut Reporter) {
        if let Some(script) = self.script.take_if(|script| script.has_more()) {
            self.sql = script.rest(out);
        }
    }

    /// The text as the client sent it.
    pub fn sent_text(&self) -> &SqlText {
        self.script.as_ref().map_or(&self.sql, |script| &script.whole)
    }

    pub const fn is_preparing(&self) -> bool {
        matches!(self.stage, ExecutionStage::Preparing)
    }

    pub const fn is_suspended(&self) -> bool {
        matches!(self.stage, ExecutionStage::Suspended)
    }

    /// The count in the statement's key, which is given out now if it has none.
    #[inline]
    pub fn ensure_ccnt(
        &mut self,
        occasion: KeyOccasion,
        now: &CounterSnapshot,
        session: &mut ProbedSession,
        out: &mut Reporter,
    ) -> i32 {
        *self.ccnt.get_or_insert_with(|| {
            session.next_ccnt(|coordinator| coordinator.top_level_ccnt(now.ccnt, occasion), out)
        })
    }

    pub fn begin_execution(&mut self, at: u64, row_limit: u64) {
        if self.is_preparing() && self.started.is_none() {
            self.started = Some(at);
            self.paused_before_start = self.paused_nanos;
        }
        self.stage = ExecutionStage::Executing { row_limit };
    }

    /// Ends an execution that has had no command tag and no error, and so has returned exactly its row limit.
    pub fn suspend_if_executing(&mut self) {
        if let ExecutionStage::Executing { row_limit } = self.stage {
            self.rows = self.rows.saturating_add(row_limit);
            self.stage = ExecutionStage::Suspended;
        }
    }

    /// Leaves a span in which the backend waited for the client out of the statement's time.
    pub const fn add_pause(&mut self, nanos: u64) {
        self.paused_nanos += nanos;
    }

    /// Learns from the bytes on the wire what no uprobe saw.
    pub fn apply_summary(&mut self, summary: &RoundTripSummary) {
        self.traced = false;
        self.keeps_portal |= summary.is_extended;
        self.marks.batch |= self.sql.several;
        match summary.rows {
            Some(rows) => self.rows = self.rows.saturating_add(rows),
            None => self.marks.missing |= Metric::Rows,
        }
        if summary.rows_partial || (self.sql.several && summary.executions <= 1) {
            self.marks.partial |= Metric::Rows;
        }
        match summary.ending {
            ExecutionEnd::NotExecuted => {}
            ExecutionEnd::Suspended => self.stage = ExecutionStage::Suspended,
            ExecutionEnd::Completed | ExecutionEnd::Unknown => self.stage = ExecutionStage::Completed(None),
        }
    }

    pub fn keep_peaks(&mut self, counters: &ProcessCounters) {
        self.peaks.get_or_insert_default().keep_peaks(counters);
    }

    /// Charges the sleep since the last sample to what this one found, here and in the nested statements.
    pub fn on_sleepers(&mut self, sleepers: &Sleepers, now: &CounterSnapshot) {
        let mut used = self.with_earlier_use(now).since(&self.begin);
        self.leave_out_pauses(&mut used);
        self.waits.get_or_insert_default().on_sample(&used, sleepers);
        self.nested.on_sleepers(sleepers, now);
    }

    fn leave_out_pauses(&self, used: &mut Metrics) {
        for metric in [Metric::Elapsed, Metric::ProcessTime] {
            used[metric] = used[metric].saturating_sub(self.paused_nanos);
        }
    }

    #[inline]
    fn with_earlier_use<'a>(&self, now: &'a CounterSnapshot) -> Cow<'a, CounterSnapshot> {
        let mut now = Cow::Borrowed(now);
        if let Some(earlier) = &self.used_earlier {
            now.to_mut().counters.merge(earlier);
        }
        now
    }

    /// Describes the statement as it stands at `now`, with the status of one that is still running.
    pub fn describe(
        &mut self,
        occasion: KeyOccasion,
        now: &CounterSnapshot,
        session: &mut ProbedSession,
        out: &mut Reporter,
    ) -> StatementBuilder {
        let ccnt = self.ensure_ccnt(occasion, now, session, out);
        let sql = session.reported_text(self.sql.clone(), self.begin.at, out);
        let mut builder = session.measure(ccnt, sql, &self.begin, &self.with_earlier_use(now), out);
        if let Some(coordinator) = &mut session.coordinator {
            let began_in = if self.traced { self.begin.generation } else { ProbeGeneration::default() };
            coordinator.add_distribution(&mut builder, now.ccnt);
            if let Some(distribution) = builder.distribution_mut() {
                distribution.lingers = self.is_suspended() || self.sql.declares_cursor();
            }
            coordinator.add_network(&mut builder, began_in, now);
        }
        builder.set_server_query_id(self.server_query_id);
        self.add_figures(builder.metrics_mut(), occasion);
        builder.mark_missing(self.marks.missing);
        builder.mark_partial(self.marks.partial);
        builder.mark_sampled(self.marks.sampled);
        builder.set_calls(self.calls);
        if self.marks.batch {
            builder.mark_batch();
        }
        if !self.is_under_uprobes(now) && !matches!(self.stage, ExecutionStage::Completed(Some(_))) {
            builder.set_level(now.untraced_level());
        }
        self.add_startup(&mut builder, now, out);
        self.add_inherited(&mut builder, now);
        if let Some(plans) = &self.plans {
            plans.add_to(&mut builder);
        }
        builder
    }

    /// Whether uprobes saw the latest message begin, and are still attached.
    fn is_under_uprobes(&self, now: &CounterSnapshot) -> bool {
        self.traced && !now.is_lean()
    }

    fn add_figures(&self, metrics: &mut Metrics, occasion: KeyOccasion) {
        self.leave_out_pauses(metrics);
        match &self.waits {
            Some(waits) if occasion == KeyOccasion::End => waits.report_final(metrics),
            Some(waits) => waits.report_running(metrics),
            None => {}
        }
        metrics[Metric::Rows] = self.rows;
        if let Some(peaks) = &self.peaks {
            for metric in MEMORY {
                metrics[metric] = metrics[metric].max(peaks[metric]);
            }
        }
    }

    fn add_startup(&self, builder: &mut StatementBuilder, now: &CounterSnapshot, out: &Reporter) {
        if let Some(at) = self.started {
            builder.set_started(Some(out.clock.wall(at)));
            builder.metrics_mut()[Metric::StartupTime] =
                at.saturating_sub(self.begin.at + self.paused_before_start);
        } else if self.is_under_uprobes(now) {
            // The uprobes would have seen it start, so all of its time so far is preparation.
            builder.set_started(None);
            let metrics = builder.metrics_mut();
            metrics[Metric::StartupTime] = metrics[Metric::Elapsed];
        } else {
            builder.mark_missing(Metric::StartupTime);
        }
    }

    fn add_inherited(&self, builder: &mut StatementBuilder, now: &CounterSnapshot) {
        let inherited = self.nested.inherited(now.at);
        inherited.add_to(builder);
        let saw_all_nested = self.is_under_uprobes(now)
            && now.generation == self.begin.generation
            && now.generation.probe_set() == ProbeSet::Nested
            && self.nested.is_complete();
        if saw_all_nested {
            return;
        }
        if inherited.calls == 0 {
            builder.mark_missing(MetricSet::INHERITED);
        } else {
            builder.mark_partial(MetricSet::INHERITED);
        }
    }
}
