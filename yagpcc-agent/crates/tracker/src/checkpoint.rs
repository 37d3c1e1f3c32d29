//! What the next source needs in order to go on with a running statement under its key.
//!
//! The kernel and the server go on counting while no agent runs. So a checkpoint holds what a statement
//! had used at some moment, and its process's own counters at that moment. It holds no SQL.
//!
//! These types are stored as JSON, so the names of their fields and variants must not change.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use yagpcc_model::{MetricSet, Owner, SessionKey, Timestamp, UNKNOWN_LABEL};

use crate::{counters::ProcessCounters, waits::WaitTimes};

/// Keeps checkpoints where the next source finds them, in this process or after a restart.
pub trait CheckpointStore: Send {
    /// Whether the owner has no checkpoint from the present source, or one that is old at the monotonic time
    /// `now`.
    fn is_due(&self, owner: CheckpointOwner, now: u64) -> bool;

    /// Saves a checkpoint for the next agent, in case this one is killed.
    fn save(&mut self, owner: CheckpointOwner, checkpoint: &Checkpoint);

    /// Saves a checkpoint that this process's next source can claim too.
    fn hand_over(&mut self, owner: CheckpointOwner, checkpoint: Checkpoint);

    /// The checkpoint that an earlier source has left for the owner, if `is_wanted` accepts it.
    fn claim(
        &mut self,
        owner: CheckpointOwner,
        is_wanted: &dyn Fn(&Checkpoint) -> bool,
    ) -> Option<Checkpoint>;

    /// Deletes the owner's checkpoint, unless it waits to be claimed.
    fn remove(&mut self, owner: CheckpointOwner);

    /// Deletes the checkpoints that have waited too long to be claimed.
    fn expire(&mut self, now: u64);

    /// Claims the checkpoint of the session's statement that has this `query_start`.
    fn claim_statement(&mut self, session: SessionKey, query_start: Timestamp) -> Option<Checkpoint> {
        self.claim(session.into(), &|checkpoint| checkpoint.query_start == query_start.0)
    }
}

/// The process that a checkpoint is for. Each has one at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckpointOwner {
    Session { id: i32, epoch: i32 },
    Executor { pid: i32, session: i32 },
}

impl From<SessionKey> for CheckpointOwner {
    fn from(SessionKey { id, epoch }: SessionKey) -> Self {
        Self::Session { id, epoch }
    }
}

/// A running statement, or an executor's work on one, as a source last saw it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The statement's `query_start` in Unix nanoseconds, or 0 on an executor.
    pub query_start: i64,
    /// The count in the statement's key, or the one that the executor was sent.
    pub ccnt: i32,
    /// On a Greenplum coordinator, the first `gp_command_count` that the statement took.
    pub first_count: Option<i32>,
    /// The monotonic time at which the statement began.
    pub began: u64,
    /// The monotonic time at which its execution began, if that was seen.
    pub started: Option<u64>,
    /// The monotonic time since which its counters have been kept.
    pub counted_from: u64,
    /// The rows of its earlier fetches.
    pub rows: u64,
    pub counters: SavedCounters,
    /// `None` on an executor, and in a checkpoint of a release that kept no labels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<SavedLabels>,
}

/// The labels that a statement's owner had when the statement began. It may have changed them since.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedLabels {
    application: String,
    role: String,
    resource_group: String,
    resource_queue: String,
}

impl SavedLabels {
    pub fn of(owner: &Owner) -> Self {
        Self {
            application: owner.application.clone(),
            role: owner.role.clone(),
            resource_group: owner.resource_group.clone(),
            resource_queue: owner.resource_queue.clone(),
        }
    }

    /// The statement's owner, given the one that its session has now. That stands in for a label which was unknown.
    pub fn restore(&self, present: &Owner) -> Arc<Owner> {
        let known = |saved: &String, now: &String| if saved == UNKNOWN_LABEL { now } else { saved }.clone();
        Arc::new(Owner {
            application: known(&self.application, &present.application),
            role: known(&self.role, &present.role),
            resource_group: known(&self.resource_group, &present.resource_group),
            resource_queue: known(&self.resource_queue, &present.resource_queue),
            ..present.clone()
        })
    }
}

/// Figures are stored by name, so that a later release can read them.
type NamedFigures = BTreeMap<Cow<'static, str>, u64>;

/// The figures in a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedCounters {
    /// The process's own counters.
    own: NamedFigures,
    /// What the statement had used by then.
    used: NamedFigures,
}

/// The figures of a statement that an earlier source has followed.
pub struct ResumedCounters {
    /// The counters from which the process's further use is measured.
    pub baseline: ProcessCounters,
    /// What the statement had used until the baseline.
    pub used: ProcessCounters,
    pub waits: WaitTimes,
}

impl SavedCounters {
    /// `own` has the process's counters, of which the source can read `readable`.
    pub fn new(
        own: &ProcessCounters,
        readable: MetricSet,
        used: &ProcessCounters,
        waits: &WaitTimes,
    ) -> Self {
        // Spill is counted by the agent, and starts over with it.
        let own = own.by_name(readable.within(MetricSet::COUNTERS).without(MetricSet::SPILL));
        let used = used.by_name(MetricSet::COUNTERS | MetricSet::MEMORY).chain(waits.by_name());
        Self {
            own: own.map(|(name, value)| (name.into(), value)).collect(),
            used: used.filter(|(_, value)| *value != 0).map(|(name, value)| (name.into(), value)).collect(),
        }
    }

    /// Makes the next source count only from here.
    pub(crate) fn forget_use(&mut self) {
        self.used.clear();
    }

    /// Reads the figures back. Counters that the earlier source could not read count from `present`.
    pub fn resume(&self, present: &ProcessCounters) -> ResumedCounters {
        let find_used = |name: &str| self.used.get(name).copied();
        ResumedCounters {
            baseline: present.with_named(|name| self.own.get(name).copied()),
            used: ProcessCounters::default().with_named(find_used),
            waits: WaitTimes::from_named(find_used),
        }
    }
}

#[cfg(test)]
mod tests {
    use yagpcc_model::Metric;

    use super::*;

    #[test]
    fn a_counter_that_the_earlier_source_could_not_read_counts_from_now() {
        let all_at = |value| ProcessCounters::default().with_named(|_| Some(value));
        let readable = MetricSet::ALL.without(MetricSet::BUFFERS);
        let saved = SavedCounters::new(&all_at(10), readable, &all_at(3), &WaitTimes::default());
        let ResumedCounters { baseline, used, .. } = saved.resume(&all_at(50));
        let baselines = [Metric::Cpu, Metric::SharedHit, Metric::SpillBytes].map(|metric| baseline[metric]);
        assert_eq!(baselines, [10, 50, 50]);
        assert_eq!((baseline.queued, used), (10, all_at(3)));
    }
}
