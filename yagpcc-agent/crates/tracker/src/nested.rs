//! The statements open inside a top-level one.
//!
//! An executor's end is seen, and so is the return from a utility command. In a server where that
//! return cannot be probed, the command is closed by the next event that comes from no deeper in the
//! call stack, and its figures are marked partial.

use std::ops::Range;

use yagpcc_model::{
    CommandRange, Distribution, Failure, Generator, Metric, MetricSet, Metrics, Statement, StatementStatus,
    StepKind, sql::SqlText,
};

use crate::{
    Mark, Plan,
    cursor::Cursor,
    output::Output,
    plans::{Plans, Survey},
    publish::{Outcome, Session, publish},
    traffic::accumulate,
    waits::{Sleepers, Waits},
};

/// Statements that would nest deeper are counted but not described.
const MAX_OPEN: usize = 1000;

/// A later sibling may be called through a few more frames than a utility command was, as from
/// inside an IF. Anything that the command itself runs lies deeper than this.
const SIBLING_STACK_SLACK: u64 = 768;

#[derive(Debug)]
struct Frame {
    ccnt: i32,
    parent: i32,
    depth: u32,
    sql: SqlText,
    begin: Mark,
    /// `None` for a utility command.
    query_desc: Option<u64>,
    /// The plan that a utility command such as CREATE TABLE AS is running.
    inner_plan: Option<u64>,
    rows: Option<u64>,
    stack_pointer: u64,
    text_address: u64,
    cursor: Option<Box<Cursor>>,
    generator: Option<Generator>,
    /// The backend's own motion and interconnect while it was open.
    network: Option<Box<Metrics>>,
    inherited: Inherited,
    waits: Waits,
    plans: Option<Box<Plans>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Inherited {
    calls: u64,
    nanos: u64,
}

/// Whether a probe saw a statement end, or only something that came later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum End {
    Seen,
    Inferred,
}

impl Frame {
    const fn is_utility(&self) -> bool {
        self.query_desc.is_none()
    }

    const fn is_cursor(&self) -> bool {
        self.cursor.is_some()
    }

    fn is_paused(&self) -> bool {
        self.cursor.as_ref().is_some_and(|cursor| cursor.is_paused())
    }

    /// The marks whose difference is what it has used until `now`.
    fn span<'a>(&'a self, now: &'a Mark) -> Range<&'a Mark> {
        self.cursor.as_ref().map_or(&self.begin..now, |cursor| cursor.span(now))
    }

    fn nanos(&self, now: u64) -> u64 {
        self.cursor.as_ref().map_or(now.saturating_sub(self.begin.at), |cursor| cursor.nanos(now))
    }

    /// What it adds to its parent's `inherited_*` figures, leaving out children still open.
    fn legacy(&self, now: u64) -> Inherited {
        Inherited { calls: 1 + self.inherited.calls, nanos: self.nanos(now) + self.inherited.nanos }
    }

    fn step_kind(&self, out: &Output) -> StepKind {
        match &self.cursor {
            Some(cursor) => StepKind::Cursor { interrupted: cursor.interrupted.map(|at| out.clock.wall(at)) },
            None if self.is_utility() => StepKind::Utility,
            None => StepKind::Plan,
        }
    }

    fn statement(&self, inherited: Inherited, now: &Mark, session: &Session, out: &Output) -> Statement {
        let span = self.span(now);
        let mut statement = session.statement(self.ccnt, &self.sql, span.start, span.end, out);
        statement.submitted = out.clock.wall(self.begin.at);
        statement.started = Some(statement.submitted);
        statement.observed = out.clock.wall(now.at);
        (statement.parent, statement.depth) = (Some(self.parent), self.depth);
        let metrics = &mut statement.metrics;
        (metrics[Metric::InheritedCalls], metrics[Metric::InheritedTime]) =
            (inherited.calls, inherited.nanos);
        // Its planning happens before its executor starts, and so counts toward its parent.
        statement.quality.missing |= Metric::StartupTime;
        if let Some(dispatch) = &session.dispatch {
            // A plan has just taken its count, and a utility command goes on under the last one. Later
            // ones are a cursor's siblings'.
            let first = self.begin.ccnt;
            let last = if self.is_cursor() { first } else { now.ccnt };
            let mut distribution = Distribution::new(dispatch.coordinator, CommandRange { first, last });
            distribution.step_kind = self.step_kind(out);
            distribution.generator = self.generator;
            statement.distribution = Some(distribution);
            self.network.iter().for_each(|network| accumulate(&mut statement.metrics, network));
            dispatch.traffic.judge(true, &mut statement.quality);
        }
        if let Some(plans) = &self.plans {
            plans.describe(&mut statement);
        }
        statement
    }
}

