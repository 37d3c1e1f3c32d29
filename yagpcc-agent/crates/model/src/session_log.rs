//! What sessions have done, in order: their statements, their transactions and their totals.
//!
//! These are listings. The statements in them are also in buckets or kept by themselves, and are counted there.

use std::sync::Arc;

use crate::{
    BriefSql, Cost, HostCoverage, MetricSet, Owner, QueryDetails, QueryKey, QueryKind, QueryRecord,
    SessionKey, Statement, StatementStatus, Timestamp,
    sql::{Shape, SqlText},
};

/// How much a record is worth keeping, by the length of the statement, the transaction or the wait that it tells of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Importance(pub u8);

impl Importance {
    /// Of what has taken under 100 ms. Each further step stands for ten times as long.
    pub const ORDINARY: Self = Self(0);
    pub const SLOW: Self = Self(1);
    pub const A_SECOND: Self = Self(2);
    pub const HIGHEST: Self = Self(4);

    #[inline]
    pub const fn of(nanos: u64) -> Self {
        match nanos / crate::SLOW_NANOS {
            0 => Self::ORDINARY,
            1..10 => Self::SLOW,
            10..100 => Self::A_SECOND,
            100..1000 => Self(3),
            _ => Self::HIGHEST,
        }
    }
}

/// The number of a top-level statement among those of its session, which tells how many a listing has left out.
///
/// The upper half numbers a run of statements that were all seen, and the lower half counts within that run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(pub u64);

impl Place {
    /// The place before the first statement of a session that was followed from its login.
    pub const START: Self = Self(0);

    /// The place before the first statement that is seen of a session that was already there at `now`.
    pub const fn found_at(now: Timestamp) -> Self {
        Self((now.seconds().cast_unsigned() % (1 << 30)) << 32)
    }

    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// The place after any number of statements that may have gone unseen.
    #[must_use]
    pub const fn after_gap(self) -> Self {
        Self(((self.0 >> 32) + 1) << 32)
    }

    /// How many statements have followed `earlier` up to this one. `None` if some may have gone unseen.
    pub const fn since(self, earlier: Self) -> Option<u64> {
        if self.0 >> 32 == earlier.0 >> 32 { self.0.checked_sub(earlier.0) } else { None }
    }
}

/// A statement in a listing of its session, its transaction or the function that it ran in.
#[derive(Clone, Debug)]
pub struct LoggedStatement {
    pub key: QueryKey,
    /// `None` for a nested statement, and for one that is not from the log.
    pub place: Option<Place>,
    /// The `ccnt` of the statement that it ran inside.
    pub parent: Option<i32>,
    pub depth: u32,
    /// For a `FETCH`, a `MOVE` or a `CLOSE`, the `ccnt` of its cursor's `DECLARE`.
    pub cursor: Option<i32>,
    pub sql: BriefSql,
    /// It is over 1 for a driver's batch, and for a step that a function has repeated.
    pub calls: u64,
    pub status: StatementStatus,
    pub started: Timestamp,
    /// When the last call ended, or a running statement was last seen.
    pub ended: Timestamp,
    pub cost: Cost,
}

impl LoggedStatement {
    #[inline]
    pub fn new(statement: &Statement, cost: Cost) -> Self {
        Self {
            key: statement.key,
            place: None,
            parent: statement.parent,
            depth: statement.depth,
            cursor: None,
            sql: BriefSql::of(&statement.sql),
            calls: statement.calls,
            status: statement.status,
            started: statement.submitted,
            ended: statement.observed,
            cost,
        }
    }

    pub fn of(statement: &Statement) -> Self {
        Self::new(statement, Cost::of(statement))
    }

    /// Describes a statement that is kept by itself. `None` for a bucket.
    pub fn of_details(query: &QueryDetails) -> Option<Self> {
        let QueryKind::Precise(execution) = &query.kind else { return None };
        Some(Self {
            key: query.key,
            place: None,
            parent: execution.parent,
            depth: query.depth,
            cursor: None,
            sql: BriefSql::of(&query.sql),
            calls: execution.calls,
            status: query.status,
            started: query.submitted,
            ended: query.observed,
            cost: Cost::new(&query.total, query.quality),
        })
    }

