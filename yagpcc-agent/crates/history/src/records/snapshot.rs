//! Rows of `sessions`.

use std::sync::Arc;

use yagpcc_model::{Metrics, Owner, QueryKey, Timestamp, sql::SqlText};
use yagpcc_store::Session;

use super::{Texts, figures, read_sql, sql_text, start};
use crate::{
    tier::Tier,
    value::{Row, Value},
};

/// A session at one time.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub taken: Timestamp,
    /// With the count of its running or last statement, or 0.
    pub key: QueryKey,
    pub pid: i32,
    pub owner: Arc<Owner>,
    pub application: String,
    pub client_address: String,
    pub started: Option<Timestamp>,
    pub state: String,
    pub waiting_reason: String,
    pub wait_event: String,
    pub blocked_by: Option<i32>,
    pub sql: SqlText,
    pub total: Metrics,
}

impl Snapshot {
    pub(crate) fn of(session: &Session, taken: Timestamp) -> Self {
        let state = session.state();
        Self {
            taken,
            key: session.key.query(session.shown(false).map_or(0, |shown| shown.key.ccnt)),
            pid: session.login.pid,
            owner: Arc::clone(&session.login.owner),
            application: session.application().into(),
            client_address: session.client_address().into(),
            started: session.login.started,
            state: state.name.into(),
            waiting_reason: state.reason.into(),
            wait_event: state.waits.map(|row| row.wait_event.clone()).unwrap_or_default(),
            blocked_by: state.lock.map(|lock| lock.blocker),
            sql: session.shown_sql(false).cloned().unwrap_or_default(),
            total: session.total.clone(),
        }
    }

    pub(crate) fn row<'a>(&'a self, texts: &mut Texts<'a>) -> Vec<Value<'a>> {
        texts.row_tier = Tier::Brief;
        let mut row = start(self.taken, self.key);
        row.push(self.pid.into());
        row.extend(
            [&self.owner.user, &self.owner.database, &self.application, &self.client_address]
                .map(|it| it.as_str().into()),
        );
        row.push(self.started.into());
        row.extend([&self.state, &self.waiting_reason, &self.wait_event].map(|it| it.as_str().into()));
        row.push(self.blocked_by.into());
        row.extend(texts.add_sql(&self.sql, false).into_iter().chain(figures(&self.total)));
        row
    }

    /// The row starts with its text and its template.
    pub(crate) fn read(mut row: Row, text_limit: usize) -> Self {
        let texts = read_sql(&mut row, text_limit);
        Self {
            taken: row.time(),
            key: row.key(),
            pid: row.number(),
            owner: Arc::new(Owner { user: row.text(), database: row.text(), ..Owner::default() }),
            application: row.text(),
            client_address: row.text(),
            started: row.optional_time(),
            state: row.text(),
            waiting_reason: row.text(),
            wait_event: row.text(),
            blocked_by: row.optional(),
            sql: sql_text(texts, (row.id(), row.id()).0, false),
            total: row.metrics(),
        }
    }
}
