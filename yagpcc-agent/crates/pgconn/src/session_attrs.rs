//! libpq's `target_session_attrs`, which says what kind of server to choose among several.

use tokio_postgres::{Client, SimpleQueryMessage};

use crate::{dsn::Dsn, error::DialError};

const IS_STANDBY: &str = "select pg_catalog.pg_is_in_recovery()";
const IS_READ_ONLY: &str = "select pg_catalog.current_setting('transaction_read_only')::pg_catalog.bool";

/// A kind of session that `target_session_attrs` can ask for.
#[derive(Clone, Copy)]
pub enum SessionKind {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
}

/// What to look for in each pass over the hosts.
pub fn passes(dsn: &Dsn) -> &'static [SessionKind] {
    match dsn.get("target_session_attrs") {
        Some("read-write") => &[SessionKind::ReadWrite],
        Some("read-only") => &[SessionKind::ReadOnly],
        Some("primary") => &[SessionKind::Primary],
        Some("standby") => &[SessionKind::Standby],
        Some("prefer-standby") => &[SessionKind::Standby, SessionKind::Any],
        _ => &[SessionKind::Any],
    }
}

/// Runs a query that returns one boolean.
async fn is_true(client: &Client, question: &str) -> Result<bool, DialError> {
    let replies = client.simple_query(question).await?;
    Ok(replies.iter().any(
        |reply| matches!(reply, SimpleQueryMessage::Row(row) if matches!(row.try_get(0), Ok(Some("t")))),
    ))
}

impl SessionKind {
    /// Fails if the session is of another kind.
    pub async fn check(self, client: &Client) -> Result<(), DialError> {
        let found = match self {
            Self::ReadWrite if is_true(client, IS_READ_ONLY).await? => "read-only",
            Self::ReadOnly if !is_true(client, IS_READ_ONLY).await? => "writable",
            Self::Primary if is_true(client, IS_STANDBY).await? => "a standby",
            Self::Standby if !is_true(client, IS_STANDBY).await? => "a primary",
            _ => return Ok(()),
        };
        Err(DialError::Unmet(format!("it is {found}, which target_session_attrs rules out")))
    }
}
