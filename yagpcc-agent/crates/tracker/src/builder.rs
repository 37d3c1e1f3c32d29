//! The one place where a `Statement` is made, whichever source has measured it.
//!
//! A source says what it has seen. The builder turns that into a status, times and quality marks, so that the
//! same ending is reported in the same way at every level.

use std::sync::Arc;

use yagpcc_model::{
    Annotation, Distribution, Failure, Level, Metric, MetricSet, Metrics, Owner, Plan, Quality, QueryKey,
    Report, Statement, StatementStatus, Timestamp, sql::SqlText,
};

use crate::{output::Reporter, spill::SpillContext};

/// What a source knows of how a statement ended.
#[derive(Clone, Copy, Debug)]
pub enum StatementOutcome<'a> {
    Succeeded,
    /// The server raised this error, or its process died.
    Failed(&'a Failure),
    /// It left its transaction aborted, by an error that was not seen.
    AbortedTransaction,
    /// The time of its end is known, but not whether it succeeded.
    Ended,
    /// A poll has found it gone, so it ended at some time since the poll before.
    FoundGone,
    /// The probes lost track of it, so its figures stop short of its end.
    Lost,
}

/// A statement that is being described for the store.
#[derive(Clone, Debug)]
pub struct StatementBuilder {
    statement: Statement,
    /// Parallel workers have ended while the statement ran.
    had_workers: bool,
}

impl StatementBuilder {
    /// A top-level statement that has been submitted, and has used `metrics`.
    #[inline]
    pub fn new(
        key: QueryKey,
        owner: Arc<Owner>,
        sql: SqlText,
        submitted: Timestamp,
        metrics: Metrics,
        quality: Quality,
    ) -> Self {
        let statement = Statement {
            key,
            parent: None,
            depth: 0,
            owner,
            sql,
            server_query_id: 0,
            calls: 1,
            status: StatementStatus::Submitted,
            failure: None,
            submitted,
            started: None,
            observed: submitted,
            activity_start: None,
            quality,
            metrics,
            distribution: None,
            plan: None,
        };
        Self { statement, had_workers: false }
    }

    /// The statement as it has been described so far.
    pub const fn get(&self) -> &Statement {
        &self.statement
    }

    /// Makes it a nested statement, which runs inside the one whose `ccnt` is `parent`.
    pub const fn nest_in(&mut self, parent: i32, depth: u32) {
        self.statement.parent = Some(parent);
        self.statement.depth = depth;
    }

    pub fn set_owner(&mut self, owner: Arc<Owner>) {
        self.statement.owner = owner;
    }

    pub fn set_sql(&mut self, sql: SqlText) {
        self.statement.sql = sql;
    }

    /// Lets it stand for that many executions of its text.
    pub(crate) const fn set_calls(&mut self, calls: u64) {
        self.statement.calls = calls;
    }

    pub const fn set_server_query_id(&mut self, id: i64) {
        self.statement.server_query_id = id;
    }

    pub(crate) fn set_plan(&mut self, plan: Option<Arc<Plan>>) {
        self.statement.plan = plan;
    }

    /// Adds the plan and the ids that a server's extension has sent.
    pub fn annotate(&mut self, annotation: &Annotation) {
        annotation.apply(&mut self.statement);
    }

    pub const fn distribution_mut(&mut self) -> &mut Option<Box<Distribution>> {
        &mut self.statement.distribution
    }

    pub const fn set_submitted(&mut self, at: Timestamp) {
        self.statement.submitted = at;
    }

    /// Sets when execution began, or that it has not.
    pub const fn set_started(&mut self, at: Option<Timestamp>) {
        self.statement.started = at;
    }

    /// Sets the `query_start` that `pg_stat_activity` shows for it.
    pub const fn set_activity_start(&mut self, at: Option<Timestamp>) {
        self.statement.activity_start = at;
    }

    /// Sets when the figures were read, and how many nanoseconds the statement had run by then. That is less
    /// than the time since its submission if it has paused.
    #[inline]
    pub fn observe(&mut self, at: Timestamp, elapsed: u64) {
        self.statement.observed = at;
        self.statement.metrics[Metric::Elapsed] = elapsed;
    }

    pub const fn metrics_mut(&mut self) -> &mut Metrics {
        &mut self.statement.metrics
    }

    /// Replaces all figures and marks.
    pub fn set_figures(&mut self, metrics: Metrics, quality: Quality) {
        self.statement.metrics = metrics;
        self.statement.quality = quality;
    }

