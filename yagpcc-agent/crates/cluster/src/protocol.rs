//! The versions, limits, names and ids on which the master and the segment agents agree.

use std::{ops::RangeInclusive, time::Duration};

use yagpcc_host::{LocalHost, ProcessScope};
use yagpcc_proto::cluster::v1::{Member, SurveyAnswer, SurveyQuestion};

/// The protocol versions that this release speaks. A release keeps speaking the version of the one
/// before it, so hosts can be upgraded one by one.
pub const PROTOCOL_VERSIONS: RangeInclusive<u32> = 1..=1;

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// The largest message that either end accepts.
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// The most agents that can be registered with one master.
pub const MAX_HOSTS: usize = 4096;

/// The topic that has an entry for each agent.
pub const MEMBERSHIP_TOPIC: &str = "membership";

/// The topic that has what `yagpcc cluster set` has set.
pub const SETTINGS_TOPIC: &str = "settings";

/// The host name and the host group that an agent gives for itself.
#[derive(Clone, Debug)]
pub struct MemberIdentity {
    pub host: String,
    pub group: String,
}

impl MemberIdentity {
    /// Returns this agent's entry in the membership topic, as it is until the agent begins to stop.
    pub(crate) fn member(&self) -> Member {
        Member { group: self.group.clone(), version: env!("CARGO_PKG_VERSION").into(), quiescing: false }
    }
}

/// Accepts a name that is fit for a host or a host group.
pub fn check_name(name: &str) -> Result<String, &'static str> {
    let has_forbidden = name.contains(|c: char| c.is_control() || c.is_whitespace() || c == '/');
    if has_forbidden || !(1..=255).contains(&name.len()) {
        return Err("a name has 1 to 255 bytes, and no space, slash or control character");
    }
    Ok(name.into())
}

/// Answers a question about this host's processes, unless they cannot be read.
pub async fn answer_survey(host: &LocalHost, question: SurveyQuestion) -> Option<SurveyAnswer> {
    let scope = if question.brief { ProcessScope::Brief } else { ProcessScope::WithWorkers };
    let read = host.read_processes(question.processes, scope).await;
    let processes = read.inspect_err(|error| tracing::debug!("{error}")).ok()?;
    Some(SurveyAnswer { processes })
}

/// Returns a random id. It is never 0, which stands for none on the wire.
pub fn random_id() -> u64 {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    u64::from_ne_bytes(random.expect("the kernel gives random numbers").expose()).max(1)
}

/// Converts a duration to the whole milliseconds that messages carry.
pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
