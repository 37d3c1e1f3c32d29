//! A top-level statement that has begun and not yet ended.

use std::{borrow::Cow, collections::VecDeque, ops::Range};

use yagpcc_common::{ProbeGeneration, ProbeSet};
use yagpcc_model::{
    Level, Metric, MetricSet, Metrics, Quality, Statement, Timestamp,
    sql::{SqlText, statement_ranges},
};

use crate::{
    Exchange, Mark,
    exchange::Ending,
    nested::Nested,
    output::Output,
    plans::Plans,
    publish::Session,
    reading::Reading,
    waits::{Sleepers, Waits},
};

#[derive(Debug)]
pub enum Stage {
    Preparing,
    Executing {
        row_limit: u64,
    },
    /// It has returned its row limit.
    Suspended,
    /// At that mark, if a uprobe saw it. The commit and the clean-up after it still belong to it.
    Completed(Option<Box<Mark>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    Sample,
    NestedStart,
    End,
}

/// A string of several statements, of which the open one is a piece.
#[derive(Debug)]
pub struct Script {
    pub whole: SqlText,
    current: Range<usize>,
    rest: VecDeque<Range<usize>>,
}

impl Script {
    fn piece(&self, range: Range<usize>, out: &mut Output) -> SqlText {
        let cut = self.whole.cut && range.end >= self.whole.text.trim_end().len();
        let piece = out.analyzer.analyze(&self.whole.text[range], cut);
        SqlText { masked: self.whole.masked, hidden: self.whole.hidden.clone(), ..piece }
    }
}

#[derive(Debug)]
pub struct Open {
    /// Given out at the first report, so that a bare Parse uses up no number.
    pub ccnt: Option<i32>,
    pub sql: SqlText,
    pub script: Option<Box<Script>>,
    pub begin: Mark,
    pub started: Option<u64>,
    pub stage: Stage,
    /// A sample found it past planning.
    pub seen_executing: bool,
    /// Uprobes saw its latest message begin.
    pub traced: bool,
    /// Since when the backend has been idle, waiting for the client to go on with it.
    pub paused: Option<Box<Mark>>,
    idle_nanos: u64,
    idle_before_start: u64,
    pub rows: u64,
    pub server_query_id: i64,
    /// The largest memory figures seen while it ran.
    pub peaks: Option<Box<Reading>>,
    pub flaws: Quality,
    pub nested: Nested,
    /// These two exist only once it has been sampled.
    pub waits: Option<Box<Waits>>,
    pub plans: Option<Box<Plans>>,
    /// The server's own start time of it, as the last sample showed it.
    pub query_start: Option<Timestamp>,
    /// What it had used before `begin`'s counters, under an earlier collector.
    pub used_earlier: Option<Box<Reading>>,
}

impl Open {
    pub fn new(sql: SqlText, begin: &Mark) -> Self {
        Self {
            ccnt: None,
            sql,
            script: None,
            begin: *begin,
            started: None,
            stage: Stage::Preparing,
            seen_executing: false,
            traced: false,
            paused: None,
            idle_nanos: 0,
            idle_before_start: 0,
            rows: 0,
            server_query_id: 0,
            peaks: None,
            flaws: Quality::default(),
            nested: Nested::default(),
            waits: None,
            plans: None,
            query_start: None,
            used_earlier: None,
        }
    }

    /// The first statement of `sql`, as uprobes saw it begin.
    pub fn traced(sql: SqlText, begin: &Mark, session: &Session, out: &mut Output) -> Self {
        let mut open = Self { traced: true, ..Self::new(sql, begin) };
        if session.dispatch.is_some() {
            // Greenplum gives a string's utility commands the count of their neighbours, so the
            // segments' work could not be split.
            open.flaws.batch = open.sql.several;
        } else if open.sql.several {
            let rest = statement_ranges(&open.sql.text).into();
            open.take_piece(Box::new(Script { whole: open.sql.clone(), current: 0..0, rest }), out);
        }
        open
    }

    fn take_piece(&mut self, mut script: Box<Script>, out: &mut Output) {
        script.current = script.rest.pop_front().unwrap_or_default();
        self.sql = script.piece(script.current.clone(), out);
        self.script = Some(script);
    }

    /// The statement after this one in its string.
    pub fn successor(&mut self, begin: &Mark, out: &mut Output) -> Option<Self> {
        let script = self.script.take_if(|script| !script.rest.is_empty())?;
        let mut next = Self { traced: true, ..Self::new(SqlText::default(), begin) };
        next.take_piece(script, out);
        Some(next)
    }

    /// Lets this statement stand for all that is left of its string.
    pub fn absorb_script(&mut self, out: &mut Output) {
        if let Some(script) = self.script.take_if(|script| !script.rest.is_empty()) {
            self.sql = script.piece(script.current.start..script.whole.text.len(), out);
        }
    }

    /// The text as the client sent it.
    pub fn source(&self) -> &SqlText {
        self.script.as_ref().map_or(&self.sql, |script| &script.whole)
    }

