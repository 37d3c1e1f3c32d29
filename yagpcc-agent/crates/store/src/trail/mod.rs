//! What each session has done lately, in order: its transaction, a function's steps, its cursors and its last statements.
//!
//! Every session has a [`SessionTrail`] of a bounded size, which each finished statement passes through. What is worth
//! listing later is copied to the one [`RecentLog`], which publishes it.

mod allowance;
mod cursors;
mod log;
mod prepared;
mod session;
mod steps;
mod transaction;

pub use log::{RecentLog, mark_missing_hosts};
pub use session::{FinishedContext, LateWork, SessionTrail};
pub use transaction::TransactionStatements;
