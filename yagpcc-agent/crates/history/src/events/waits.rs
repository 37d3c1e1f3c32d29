//! The tables `waits` and `blockers`.

use std::sync::Arc;

use yagpcc_model::{
    Blocker, BlockerSpan, Importance, LockingStatement, Precision, PreparedTransaction, QueryKey,
    RecordedWait, SessionKey, Timestamp,
};

use super::{
    Event, EventTable,
    cells::{OwnerCells, SqlCells},
};
use crate::tables::{Table, columns, columns_of};

static WAITS_TABLE: Table = Table::new("waits", &["ssid", "tmid", "began"], columns_of::<WaitRow>);
pub static WAITS: EventTable = EventTable {
    table: &WAITS_TABLE,
    time_column: "ended",
    bytes: "190 + length(query_text)",
    half_shares: 1,
};

static BLOCKERS_TABLE: Table =
    Table::new("blockers", &["began", "tmid", "ssid", "place"], columns_of::<BlockerRow>);
pub static BLOCKERS: EventTable = EventTable {
    table: &BLOCKERS_TABLE,
    time_column: "ended",
    bytes: "210 + length(query_text)",
    half_shares: 1,
};

columns! {
    pub struct WaitRow {
        began: Timestamp,
        ended: Timestamp,
        key: QueryKey,
        length_ns: u64,
        is_over: bool,
        accuracy: String,
        lock_type: String,
        lock_mode: String,
        relation: String,
        is_relation_guessed: bool,
        segindex: Option<i32>,
        holder_count: u32,
        owner: OwnerCells,
        sql: SqlCells,
        importance: u32,
    }
}

columns! {
    /// One of a wait's holders or root blockers. The first five columns and the last two are the wait's.
    pub struct BlockerRow {
        began: Timestamp,
        ended: Timestamp,
        tmid: i32,
        ssid: i32,
        accuracy: String,
        place: usize,
        held_until: Option<Timestamp>,
        root_since: Option<Timestamp>,
        root_until: Option<Timestamp>,
        blocker_ssid: i32,
        pid: i32,
        user_name: String,
        application: String,
        state: String,
        lock_mode: String,
        is_ahead_in_queue: bool,
        xact_start: Option<Timestamp>,
        prepared_xid: Option<u32>,
        gid: String,
        prepared: Option<Timestamp>,
        statement_ssid: Option<i32>,
        statement_ccnt: i32,
        sql: SqlCells,
        is_statement_guessed: bool,
        is_over: bool,
        importance: u32,
    }
}

const fn precision_name(precision: Precision) -> &'static str {
    match precision {
        Precision::Exact => "exact",
        Precision::Estimated => "estimated",
        Precision::AtLeast => "at least",
    }
}

pub fn parse_precision(name: &str) -> Precision {
    let all = [Precision::Exact, Precision::Estimated];
    all.into_iter().find(|precision| precision_name(*precision) == name).unwrap_or(Precision::AtLeast)
}

/// The row of a wait, and those of its blockers.
pub fn wait_events(wait: &RecordedWait) -> impl Iterator<Item = Event> {
    let length_ns = wait.ended.nanos_since(wait.began);
    let importance = Importance::of(length_ns).0.into();
    let row = WaitRow {
        began: wait.began,
        ended: wait.ended,
        key: wait.key,
        length_ns,
        is_over: wait.is_over,
        accuracy: precision_name(wait.precision).into(),
        lock_type: wait.lock_type.clone(),
        lock_mode: wait.mode.clone(),
        relation: wait.relation.clone(),
        is_relation_guessed: wait.is_relation_guessed,
        segindex: wait.segment,
        holder_count: wait.holder_count,
        owner: OwnerCells::of(&wait.owner),
        sql: SqlCells::of(&wait.sql),
        importance,
    };
    let blockers = wait.blockers.iter().enumerate();
    let blockers =
        blockers.map(move |(place, span)| Event::new(&BLOCKERS, blocker_row(wait, place, span, importance)));
    blockers.chain([Event::new(&WAITS, row)])
}

fn blocker_row(wait: &RecordedWait, place: usize, span: &BlockerSpan, importance: u32) -> BlockerRow {
    let blocker = &*span.blocker;
    let prepared = blocker.prepared.as_ref();
    let statement = blocker.statement.as_ref();
    BlockerRow {
        began: wait.began,
        ended: wait.ended,
        tmid: wait.key.session.epoch,
        ssid: wait.key.session.id,
        accuracy: precision_name(wait.precision).into(),
        place,
        held_until: span.held_until,
        root_since: span.root_during.as_ref().map(|during| during.start),
        root_until: span.root_during.as_ref().map(|during| during.end),
        blocker_ssid: blocker.session,
        pid: blocker.pid,
        user_name: blocker.user.clone(),
        application: blocker.application.clone(),
        state: blocker.state.clone(),
        lock_mode: blocker.mode.clone(),
        is_ahead_in_queue: blocker.is_ahead_in_queue,
        xact_start: blocker.transaction_start,
        prepared_xid: prepared.map(|prepared| prepared.xid),
        gid: prepared.map(|prepared| prepared.gid.clone()).unwrap_or_default(),
        prepared: prepared.and_then(|prepared| prepared.prepared_at),
        statement_ssid: statement.map(|statement| statement.key.session.id),
        statement_ccnt: statement.map_or(0, |statement| statement.key.ccnt),
        sql: SqlCells::of(&statement.map(|statement| statement.sql.clone()).unwrap_or_default()),
        is_statement_guessed: statement.is_some_and(|statement| statement.is_guess),
        is_over: wait.is_over,
        importance,
    }
}

impl WaitRow {
    /// The wait without its blockers.
    pub fn into_wait(self) -> RecordedWait {
        RecordedWait {
            key: self.key,
            owner: self.owner.into_owner(),
            sql: self.sql.into_sql(),
            began: self.began,
            ended: self.ended,
            is_over: self.is_over,
            precision: parse_precision(&self.accuracy),
            earliest_start: self.began,
            lock_type: self.lock_type,
            mode: self.lock_mode,
            relation: self.relation,
            is_relation_guessed: self.is_relation_guessed,
            segment: self.segindex,
            holder_count: self.holder_count,
            blockers: Vec::new(),
        }
    }
}

impl BlockerRow {
    pub fn into_span(self) -> BlockerSpan {
        let statement = self.statement_ssid.map(|id| LockingStatement {
            key: SessionKey { id, epoch: self.tmid }.query(self.statement_ccnt),
            sql: self.sql.into_sql(),
            is_guess: self.is_statement_guessed,
        });
        let blocker = Blocker {
            session: self.blocker_ssid,
            pid: self.pid,
            user: self.user_name,
            application: self.application,
            state: self.state,
            mode: self.lock_mode,
            is_ahead_in_queue: self.is_ahead_in_queue,
            transaction_start: self.xact_start,
            prepared: self.prepared_xid.map(|xid| PreparedTransaction {
                gid: self.gid,
                xid,
                prepared_at: self.prepared,
            }),
            statement,
        };
        BlockerSpan {
            blocker: Arc::new(blocker),
            held_until: self.held_until,
            root_during: self.root_since.zip(self.root_until).map(|(since, until)| since..until),
        }
    }
}
