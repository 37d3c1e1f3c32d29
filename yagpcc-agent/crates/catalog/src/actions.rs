//! Cancelling, terminating and moving.
//!
//! One statement both finds the target and signals it, and finds it by start times as well as by
//! pid. So a reused pid, or a session that has gone on to its next statement, is left alone.

use std::time::SystemTime;

use tokio_postgres::{error::SqlState, types::ToSql};
use yagpcc_model::Timestamp;

use crate::link::{Link, QueryError};

#[derive(Clone, Copy, Debug)]
pub struct Backend {
    pub pid: i32,
    pub started: Option<Timestamp>,
}

/// A statement is given by its `query_start`.
#[derive(Clone, Debug)]
pub enum Action {
    Cancel(Timestamp),
    Terminate,
    Move(Timestamp, String),
}

#[derive(Debug, thiserror::Error)]
pub enum ActionError {
    #[error("the agent has no connection to the database: {0}")]
    Unavailable(String),
    #[error(
        "the database refused the agent's role: {0}; it needs pg_monitor and pg_signal_backend, and to be a superuser on Greenplum or to signal one"
    )]
    Denied(String),
    #[error("this server has no resource groups; only Greenplum and its relatives do")]
    NoResourceGroups,
    #[error("the database refused: {0}")]
    Refused(String),
}

impl From<QueryError> for ActionError {
    fn from(error: QueryError) -> Self {
        let text = error.to_string();
        match error {
            QueryError::Failed(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                Self::Denied(text)
            }
            QueryError::Failed(error) if error.as_db_error().is_some() => Self::Refused(text),
            _ => Self::Unavailable(text),
        }
    }
}

/// Its schema differs between versions. Only those two can be trusted not to be a user's.
pub async fn move_function(link: &Link) -> Result<String, ActionError> {
    let sql = "select nspname || '.' || proname from pg_proc join pg_namespace n on n.oid = pronamespace \
               where proname = 'pg_resgroup_move_query' and nspname in ('pg_catalog', 'gp_toolkit') \
               and exists (select 1 from pg_settings where name = 'gp_resource_manager' and setting like 'group%')";
    let rows = link.run(|connection| async move { connection.client.query(sql, &[]).await }).await?;
    rows.first().and_then(|row| row.try_get(0).ok()).ok_or(ActionError::NoResourceGroups)
}

pub async fn perform(link: &Link, backend: &Backend, action: &Action) -> Result<bool, ActionError> {
    let (call, query_start, group) = match action {
        Action::Cancel(start) => ("pg_cancel_backend(pid)".to_owned(), Some(*start), None),
        Action::Terminate => ("pg_terminate_backend(pid)".to_owned(), None, None),
        Action::Move(start, group) => {
            (format!("{}(pid, $4)", move_function(link).await?), Some(*start), Some(group))
        }
    };
    let sql = format!(
        "select {call} from pg_stat_activity where pid = $1 and backend_start = $2 \
         and ($3::timestamptz is null or (query_start = $3 and state = 'active'))"
    );
    let [started, query_start] = [backend.started, query_start].map(|time| time.map(SystemTime::from));
    let mut parameters: Vec<&(dyn ToSql + Sync)> = vec![&backend.pid, &started, &query_start];
    parameters.extend(group.map(|group| group as &(dyn ToSql + Sync)));
    let (sql, parameters) = (&sql, &parameters);
    let signalled = link.run(|connection| async move {
        let row = connection.client.query_opt(sql, parameters).await?;
        Ok((row.is_some_and(|row| row.try_get(0).unwrap_or(false)), connection.sees_everyone))
    });
    match signalled.await? {
        (false, false) => {
            Err(ActionError::Denied("it may not see its target, and so cannot check it".into()))
        }
        (signalled, _) => Ok(signalled),
    }
}
