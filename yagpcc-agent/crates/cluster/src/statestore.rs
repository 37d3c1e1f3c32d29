//! The master's topics, their subscribers, and the detector that says which of those have failed.

use std::{collections::BTreeMap, time::Duration};

use prost::Message;
use tonic::Status;
use yagpcc_proto::{
    cluster::v1::{RegisterRequest, TopicRequest, TopicUpdate},
    ext::v1::{SubscriberStatus, TopicStatus},
};

use crate::{MAX_HOSTS, MEMBERSHIP, PROTOCOLS, SETTINGS, check_name, random_id, topic::Topic};

/// Heartbeats missed in a row. They are counted in the master's own ticks, so a pause of the master
/// fails nobody.
pub const SUSPECT_AFTER: u32 = 3;
const FAILED_AFTER: u32 = 6;
/// One that has missed fewer is alive, and no other process may take its name.
const REPLACEABLE_AFTER: u32 = 2;

const UPDATE_EVERY: Duration = Duration::from_secs(1);
/// Each skipped update in a row doubles the pause, this many times at most.
const MAX_DOUBLINGS: u32 = 3;

#[derive(Debug, Default)]
pub struct Subscriber {
    pub host: String,
    incarnation: u64,
    address: String,
    protocol: u32,
    pub missed: u32,
    versions: BTreeMap<&'static str, u64>,
    /// The version of its entry in `membership`.
    transient: Option<u64>,
    skipped: u64,
    skipped_in_a_row: u32,
}

#[derive(Debug, Default)]
pub struct Statestore {
    pub membership: Topic,
    pub settings: Topic,
    /// By registration.
    subscribers: BTreeMap<u64, Subscriber>,
}

