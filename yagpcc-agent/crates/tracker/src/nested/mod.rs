//! The statements open inside a top-level one.
//!
//! An executor's end is seen, and so is the return from a utility command. In a server where that
//! return cannot be probed, the command is closed by the next event that comes from no deeper in the
//! call stack, and its figures are marked partial.
//!
//! While no probes are on nested statements, `polled` finds the slow ones from outside.

mod polled;

use std::ops::Range;

pub use polled::RunningStep;
use polled::Sighting;
use yagpcc_common::ProbeGeneration;
use yagpcc_model::{
    CommandRange, Distribution, Failure, Generator, Metric, MetricSet, Metrics, StatementStatus, StepKind,
    Timestamp, sql::SqlText,
};

use crate::{
    builder::{StatementBuilder, StatementOutcome},
    cursor::CursorSpan,
    event::NestedCall,
    network::{Teardowns, add_traffic},
    output::Reporter,
    plans::{PlanFigures, PlanSample, StatementPlans},
    session::ProbedSession,
    snapshot::CounterSnapshot,
    waits::{Sleepers, WaitTimes},
};

/// Statements that would nest deeper are counted but not described.
const MAX_OPEN: usize = 1000;

/// A later sibling may be called through a few more frames than a utility command was, as from
/// inside an IF. Anything that the command itself runs lies deeper than this.
const SIBLING_STACK_SLACK: u64 = 768;

/// One open nested statement.
#[derive(Debug)]
struct NestedFrame {
    ccnt: i32,
    /// The `ccnt` of the statement that it runs inside.
    parent: i32,
    depth: u32,
    sql: SqlText,
    begin: CounterSnapshot,
    /// `None` for a utility command.
    query_desc: Option<u64>,
    /// The plan that a utility command such as CREATE TABLE AS is running.
    inner_plan: Option<u64>,
    /// `None` until its executor has ended.
    rows: Option<u64>,
    stack_pointer: u64,
    text_address: u64,
    cursor: Option<Box<CursorSpan>>,
    generator: Option<Generator>,
    /// The backend's own motion and interconnect while it was open.
    network: Option<Box<Metrics>>,
    /// What the statements inside it that have ended add up to.
    inherited: InheritedWork,
    waits: WaitTimes,
    plans: Option<Box<StatementPlans>>,
    /// Where a sample has last found it running, if no probe may see its end.
    last_seen: Option<Box<CounterSnapshot>>,
    /// No probe has seen it begin.
    was_found: bool,
}

/// The number and the summed time of the statements that have run inside another, at any depth.
#[derive(Clone, Copy, Debug, Default)]
pub struct InheritedWork {
    pub calls: u64,
    nanos: u64,
}

impl InheritedWork {
    pub fn add_to(self, builder: &mut StatementBuilder) {
        let metrics = builder.metrics_mut();
        metrics[Metric::InheritedCalls] = self.calls;
        metrics[Metric::InheritedTime] = self.nanos;
    }
}

/// Whether a probe saw a statement end, or only something that came later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FrameEnd {
    Seen,
    Inferred,
}

impl NestedFrame {
    const fn is_utility(&self) -> bool {
        self.query_desc.is_none()
    }

    const fn is_cursor(&self) -> bool {
        self.cursor.is_some()
    }

    fn is_paused(&self) -> bool {
        self.cursor.as_ref().is_some_and(|cursor| cursor.is_paused())
    }

    /// The snapshots whose difference is what it has used until `now`.
    fn span<'a>(&'a self, now: &'a CounterSnapshot) -> Range<&'a CounterSnapshot> {
        self.cursor.as_ref().map_or(&self.begin..now, |cursor| cursor.until(now))
    }

    fn nanos(&self, now: u64) -> u64 {
        self.cursor.as_ref().map_or(now.saturating_sub(self.begin.at), |cursor| cursor.nanos(now))
    }

    /// What it adds to its parent's `inherited_*` figures, leaving out children still open.
    fn passed_to_parent(&self, now: u64) -> InheritedWork {
        InheritedWork { calls: 1 + self.inherited.calls, nanos: self.nanos(now) + self.inherited.nanos }
    }

    fn step_kind(&self, out: &Reporter) -> StepKind {
        match &self.cursor {
            Some(cursor) => StepKind::Cursor { interrupted: cursor.interrupted.map(|at| out.clock.wall(at)) },
            None if self.is_utility() => StepKind::Utility,
            None => StepKind::Plan,
        }
    }

    /// The `QueryDesc` of the executor that it is running.
    fn executor(&self) -> Option<u64> {
        self.query_desc.or(self.inner_plan)
    }

