//! The table of hosts in `yagpcc cluster`, and the states that it shows.

use std::{collections::BTreeMap, time::Instant};

use yagpcc_proto::ext::v1::{ClusterStatus, Host, HostGroup};

use crate::statestore::{Membership, Standing};

/// The state of a host's agent. docs/cluster.md says what each one means.
#[derive(Clone, Copy)]
pub enum HostState {
    Alive,
    Suspect,
    Failed,
    Blacklisted,
    Probation,
    Quiescing,
    Stopped,
    NoAgent,
    Awaited,
}

impl HostState {
    /// The states in which an agent is reporting.
    const REPORTING: [Self; 4] = [Self::Alive, Self::Quiescing, Self::Blacklisted, Self::Probation];

    /// Returns the state as the API writes it.
    const fn name(self) -> &'static str {
        match self {
            Self::Alive => "alive",
            Self::Suspect => "suspect",
            Self::Failed => "failed",
            Self::Blacklisted => "blacklisted",
            Self::Probation => "probation",
            Self::Quiescing => "quiescing",
            Self::Stopped => "stopped",
            Self::NoAgent => "no agent",
            Self::Awaited => "awaited",
        }
    }
}

/// Whether a host's agent is sending its heartbeats and reports.
pub fn is_reporting(host: &Host) -> bool {
    HostState::REPORTING.iter().any(|state| state.name() == host.state)
}

/// The hosts' rows, in the order of their names.
#[derive(Default)]
pub struct HostTable(BTreeMap<String, Host>);

impl HostTable {
    /// Returns a host's row, which is added in `state` if it is not there yet.
    pub fn get_or_add(&mut self, name: &str, state: HostState) -> &mut Host {
        self.0.entry(name.into()).or_insert_with(|| Host {
            name: name.into(),
            state: state.name().into(),
            ..Host::default()
        })
    }

    pub fn set_state(&mut self, name: &str, state: HostState) {
        self.get_or_add(name, state).state = state.name().into();
    }

    pub fn is_reporting(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(is_reporting)
    }

    /// Lists the hosts whose agents are reporting.
    pub fn reporting(&self) -> impl Iterator<Item = &Host> {
        self.0.values().filter(|host| is_reporting(host))
    }

    pub fn has_several(&self) -> bool {
        self.0.len() > 1
    }

    pub fn rows_mut(&mut self) -> impl Iterator<Item = &mut Host> {
        self.0.values_mut()
    }

    pub fn into_rows(self) -> Vec<Host> {
        self.0.into_values().collect()
    }
}

/// Begins a status, and its table of hosts, with what the membership tells.
pub fn describe_members(membership: &mut Membership) -> (ClusterStatus, HostTable) {
    let now = Instant::now();
    let snapshot = membership.snapshot(now);
    let mut hosts = HostTable::default();
    for (name, member) in &snapshot.members {
        let state = match snapshot.standings.get(name) {
            _ if member.quiescing => HostState::Quiescing,
            Some(Standing::Blacklisted) => HostState::Blacklisted,
            Some(Standing::OnProbation) => HostState::Probation,
            None => HostState::Alive,
        };
        let host = hosts.get_or_add(name, state);
        host.group.clone_from(&member.group);
        host.version.clone_from(&member.version);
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
