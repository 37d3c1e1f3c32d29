//! The master's topics, their subscribers, and the detector that says which subscribers have failed.

use std::{collections::BTreeMap, time::Duration};

use prost::Message;
use tonic::Status;
use yagpcc_proto::{
    cluster::v1::{Member, RegisterRequest, TopicRequest, TopicUpdate},
    ext::v1::{SubscriberStatus, TopicStatus},
};

use super::topic::Topic;
use crate::protocol::{
    MAX_HOSTS, MEMBERSHIP_TOPIC, PROTOCOL_VERSIONS, SETTINGS_TOPIC, check_name, random_id,
};

/// After this many ticks without a heartbeat, another process may take a subscriber's name.
const REPLACEABLE_AFTER: u32 = 2;
/// After this many ticks without a heartbeat, a subscriber is suspect.
pub const SUSPECT_AFTER: u32 = 3;
/// After this many ticks without a heartbeat, a subscriber has failed.
const FAILED_AFTER: u32 = 6;

const UPDATE_INTERVAL: Duration = Duration::from_secs(1);
/// Each skipped update in a row doubles the pause before the next, at most this many times.
const MAX_DOUBLINGS: u32 = 3;

/// An agent that is registered with the master.
#[derive(Debug, Default)]
pub struct Subscriber {
    pub host: String,
    /// Tells the agent's process from any other that gives the same host name.
    incarnation: u64,
    address: String,
    protocol: u32,
    /// The master's ticks since the last heartbeat. Ticks are counted, and not time, so that a pause
    /// of the master fails nobody.
    silent_ticks: u32,
    /// The version that the subscriber has of each topic.
    topic_versions: BTreeMap<&'static str, u64>,
    /// The version of its entry in the membership topic, which is deleted when it leaves.
    member_version: Option<u64>,
    skipped_updates: u64,
    /// How many times the pause before its next update is doubled.
    doublings: u32,
}

impl Subscriber {
    pub const fn on_heartbeat(&mut self) {
        self.silent_ticks = 0;
    }

    fn status(&self, registration: u64) -> SubscriberStatus {
        SubscriberStatus {
            host: self.host.clone(),
            address: self.address.clone(),
            registration,
            protocol: self.protocol,
            // The heartbeat that is due is not missed yet.
            missed_heartbeats: self.silent_ticks.saturating_sub(1),
            skipped_updates: self.skipped_updates,
            transient_entries: self.member_version.is_some().into(),
        }
    }
}

/// The terms on which an agent has been registered.
#[derive(Debug, PartialEq, Eq)]
pub struct Registration {
    pub registration: u64,
    pub protocol: u32,
}

