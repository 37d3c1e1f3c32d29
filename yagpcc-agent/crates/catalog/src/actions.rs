//! Cancels statements, terminates sessions, and moves statements between resource groups.
//!
//! One statement both finds the target and signals it, and finds it by start times as well as by
//! pid. So a reused pid, or a session that has gone on to its next statement, is left alone.

use std::time::SystemTime;

use tokio_postgres::{error::SqlState, types::ToSql};
use yagpcc_model::{ExpectedActivity, Timestamp};

use crate::persistent::{PersistentConnection, QueryError};

/// Finds the function that moves a statement, if resource groups are on. Its schema differs between
/// versions, and only these two schemas can be trusted not to hold a user's function.
const MOVE_FUNCTION: &str = "select nspname || '.' || proname from pg_proc join pg_namespace n on n.oid = pronamespace \
               where proname = 'pg_resgroup_move_query' and nspname in ('pg_catalog', 'gp_toolkit') \
               and exists (select 1 from pg_settings where name = 'gp_resource_manager' and setting like 'group%')";

/// The conditions under which a rule may touch a backend: it has a client, and takes no part in replication. To cancel a
/// wait for a synchronous standby would report a commit that the standby lacks.
const IS_ORDINARY_CLIENT: &str = "and backend_type = 'client backend' and wait_event is distinct from 'SyncRep' \
     and not exists (select 1 from pg_replication_slots where active_pid = $1)";
/// The same for Greenplum 6, which has no wait events and no types of backend.
const IS_ORDINARY_CLIENT_WITHOUT_EVENTS: &str = "and client_port is not null and waiting_reason is distinct from 'replication' \
     and pid not in (select pid from pg_stat_get_wal_senders())";

/// A backend, given by its start as well as by its pid, since pids are reused.
#[derive(Clone, Copy, Debug)]
pub struct BackendId {
    pub pid: i32,
    pub started: Option<Timestamp>,
    /// For a rule's action, what the rule has judged. A person may signal any backend, whatever it is doing.
    pub expected: Option<ExpectedActivity>,
}

/// What to do to a backend. A statement is given by its `query_start`.
#[derive(Clone, Debug)]
pub enum Action {
    Cancel(Timestamp),
    Terminate,
    /// Moves the statement to the resource group of this name.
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

/// Returns the qualified name of the function that moves a statement to another resource group.
pub async fn find_move_function(server: &PersistentConnection) -> Result<String, ActionError> {
    let rows =
        server.run(|connection| async move { connection.client.query(MOVE_FUNCTION, &[]).await }).await?;
    rows.first().and_then(|row| row.try_get(0).ok()).ok_or(ActionError::NoResourceGroups)
}

/// Makes the statement that evaluates `call` for the backend with pid `$1` and start `$2`. Unless they are null, that
/// backend must be in the statement that began at `$3`, in the transaction that began at `$4`, and idle since `$5`.
fn action_statement(call: &str, further_conditions: &str) -> String {
    format!(
        "select {call} from pg_stat_activity where pid = $1 and backend_start = $2 \
         and ($3::timestamptz is null or (query_start = $3 and state = 'active')) \
         and ($4::timestamptz is null or xact_start = $4) \
         and ($5::timestamptz is null or (state_change = $5 and state like 'idle%')) {further_conditions}"
    )
}

/// Performs an action. Returns false if its target was gone, and nothing was touched.
pub async fn perform(
    server: &PersistentConnection,
    backend: &BackendId,
    action: &Action,
) -> Result<bool, ActionError> {
    let backend_start = backend.started.map(SystemTime::from);
    let expected = backend.expected.unwrap_or_default();
    let query_start = match action {
        Action::Cancel(start) | Action::Move(start, _) => expected.query_start.or(Some(*start)),
        Action::Terminate => expected.query_start,
    };
    let [query_start, transaction_start, idle_since] =
        [query_start, expected.transaction_start, expected.idle_since].map(|time| time.map(SystemTime::from));
    let mut parameters: Vec<&(dyn ToSql + Sync)> =
        vec![&backend.pid, &backend_start, &query_start, &transaction_start, &idle_since];
    let further_conditions = match backend.expected {
        None => String::new(),
        Some(_) if !server.connector.postmaster.product.has_wait_events => {
            IS_ORDINARY_CLIENT_WITHOUT_EVENTS.into()
        }
        Some(expected) if expected.is_working => {
            format!("{IS_ORDINARY_CLIENT} and wait_event is distinct from 'ClientRead'")
        }
        Some(_) => IS_ORDINARY_CLIENT.into(),
    };
    let call = match action {
        Action::Cancel(_) => "pg_cancel_backend(pid)".into(),
        Action::Terminate => "pg_terminate_backend(pid)".into(),
        Action::Move(_, group) => {
            parameters.push(group);
            format!("{}(pid, $6)", find_move_function(server).await?)
        }
    };
    let statement = &action_statement(&call, &further_conditions);
    let parameters = &parameters;
    let outcome = server.run(|connection| async move {
        let row = connection.client.query_opt(statement, parameters).await?;
        let is_signalled = row.is_some_and(|row| row.try_get(0).unwrap_or(false));
        Ok((is_signalled, connection.sees_everyone))
    });
    let (is_signalled, sees_everyone) = outcome.await?;
    if !is_signalled && !sees_everyone {
        return Err(ActionError::Denied("it may not see its target, and so cannot check it".into()));
    }
    Ok(is_signalled)
}
