//! One open transaction block: its totals, and a bounded list of its statements.

use std::{sync::Arc, time::Duration};

use yagpcc_model::{
    BriefSql, Cost, Importance, LoggedStatement, Metric, Owner, SLOW_NANOS, SessionKey, StatementStatus,
    Timestamp, Transaction, TransactionOutcome,
};

use super::log::RecentLog;

/// This many statements are all listed. Later ones are only if they are slow, or of a new shape.
const LISTED_IN_FULL: usize = 64;
const MAX_LISTED: usize = 128;
const MAX_STEPS: usize = 32;
const MAX_TEXT_BYTES: usize = 48 << 10;

/// The agent's times and the server's can differ by this much.
const CLOCK_SLACK_NANOS: u64 = 10_000_000;

const FIRST_PUBLISHED_AT: Duration = Duration::from_secs(1);
const MAX_PUBLISH_INTERVAL: Duration = Duration::from_mins(1);

/// The statements of a transaction that can have taken its locks.
#[derive(Clone, Debug, Default)]
pub struct TransactionStatements {
    /// In the order of their starts, with nested and running ones.
    pub list: Vec<LoggedStatement>,
    /// Whether no top-level statement is lacking.
    pub is_whole: bool,
    /// Whether it has rolled back to a savepoint, and so may have let go of some locks.
    pub has_undone_part: bool,
}

/// Whether the statements of an open transaction are known to be its own as they come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracking {
    /// Probes see every statement, and so will see the transaction's end.
    Followed,
    /// Its end can go unseen. A statement is its own only if a later poll finds it still open.
    Polled,
}

#[derive(Debug)]
pub struct OpenTransaction {
    /// Its `ended` is the last time at which it is known to have been open.
    pub record: Transaction,
    pub tracking: Tracking,
    /// The latest that the server's `xact_start` can be for it.
    began_by: Timestamp,
    /// Until when its time is counted, as that of a statement or as idle.
    counted_until: Timestamp,
    /// The start of the last statement that has been added.
    last_start: Timestamp,
    pub is_aborted: bool,
    pub has_undone_part: bool,
    /// Whether a poll has found it gone, though probes have not yet reported its end.
    pub is_found_gone: bool,
    pub statements: Vec<LoggedStatement>,
    /// The first of each shape of nested statement.
    steps: Vec<LoggedStatement>,
    text_bytes: usize,
    /// When it was last given to the log.
    published_at: Option<Timestamp>,
}

impl OpenTransaction {
    /// `spare` is an empty list whose memory is used again.
    pub fn new(
        session: SessionKey,
        owner: Arc<Owner>,
        began: Timestamp,
        began_by: Timestamp,
        spare: Vec<LoggedStatement>,
    ) -> Self {
        let record = Transaction {
            session,
            owner,
            sql: BriefSql::default(),
            first_ccnt: 0,
            began,
            ended: began,
            outcome: TransactionOutcome::Open,
            statements: 0,
            idle_nanos: 0,
            cost: Cost::default(),
            is_complete: true,
            has_blocked: false,
        };
        Self {
            record,
            tracking: Tracking::Followed,
            began_by,
            counted_until: began,
            last_start: Timestamp(0),
            is_aborted: false,
            has_undone_part: false,
            is_found_gone: false,
            statements: spare,
            steps: Vec::new(),
            text_bytes: 0,
            published_at: None,
        }
    }

    /// Notes that some of its statements may go unseen.
    pub const fn lose_track(&mut self) {
        self.tracking = Tracking::Polled;
        self.record.is_complete = false;
    }

    /// Whether a transaction with this `xact_start` is a later one.
    pub fn is_before(&self, transaction_start: Timestamp) -> bool {
        transaction_start > self.began_by.plus_nanos(CLOCK_SLACK_NANOS)
    }

    /// Whether a statement of its session is from its time, and has not been added.
    pub fn lacks(&self, statement: &LoggedStatement) -> bool {
        statement.ended > self.record.began && statement.started > self.last_start
    }