    /// Its own page, on which all that the log does not keep is marked missing.
    pub fn details(&self, owner: Arc<Owner>) -> QueryDetails {
        let mut quality = self.cost.marks();
        quality.missing |= MetricSet::ALL.without(Cost::ALL);
        let shape = Arc::new(Shape { id: self.sql.query_id, ..Shape::default() });
        let statement = Statement {
            key: self.key,
            parent: self.parent,
            depth: self.depth,
            owner,
            sql: SqlText {
                text: Arc::clone(&self.sql.text),
                shape,
                shortened: self.sql.is_cut,
                ..SqlText::default()
            },
            server_query_id: 0,
            calls: self.calls,
            status: self.status,
            failure: None,
            submitted: self.started,
            started: None,
            observed: self.ended,
            activity_start: None,
            quality,
            metrics: self.cost.metrics(),
            distribution: None,
            plan: None,
        };
        let details = QueryDetails::of(&QueryRecord::Precise(Arc::new(statement)), HostCoverage::default());
        QueryDetails { generator: None, ..details }
    }
}

/// How a transaction has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionOutcome {
    /// It was going on when it was last seen.
    Open,
    Committed,
    RolledBack,
    Prepared,
    /// It is over, and the statement that ended it was not seen.
    Unknown,
}

/// A transaction block. Its session and `began` identify it.
#[derive(Clone, Debug)]
pub struct Transaction {
    pub session: SessionKey,
    pub owner: Arc<Owner>,
    /// The first of its statements that does more than begin it.
    pub sql: BriefSql,
    /// The `ccnt` of that statement, or 0 if there is none.
    pub first_ccnt: i32,
    pub began: Timestamp,
    /// When it ended, or else when it was last seen.
    pub ended: Timestamp,
    pub outcome: TransactionOutcome,
    /// How many of its statements were seen.
    pub statements: u64,
    /// How long its session has waited for the client.
    pub idle_nanos: u64,
    /// The sum of the statements that were seen.
    pub cost: Cost,
    /// Whether every statement was seen. Otherwise the count, the idle time and the cost may be too low.
    pub is_complete: bool,
    /// Whether someone has waited for it for a second or more.
    pub has_blocked: bool,
}

impl Transaction {
    pub fn importance(&self) -> Importance {
        let least = if self.has_blocked { Importance::A_SECOND } else { Importance::ORDINARY };
        Importance::of(self.ended.nanos_since(self.began)).max(least)
    }

    /// Whether this is the rest of a transaction that an earlier agent has recorded without its end.
    pub fn continues(&self, earlier: &Self) -> bool {
        earlier.outcome == TransactionOutcome::Open
            && earlier.session == self.session
            && self.began <= earlier.ended
    }

    /// Makes this the whole of a transaction that it [continues](Self::continues).
    pub fn prepend(&mut self, earlier: &Self) {
        self.began = earlier.began;
        if !earlier.sql.text.is_empty() {
            self.sql = earlier.sql.clone();
            self.first_ccnt = earlier.first_ccnt;
        }
        self.statements += earlier.statements;
        // Both can have counted the spell of idleness in which the agent was restarted.
        self.idle_nanos = self.idle_nanos.max(earlier.idle_nanos);
        self.cost.add(&earlier.cost);
        self.has_blocked |= earlier.has_blocked;
    }
}

/// All that a session has used since it began.
#[derive(Clone, Debug)]
pub struct SessionTotals {
    pub key: SessionKey,
    pub pid: i32,
    pub owner: Arc<Owner>,
    pub started: Timestamp,
    /// When the figures were read. For a session that is over, that is its end.
    pub observed: Timestamp,
    pub is_over: bool,
    /// The place of its last statement.
    pub last_place: Place,
    pub cost: Cost,
    /// The highest of that of its statements.
    pub importance: Importance,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_count_only_what_was_all_seen() {
        let second = Place::START.next().next();
        assert_eq!(second.next().next().since(second), Some(2));
        assert_eq!(second.after_gap().next().since(second), None);
        assert_eq!(Place::found_at(Timestamp::at_minute(30_000_000)).next().since(Place::START), None);
    }
}