impl Statestore {
    fn topics(&self) -> [(&'static str, &Topic); 2] {
        [(MEMBERSHIP, &self.membership), (SETTINGS, &self.settings)]
    }

    /// Returns the registration and the protocol.
    pub fn register(&mut self, request: &RegisterRequest, address: String) -> Result<(u64, u32), Status> {
        let RegisterRequest { host, incarnation, oldest_protocol, newest_protocol, .. } = request;
        check_name(host).map_err(Status::invalid_argument)?;
        let protocol = *PROTOCOLS.end().min(newest_protocol);
        if protocol < *PROTOCOLS.start().max(oldest_protocol) {
            return Err(Status::failed_precondition(format!(
                "the master speaks protocols {} to {}, and this agent {oldest_protocol} to {newest_protocol}; upgrade the older one, a release at a time",
                PROTOCOLS.start(),
                PROTOCOLS.end()
            )));
        }
        let earlier = self.subscribers.iter().find(|(_, it)| it.host == *host);
        if let Some((_, it)) =
            earlier.filter(|(_, it)| it.incarnation != *incarnation && it.missed < REPLACEABLE_AFTER)
        {
            return Err(Status::already_exists(format!(
                "the agent at {} has the name {host}; unless that one has just been killed, pass another --hostname",
                it.address
            )));
        }
        // Its entry stays, so that a host that only reconnects never leaves the members.
        let transient = earlier.map(|(&id, _)| id).and_then(|id| self.subscribers.remove(&id)?.transient);
        if self.subscribers.len() >= MAX_HOSTS {
            return Err(Status::resource_exhausted(format!("a master takes {MAX_HOSTS} hosts at most")));
        }
        let (id, host, incarnation) = (random_id(), host.clone(), *incarnation);
        self.subscribers.insert(
            id,
            Subscriber { host, incarnation, address, protocol, transient, ..Subscriber::default() },
        );
        Ok((id, protocol))
    }

    pub fn subscriber(&mut self, registration: u64) -> Result<&mut Subscriber, Status> {
        self.subscribers
            .get_mut(&registration)
            .ok_or_else(|| Status::not_found("the master no longer knows this registration"))
    }

    /// Returns its host.
    pub fn unregister(&mut self, registration: u64) -> Option<String> {
        let gone = self.subscribers.remove(&registration)?;
        gone.transient.into_iter().for_each(|version| self.membership.delete_if_at(&gone.host, version));
        Some(gone.host)
    }

    /// Takes in a subscriber's versions and its entry, and returns how long its next update waits.
    pub fn take(&mut self, request: &TopicRequest) -> Result<Duration, Status> {
        if let Some(member) = &request.member {
            check_name(&member.group).and(check_name(&member.version)).map_err(Status::invalid_argument)?;
            let host = self.subscriber(request.registration)?.host.clone();
            self.subscriber(request.registration)?.transient =
                Some(self.membership.put(&host, Some(member.encode_to_vec())));
        }
        let it = self.subscriber(request.registration)?;
        let is_first = it.versions.is_empty();
        // A newer agent may ask for topics that we do not have.
        it.versions = [MEMBERSHIP, SETTINGS]
            .into_iter()
            .filter_map(|name| Some((name, *request.versions.get(name)?)))
            .collect();
        it.skipped += u64::from(request.skipped);
        it.skipped_in_a_row = if request.skipped { MAX_DOUBLINGS.min(it.skipped_in_a_row + 1) } else { 0 };
        Ok(if is_first { Duration::ZERO } else { UPDATE_EVERY * (1 << it.skipped_in_a_row) })
    }

    pub fn update_for(&mut self, registration: u64) -> Result<TopicUpdate, Status> {
        let versions = self.subscriber(registration)?.versions.clone();
        let deltas = self
            .topics()
            .into_iter()
            .filter_map(|(name, topic)| Some((name.into(), topic.delta(*versions.get(name)?)?)));
        Ok(TopicUpdate { deltas: deltas.collect() })
    }

    /// Once for each heartbeat that is due. Returns the hosts that have just become suspect, and
    /// those that have just failed.
    pub fn tick(&mut self) -> (Vec<String>, Vec<String>) {
        self.subscribers.values_mut().for_each(|it| it.missed += 1);
        let with = |missed| self.subscribers.iter().filter(move |(_, it)| it.missed == missed);
        let suspects = with(SUSPECT_AFTER).map(|(_, it)| it.host.clone()).collect();
        let failed: Vec<_> = with(FAILED_AFTER).map(|(&id, _)| id).collect();
        let failed = failed.into_iter().filter_map(|id| self.unregister(id)).collect();
        let [membership, settings] = self.topics().map(|(name, topic)| self.oldest_version(name, topic));
        self.membership.collect(membership);
        self.settings.collect(settings);
        (suspects, failed)
    }

    fn oldest_version(&self, name: &str, topic: &Topic) -> u64 {
        self.subscribers
            .values()
            .filter_map(|it| it.versions.get(name).copied())
            .min()
            .unwrap_or(topic.version)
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

    pub fn subscriber_statuses(&self) -> Vec<SubscriberStatus> {
        let status = |(&registration, it): (&u64, &Subscriber)| SubscriberStatus {
            host: it.host.clone(),
            address: it.address.clone(),
            registration,
            protocol: it.protocol,
            // The one that is due is not missed yet.
            missed_heartbeats: it.missed.saturating_sub(1),
            skipped_updates: it.skipped,
            transient_entries: it.transient.is_some().into(),
        };
        let mut all: Vec<_> = self.subscribers.iter().map(status).collect();
        all.sort_by(|a, b| a.host.cmp(&b.host));
        all
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;
    use crate::MemberIdentity;

    fn register(
        store: &mut Statestore,
        incarnation: u64,
        [oldest_protocol, newest_protocol]: [u32; 2],
    ) -> Result<(u64, u32), Code> {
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
        let member = Some(MemberIdentity { host: "a".into(), group: "g".into() }.member(false));
        TopicRequest {
            registration,
            versions: [(MEMBERSHIP.into(), 0), ("later".into(), 0)].into(),
            skipped,
            member,
        }
    }

    #[test]
    fn the_next_release_may_join_and_the_one_after_it_may_not() {
        let (mut store, ours) = (Statestore::default(), *PROTOCOLS.end());
        assert_eq!(register(&mut store, 1, [ours, ours + 1]).unwrap().1, ours);
        assert_eq!(register(&mut store, 1, [ours + 1, ours + 2]), Err(Code::FailedPrecondition));
    }

    #[test]
    fn an_old_registration_changes_nothing_and_a_live_name_is_not_taken() {
        let mut store = Statestore::default();
        let (old, new) =
            (register(&mut store, 1, [1, 1]).unwrap().0, register(&mut store, 1, [1, 1]).unwrap().0);
        assert_eq!(store.take(&request(old, false)).unwrap_err().code(), Code::NotFound);
        assert!(
            store.unregister(old).is_none()
                && store.membership.iter().count() == 0
                && store.subscriber(new).is_ok()
        );
        assert_eq!(register(&mut store, 2, [1, 1]), Err(Code::AlreadyExists));
        (0..REPLACEABLE_AFTER).for_each(|_| _ = store.tick());
        assert!(register(&mut store, 2, [1, 1]).is_ok() && store.subscriber(new).is_err());
    }

    #[test]
    fn skipping_backs_off_and_silence_takes_the_entry_away() {
        let mut store = Statestore::default();
        let id = register(&mut store, 1, [1, 1]).unwrap().0;
        let pauses = [false, false, true, true, true, true, false]
            .map(|skipped| store.take(&request(id, skipped)).unwrap().as_secs());
        assert_eq!(pauses, [0, 1, 2, 4, 8, 8, 1]);
        assert_eq!(store.update_for(id).unwrap().deltas[MEMBERSHIP].entries.len(), 1);
        let ticks = [(); 6].map(|()| store.tick()).map(|(suspects, failed)| (suspects.len(), failed.len()));
        assert_eq!(ticks, [(0, 0), (0, 0), (1, 0), (0, 0), (0, 0), (0, 1)]);
        assert!(store.membership.iter().count() == 0 && store.update_for(id).is_err());
    }
}
