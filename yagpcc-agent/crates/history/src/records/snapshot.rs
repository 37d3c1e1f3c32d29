//! Turns a session into a row of `sessions`, and back.

use std::{borrow::Cow, sync::Arc};

use yagpcc_model::{Metrics, Owner, QueryKey, SessionDetails, Timestamp, sql::SqlText};

use super::texts::{TextSet, read_sql};
use crate::{
    tables::{RowTexts, SessionRow},
    tier::Tier,
};

/// A session at one time.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub taken: Timestamp,
    /// The session's key, with the command count of its running or last statement, or 0.
    pub key: QueryKey,
    pub pid: i32,
    pub owner: Arc<Owner>,
    pub application: String,
    pub client_address: String,
    pub started: Option<Timestamp>,
    pub state: String,
    pub waiting_reason: String,
    pub wait_event: String,
    /// The id of the session whose lock it waits for.
    pub blocked_by: Option<i32>,
    pub sql: SqlText,
    /// What the session has used since it began.
    pub total: Metrics,
}

impl Snapshot {
    pub(crate) fn of(session: SessionDetails, taken: Timestamp) -> Self {
        let shown = session.shown.as_deref();
        Self {
            taken,
            key: session.key.query(shown.map_or(0, |shown| shown.key.ccnt)),
            wait_event: session.current_activity().map(|row| row.wait_event.clone()).unwrap_or_default(),
            sql: shown.map(|shown| shown.sql.clone()).or(session.earlier_sql).unwrap_or_default(),
            pid: session.pid,
            owner: session.owner,
            application: session.application,
            client_address: session.client_address,
            started: session.started,
            state: session.state,
            waiting_reason: session.waiting_reason,
            blocked_by: session.lock.map(|lock| lock.blocker),
            total: session.total,
        }
    }

    /// Makes its row, and adds the texts that the row refers to.
    pub(crate) fn to_row<'a>(&'a self, texts: &mut TextSet<'a>) -> SessionRow<'a> {
        let sql_ids = texts.add_sql(&self.sql, Tier::Brief);
        SessionRow {
            taken: self.taken,
            key: self.key,
            pid: self.pid,
            user_name: Cow::from(&self.owner.user),
            database_name: Cow::from(&self.owner.database),
            application: Cow::from(&self.application),
            client_address: Cow::from(&self.client_address),
            started: self.started,
            state: Cow::from(&self.state),
            waiting_reason: Cow::from(&self.waiting_reason),
            wait_event: Cow::from(&self.wait_event),
            blocked_by: self.blocked_by,
            query_id: sql_ids.query_id,
            text_id: sql_ids.text_id,
            metrics: Cow::Borrowed(&self.total),
        }
    }

    pub(crate) fn from_row(row: SessionRow, texts: RowTexts, max_characters: usize) -> Self {
        let owner =
            Owner { user: row.user_name.into(), database: row.database_name.into(), ..Owner::default() };
        Self {
            taken: row.taken,
            key: row.key,
            pid: row.pid,
            owner: Arc::new(owner),
            application: row.application.into(),
            client_address: row.client_address.into(),
            started: row.started,
            state: row.state.into(),
            waiting_reason: row.waiting_reason.into(),
            wait_event: row.wait_event.into(),
            blocked_by: row.blocked_by,
            sql: read_sql(texts.text, texts.query, row.query_id, max_characters),
            total: row.metrics.into_owned(),
        }
    }
}
