//! The statements open inside a top-level one.
//!
//! An executor's end is seen. A utility command's is not, so it is closed by the next event that
//! comes from no deeper in the call stack, and its figures are marked partial.

use super::{
    Mark, Plan,
    plans::{Plans, Survey},
    publish::{Outcome, Session, publish},
    traffic::accumulate,
};
use crate::{
    collect::{
        output::Output,
        waits::{Sleepers, Waits},
    },
    model::{
        Counts, Distribution, Failure, Generator, Metric, MetricSet, Metrics, Statement, Status, sql::SqlText,
    },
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
    query_desc: Option<u64>,
    stack_pointer: u64,
    text_address: u64,
    cursor: bool,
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

impl Frame {
    /// What it adds to its parent's `inherited_*` figures, leaving out children still open.
    fn legacy(&self, now: u64) -> Inherited {
        Inherited {
            calls: 1 + self.inherited.calls,
            nanos: now.saturating_sub(self.begin.at) + self.inherited.nanos,
        }
    }

    fn statement(&self, inherited: Inherited, now: &Mark, session: &Session, out: &Output) -> Statement {
        let mut statement = session.statement(self.ccnt, &self.sql, &self.begin, now, out);
        (statement.parent, statement.depth) = (Some(self.parent), self.depth);
        let metrics = &mut statement.metrics;
        (metrics[Metric::InheritedCalls], metrics[Metric::InheritedTime]) =
            (inherited.calls, inherited.nanos);
        // Its planning happens before its executor starts, and so counts toward its parent.
        statement.quality.missing |= Metric::StartupTime;
        if let Some(dispatch) = &session.dispatch {
            // A plan has just taken its count, and a utility command takes none. Later ones are a
            // cursor's siblings'.
            let first = self.begin.ccnt.saturating_add(self.query_desc.is_none().into());
            let mut distribution = Distribution::new(
                dispatch.coordinator,
                Counts { first, last: if self.cursor { first } else { now.ccnt } },
            );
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
        self.frames.iter().any(|frame| !frame.cursor)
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
        let has_returned = |frame: &Frame| {
            frame.query_desc.is_none()
                && frame.stack_pointer <= plan.stack_pointer.saturating_add(SIBLING_STACK_SLACK)
        };
        self.close_where(has_returned, Outcome::Succeeded, now, session, out);

        // A cursor stays open while its siblings run, so it is never taken for a parent.
        let parent =
            self.frames.iter().rfind(|frame| !frame.cursor && frame.stack_pointer > plan.stack_pointer);
        if parent
            .is_some_and(|parent| parent.query_desc.is_none() && parent.text_address == plan.text_address)
        {
            // The plan of a command such as CREATE TABLE AS is that command, not a second one.
            return;
        }
        let (parent, depth) = parent.map_or((top, 1), |parent| (parent.ccnt, parent.depth + 1));
        if self.frames.len() == MAX_OPEN {
            self.inherited.calls += 1;
            self.incomplete = true;
            return;
        }
        self.frames.push(Frame {
            ccnt: session.number(|dispatch| plan.query_desc.and_then(|_| dispatch.issue(now.ccnt)), out),
            parent,
            depth,
            sql,
            begin: *now,
            query_desc: plan.query_desc,
            stack_pointer: plan.stack_pointer,
            text_address: plan.text_address,
            cursor: plan.cursor,
            generator: plan.generator,
            network: None,
            inherited: Inherited::default(),
            waits: Waits::default(),
            plans: None,
        });
    }

    pub fn note_waits(&mut self, sleepers: &Sleepers, now: &Mark) {
        for frame in self.frames.iter_mut().filter(|frame| frame.begin.at < now.at) {
            frame.waits.observe(&now.since(&frame.begin), sleepers);
        }
    }

    /// A later executor can have an earlier one's address, so only frames from before the survey count.
    pub fn note_plans(&mut self, survey: &Survey) {
        for frame in self.frames.iter_mut().filter(|frame| frame.begin.at < survey.began) {
            if let Some(found) = survey.executing.iter().find(|it| Some(it.query_desc) == frame.query_desc) {
                frame.plans.get_or_insert_default().take_own(&found.tree, survey);
            }
        }
    }

    pub fn add_network(&mut self, new: &Metrics) {
        for frame in &mut self.frames {
            accumulate(frame.network.get_or_insert_default(), new);
        }
    }

    pub fn end(&mut self, query_desc: u64, rows: u64, now: &Mark, session: &Session, out: &mut Output) {
        self.own_plan.take_if(|own| *own == query_desc);
        if let Some(index) = self.frames.iter().rposition(|frame| frame.query_desc == Some(query_desc)) {
            self.close(index, Some(rows), Outcome::Succeeded, now, session, out);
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
        let unwound = |frame: &Frame| frame.stack_pointer < stack_pointer && !frame.cursor;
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
            self.close(index, None, outcome, now, session, out);
        }
    }

    /// Closes a frame after those inside it. `rows` is known only if its end was seen.
    fn close(
        &mut self,
        index: usize,
        rows: Option<u64>,
        outcome: Outcome,
        now: &Mark,
        session: &Session,
        out: &mut Output,
    ) {
        let ccnt = self.frames[index].ccnt;
        while let Some(child) = self.frames[index..].iter().rposition(|frame| frame.parent == ccnt) {
            self.close(index + child, None, outcome, now, session, out);
        }
        let frame = self.frames.remove(index);
        let parent = self.frames.iter_mut().rfind(|parent| parent.ccnt == frame.parent);
        *parent.map_or(&mut self.inherited, |parent| &mut parent.inherited) += frame.legacy(now.at);

        let mut statement = frame.statement(frame.inherited, now, session, out);
        frame.waits.report(&mut statement.metrics, true);
        outcome.settle(&mut statement);
        if let Some(rows) = rows {
            statement.metrics[Metric::Rows] = rows;
            if frame.cursor && !session.traits.sums_fetches {
                statement.quality.missing |= Metric::Rows;
            }
        } else if !matches!(outcome, Outcome::Failed(_)) {
            statement.quality.missing |= Metric::Rows;
            statement.quality.partial |= MetricSet::COUNTERS | MetricSet::TIMES | Metric::Elapsed;
        }
        publish(statement, out);
    }

    /// Reports the frames that were open at `now`, outermost first.
    pub fn publish_running(&self, status: Status, now: &Mark, session: &Session, out: &mut Output) {
        let mut inherited: Vec<_> = self.frames.iter().map(|frame| frame.inherited).collect();
        for (index, frame) in self.frames.iter().enumerate().rev() {
            if let Some(parent) = self.frames[..index].iter().rposition(|parent| parent.ccnt == frame.parent)
            {
                let own = inherited[index];
                inherited[parent] += Inherited {
                    calls: 1 + own.calls,
                    nanos: now.at.saturating_sub(frame.begin.at) + own.nanos,
                };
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
