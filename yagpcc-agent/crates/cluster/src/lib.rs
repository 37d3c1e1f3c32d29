//! Many hosts: agents on segments' hosts dial the master, join it, and report their executors' work.
//!
//! docs/cluster.md has the protocol. The parts that hold state take no locks and read no clock that
//! a test cannot set; [`Master`] and [`Link`] put them on the network.

mod blacklist;
mod clock;
mod inbox;
mod link;
mod master;
mod membership;
mod outbox;
mod overview;
mod problems;
mod profiles;
mod records;
mod segment;
mod service;
mod settings;
mod shutdown;
mod statestore;
#[cfg(test)]
mod tests;
mod topic;
mod tuner;
mod wire;

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

pub use link::{Link, Local, MasterAddress};
pub use master::Master;
pub use outbox::Outbox;
pub use profiles::{CaptureWorker, Job, Target};
pub use records::{Record, RecordKey, Records, with_records};
pub use segment::{SegmentHost, into_outbox};
pub use service::MasterService;
pub use settings::{Overrides, SettingsError, Tuning, percentage};
pub use shutdown::Shutdown;
pub use tuner::Tuner;
use yagpcc_proto::cluster::v1::Member;

/// A release keeps speaking the version of the one before it, so hosts can be upgraded one by one.
const PROTOCOLS: RangeInclusive<u32> = 1..=1;

const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;
const MAX_HOSTS: usize = 4096;

const MEMBERSHIP: &str = "membership";
const SETTINGS: &str = "settings";

/// Who an agent says that it is.
#[derive(Clone, Debug)]
pub struct MemberIdentity {
    pub host: String,
    pub group: String,
}

impl MemberIdentity {
    fn member(&self, quiescing: bool) -> Member {
        Member { group: self.group.clone(), version: env!("CARGO_PKG_VERSION").into(), quiescing }
    }
}

/// For hosts and groups.
pub fn check_name(name: &str) -> Result<String, &'static str> {
    let is_plain = name.chars().all(|c| !c.is_control() && !c.is_whitespace() && c != '/');
    if is_plain && (1..=255).contains(&name.len()) {
        Ok(name.into())
    } else {
        Err("a name has 1 to 255 bytes, and no space, slash or control character")
    }
}

/// This agent's part in its cluster. A lone one is a master that nobody has joined.
#[derive(Clone)]
pub enum ClusterNode {
    Master(Arc<Master>),
    Segment(Arc<Link<SegmentHost>>),
}

/// Never 0, which stands for none on the wire.
fn random_id() -> u64 {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    u64::from_ne_bytes(random.expect("the kernel gives random numbers").expose()).max(1)
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
