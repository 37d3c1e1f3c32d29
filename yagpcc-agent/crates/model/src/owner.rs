//! Whom a statement is charged to.

use std::{hash::Hash, sync::Arc};

/// What stands for the values of a label that there was no room to tell apart.
pub const OTHER_LABEL: &str = "(other)";

/// What stands for a label whose value could not be seen.
pub const UNKNOWN_LABEL: &str = "(unknown)";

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

    /// This owner with only its user and its database, which no session can change.
    #[must_use]
    pub fn account(&self) -> Self {
        Self { user: self.user.clone(), database: self.database.clone(), ..Self::default() }
    }

    /// What a session cannot choose at will, and so has few values: the user, the database and the resource group.
    pub fn fixed_labels(&self) -> impl Hash {
        (&self.user, &self.database, &self.resource_group)
    }

    /// The owner of work that is this one's or the other's. Each label in which they differ is unknown.
    #[must_use]
    pub fn either(self: &Arc<Self>, other: &Arc<Self>) -> Arc<Self> {
        if self == other {
            return Arc::clone(self);
        }
        let common = |label: fn(&Self) -> &String| {
            if label(self) == label(other) { label(self).clone() } else { UNKNOWN_LABEL.into() }
        };
        Arc::new(Self {
            resource_group: common(|owner| &owner.resource_group),
            resource_queue: common(|owner| &owner.resource_queue),
            role: common(|owner| &owner.role),
            application: common(|owner| &owner.application),
            client_address: common(|owner| &owner.client_address),
            ..other.account()
        })
    }
}