impl std::ops::AddAssign for Inherited {
    fn add_assign(&mut self, other: Self) {
        self.calls += other.calls;
        self.nanos = self.nanos.saturating_add(other.nanos);
    }
}

#[derive(Debug, Default)]
pub struct Nested {
    /// In the order they began, so every parent comes before its children.
    frames: Vec<Frame>,
    /// Of the top-level statement.
    inherited: Inherited,
    incomplete: bool,
    /// The top-level statement's own `QueryDesc`, while its executor runs.
    pub own_plan: Option<u64>,
}

impl Nested {
    pub const fn is_complete(&self) -> bool {
        !self.incomplete
    }

    pub fn is_inside_one(&self) -> bool {
        self.frames.iter().any(|frame| !frame.is_cursor())
    }

    /// The count and the summed time of all nested statements so far.
    pub fn inherited(&self, now: u64) -> (u64, u64) {
        let mut total = self.inherited;
        self.frames.iter().for_each(|frame| total += frame.legacy(now));
        (total.calls, total.nanos)
    }

    pub fn start(
        &mut self,
        plan: &Plan,
        sql: SqlText,
        top: i32,
        now: &Mark,
        session: &mut Session,
        out: &mut Output,
    ) {
        // The plan of a command such as CREATE TABLE AS is that command, not a second one. It can start
        // within the slack, so this is settled first.
        let has_same_text =
            |frame: &Frame| frame.text_address == plan.text_address && frame.sql.matches(&sql);
        if self.caller_of(plan).is_some_and(|caller| has_same_text(caller)) && self.adopt_plan(plan) {
            return;
        }
        let has_returned = |frame: &Frame| {
            frame.is_utility()
                && frame.stack_pointer <= plan.stack_pointer.saturating_add(SIBLING_STACK_SLACK)
        };
        self.close_where(has_returned, Outcome::Succeeded, now, session, out);

        let parent = self.caller_of(plan);
        if parent.as_ref().is_some_and(|parent| parent.is_utility() && has_same_text(parent)) {
            // EXPLAIN ANALYZE, for one, runs the utility command that it is given under its own text.
            return;
        }
        let (parent, depth) = parent.map_or((top, 1), |parent| (parent.ccnt, parent.depth + 1));
        if self.frames.len() == MAX_OPEN {
            self.inherited.calls += 1;
            self.incomplete = true;
            return;
        }
        if let Some(cursor) = self.newest_cursor_under(parent) {
            cursor.pause(now);
        }
        self.frames.push(Frame {
            ccnt: session.number(|dispatch| plan.query_desc.and_then(|_| dispatch.issue(now.ccnt)), out),
            parent,
            depth,
            sql,
            begin: *now,
            query_desc: plan.query_desc,
            inner_plan: None,
            rows: None,
            stack_pointer: plan.stack_pointer,
            text_address: plan.text_address,
            cursor: plan.cursor.then(|| Box::new(Cursor::new(now))),
            generator: plan.generator,
            network: None,
            inherited: Inherited::default(),
            waits: Waits::default(),
            plans: None,
        });
    }

    /// The innermost open statement that can have started this one. A cursor stays open while its
    /// siblings run, so it is never taken for that.
    fn caller_of(&mut self, plan: &Plan) -> Option<&mut Frame> {
        self.frames.iter_mut().rfind(|frame| !frame.is_cursor() && frame.stack_pointer > plan.stack_pointer)
    }

    /// Takes a plan for part of the utility command that started it. False if none did.
    pub fn adopt_plan(&mut self, plan: &Plan) -> bool {
        let Some(caller) = self.caller_of(plan) else { return false };
        if !caller.is_utility() || plan.query_desc.is_none() {
            return false;
        }
        caller.inner_plan = plan.query_desc;
        caller.generator = plan.generator;
        true
    }

    /// The newest open child of that statement, if it is a cursor.
    fn newest_cursor_under(&mut self, parent: i32) -> Option<&mut Cursor> {
        self.frames.iter_mut().rfind(|frame| frame.parent == parent)?.cursor.as_deref_mut()
    }

    pub fn note_waits(&mut self, sleepers: &Sleepers, now: &Mark) {
        for frame in self.frames.iter_mut().filter(|frame| frame.begin.at < now.at && !frame.is_paused()) {
            let used = now.since(frame.span(now).start);
            frame.waits.observe(&used, sleepers);
        }
    }

    /// A later executor can have an earlier one's address, so only frames from before the survey count.
    pub fn note_plans(&mut self, survey: &Survey) {
        for frame in self.frames.iter_mut().filter(|frame| frame.begin.at < survey.began) {
            let plan = frame.query_desc.or(frame.inner_plan);
            if let Some(found) = survey.executing.iter().find(|it| Some(it.query_desc) == plan) {
                frame.plans.get_or_insert_default().take_own(&found.tree, survey);
            }
        }
    }

