//! The tables `session_log`, `transactions` and `session_totals`.

use yagpcc_model::{
    Importance, LoggedStatement, Place, QueryKey, SessionKey, SessionTotals, Timestamp, Transaction,
    TransactionOutcome,
};

use super::{
    EventTable,
    cells::{CostCells, OwnerCells, SqlCells},
};
use crate::{
    records::{parse_level, parse_status, status_name},
    tables::{Table, columns, columns_of},
};

static LOG_TABLE: Table = Table::new("session_log", &["ssid", "tmid", "ccnt"], columns_of::<LogRow>);
pub static SESSION_LOG: EventTable =
    EventTable { table: &LOG_TABLE, time_column: "ended", bytes: "140 + length(query_text)", half_shares: 2 };

static TRANSACTIONS_TABLE: Table =
    Table::new("transactions", &["ssid", "tmid", "began"], columns_of::<TransactionRow>);
pub static TRANSACTIONS: EventTable = EventTable {
    table: &TRANSACTIONS_TABLE,
    time_column: "ended",
    bytes: "180 + length(query_text)",
    half_shares: 1,
};

static TOTALS_TABLE: Table =
    Table::new("session_totals", &["ssid", "tmid", "began"], columns_of::<TotalsRow>);
pub static SESSION_TOTALS: EventTable =
    EventTable { table: &TOTALS_TABLE, time_column: "ended", bytes: "150", half_shares: 1 };

columns! {
    pub struct LogRow {
        began: Timestamp,
        ended: Timestamp,
        key: QueryKey,
        place: Option<u64>,
        depth: u32,
        parent_ccnt: Option<i32>,
        cursor_ccnt: Option<i32>,
        calls: u64,
        status: String,
        is_outcome_missing: bool,
        collector_level: String,
        cost: CostCells,
        sql: SqlCells,
        importance: u32,
    }
}

impl LogRow {
    pub fn of(statement: &LoggedStatement, importance: Importance) -> Self {
        Self {
            began: statement.started,
            ended: statement.ended,
            key: statement.key,
            place: statement.place.map(|place| place.0),
            depth: statement.depth,
            parent_ccnt: statement.parent,
            cursor_ccnt: statement.cursor,
            calls: statement.calls,
            status: status_name(statement.status).into(),
            is_outcome_missing: statement.cost.quality.outcome_missing,
            collector_level: statement.cost.quality.level.name().into(),
            cost: CostCells::of(&statement.cost),
            sql: SqlCells::of(&statement.sql),
            importance: importance.0.into(),
        }
    }

    pub fn into_statement(self) -> LoggedStatement {
        let mut cost = self.cost.into_cost();
        cost.quality.outcome_missing = self.is_outcome_missing;
        cost.quality.level = parse_level(&self.collector_level);
        LoggedStatement {
            key: self.key,
            place: self.place.map(Place),
            parent: self.parent_ccnt,
            depth: self.depth,
            cursor: self.cursor_ccnt,
            sql: self.sql.into_sql(),
            calls: self.calls,
            status: parse_status(&self.status),
            started: self.began,
            ended: self.ended,
            cost,
        }
    }
}

const OUTCOMES: [(TransactionOutcome, &str); 4] = [
    (TransactionOutcome::Open, "open"),
    (TransactionOutcome::Committed, "committed"),
    (TransactionOutcome::RolledBack, "rolled back"),
    (TransactionOutcome::Prepared, "prepared"),
];

columns! {
    /// A row of `transactions`. The `ccnt` and the text are those of the first statement that is more than a `BEGIN`.
    pub struct TransactionRow {
        began: Timestamp,
        ended: Timestamp,
        key: QueryKey,
        length_ns: u64,
        idle_ns: u64,
        outcome: String,
        statement_count: u64,
        is_complete: bool,
        has_blocked: bool,
        owner: OwnerCells,
        cost: CostCells,
        sql: SqlCells,
        importance: u32,
    }
}

impl TransactionRow {
    pub fn of(transaction: &Transaction) -> Self {
        let outcome = OUTCOMES.iter().find(|(outcome, _)| *outcome == transaction.outcome);
        Self {
            began: transaction.began,
            ended: transaction.ended,
            key: transaction.session.query(transaction.first_ccnt),
            length_ns: transaction.ended.nanos_since(transaction.began),
            idle_ns: transaction.idle_nanos,
            outcome: outcome.map_or("ended", |(_, name)| name).into(),
            statement_count: transaction.statements,
            is_complete: transaction.is_complete,
            has_blocked: transaction.has_blocked,
            owner: OwnerCells::of(&transaction.owner),
            cost: CostCells::of(&transaction.cost),
            sql: SqlCells::of(&transaction.sql),
            importance: transaction.importance().0.into(),
        }
    }

    pub fn into_transaction(self) -> Transaction {
        let outcome = OUTCOMES.iter().find(|(_, name)| *name == self.outcome);
        Transaction {
            session: self.key.session,
            owner: self.owner.into_owner(),
            sql: self.sql.into_sql(),
            first_ccnt: self.key.ccnt,
            began: self.began,
            ended: self.ended,
            outcome: outcome.map_or(TransactionOutcome::Unknown, |(outcome, _)| *outcome),
            statements: self.statement_count,
            idle_nanos: self.idle_ns,
            cost: self.cost.into_cost(),
            is_complete: self.is_complete,
            has_blocked: self.has_blocked,
        }
    }
}

columns! {
    pub struct TotalsRow {
        began: Timestamp,
        ended: Timestamp,
        tmid: i32,
        ssid: i32,
        pid: i32,
        is_over: bool,
        last_place: u64,
        owner: OwnerCells,
        cost: CostCells,
        importance: u32,
    }
}

impl TotalsRow {
    pub fn of(totals: &SessionTotals) -> Self {
        Self {
            began: totals.started,
            ended: totals.observed,
            tmid: totals.key.epoch,
            ssid: totals.key.id,
            pid: totals.pid,
            is_over: totals.is_over,
            last_place: totals.last_place.0,
            owner: OwnerCells::of(&totals.owner),
            cost: CostCells::of(&totals.cost),
            importance: totals.importance.0.into(),
        }
    }

    pub fn into_totals(self) -> SessionTotals {
        SessionTotals {
            key: SessionKey { id: self.ssid, epoch: self.tmid },
            pid: self.pid,
            owner: self.owner.into_owner(),
            started: self.began,
            observed: self.ended,
            is_over: self.is_over,
            last_place: Place(self.last_place),
            cost: self.cost.into_cost(),
            importance: Importance(self.importance.try_into().unwrap_or(0)),
        }
    }
}
