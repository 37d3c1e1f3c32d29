//! The cluster as `yagpcc cluster` shows it: the members, against the database's own list of hosts.

use std::{collections::BTreeMap, time::Instant};

use yagpcc_proto::{
    SegmentKey,
    ext::v1::{ClusterStatus, Host, HostGroup, HostHealth},
};

use super::{
    Link, Local, Master, Node, SegmentHost, blacklist::Standing, master::Fate, membership::Membership,
    millis, statestore::SUSPECT_AFTER,
};
use crate::model::{CollectorStatus, Timestamp};

pub fn collector_health(collector: &CollectorStatus) -> HostHealth {
    HostHealth {
        collector_level: collector.level.name().into(),
        overhead_budget: collector.budget,
        dropped_records: collector.dropped,
        ..HostHealth::default()
    }
}

type Hosts = BTreeMap<String, Host>;

fn entry<'a>(hosts: &'a mut Hosts, name: &str, state: &str) -> &'a mut Host {
    hosts.entry(name.into()).or_insert_with(|| Host {
        name: name.into(),
        state: state.into(),
        ..Host::default()
    })
}

fn members(membership: &mut Membership) -> (ClusterStatus, Hosts) {
    let (now, mut hosts) = (Instant::now(), Hosts::new());
    let snapshot = membership.snapshot(now);
    for (name, member) in &snapshot.members {
        let state = match snapshot.standings.get(name) {
            _ if member.quiescing => "quiescing",
            Some(Standing::Blacklisted) => "blacklisted",
            Some(Standing::OnProbation) => "probation",
            None => "alive",
        };
        let host = entry(&mut hosts, name, state);
        (host.group, host.version) = (member.group.clone(), member.version.clone());
    }
    let groups = snapshot
        .groups
        .iter()
        .map(|(name, available)| HostGroup { name: name.clone(), available: available.clone() });
    let status = ClusterStatus {
        membership_version: snapshot.version,
        recovering: membership.is_recovering(now),
        groups: groups.collect(),
        ..ClusterStatus::default()
    };
    (status, hosts)
}

fn of_master(master: &Master) -> (ClusterStatus, Hosts) {
    let mut state = master.state.lock();
    state.update_membership();
    let (mut status, mut hosts) = members(&mut state.membership);
    (status.topics, status.subscribers) =
        (state.statestore.topic_statuses(), state.statestore.subscriber_statuses());
    for (name, known) in &state.known {
        let host = entry(&mut hosts, name, "alive");
        host.health.clone_from(&known.health);
        match known.fate {
            Some(Fate::Failed) => host.state = "failed".into(),
            Some(Fate::Stopped) => host.state = "stopped".into(),
            None => {}
        }
    }
    drop(state);
    for silent in status.subscribers.iter().filter(|it| it.missed_heartbeats + 1 >= SUSPECT_AFTER) {
        entry(&mut hosts, &silent.host, "").state = "suspect".into();
    }
    status.role = if master.is_standby() { "standby" } else { "master" }.into();
    status.settings = master.tuner.in_force.lock().shown().collect();

    let (store, now) = (master.tuner.store.read(), Timestamp::now());
    entry(&mut hosts, &master.identity.host, "").health = Some(collector_health(&store.collector));
    for (name, host) in &mut hosts {
        let key = (*name != master.identity.host).then(|| name.as_str().into());
        host.lag_ms = store
            .coverage
            .through(&key)
            .filter(|through| through.0 > 0)
            .map(|through| millis(now.since(through)));
    }
    let absent = if status.recovering { "awaited" } else { "no agent" };
    for segment in
        store.servers.iter().flat_map(|server| &server.segments).filter(|segment| segment.is_primary)
    {
        let name = store
            .coverage
            .follower(segment)
            .map_or(&*segment.host, |host| host.as_deref().unwrap_or(&master.identity.host));
        let key = SegmentKey { dbid: segment.key.dbid, segindex: segment.key.index };
        entry(&mut hosts, name, absent).segments.push(key);
    }
    (status, hosts)
}

fn of_segment(link: &Link<SegmentHost>) -> (ClusterStatus, Hosts) {
    let (health, settings, mut state) = (link.health(), link.local.settings(), link.state.lock());
    let (mut status, mut hosts) = members(&mut state.membership);
    (status.role, status.master, status.master_error) =
        ("segment".into(), state.master().unwrap_or_default().into(), state.error.clone());
    status.settings = settings.shown().collect();
    entry(&mut hosts, &link.identity.host, "awaited").health = Some(health);
    (status, hosts)
}

impl Node {
    pub fn status(&self) -> ClusterStatus {
        let (status, hosts) = match self {
            Self::Master(master) => of_master(master),
            Self::Segment(link) => of_segment(link),
        };
        ClusterStatus { hosts: hosts.into_values().collect(), ..status }
    }
}