    pub fn add_network(&mut self, new: &Metrics) {
        for frame in self.frames.iter_mut().filter(|frame| !frame.is_paused()) {
            accumulate(frame.network.get_or_insert_default(), new);
        }
    }

    pub fn end(&mut self, query_desc: u64, rows: u64, now: &Mark, session: &Session, out: &mut Output) {
        self.own_plan.take_if(|own| *own == query_desc);
        let runs_it = |frame: &Frame| frame.query_desc.or(frame.inner_plan) == Some(query_desc);
        let Some(index) = self.frames.iter().rposition(runs_it) else { return };
        let frame = &mut self.frames[index];
        frame.rows = Some(rows);
        frame.inner_plan = None;
        if !frame.is_utility() {
            self.close(index, End::Seen, Outcome::Succeeded, now, session, out);
        }
    }

    /// A utility command has returned to its caller, whose frame is at `stack_pointer`.
    pub fn utility_returned(&mut self, stack_pointer: u64, now: &Mark, session: &Session, out: &mut Output) {
        let was_called = |frame: &Frame| frame.is_utility() && frame.stack_pointer <= stack_pointer;
        if let Some(index) = self.frames.iter().position(was_called) {
            self.close(index, End::Seen, Outcome::Succeeded, now, session, out);
        }
    }

    /// An error unwound everything that was called from the function that caught it.
    pub fn catch(
        &mut self,
        failure: &Failure,
        stack_pointer: u64,
        now: &Mark,
        session: &Session,
        out: &mut Output,
    ) {
        let unwound = |frame: &Frame| frame.stack_pointer < stack_pointer && !frame.is_cursor();
        self.close_where(unwound, Outcome::Failed(failure), now, session, out);
    }

    #[inline]
    pub fn close_all(&mut self, outcome: Outcome, now: &Mark, session: &Session, out: &mut Output) {
        self.incomplete |= matches!(outcome, Outcome::Unknown);
        self.close_where(|_| true, outcome, now, session, out);
    }

    fn close_where(
        &mut self,
        over: impl Fn(&Frame) -> bool,
        outcome: Outcome,
        now: &Mark,
        session: &Session,
        out: &mut Output,
    ) {
        while let Some(index) = self.frames.iter().rposition(&over) {
            self.close(index, End::Inferred, outcome, now, session, out);
        }
    }

    /// Closes a frame after those inside it.
    fn close(
        &mut self,
        index: usize,
        end: End,
        outcome: Outcome,
        now: &Mark,
        session: &Session,
        out: &mut Output,
    ) {
        let ccnt = self.frames[index].ccnt;
        while let Some(child) = self.frames[index..].iter().rposition(|frame| frame.parent == ccnt) {
            self.close(index + child, End::Inferred, outcome, now, session, out);
        }
        let frame = self.frames.remove(index);
        let parent = self.frames.iter_mut().rfind(|parent| parent.ccnt == frame.parent);
        *parent.map_or(&mut self.inherited, |parent| &mut parent.inherited) += frame.legacy(now.at);
        if let Some(cursor) = self.newest_cursor_under(frame.parent) {
            cursor.resume(now);
        }

        let mut statement = frame.statement(frame.inherited, now, session, out);
        frame.waits.report(&mut statement.metrics, true);
        outcome.settle(&mut statement);
        statement.metrics[Metric::Rows] = frame.rows.unwrap_or(0);
        if frame.rows.is_none() || (frame.is_cursor() && !session.traits.sums_fetches) {
            statement.quality.missing |= Metric::Rows;
        }
        if end == End::Inferred && !matches!(outcome, Outcome::Failed(_)) {
            statement.quality.partial |= MetricSet::COUNTERS | MetricSet::TIMES | Metric::Elapsed;
        }
        publish(statement, out);
    }

    /// Reports the frames that were open at `now`, outermost first.
    pub fn publish_running(&self, status: StatementStatus, now: &Mark, session: &Session, out: &mut Output) {
        let mut inherited: Vec<_> = self.frames.iter().map(|frame| frame.inherited).collect();
        for (index, frame) in self.frames.iter().enumerate().rev() {
            if let Some(parent) = self.frames[..index].iter().rposition(|parent| parent.ccnt == frame.parent)
            {
                let own = inherited[index];
                inherited[parent] +=
                    Inherited { calls: 1 + own.calls, nanos: frame.nanos(now.at) + own.nanos };
            }
        }
        for (frame, inherited) in
            self.frames.iter().zip(inherited).filter(|(frame, _)| frame.begin.at < now.at)
        {
            let mut statement = frame.statement(inherited, now, session, out);
            frame.waits.report(&mut statement.metrics, false);
            statement.status = status;
            statement.quality.missing |= Metric::Rows;
            publish(statement, out);
        }
    }
}
