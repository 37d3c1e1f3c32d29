//! Reads and does what only SQL can: sessions, locks, databases, Greenplum's topology, and actions on backends.
//!
//! The [`Catalog`] keeps three connections to each server, opened ahead of need: for sessions, for locks
//! and for actions. A poll that hangs then delays no cancel, and a cancel needs no free slot on a full
//! server. The SQL that differs between products and versions is in `sql`.

mod actions;
mod activity;
mod callbacks;
mod connect;
mod connection;
mod databases;
mod locks;
mod logging;
mod metered;
mod persistent;
mod roles;
mod servers;
mod shutdown;
mod sql;
mod topology;

pub use actions::{Action, ActionError, BackendId};
pub use callbacks::Forward;
pub use connect::{ConnectError, Connector};
pub use connection::{Connection, Purpose};
pub use databases::{Database, DatabaseExtensions, InstalledExtension, ServerDatabases};
pub use logging::LoggedPolls;
pub use servers::Catalog;