    /// Describes the statement as it stands at `now`.
    fn describe(
        &self,
        inherited: InheritedWork,
        now: &CounterSnapshot,
        session: &ProbedSession,
        out: &Reporter,
    ) -> StatementBuilder {
        let span = self.span(now);
        let mut builder = session.measure(self.ccnt, self.sql.clone(), span.start, span.end, out);
        builder.nest_in(self.parent, self.depth);
        // A cursor's span leaves its siblings out, and so tells neither its beginning nor its end.
        let began = out.clock.wall(self.begin.at);
        builder.set_submitted(began);
        builder.set_started(Some(began));
        builder.observe(out.clock.wall(now.at), self.nanos(now.at));
        inherited.add_to(&mut builder);
        // Its planning happens before its executor starts, and so counts toward its parent.
        builder.mark_missing(Metric::StartupTime);
        if self.was_found {
            builder.set_level(now.untraced_level());
            builder.mark_partial(MetricSet::COUNTERS | MetricSet::TIMES | Metric::Elapsed);
            builder.mark_missing(MetricSet::INHERITED);
        }
        if let Some(coordinator) = &session.coordinator {
            // A plan has just taken its count, and a utility command goes on under the last one. The
            // counts after a cursor's own belong to its siblings.
            let first = self.begin.ccnt;
            let last = if self.is_cursor() { first } else { now.ccnt };
            let mut distribution = Distribution::new(coordinator.segment, CommandRange { first, last });
            distribution.step_kind = self.step_kind(out);
            distribution.generator = self.generator;
            *builder.distribution_mut() = Some(distribution);
            if let Some(traffic) = &self.network {
                add_traffic(builder.metrics_mut(), traffic);
            }
            coordinator.network.add_marks(Teardowns::AllSeen, builder.quality_mut());
        }
        if let Some(plans) = &self.plans {
            plans.add_to(&mut builder);
        }
        builder
    }
}

impl std::ops::AddAssign for InheritedWork {
    fn add_assign(&mut self, other: Self) {
        self.calls += other.calls;
        self.nanos = self.nanos.saturating_add(other.nanos);
    }
}

/// The statements that are open inside one top-level statement.
#[derive(Debug, Default)]
pub struct NestedStack {
    /// The open statements in the order in which they began, so every parent comes before its children.
    frames: Vec<NestedFrame>,
    /// What the ended children of the top-level statement add up to.
    inherited: InheritedWork,
    /// Some nested statement was not followed from its start to its end.
    incomplete: bool,
    /// The top-level statement's own `QueryDesc`, while its executor runs.
    pub top_level_plan: Option<u64>,
    /// The probes that the last event or sample came under.
    generation: Option<ProbeGeneration>,
    /// The backend's own uprobes are being removed or are gone, so a start may still come that has no end.
    has_lost_own_probes: bool,
    /// The statements that the last sample found running, and that have no frame.
    sightings: Vec<Sighting>,
}

impl NestedStack {
    pub const fn is_complete(&self) -> bool {
        !self.incomplete
    }

    /// Whether a nested statement is running. An open cursor need not be.
    pub fn is_inside_one(&self) -> bool {
        self.frames.iter().any(|frame| !frame.is_cursor())
    }

    /// The count and the summed time of all nested statements so far.
    pub fn inherited(&self, now: u64) -> InheritedWork {
        let mut total = self.inherited;
        for frame in &self.frames {
            total += frame.passed_to_parent(now);
        }
        total
    }

    /// Opens a statement. `top_level` is the `ccnt` of the top-level one.
    pub fn on_start(
        &mut self,
        call: &NestedCall,
        sql: SqlText,
        top_level: i32,
        now: &CounterSnapshot,
        session: &mut ProbedSession,
        out: &mut Reporter,
    ) {
        // The plan of a command such as CREATE TABLE AS is that command, not a second one. It can start
        // within the slack, so this is settled first.
        let has_same_text =
            |frame: &NestedFrame| frame.text_address == call.text_address && frame.sql.matches(&sql);
        if self.caller_of(call).is_some_and(|caller| has_same_text(caller)) && self.adopt_plan(call) {
            return;
        }
        let has_returned = |frame: &NestedFrame| {
            frame.is_utility()
                && frame.stack_pointer <= call.stack_pointer.saturating_add(SIBLING_STACK_SLACK)
        };
        self.close_where(has_returned, StatementOutcome::Succeeded, now, session, out);

        let parent = self.caller_of(call);
        if parent.as_ref().is_some_and(|parent| parent.is_utility() && has_same_text(parent)) {
            // EXPLAIN ANALYZE, for one, runs the utility command that it is given under its own text.
            return;
        }
        let (parent, depth) = parent.map_or((top_level, 1), |parent| (parent.ccnt, parent.depth + 1));
        if self.frames.len() == MAX_OPEN {
            self.inherited.calls += 1;
            self.incomplete = true;
            return;
        }
        if let Some(cursor) = self.newest_cursor_under(parent) {
            cursor.pause(now);
        }
        let ccnt = match call.query_desc {
            Some(_) => session.next_ccnt(|coordinator| coordinator.claim(now.ccnt), out),
            // Greenplum does not count a nested utility command.
            None => session.next_ccnt(|_| None, out),
        };
        self.frames.push(NestedFrame {
            ccnt,
            parent,
            depth,
            sql,
            begin: *now,
            query_desc: call.query_desc,
            inner_plan: None,
            rows: None,
            stack_pointer: call.stack_pointer,
            text_address: call.text_address,
            cursor: if call.is_cursor { Some(Box::new(CursorSpan::new(now))) } else { None },
            generator: call.generator,
            network: None,
            inherited: InheritedWork::default(),
            waits: WaitTimes::default(),
            plans: None,
            last_seen: self.may_end_unseen(now).then(|| Box::new(*now)),
            was_found: false,
        });
    }