    /// Counts a top-level statement, and lists it if there is room. A `BEGIN` and the like is not its own text.
    #[inline]
    pub fn add(&mut self, statement: &LoggedStatement, is_control: bool) {
        let record = &mut self.record;
        let has_time = !statement.cost.quality.missing.contains(Metric::Elapsed);
        if self.tracking == Tracking::Followed {
            record.idle_nanos += statement.started.nanos_since(self.counted_until);
            // A client can pause between the fetches from one portal.
            let paused =
                statement.ended.nanos_since(statement.started).saturating_sub(statement.cost.elapsed_nanos());
            record.idle_nanos += if has_time { paused } else { 0 };
        }
        self.counted_until = self.counted_until.max(statement.ended);
        self.last_start = statement.started;
        record.ended = record.ended.max(statement.ended);
        record.statements += statement.calls;
        // The cost of a `BEGIN` that was sent with other statements is in their record.
        if has_time || !is_control {
            if record.cost == Cost::default() {
                record.cost = statement.cost;
            } else {
                record.cost.add(&statement.cost);
            }
        }
        if !is_control && record.sql.text.is_empty() {
            record.sql = statement.sql.clone();
            record.first_ccnt = statement.key.ccnt;
        }
        self.is_aborted |= statement.status != StatementStatus::Done;
        self.list(statement);
    }

    /// Lists a statement without counting it.
    #[inline]
    pub fn list(&mut self, statement: &LoggedStatement) {
        let is_notable = || {
            statement.cost.elapsed_nanos() >= SLOW_NANOS
                || statement.status != StatementStatus::Done
                || self.statements.iter().all(|listed| listed.sql.query_id != statement.sql.query_id)
        };
        let count = self.statements.len();
        if self.text_bytes < MAX_TEXT_BYTES
            && (count < LISTED_IN_FULL || (count < MAX_LISTED && is_notable()))
        {
            self.text_bytes += statement.sql.text.len();
            self.statements.push(statement.clone());
        }
    }

    /// Keeps the steps of one of its statements, for the locks that they have taken.
    pub fn add_steps(&mut self, steps: Vec<LoggedStatement>) {
        for step in steps {
            let has_room = self.steps.len() < MAX_STEPS && self.text_bytes < MAX_TEXT_BYTES;
            if has_room && self.steps.iter().all(|kept| kept.sql.query_id != step.sql.query_id) {
                self.text_bytes += step.sql.text.len();
                self.steps.push(step);
            }
        }
    }

    /// Notes that a poll has found it open, and if so, idle since then.
    pub fn confirm(&mut self, taken: Timestamp, idle_since: Option<Timestamp>) {
        self.is_found_gone = false;
        self.record.ended = self.record.ended.max(taken);
        if self.tracking == Tracking::Polled {
            if let Some(since) = idle_since {
                self.record.idle_nanos += taken.nanos_since(since.max(self.counted_until));
            }
            self.counted_until = self.counted_until.max(taken);
        }
    }

    /// The transaction as it stands. `busy_since` is the start of its session's running statement.
    pub fn as_of(&self, now: Timestamp, busy_since: Option<Timestamp>) -> Transaction {
        let mut record = self.record.clone();
        if self.tracking == Tracking::Followed {
            record.ended = record.ended.max(now);
            record.idle_nanos += busy_since.unwrap_or(now).nanos_since(self.counted_until);
        }
        if record.statements == 0 {
            record.cost.quality.missing = Cost::ALL;
        } else if !record.is_complete {
            record.cost.mark_partial(Cost::ALL);
        }
        record
    }

    pub fn locking_statements(&self) -> TransactionStatements {
        let listed: u64 = self.statements.iter().map(|statement| statement.calls).sum();
        TransactionStatements {
            list: self.statements.iter().chain(&self.steps).cloned().collect(),
            is_whole: self.record.is_complete && listed == self.record.statements,
            has_undone_part: self.has_undone_part,
        }
    }

    /// Whether it is time to publish it while it lasts. The older it is, the more seldom that is.
    pub fn is_due(&self, now: Timestamp) -> bool {
        let age = now.since(self.record.began);
        let interval = (age / 4).min(MAX_PUBLISH_INTERVAL);
        age >= FIRST_PUBLISHED_AT && self.published_at.is_none_or(|last| now.since(last) >= interval)
    }

    /// Gives the log a record of it, with its statements. `latest` are its session's last ones.
    pub fn publish<'a>(
        &mut self,
        record: Transaction,
        latest: impl Iterator<Item = &'a LoggedStatement>,
        log: &mut RecentLog,
    ) {
        let importance = record.importance();
        let span = record.began..=record.ended;
        // A poll cannot tell a block from a single statement that has taken long to plan.
        let is_block = record.is_complete || record.idle_nanos > 0 || record.statements > 1;
        if importance == Importance::ORDINARY || !is_block {
            return;
        }
        let is_new = self.published_at.is_none();
        if !log.add_transaction(record, is_new) {
            return;
        }
        self.published_at = Some(*span.end());
        for statement in &self.statements {
            log.add(statement, importance);
        }
        for statement in latest.filter(|statement| span.contains(&statement.started)) {
            log.add(statement, importance);
        }
    }
}
