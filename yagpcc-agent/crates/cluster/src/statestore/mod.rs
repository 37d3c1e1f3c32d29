//! Shared state that the master sends to every agent, after the design of Apache Impala's statestore.
//!
//! The master's [`Statestore`] holds versioned maps, called topics, and knows what each subscriber has
//! of them. A subscriber keeps a [`Replica`] of each topic. Both ends work out the [`Membership`] from
//! the topic of that name. Nothing here takes a lock or reads a clock.

mod blacklist;
mod membership;
mod subscribers;
mod topic;

pub use blacklist::Standing;
pub use membership::{Membership, MembershipSnapshot};
pub use subscribers::{SUSPECT_AFTER, Statestore};
pub use topic::Replica;