    /// The innermost open statement that can have started this one. A cursor stays open while its
    /// siblings run, so it is never taken for that.
    fn caller_of(&mut self, call: &NestedCall) -> Option<&mut NestedFrame> {
        self.frames.iter_mut().rfind(|frame| !frame.is_cursor() && frame.stack_pointer > call.stack_pointer)
    }

    /// Makes a plan a part of the utility command that started it. Returns false if none did.
    fn adopt_plan(&mut self, call: &NestedCall) -> bool {
        let Some(caller) = self.caller_of(call) else { return false };
        if !caller.is_utility() || call.query_desc.is_none() {
            return false;
        }
        caller.inner_plan = call.query_desc;
        caller.generator = call.generator;
        true
    }

    /// The newest open child of that statement, if it is a cursor.
    fn newest_cursor_under(&mut self, parent: i32) -> Option<&mut CursorSpan> {
        self.frames.iter_mut().rfind(|frame| frame.parent == parent)?.cursor.as_deref_mut()
    }

    pub fn on_sleepers(&mut self, sleepers: &Sleepers, now: &CounterSnapshot) {
        for frame in self.frames.iter_mut().filter(|frame| frame.begin.at < now.at && !frame.is_paused()) {
            let used = now.since(frame.span(now).start);
            frame.waits.on_sample(&used, sleepers);
        }
    }

    /// Gives each statement its plan. A later executor can have an earlier one's address, so only statements
    /// that began before the sample count.
    pub fn on_plans(&mut self, sample: &PlanSample) {
        for frame in self.frames.iter_mut().filter(|frame| frame.begin.at < sample.began) {
            if let Some(plan) = sample.executing.iter().find(|plan| Some(plan.query_desc) == frame.executor())
            {
                frame.plans.get_or_insert_default().set_own(plan, &[&frame.sql]);
            }
        }
    }

    pub fn on_plan_figures(&mut self, figures: &[PlanFigures], read_at: Timestamp) {
        for plans in self.frames.iter_mut().filter_map(|frame| frame.plans.as_mut()) {
            plans.on_figures(figures, read_at);
        }
    }

    /// When the open statement with this `QueryDesc` began.
    pub fn began_with(&self, query_desc: u64) -> Option<u64> {
        self.frames.iter().rfind(|frame| frame.executor() == Some(query_desc)).map(|frame| frame.begin.at)
    }

    pub fn add_network(&mut self, traffic: &Metrics) {
        for frame in self.frames.iter_mut().filter(|frame| !frame.is_paused()) {
            add_traffic(frame.network.get_or_insert_default(), traffic);
        }
    }

    pub fn on_executor_end(
        &mut self,
        query_desc: u64,
        rows: u64,
        now: &CounterSnapshot,
        session: &ProbedSession,
        out: &mut Reporter,
    ) {
        self.top_level_plan.take_if(|own| *own == query_desc);
        self.forget_sighting(query_desc);
        let runs_it = |frame: &NestedFrame| frame.executor() == Some(query_desc);
        let Some(index) = self.frames.iter().rposition(runs_it) else { return };
        let frame = &mut self.frames[index];
        frame.rows = Some(rows);
        frame.inner_plan = None;
        if !frame.is_utility() {
            self.close(index, FrameEnd::Seen, StatementOutcome::Succeeded, now, session, out);
        }
    }

