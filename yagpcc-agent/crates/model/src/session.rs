//! Sessions, and what the catalog says of their activity and their locks.

use std::sync::Arc;

use crate::{
    Owner, RoleDirectory, Timestamp,
    sql::{Encoding, SqlText},
};

/// What is fixed when a session begins.
#[derive(Clone, Debug, Default)]
pub struct Login {
    pub pid: i32,
    /// The pid of the server's postmaster on the host. The epoch cannot name a server: two can start in one second.
    pub postmaster: i32,
    pub owner: Arc<Owner>,
    pub application: String,
    pub client_address: String,
    /// The client's port, or -1 on a Unix socket, as in `pg_stat_activity`.
    pub client_port: i32,
    pub started: Option<Timestamp>,
    /// The `backend_type` of `pg_stat_activity`.
    pub backend_type: String,
    /// The text of what the session ran last before it was watched.
    pub earlier_statement: Option<SqlText>,
}

impl Login {
    pub const CLIENT: &str = "client backend";

    /// The `application_name` of the agent's connections, unless a DSN gives one.
    pub const AGENT_APPLICATION: &str = "yagpcc";

    /// The first statement on each of the agent's connections, which tells it the backend's pid and start.
    ///
    /// The store can hear of it before it knows that the backend is the agent's, and so leaves it out by its
    /// text. Its names are qualified, so that the same text cannot run a user's functions. It is shorter than
    /// the lowest value of `track_activity_query_size`, so it is never cut.
    pub const IDENTIFYING_STATEMENT: &str =
        "select pid, backend_start from pg_catalog.pg_stat_get_activity(pg_catalog.pg_backend_pid())";
}

/// A row of `pg_stat_activity`.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub session: i32,
    pub login: Login,
    pub client_hostname: String,
    pub transaction_start: Option<Timestamp>,
    pub query_start: Option<Timestamp>,
    pub state_change: Option<Timestamp>,
    pub state: String,
    pub wait_event_type: String,
    pub wait_event: String,
    /// "lock", "replication", "resgroup", "resqueue" or empty. Greenplum 6 says "lock" for a resource queue too.
    pub waiting_reason: String,
    pub xid: String,
    pub xmin: String,
    pub resource_group_id: i64,
    pub resource_group_queued: String,
    /// With resource groups on, the owner with the group that the session is in, or else would be put in.
    pub charged_to: Option<Arc<Owner>>,
    /// For a parallel worker, the pid of the backend that it works for.
    pub leader: Option<i32>,
    pub server_query_id: i64,
    pub database_oid: i64,
    pub user_oid: i64,
    /// The statement's text. It is fetched only for sessions that no probe watches.
    pub query: Option<Vec<u8>>,
    /// The statement's text if the state is `active`, whether or not a probe watches the session.
    pub active_text: Option<Vec<u8>>,
    pub encoding: Encoding,
    /// Whether this is one of the agent's own connections.
    pub own: bool,
}

impl Activity {
    /// Whether `pg_locks` has a row for its wait, as it has for a place in a resource queue.
    pub fn waits_for_lock(&self) -> bool {
        matches!(&*self.waiting_reason, "lock" | "resqueue")
    }
}

/// One server's `pg_stat_activity` at one time.
#[derive(Clone, Debug)]
pub struct ActivitySnapshot {
    pub postmaster: i32,
    pub epoch: i32,
    /// When the query was sent.
    pub taken: Timestamp,
    /// `track_activity_query_size`.
    pub text_limit: usize,
    pub rows: Vec<Arc<Activity>>,
    /// The server's roles. Snapshots share one directory for as long as nothing in it changes.
    pub roles: Arc<RoleDirectory>,
}
