//! Whom a statement is charged to.

/// What stands for the values of a label that there was no room to tell apart.
pub const OTHER_LABEL: &str = "(other)";

/// Whom a statement is charged to, as its session stood when the statement began.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Owner {
    /// The `usename` of `pg_stat_activity`.
    pub user: String,
    pub database: String,
    pub resource_group: String,
    pub resource_queue: String,
    /// The role that `SET ROLE` or `SET SESSION AUTHORIZATION` has put in effect. It is empty if that is `user`.
    pub role: String,
    pub application: String,
    /// It is empty for a client on a Unix socket.
    pub client_address: String,
}

impl Owner {
    pub fn role_in_effect(&self) -> &str {
        if self.role.is_empty() { &self.user } else { &self.role }
    }
}
