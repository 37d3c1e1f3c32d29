//! Statement numbers and checkpoints, kept in memory.

use std::collections::HashMap;

use yagpcc_model::SessionKey;

use crate::{CcntStore, Checkpoint, CheckpointOwner, CheckpointStore};

/// A store in which every saved checkpoint can be claimed, as after a restart.
#[derive(Default)]
pub struct MemoryStore {
    ccnts: HashMap<SessionKey, i32>,
    checkpoints: HashMap<CheckpointOwner, Checkpoint>,
    handed_over: HashMap<CheckpointOwner, Checkpoint>,
}

impl CcntStore for MemoryStore {
    fn read(&mut self, session: SessionKey) -> Option<i32> {
        Some(self.ccnts.get(&session).copied().unwrap_or(0))
    }

    fn write(&mut self, session: SessionKey, ccnt: i32) -> bool {
        self.ccnts.insert(session, ccnt);
        true
    }

    fn release(&mut self) {}

    fn forget_epoch(&mut self, _: i32) {}
}

impl CheckpointStore for MemoryStore {
    fn is_due(&self, _: CheckpointOwner, _: u64) -> bool {
        true
    }

    fn save(&mut self, owner: CheckpointOwner, checkpoint: &Checkpoint) {
        self.checkpoints.insert(owner, checkpoint.clone());
    }

    fn hand_over(&mut self, owner: CheckpointOwner, checkpoint: Checkpoint) {
        self.handed_over.insert(owner, checkpoint);
    }

    fn claim(
        &mut self,
        owner: CheckpointOwner,
        is_wanted: &dyn Fn(&Checkpoint) -> bool,
    ) -> Option<Checkpoint> {
        self.handed_over.remove(&owner).or_else(|| self.checkpoints.remove(&owner)).filter(is_wanted)
    }

    fn remove(&mut self, owner: CheckpointOwner) {
        self.checkpoints.remove(&owner);
    }

    fn expire(&mut self, _: u64) {}
}