    pub(crate) const fn quality_mut(&mut self) -> &mut Quality {
        &mut self.statement.quality
    }

    pub(crate) const fn set_level(&mut self, level: Level) {
        self.statement.quality.level = level;
    }

    #[inline]
    pub fn mark_missing(&mut self, metrics: impl Into<MetricSet>) {
        self.statement.quality.missing |= metrics.into();
    }

    #[inline]
    pub fn mark_partial(&mut self, metrics: impl Into<MetricSet>) {
        self.statement.quality.partial |= metrics.into();
    }

    pub fn mark_sampled(&mut self, metrics: impl Into<MetricSet>) {
        self.statement.quality.sampled |= metrics.into();
    }

    pub(crate) const fn note_workers(&mut self) {
        self.had_workers = true;
    }

    /// Leaves a top-level statement only the spill that it has written. If that is an estimate, it returns how many
    /// of the bytes are in no file that the server has deleted.
    #[inline]
    pub(crate) fn keep_own_spill(&mut self, context: SpillContext) -> Option<u64> {
        let Statement { quality, metrics, .. } = &mut self.statement;
        if (quality.missing | quality.partial).contains(Metric::TempWritten) {
            if context.has_leftovers {
                quality.sampled |= MetricSet::SPILL;
            }
            return None;
        }
        let undeleted = context.keep_own_spill(metrics)?;
        quality.sampled |= Metric::SpillBytes;
        quality.partial |= Metric::SpillFiles;
        Some(undeleted)
    }

    /// Marks it as standing for several statements.
    pub const fn mark_batch(&mut self) {
        self.statement.quality.batch = true;
    }

    /// Sets a status that the source has seen for itself.
    pub const fn set_status(&mut self, status: StatementStatus) {
        self.statement.status = status;
    }

    /// Ends it with an error of which only the message is known.
    pub fn fail_with_message(&mut self, message: &str) {
        let message = self.statement.sql.censor(message, message.starts_with("syntax error")).into_owned();
        self.fail(Failure { sqlstate: String::new(), message });
    }

    fn fail(&mut self, failure: Failure) {
        self.statement.status = failure.status();
        self.statement.failure = Some(Box::new(failure));
    }

    /// Gives it the final status, and the marks, that follow from how it ended.
    #[inline]
    pub fn finish(&mut self, outcome: StatementOutcome) {
        self.statement.status = StatementStatus::Done;
        match outcome {
            StatementOutcome::Succeeded => {}
            StatementOutcome::Failed(failure) => {
                // The message can quote a credential out of the text.
                let message =
                    self.statement.sql.censor(&failure.message, failure.is_syntax_error()).into_owned();
                self.fail(Failure { sqlstate: failure.sqlstate.clone(), message });
                self.mark_missing(Metric::Rows);
                if self.had_workers {
                    // The server may not have added their counts to its own yet, and now never will.
                    self.mark_partial(MetricSet::SERVER_COUNTERS);
                }
            }
            StatementOutcome::AbortedTransaction => {
                let message = "the statement left its transaction aborted".to_owned();
                self.fail(Failure { sqlstate: String::new(), message });
            }
            StatementOutcome::Ended => self.statement.quality.outcome_missing = true,
            StatementOutcome::FoundGone => {
                self.statement.quality.outcome_missing = true;
                self.mark_sampled(Metric::Elapsed);
            }
            StatementOutcome::Lost => {
                self.statement.quality.outcome_missing = true;
                self.mark_missing(Metric::Rows);
                self.mark_partial(MetricSet::COUNTERS | MetricSet::TIMES | Metric::Elapsed);
            }
        }
    }

    /// Sends the statement to the store, with every figure that is marked missing set to zero.
    #[inline]
    pub fn publish(mut self, out: &mut Reporter) -> Arc<Statement> {
        self.statement.quality.settle(&mut self.statement.metrics);
        let statement = Arc::new(self.statement);
        out.send(Report::Statement(Arc::clone(&statement)));
        statement
    }

    /// The statement, for a caller that does not report it as one.
    pub(crate) fn build(mut self) -> Statement {
        self.statement.quality.settle(&mut self.statement.metrics);
        self.statement
    }

    /// Like [`Self::publish`], for a source that goes on describing the same statement.
    pub fn publish_copy(&mut self, out: &mut Reporter) {
        self.statement.quality.settle(&mut self.statement.metrics);
        out.send(Report::Statement(Arc::new(self.statement.clone())));
    }
}