/// The hosts whose silence has passed a limit on one tick.
#[derive(Debug, Default)]
pub struct SilentHosts {
    pub suspect: Vec<String>,
    /// These hosts are no longer registered.
    pub failed: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Statestore {
    pub membership: Topic,
    pub settings: Topic,
    /// The subscribers, by their registrations.
    subscribers: BTreeMap<u64, Subscriber>,
}

/// Chooses the newest protocol version that both ends speak.
fn negotiate_protocol(request: &RegisterRequest) -> Result<u32, Status> {
    let RegisterRequest { oldest_protocol, newest_protocol, .. } = request;
    let protocol = *PROTOCOL_VERSIONS.end().min(newest_protocol);
    if protocol < *PROTOCOL_VERSIONS.start().max(oldest_protocol) {
        return Err(Status::failed_precondition(format!(
            "the master speaks protocols {} to {}, and this agent {oldest_protocol} to {newest_protocol}; upgrade the older one, a release at a time",
            PROTOCOL_VERSIONS.start(),
            PROTOCOL_VERSIONS.end()
        )));
    }
    Ok(protocol)
}

impl Statestore {
    fn topics(&self) -> [(&'static str, &Topic); 2] {
        [(MEMBERSHIP_TOPIC, &self.membership), (SETTINGS_TOPIC, &self.settings)]
    }

    /// Registers an agent, in place of any earlier registration of its host.
    pub fn register(&mut self, request: &RegisterRequest, address: String) -> Result<Registration, Status> {
        let host = check_name(&request.host).map_err(Status::invalid_argument)?;
        let protocol = negotiate_protocol(request)?;
        let predecessor = self.take_predecessor(&host, request.incarnation)?;
        if self.subscribers.len() >= MAX_HOSTS {
            return Err(Status::resource_exhausted(format!("a master takes {MAX_HOSTS} hosts at most")));
        }
        let subscriber = Subscriber {
            host,
            incarnation: request.incarnation,
            address,
            protocol,
            // The entry stays, so that a host that only reconnects never leaves the members.
            member_version: predecessor.and_then(|predecessor| predecessor.member_version),
            ..Subscriber::default()
        };
        let registration = random_id();
        self.subscribers.insert(registration, subscriber);
        Ok(Registration { registration, protocol })
    }

    /// Removes and returns the subscriber that has this name. Fails if that is another live process.
    fn take_predecessor(&mut self, host: &str, incarnation: u64) -> Result<Option<Subscriber>, Status> {
        let same_name = self.subscribers.iter().find(|(_, subscriber)| subscriber.host == host);
        let Some((&registration, predecessor)) = same_name else { return Ok(None) };
        if predecessor.incarnation != incarnation && predecessor.silent_ticks < REPLACEABLE_AFTER {
            return Err(Status::already_exists(format!(
                "the agent at {} has the name {host}; unless that one has just been killed, pass another --hostname",
                predecessor.address
            )));
        }
        Ok(self.subscribers.remove(&registration))
    }

    pub fn subscriber(&mut self, registration: u64) -> Result<&mut Subscriber, Status> {
        self.subscribers
            .get_mut(&registration)
            .ok_or_else(|| Status::not_found("the master no longer knows this registration"))
    }

    /// Removes a subscriber and its entry in the membership topic, and returns its host's name.
    pub fn unregister(&mut self, registration: u64) -> Option<String> {
        let subscriber = self.subscribers.remove(&registration)?;
        if let Some(version) = subscriber.member_version {
            self.membership.delete_if_at(&subscriber.host, version);
        }
        Some(subscriber.host)
    }

    /// Notes a subscriber's versions and its own entry, and returns the pause before its next update.
    pub fn on_topic_request(&mut self, request: &TopicRequest) -> Result<Duration, Status> {
        if let Some(member) = &request.member {
            self.put_member(request.registration, member)?;
        }
        let subscriber = self.subscriber(request.registration)?;
        let is_first = subscriber.topic_versions.is_empty();
        // A newer agent may ask for topics that this release does not have.
        subscriber.topic_versions = [MEMBERSHIP_TOPIC, SETTINGS_TOPIC]
            .into_iter()
            .filter_map(|name| Some((name, *request.versions.get(name)?)))
            .collect();
        if request.skipped {
            subscriber.skipped_updates += 1;
            subscriber.doublings = MAX_DOUBLINGS.min(subscriber.doublings + 1);
        } else {
            subscriber.doublings = 0;
        }
        Ok(if is_first { Duration::ZERO } else { UPDATE_INTERVAL * (1 << subscriber.doublings) })
    }

    fn put_member(&mut self, registration: u64, member: &Member) -> Result<(), Status> {
        check_name(&member.group).map_err(Status::invalid_argument)?;
        check_name(&member.version).map_err(Status::invalid_argument)?;
        let host = self.subscriber(registration)?.host.clone();
        let version = self.membership.put(&host, Some(member.encode_to_vec()));
        self.subscriber(registration)?.member_version = Some(version);
        Ok(())
    }

    /// Returns what a subscriber lacks of the topics that it has asked for.
    pub fn update_for(&mut self, registration: u64) -> Result<TopicUpdate, Status> {
        let versions = self.subscriber(registration)?.topic_versions.clone();
        let deltas = self
            .topics()
            .into_iter()
            .filter_map(|(name, topic)| Some((name.into(), topic.delta(*versions.get(name)?)?)));
        Ok(TopicUpdate { deltas: deltas.collect() })
    }

    /// Counts one heartbeat interval, unregisters the subscribers that have failed, and compacts the topics.
    pub fn tick(&mut self) -> SilentHosts {
        let mut silent = SilentHosts::default();
        let mut failed_registrations = Vec::new();
        for (&registration, subscriber) in &mut self.subscribers {
            subscriber.silent_ticks += 1;
            match subscriber.silent_ticks {
                SUSPECT_AFTER => silent.suspect.push(subscriber.host.clone()),
                FAILED_AFTER => failed_registrations.push(registration),
                _ => {}
            }
        }
        for registration in failed_registrations {
            silent.failed.extend(self.unregister(registration));
        }
        self.membership.compact(self.oldest_version(MEMBERSHIP_TOPIC, &self.membership));
        self.settings.compact(self.oldest_version(SETTINGS_TOPIC, &self.settings));
        silent
    }

    /// Returns the oldest version of a topic that any subscriber has.
    fn oldest_version(&self, name: &str, topic: &Topic) -> u64 {
        let versions = self.subscribers.values().filter_map(|subscriber| subscriber.topic_versions.get(name));
        versions.copied().min().unwrap_or(topic.version)
    }

    pub fn topic_statuses(&self) -> Vec<TopicStatus> {
        let status = |(name, topic): (&str, &Topic)| TopicStatus {
            name: name.into(),
            version: topic.version,
            entries: topic.iter().count() as u64,
            bytes: topic.iter().map(|(key, value)| (key.len() + value.len()) as u64).sum(),
            oldest_version: self.oldest_version(name, topic),
        };
        self.topics().map(status).into()
    }

    /// Describes the subscribers, in the order of their hosts' names.
    pub fn subscriber_statuses(&self) -> Vec<SubscriberStatus> {
        let mut statuses: Vec<_> = self
            .subscribers
            .iter()
            .map(|(&registration, subscriber)| subscriber.status(registration))
            .collect();
        statuses.sort_by(|a, b| a.host.cmp(&b.host));
        statuses
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;
    use crate::protocol::MemberIdentity;

    fn register(
        store: &mut Statestore,
        incarnation: u64,
        [oldest_protocol, newest_protocol]: [u32; 2],
    ) -> Result<Registration, Code> {
        let request = RegisterRequest {
            host: "a".into(),
            incarnation,
            oldest_protocol,
            newest_protocol,
            ..RegisterRequest::default()
        };
        store.register(&request, String::new()).map_err(|status| status.code())
    }

    fn request(registration: u64, skipped: bool) -> TopicRequest {
        let member = Some(MemberIdentity { host: "a".into(), group: "g".into() }.member());
        TopicRequest {
            registration,
            versions: [(MEMBERSHIP_TOPIC.into(), 0), ("later".into(), 0)].into(),
            skipped,
            member,
        }
    }

    #[test]
    fn the_next_release_may_join_and_the_one_after_it_may_not() {
        let mut store = Statestore::default();
        let ours = *PROTOCOL_VERSIONS.end();
        assert_eq!(register(&mut store, 1, [ours, ours + 1]).unwrap().protocol, ours);
        assert_eq!(register(&mut store, 1, [ours + 1, ours + 2]), Err(Code::FailedPrecondition));
    }

    #[test]
    fn an_old_registration_changes_nothing_and_a_live_name_is_not_taken() {
        let mut store = Statestore::default();
        let old = register(&mut store, 1, [1, 1]).unwrap().registration;
        let new = register(&mut store, 1, [1, 1]).unwrap().registration;
        assert_eq!(store.on_topic_request(&request(old, false)).unwrap_err().code(), Code::NotFound);
        assert!(
            store.unregister(old).is_none()
                && store.membership.iter().count() == 0
                && store.subscriber(new).is_ok()
        );
        assert_eq!(register(&mut store, 2, [1, 1]), Err(Code::AlreadyExists));
        for _ in 0..REPLACEABLE_AFTER {
            store.tick();
        }
        assert!(register(&mut store, 2, [1, 1]).is_ok() && store.subscriber(new).is_err());
    }

    #[test]
    fn skipping_backs_off_and_silence_takes_the_entry_away() {
        let mut store = Statestore::default();
        let id = register(&mut store, 1, [1, 1]).unwrap().registration;
        let pauses = [false, false, true, true, true, true, false]
            .map(|skipped| store.on_topic_request(&request(id, skipped)).unwrap().as_secs());
        assert_eq!(pauses, [0, 1, 2, 4, 8, 8, 1]);
        assert_eq!(store.update_for(id).unwrap().deltas[MEMBERSHIP_TOPIC].entries.len(), 1);
        let ticks = [(); 6].map(|()| store.tick()).map(|silent| (silent.suspect.len(), silent.failed.len()));
        assert_eq!(ticks, [(0, 0), (0, 0), (1, 0), (0, 0), (0, 0), (0, 1)]);
        assert!(store.membership.iter().count() == 0 && store.update_for(id).is_err());
    }
}
