//! The cluster as `yagpcc cluster` shows it: the members, against the database's own list of hosts.

use std::{collections::BTreeMap, time::Instant};

use yagpcc_model::Timestamp;
use yagpcc_proto::{
    SegmentKey,
    ext::v1::{ClusterStatus, Host, HostGroup, HostHealth, Problem},
};
use yagpcc_store::Store;

use crate::{
    ClusterNode, Link, Local, Master, SegmentHost, blacklist::Standing, master::Fate, membership::Membership,
    millis, problems, statestore::SUSPECT_AFTER,
};

pub fn collector_health(store: &Store) -> HostHealth {
    HostHealth {
        collector_level: store.level().name().into(),
        overhead_budget: store.collector.budget,
        dropped_records: store.collector.dropped,
        problems: problems::own(store),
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
    entry(&mut hosts, &master.identity.host, "").health = Some(collector_health(&store));
    for (name, host) in &mut hosts {
        let key = (*name != master.identity.host).then(|| name.as_str().into());
        host.lag_ms = store
            .coverage
            .through(&key)
            .filter(|through| through.0 > 0)
            .map(|through| millis(now.since(through)));
    }
    status.problems = problems::reported(hosts.values());
    place_segments(&store, &master.identity.host, &mut status, &mut hosts);
    let has_segments = store.servers.iter().any(|server| server.info.segment.is_some()) || hosts.len() > 1;
    let has_coordinator = store.servers.iter().any(|server| server.info.is_coordinator());
    if has_segments && !has_coordinator && !store.collector.has_standby() {
        problems::add_absent_coordinator(
            &mut status.problems,
            store.last_coordinator(),
            &master.identity.host,
        );
    }
    (status, hosts)
}

/// Gives each segment of `gp_segment_configuration` to its host, and names those that are down.
fn place_segments(store: &Store, own_name: &str, status: &mut ClusterStatus, hosts: &mut Hosts) {
    let absent = if status.recovering { "awaited" } else { "no agent" };
    for segment in store.servers.iter().flat_map(|server| &server.segments) {
        let is_followed = store.coverage.follower(segment).is_some();
        let last_follower =
            store.coverage.last_follower(segment).map(|host| host.as_deref().unwrap_or(own_name));
        let is_reporting =
            |name: &str| hosts.get(name).is_some_and(|host| problems::REPORTING.contains(&&*host.state));
        let name = match last_follower {
            Some(name) if is_followed || is_reporting(name) => name,
            _ if segment.is_stopped_here => own_name,
            _ => &segment.host,
        };
        if !segment.is_up && !is_followed {
            problems::add_down_segment(
                &mut status.problems,
                segment,
                name,
                "is marked down in gp_segment_configuration",
            );
        } else if segment.is_primary && !is_followed && is_reporting(name) {
            let what = if segment.is_stopped_here {
                "is down"
            } else {
                "is down, or its host's agent does not watch it"
            };
            problems::add_down_segment(&mut status.problems, segment, name, what);
        }
        if segment.is_primary {
            let key = SegmentKey { dbid: segment.key.dbid, segindex: segment.key.index };
            entry(hosts, name, absent).segments.push(key);
        }
    }
}

fn of_segment(link: &Link<SegmentHost>) -> (ClusterStatus, Hosts) {
    let (health, settings, mut state) = (link.health(), link.local.settings(), link.state.lock());
    let (mut status, mut hosts) = members(&mut state.membership);
    (status.role, status.master, status.master_error) =
        ("segment".into(), state.master().unwrap_or_default().into(), state.error.clone());
    status.settings = settings.shown().collect();
    let with_host = |problem: &Problem| Problem { host: link.identity.host.clone(), ..problem.clone() };
    status.problems = health.problems.iter().map(with_host).collect();
    entry(&mut hosts, &link.identity.host, "awaited").health = Some(health);
    (status, hosts)
}

impl ClusterNode {
    pub fn status(&self) -> ClusterStatus {
        let (status, hosts) = match self {
            Self::Master(master) => of_master(master),
            Self::Segment(link) => of_segment(link),
        };
        ClusterStatus { hosts: hosts.into_values().collect(), ..status }
    }
}
