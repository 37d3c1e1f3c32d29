//! Why a DSN cannot be used, and why a connection failed.

use std::{error::Error, io};

use tokio_postgres::error::SqlState;

use crate::keys;

/// Why a DSN cannot be used. No message repeats any of the DSN, since a misplaced password could be anywhere in it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DsnError {
    #[error("the DSN is neither postgres://user@host:port/database nor key=value pairs")]
    Syntax,
    #[error("the DSN's setting number {0} is unknown; the keys are those of libpq")]
    UnknownKey(usize),
    #[error("the DSN's {name} is not valid: it must be {1}", name = keys::describe(.0))]
    Value(&'static str, String),
    #[error("the DSN's {name} is not supported: {1}", name = keys::describe(.0))]
    Unsupported(&'static str, &'static str),
    #[error("the DSN's service (PGSERVICE) cannot be used: {0}")]
    Service(String),
    #[error(
        "{0} is set, and a connection as the server's owner cannot meet it; unset it, or pass --dsn with a role that can"
    )]
    NeedsDsn(&'static str),
}

/// Why a connection could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("{}", describe(.0))]
    Postgres(#[from] tokio_postgres::Error),
    #[error("error connecting to server: {0}")]
    Io(#[from] io::Error),
    /// The TLS settings, or the files that they name, cannot be used.
    #[error("{0}")]
    Tls(String),
    /// The server is not what `require_auth`, `requirepeer` or `target_session_attrs` asks for.
    #[error("{0}")]
    Unmet(String),
    /// Nothing has been sent.
    #[error(
        "what listens there belongs to uid {0}, and the server does not; if it is a pooler or a forwarder of yours, pass --server-user for both uids"
    )]
    /// The other end belongs to this user, who is not trusted. Nothing has been sent to it.
    Untrusted(u32),
}

/// An error with its causes, in one line.
pub fn describe(error: &tokio_postgres::Error) -> String {
    if let Some(from_server) = error.as_db_error() {
        return from_server.message().to_owned();
    }
    let causes = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Whether the server is starting, stopping or full.
pub fn is_busy(error: &tokio_postgres::Error) -> bool {
    let busy = [SqlState::CANNOT_CONNECT_NOW, SqlState::TOO_MANY_CONNECTIONS, SqlState::ADMIN_SHUTDOWN];
    error.code().is_some_and(|code| busy.contains(code))
}
