//! Starts profiles, and keeps the latest ones.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use tonic::Status;
use yagpcc_proto::ext::v1::StartProfileRequest;

use super::{
    driver::{ProfileDriver, ProfiledCluster},
    job::Job,
    scope::ProfileTarget,
};

const MAX_RUNNING: usize = 4;
const MAX_KEPT: usize = 8;

/// The master's profiles, the newest first.
#[derive(Default)]
pub struct ProfileRegistry(Mutex<VecDeque<Arc<Job>>>);

impl ProfileRegistry {
    /// Starts a profile, and forgets the oldest that has ended if there are too many. The request must
    /// have its defaults filled in.
    pub fn start(
        &self,
        cluster: &Arc<impl ProfiledCluster>,
        target: ProfileTarget,
        request: &StartProfileRequest,
    ) -> Result<Arc<Job>, Status> {
        let mut jobs = self.0.lock();
        if jobs.iter().filter(|job| !job.has_ended()).count() >= MAX_RUNNING {
            return Err(Status::resource_exhausted(format!(
                "{MAX_RUNNING} profiles are running already; wait for one to end"
            )));
        }
        let job = Arc::new(Job::new(request));
        let driver = ProfileDriver::new(Arc::clone(cluster), Arc::clone(&job), target, request)?;
        tokio::spawn(driver.run());
        if jobs.len() >= MAX_KEPT
            && let Some(oldest_ended) = jobs.iter().rposition(|job| job.has_ended())
        {
            jobs.remove(oldest_ended);
        }
        jobs.push_front(Arc::clone(&job));
        Ok(job)
    }

    pub fn all(&self) -> Vec<Arc<Job>> {
        self.0.lock().iter().cloned().collect()
    }

    pub fn get(&self, id: u64) -> Result<Arc<Job>, Status> {
        let job = self.0.lock().iter().find(|job| job.id == id).cloned();
        job.ok_or_else(|| {
            Status::not_found(format!(
                "there is no such profile; the agent keeps the last {MAX_KEPT} until it restarts, and those of rules as long as history does"
            ))
        })
    }
}
