//! The handle by which the API follows and stops a profile.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::SystemTime,
};

use parking_lot::Mutex;
use yagpcc_proto::ext::v1::{Profile, StartProfileRequest};
use yagpcc_target::profile::Stacks;

use crate::protocol::random_id;

/// A profile that is running or has ended.
pub struct Job {
    pub id: u64,
    /// The progress, and in the end the summary. Only the job's driver changes it.
    pub(super) status: Mutex<Profile>,
    stop_requested: AtomicBool,
    /// The sampled stacks, which are set when the profile ends.
    pub stacks: OnceLock<Stacks>,
}

impl Job {
    pub(super) fn new(request: &StartProfileRequest) -> Self {
        // 40 bits are few enough for JSON's numbers and for people. They are random, so that a restarted
        // agent does not give out the same id again.
        let id = (random_id() >> 24).max(1);
        let status = Profile {
            id,
            request: Some(request.clone()),
            start_time: Some(SystemTime::now().into()),
            ..Profile::default()
        };
        Self {
            id,
            status: Mutex::new(status),
            stop_requested: AtomicBool::new(false),
            stacks: OnceLock::new(),
        }
    }

    pub fn status(&self) -> Profile {
        self.status.lock().clone()
    }

    /// Asks the profile to end early, with what it has found so far.
    pub fn stop(&self) {
        self.stop_requested.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_stop_requested(&self) -> bool {
        self.stop_requested.load(Ordering::Relaxed)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.stacks.get().is_some()
    }
}
