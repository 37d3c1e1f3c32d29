//! Profiles by their handles, as the service sees them.

use std::{
    collections::VecDeque,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::SystemTime,
};

use parking_lot::Mutex;
use tonic::Status;
use yagpcc_proto::ext::v1::{Profile, StartProfileRequest};
use yagpcc_target::profile::Stacks;

use super::{Target, driver::Driver};
use crate::{Master, random_id};

const MAX_RUNNING: usize = 4;
const MAX_KEPT: usize = 8;

pub struct Job {
    pub id: u64,
    /// Only its driver changes it.
    pub(super) status: Mutex<Profile>,
    pub(super) is_stopped: AtomicBool,
    /// Set when it is over.
    pub stacks: OnceLock<Stacks>,
}

impl Job {
    pub fn status(&self) -> Profile {
        self.status.lock().clone()
    }

    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }
}

/// The newest first.
#[derive(Default)]
pub struct Jobs(Mutex<VecDeque<Arc<Job>>>);

impl Jobs {
    /// `request` has its defaults filled in.
    pub fn start(
        &self,
        master: &Arc<Master>,
        target: Target,
        request: &StartProfileRequest,
    ) -> Result<Arc<Job>, Status> {
        let mut jobs = self.0.lock();
        if jobs.iter().filter(|job| job.stacks.get().is_none()).count() >= MAX_RUNNING {
            return Err(Status::resource_exhausted(format!(
                "{MAX_RUNNING} profiles are running already; wait for one to end"
            )));
        }
        // Few enough digits for JSON's numbers and for people, and not one that a restart would give out again.
        let id = (random_id() >> 24).max(1);
        let status = Profile {
            id,
            request: Some(request.clone()),
            start_time: Some(SystemTime::now().into()),
            ..Profile::default()
        };
        let job =
            Arc::new(Job { id, status: status.into(), is_stopped: false.into(), stacks: OnceLock::new() });
        tokio::spawn(Driver::new(Arc::clone(master), Arc::clone(&job), target, request)?.run());
        if let Some(oldest) =
            jobs.iter().rposition(|job| job.stacks.get().is_some()).filter(|_| jobs.len() >= MAX_KEPT)
        {
            jobs.remove(oldest);
        }
        jobs.push_front(Arc::clone(&job));
        Ok(job)
    }

    pub fn all(&self) -> Vec<Arc<Job>> {
        self.0.lock().iter().cloned().collect()
    }

    pub fn get(&self, id: u64) -> Result<Arc<Job>, Status> {
        let job = self.all().into_iter().find(|job| job.id == id);
        job.ok_or_else(|| {
            Status::not_found(format!(
                "there is no such profile; the agent keeps the last {MAX_KEPT}, until it restarts"
            ))
        })
    }
}
