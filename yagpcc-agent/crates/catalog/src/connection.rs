//! An open connection to a server, and what it is for.

use std::{error::Error, sync::Arc};

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio_postgres::{
    Client,
    types::{FromSql, Type},
};

/// What a connection is for, which decides how it logs in.
#[derive(Clone, Copy, Debug, Default)]
pub struct Purpose<'a> {
    /// The database to connect to. With none it is the DSN's, or `postgres`.
    pub(crate) database: Option<&'a str>,
    /// Whether to use Greenplum's utility mode, in which `pg_locks` asks no segment.
    pub(crate) coordinator_only: bool,
    /// Whether the server logs the statements as it is set to. Otherwise the agent turns that off, if it may.
    pub(crate) is_logged: bool,
}

impl Purpose<'static> {
    /// For actions. A cancel belongs in the server's log, as anyone else's does.
    pub(crate) const ACTIONS: Self = Self { database: None, coordinator_only: false, is_logged: true };

    /// For polls that must not wait for any segment.
    pub(crate) const COORDINATOR_POLLS: Self =
        Self { database: None, coordinator_only: true, is_logged: false };
}

/// A connection that is known to lead to the right server, and has been set up.
pub struct Connection {
    pub client: Client,
    /// The epoch in the keys of the server's sessions.
    pub(crate) epoch: i32,
    /// The server's `track_activity_query_size`.
    pub(crate) text_limit: usize,
    /// Whether the role may see what other users' sessions do.
    pub sees_everyone: bool,
    pub is_superuser: bool,
    /// The pid of the backend, which is in `own_pids` for as long as the connection lasts.
    pub(crate) pid: i32,
    pub(crate) own_pids: Arc<Mutex<HashSet<i32>>>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.own_pids.lock().remove(&self.pid);
    }
}

/// A text column as the server holds it, in the encoding of the database that it came from.
pub struct RawText<'a>(pub &'a [u8]);

impl<'a> FromSql<'a> for RawText<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Box<dyn Error + Sync + Send>> {
        Ok(Self(raw))
    }

    fn accepts(kind: &Type) -> bool {
        <&str as FromSql>::accepts(kind)
    }
}
