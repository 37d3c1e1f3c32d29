//! Joins the agents of many hosts into one cluster.
//!
//! The agent on a segment's host dials the master, registers with it, and reports its executors' work.
//! docs/cluster.md describes the protocol.
//!
//! | Module | Job |
//! |---|---|
//! | `master` | Accepts agents, detects their failures, puts their reports in the store, and asks them about processes |
//! | `segment` | Finds the master, and buffers work until the master has acknowledged it |
//! | `statestore` | The versioned maps that the master sends to every agent, and the membership read from them |
//! | `profiles` | Runs a profile on many hosts |
//! | `protocol`, `wire`, `settings`, `status` | What both ends share |
//! | `store_access` | Every use of the store's lock |

mod master;
mod node;
mod profiles;
mod protocol;
mod segment;
mod settings;
mod statestore;
mod status;
mod store_access;
#[cfg(test)]
mod tests;
mod wire;

pub use master::{Master, MasterService, ProcessDetail};
pub use node::ClusterNode;
pub use profiles::{CaptureWorker, Job, ProfileTarget};
pub use protocol::{MAX_MESSAGE_BYTES, MemberIdentity, check_name};
pub use segment::{Link, LinkedHost, MasterAddress, Outbox, SegmentHost, Shutdown, into_outbox};
pub use settings::{Overrides, SettingsError, Tuner, Tuning, percentage};
pub use status::is_reporting;
