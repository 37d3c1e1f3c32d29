//! Making a report out of two marks, for top-level and nested statements alike.

use std::sync::Arc;

use yagpcc_model::{
    Failure, Level, Metric, MetricSet, Metrics, Owner, Quality, Report, Statement, StatementStatus,
    UNNUMBERED, sql::SqlText,
};

use crate::{Mark, Traits, dispatch::Dispatch, ledger::Numbers, output::Output, reading::untimed};

/// What all of a session's statements share.
#[derive(Debug)]
pub struct Session {
    pub numbers: Numbers,
    pub owner: Arc<Owner>,
    pub traits: Traits,
    /// `None` unless Greenplum numbers its statements.
    pub dispatch: Option<Box<Dispatch>>,
}

impl Session {
    /// A statement's `ccnt`: on Greenplum the one that `native` picks, if the server has one for it.
    #[inline]
    pub fn number(&mut self, native: impl FnOnce(&mut Dispatch) -> Option<i32>, out: &mut Output) -> i32 {
        match &mut self.dispatch {
            None => out.ledger.next(&mut self.numbers),
            Some(dispatch) => {
                native(dispatch).unwrap_or_else(|| UNNUMBERED | out.ledger.next(&mut self.numbers))
            }
        }
    }

    /// A statement that ran from `begin` to `now`, with what its counters say. It is the caller's
    /// to complete.
    pub fn statement(&self, ccnt: i32, sql: &SqlText, begin: &Mark, now: &Mark, out: &Output) -> Statement {
        let mut metrics = now.since(begin);
        metrics[Metric::Elapsed] = now.at.saturating_sub(begin.at);
        let mut quality = quality(&self.traits, &metrics);
        if begin.buffers_stale || now.buffers_stale {
            quality.partial |= MetricSet::BUFFERS.without(quality.missing);
        }
        if now.has_left_program_since(begin) {
            quality.partial |= MetricSet::CPU | MetricSet::IO;
        }
        let submitted = out.clock.wall(begin.at);
        Statement {
            key: self.numbers.session.query(ccnt),
            parent: None,
            depth: 0,
            owner: Arc::clone(&self.owner),
            sql: sql.clone(),
            server_query_id: 0,
            status: StatementStatus::Started,
            failure: None,
            submitted,
            started: Some(submitted),
            observed: submitted.plus_nanos(metrics[Metric::Elapsed]),
            activity_start: None,
            quality,
            metrics,
            distribution: None,
            plan: None,
        }
    }
}

/// How good these differences of a process's counters are.
#[inline]
pub fn quality(traits: &Traits, metrics: &Metrics) -> Quality {
    let delegated = traits.delegates_reads && metrics[Metric::SharedRead] != 0;
    Quality {
        level: Level::Detail,
        missing: traits.missing | MetricSet::PLAN_NODE | untimed(metrics),
        sampled: traits.sampled | MetricSet::CPU_SPLIT | MetricSet::WAITS,
        partial: if delegated {
            traits.partial | Metric::Rchar | Metric::Syscr | Metric::ReadBytes
        } else {
            traits.partial
        },
        ..Quality::default()
    }
}

/// How a statement ended.
#[derive(Clone, Copy, Debug)]
pub enum Outcome<'a> {
    Succeeded,
    Failed(&'a Failure),
    /// Its end was never seen.
    Unknown,
}

impl Outcome<'_> {
    pub fn settle(self, statement: &mut Statement) {
        statement.status = StatementStatus::Done;
        match self {
            Self::Succeeded => {}
            Self::Failed(failure) => {
                let message = statement.sql.censor(&failure.message, failure.is_syntax_error()).into_owned();
                statement.failure = Some(Box::new(Failure { message, sqlstate: failure.sqlstate.clone() }));
                statement.status = failure.status();
                statement.quality.missing |= Metric::Rows;
            }
            Self::Unknown => {
                statement.quality.outcome_missing = true;
                statement.quality.missing |= Metric::Rows;
                statement.quality.partial |= MetricSet::COUNTERS | MetricSet::TIMES | Metric::Elapsed;
            }
        }
    }
}

/// Sends a statement, with every figure that is marked missing set to zero.
pub fn publish(mut statement: Statement, out: &mut Output) -> Arc<Statement> {
    statement.quality.settle(&mut statement.metrics);
    let statement = Arc::new(statement);
    out.send(Report::Statement(Arc::clone(&statement)));
    statement
}
