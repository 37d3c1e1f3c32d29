//! The SQL that differs between products and versions, with the variants of each text side by side.
//!
//! What a new connection runs is chosen by the server's `Product`. The queries on views are chosen by
//! the columns that a view has, which differ between products more than version numbers tell.

mod locks;
mod set_up;
mod views;

pub use locks::{PREPARED_TRANSACTIONS, contested_locks_query};
pub use set_up::{epoch_query, login_options, quiet_settings, set_up};
pub use views::{PollRole, activity_query, roles_query};