    /// Closes the utility command that has returned to its caller, whose frame is at `stack_pointer`.
    pub fn on_utility_return(
        &mut self,
        stack_pointer: u64,
        now: &CounterSnapshot,
        session: &ProbedSession,
        out: &mut Reporter,
    ) {
        let was_called = |frame: &NestedFrame| frame.is_utility() && frame.stack_pointer <= stack_pointer;
        if let Some(index) = self.frames.iter().position(was_called) {
            self.close(index, FrameEnd::Seen, StatementOutcome::Succeeded, now, session, out);
        }
    }

    /// Fails everything that was called from the function that has caught an error.
    pub fn on_catch(
        &mut self,
        failure: &Failure,
        stack_pointer: u64,
        now: &CounterSnapshot,
        session: &ProbedSession,
        out: &mut Reporter,
    ) {
        let unwound = |frame: &NestedFrame| frame.stack_pointer < stack_pointer && !frame.is_cursor();
        self.close_where(unwound, StatementOutcome::Failed(failure), now, session, out);
    }

    #[inline]
    pub fn close_all(
        &mut self,
        outcome: StatementOutcome,
        now: &CounterSnapshot,
        session: &ProbedSession,
        out: &mut Reporter,
    ) {
        self.incomplete |= matches!(outcome, StatementOutcome::Lost);
        self.close_where(|_| true, outcome, now, session, out);
    }

    fn close_where(
        &mut self,
        is_over: impl Fn(&NestedFrame) -> bool,
        outcome: StatementOutcome,
        now: &CounterSnapshot,
        session: &ProbedSession,
        out: &mut Reporter,
    ) {
        while let Some(index) = self.frames.iter().rposition(&is_over) {
            self.close(index, FrameEnd::Inferred, outcome, now, session, out);
        }
    }

    /// Closes a frame after those inside it.
    fn close(
        &mut self,
        index: usize,
        end: FrameEnd,
        outcome: StatementOutcome,
        now: &CounterSnapshot,
        session: &ProbedSession,
        out: &mut Reporter,
    ) {
        let ccnt = self.frames[index].ccnt;
        while let Some(child) = self.frames[index..].iter().rposition(|frame| frame.parent == ccnt) {
            self.close(index + child, FrameEnd::Inferred, outcome, now, session, out);
        }
        let mut frame = self.frames.remove(index);
        // What came after it was last seen may be the work of its siblings.
        let last_seen = frame.last_seen.take().filter(|_| end == FrameEnd::Inferred);
        let outcome = if last_seen.is_some() { StatementOutcome::Lost } else { outcome };
        let now = last_seen.as_deref().unwrap_or(now);
        let parent = self.frames.iter_mut().rfind(|parent| parent.ccnt == frame.parent);
        *parent.map_or(&mut self.inherited, |parent| &mut parent.inherited) += frame.passed_to_parent(now.at);
        if let Some(cursor) = self.newest_cursor_under(frame.parent) {
            cursor.resume(now);
        }

        let mut builder = frame.describe(frame.inherited, now, session, out);
        frame.waits.report_final(builder.metrics_mut());
        builder.finish(outcome);
        builder.metrics_mut()[Metric::Rows] = frame.rows.unwrap_or(0);
        if frame.rows.is_none() || (frame.is_cursor() && !session.capabilities.sums_fetches) {
            builder.mark_missing(Metric::Rows);
        }
        // An error ends it at once. Otherwise it ended at some time before the event that shows it.
        if end == FrameEnd::Inferred && !matches!(outcome, StatementOutcome::Failed(_)) {
            builder.mark_partial(MetricSet::COUNTERS | MetricSet::TIMES | Metric::Elapsed);
        }
        builder.publish(out);
    }

    /// Reports the frames that were open at `now`, outermost first.
    pub fn publish_running(
        &self,
        status: StatementStatus,
        now: &CounterSnapshot,
        session: &ProbedSession,
        out: &mut Reporter,
    ) {
        // Each statement inherits from its open children too, so those are added from the innermost outward.
        let mut inherited: Vec<_> = self.frames.iter().map(|frame| frame.inherited).collect();
        for (index, frame) in self.frames.iter().enumerate().rev() {
            if let Some(parent) = self.frames[..index].iter().rposition(|parent| parent.ccnt == frame.parent)
            {
                let own = inherited[index];
                inherited[parent] +=
                    InheritedWork { calls: 1 + own.calls, nanos: frame.nanos(now.at) + own.nanos };
            }
        }
        for (frame, inherited) in
            self.frames.iter().zip(inherited).filter(|(frame, _)| frame.begin.at < now.at)
        {
            let mut builder = frame.describe(inherited, now, session, out);
            frame.waits.report_running(builder.metrics_mut());
            builder.set_status(status);
            builder.mark_missing(Metric::Rows);
            builder.publish(out);
        }
    }
}
