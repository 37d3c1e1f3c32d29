//! What the master knows of the hosts.

use std::{collections::BTreeMap, sync::Arc};

use yagpcc_proto::{cluster::v1::Outsider, ext::v1::HostHealth};

use super::surveys::SurveyQueue;
use crate::statestore::{Membership, Statestore};

/// How an agent has left the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    /// Its heartbeats have stopped.
    Failed,
    /// It has said that it stops.
    Stopped,
}

/// A host that has joined at some time.
#[derive(Debug, Default)]
pub struct KnownHost {
    /// The health in its last heartbeat.
    pub health: Option<HostHealth>,
    /// How its agent has left, or `None` while the agent is registered.
    pub departure: Option<Departure>,
    /// A request to stop that the agent has yet to confirm. With 0, the agent keeps its own deadline.
    pub stop_within_ms: Option<u64>,
    /// The questions for its agent, once that has asked for some under its present registration.
    pub surveys: Option<Arc<SurveyQueue>>,
    /// Whether statements there have waited for a CPU or the disk since its last heartbeat.
    pub wants_outsiders: bool,
    /// The other processes in its last heartbeat, if that had them.
    pub outsiders: Option<Vec<Outsider>>,
}

/// Everything behind the master's lock.
#[derive(Default)]
pub struct MasterState {
    pub statestore: Statestore,
    pub membership: Membership,
    pub hosts: BTreeMap<String, KnownHost>,
    /// The version of the membership topic that was last applied to `membership`.
    applied_version: u64,
}

impl MasterState {
    /// Returns the membership, brought up to date with its topic.
    pub fn current_membership(&mut self) -> &mut Membership {
        let topic = &self.statestore.membership;
        if self.applied_version != topic.version {
            self.applied_version = topic.version;
            self.membership.apply(topic.iter());
        }
        &mut self.membership
    }
}