    /// `occasion` is what needs its key now.
    #[inline]
    pub fn ccnt(&mut self, occasion: Occasion, now: &Mark, session: &mut Session, out: &mut Output) -> i32 {
        let (has_nested, is_over) = (occasion == Occasion::NestedStart, occasion == Occasion::End);
        *self.ccnt.get_or_insert_with(|| {
            session.number(|dispatch| dispatch.number(now.ccnt, has_nested, is_over), out)
        })
    }

    /// An execution that ends with no tag and no error has returned exactly its row limit.
    pub fn suspend(&mut self) {
        if let Stage::Executing { row_limit } = self.stage {
            self.rows = self.rows.saturating_add(row_limit);
            self.stage = Stage::Suspended;
        }
    }

    pub fn resume(&mut self, at: u64) {
        if let Some(paused) = self.paused.take() {
            self.idle_nanos += at.saturating_sub(paused.at);
        }
    }

    /// Takes from the bytes on the wire what no uprobe saw.
    pub fn learn(&mut self, exchange: &Exchange) {
        self.traced = false;
        self.flaws.batch |= exchange.executions > 1 || self.sql.several;
        match exchange.rows {
            Some(rows) => self.rows = self.rows.saturating_add(rows),
            None => self.flaws.missing |= Metric::Rows,
        }
        if exchange.rows_partial || (self.sql.several && exchange.executions <= 1) {
            self.flaws.partial |= Metric::Rows;
        }
        match exchange.ending {
            Ending::NotExecuted => {}
            Ending::Suspended => self.stage = Stage::Suspended,
            Ending::Completed | Ending::Unknown => self.stage = Stage::Completed(None),
        }
    }

    pub fn note_memory(&mut self, reading: &Reading) {
        self.peaks.get_or_insert_default().keep_peaks(reading);
    }

    /// The client's pauses between two fetches are no part of it.
    fn leave_out_pauses(&self, used: &mut Metrics) {
        for metric in [Metric::Elapsed, Metric::ProcessTime] {
            used[metric] = used[metric].saturating_sub(self.idle_nanos);
        }
    }

    #[inline]
    fn with_earlier_use<'a>(&self, now: &'a Mark) -> Cow<'a, Mark> {
        let mut now = Cow::Borrowed(now);
        if let Some(earlier) = &self.used_earlier {
            now.to_mut().reading.absorb(earlier);
        }
        now
    }

    pub fn note_waits(&mut self, sleepers: &Sleepers, now: &Mark) {
        let mut used = self.with_earlier_use(now).since(&self.begin);
        self.leave_out_pauses(&mut used);
        self.waits.get_or_insert_default().observe(&used, sleepers);
        self.nested.note_waits(sleepers, now);
    }

    /// The statement as it stands at `now`, still marked as started.
    pub fn statement(
        &mut self,
        occasion: Occasion,
        now: &Mark,
        session: &mut Session,
        out: &mut Output,
    ) -> Statement {
        let ccnt = self.ccnt(occasion, now, session, out);
        let mut statement = session.statement(ccnt, &self.sql, &self.begin, &self.with_earlier_use(now), out);
        if let Some(dispatch) = &mut session.dispatch {
            let began_in = if self.traced { self.begin.mode } else { ProbeGeneration::default() };
            dispatch.describe(&mut statement, began_in, now, matches!(self.stage, Stage::Suspended));
        }
        statement.server_query_id = self.server_query_id;
        let (metrics, quality) = (&mut statement.metrics, &mut statement.quality);
        self.leave_out_pauses(metrics);
        if let Some(waits) = &self.waits {
            waits.report(metrics, occasion == Occasion::End);
        }
        metrics[Metric::Rows] = self.rows;
        if let Some(peaks) = &self.peaks {
            MetricSet::MEMORY.iter().for_each(|metric| metrics[metric] = metrics[metric].max(peaks[metric]));
        }
        quality.missing |= self.flaws.missing;
        quality.partial |= self.flaws.partial;
        quality.batch = self.flaws.batch;

        let watched = self.traced && now.mode.probe_set() != ProbeSet::Lean;
        if !watched && !matches!(self.stage, Stage::Completed(Some(_))) {
            quality.level = Level::Lean;
        }
        if let Some(at) = self.started {
            statement.started = Some(out.clock.wall(at));
            metrics[Metric::StartupTime] = at.saturating_sub(self.begin.at + self.idle_before_start);
        } else if watched {
            statement.started = None;
            metrics[Metric::StartupTime] = metrics[Metric::Elapsed];
        } else {
            quality.missing |= Metric::StartupTime;
        }

        (metrics[Metric::InheritedCalls], metrics[Metric::InheritedTime]) = self.nested.inherited(now.at);
        if !(watched
            && now.mode == self.begin.mode
            && now.mode.probe_set() == ProbeSet::Nested
            && self.nested.is_complete())
        {
            let marks = if metrics[Metric::InheritedCalls] == 0 {
                &mut quality.missing
            } else {
                &mut quality.partial
            };
            *marks |= MetricSet::INHERITED;
        }
        if let Some(plans) = &self.plans {
            plans.describe(&mut statement);
        }
        statement
    }

    pub fn execute(&mut self, at: u64, row_limit: u64) {
        if matches!(self.stage, Stage::Preparing) && self.started.is_none() {
            (self.started, self.idle_before_start) = (Some(at), self.idle_nanos);
        }
        self.stage = Stage::Executing { row_limit };
    }
}
