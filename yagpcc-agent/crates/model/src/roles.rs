//! The names behind the OIDs that a backend's memory has for its role and its resource group or queue.

use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;

/// How a server shares its resources among sessions. PostgreSQL has no such manager.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ResourceManager {
    #[default]
    None,
    Queues,
    Groups,
}

/// A row of `pg_roles`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Role {
    pub name: Vec<u8>,
    pub is_superuser: bool,
    /// The OID of its resource group or queue, whichever the server has.
    pub resource: u32,
}

/// A server's roles, and its resource groups or queues. Names are bytes, since all databases share them and each
/// reads them in its own encoding.
#[derive(Debug, Default)]
pub struct RoleDirectory {
    pub manager: ResourceManager,
    /// The roles by their OIDs.
    pub roles: HashMap<u32, Role>,
    /// The names of the resource groups or queues by their OIDs.
    pub resources: HashMap<u32, Vec<u8>>,
    /// A reader has met something that it lacks. The catalog then reads it anew with its next poll.
    is_outdated: AtomicBool,
}

impl RoleDirectory {
    /// A directory that has no names yet.
    pub fn new(manager: ResourceManager) -> Self {
        Self { manager, ..Self::default() }
    }

    pub fn mark_outdated(&self) {
        self.is_outdated.store(true, Ordering::Relaxed);
    }

    /// Whether it has been marked as outdated since the last call.
    pub fn take_outdated(&self) -> bool {
        self.is_outdated.swap(false, Ordering::Relaxed)
    }

    pub fn has_same_names(&self, other: &Self) -> bool {
        self.manager == other.manager && self.roles == other.roles && self.resources == other.resources
    }
}
