//! Sees one profile through: chooses its hosts, retries when one fails, and gathers the result.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use tonic::Status;
use yagpcc_proto::{
    cluster::v1::{CaptureNews, CaptureOrder},
    ext::v1::{ProfileHost, ProfileState, StartProfileRequest, SystemCalls},
};
use yagpcc_target::profile::{Calls, OFF_CPU, ON_CPU, Stacks};

use super::{
    Job, Target,
    instance::{Event, Instance},
    scope::Scope,
};
use crate::{Master, random_id};

/// The last attempt goes on without whoever fails in it.
const MAX_ATTEMPTS: u32 = 3;
const HOT_SPOTS: usize = 20;
const SHOWN_FILES: usize = 1000;
const MAX_FILES: usize = 100_000;

pub struct Driver {
    master: Arc<Master>,
    job: Arc<Job>,
    scope: Scope,
    order: CaptureOrder,
    began: Instant,
    duration: Duration,
    hosts: BTreeMap<String, ProfileHost>,
    stacks: Stacks,
    calls: Calls,
    files: Calls,
    lost: u64,
}

/// Every host that should have a part, with those that cannot marked as failed.
fn choose_hosts(master: &Master, group: &str) -> Result<BTreeMap<String, ProfileHost>, Status> {
    let (snapshot, absent) = master.roll_call();
    if !group.is_empty() && !snapshot.groups.contains_key(group) {
        return Err(Status::not_found("no host is in that group; `yagpcc cluster` lists them"));
    }
    let members =
        snapshot.members.iter().filter(|(_, member)| group.is_empty() || member.group == group).map(
            |(name, member)| {
                let why = match () {
                    () if snapshot.groups[&member.group].contains(name) => "",
                    () if member.quiescing => "its agent is stopping",
                    () => "it is blacklisted",
                };
                (name.clone(), why)
            },
        );
    let absent = absent
        .into_iter()
        .filter(|_| group.is_empty())
        .map(|name| (name, "it has segments, and no agent that answers"));
    let host = |(name, why): (String, &str)| {
        let state = if why.is_empty() { ProfileState::Starting } else { ProfileState::Failed };
        (name.clone(), ProfileHost { name, state: state.into(), error: why.into(), ..ProfileHost::default() })
    };
    Ok(absent.chain(members).map(host).collect())
}

impl Driver {
    pub fn new(
        master: Arc<Master>,
        job: Arc<Job>,
        target: Target,
        request: &StartProfileRequest,
    ) -> Result<Self, Status> {
        let driver = Self {
            hosts: choose_hosts(&master, &request.host_group)?,
            master,
            job,
            scope: Scope::new(target),
            order: CaptureOrder {
                hertz: request.hertz,
                syscalls: request.syscalls,
                ..CaptureOrder::default()
            },
            began: Instant::now(),
            duration: Duration::from_secs(request.seconds.into()),
            stacks: Stacks::default(),
            calls: Calls::default(),
            files: Calls::default(),
            lost: 0,
        };
        driver.publish(1, true);
        Ok(driver)
    }

    fn hosts_in(&self, is_wanted: impl Fn(ProfileState) -> bool) -> Vec<String> {
        self.hosts.values().filter(|host| is_wanted(host.state())).map(|host| host.name.clone()).collect()
    }

    fn is_time_to_finish(&self) -> bool {
        self.began.elapsed() >= self.duration
            || self.scope.is_over()
            || self.job.is_stopped.load(Ordering::Relaxed)
    }

    pub async fn run(mut self) {
        let mut attempt = 1;
        while !self.attempt(attempt).await && attempt < MAX_ATTEMPTS && !self.is_time_to_finish() {
            attempt += 1;
        }
        let has_any = !self.hosts_in(|state| state == ProfileState::Done).is_empty();
        let mut status = self.job.status.lock();
        [status.on_cpu_samples, status.off_cpu_samples] =
            [ON_CPU, OFF_CPU].map(|root| self.stacks.samples_under(root));
        (status.hot_spots, status.calls, status.files) =
            (self.stacks.hot_spots(HOT_SPOTS), self.calls.by_time(), self.files.by_time());
        status.files.truncate(SHOWN_FILES);
        (status.lost, status.state) =
            (self.lost, if has_any { ProfileState::Done } else { ProfileState::Failed }.into());
        self.job.stacks.get_or_init(|| self.stacks);
    }

    /// False if a host was lost in it. What the others had found until then is kept.
    async fn attempt(&mut self, attempt: u32) -> bool {
        let (master, order) =
            (Arc::clone(&self.master), CaptureOrder { instance: random_id(), ..self.order.clone() });
        let mut instance = Instance::new(
            &master.board,
            order,
            self.hosts_in(|state| state != ProfileState::Failed).into_iter(),
        );
        let (earlier, mut is_whole) = (self.hosts.clone(), true);
        self.scope.refresh(&master.tuner.store.read());
        while !instance.is_over() {
            let finish = self.is_time_to_finish() || (!is_whole && attempt < MAX_ATTEMPTS);
            let events = instance.step(&self.scope.sessions, finish).await;
            self.scope.refresh(&master.tuner.store.read());
            for event in events {
                match event {
                    Event::News(mut host, news) => {
                        let before = &earlier[&host.name];
                        (host.samples, host.processes) = (
                            host.samples.saturating_add(before.samples),
                            host.processes.max(before.processes),
                        );
                        self.hosts.insert(host.name.clone(), host);
                        self.gather(news);
                    }
                    Event::Lost(name) => {
                        tracing::warn!(
                            "{name} has stopped answering in the middle of a profile, and is blacklisted"
                        );
                        master.state.lock().membership.blacklist.add(&name, Instant::now());
                        let host = self.hosts.entry(name).or_default();
                        (host.state, host.error, is_whole) =
                            (ProfileState::Failed.into(), "it has stopped answering".into(), false);
                    }
                }
            }
            self.publish(attempt, !finish);
        }
        is_whole
    }

    fn gather(&mut self, news: CaptureNews) {
        self.lost = self.lost.saturating_add(news.lost);
        for finding in news.findings.into_iter().filter(|finding| self.scope.covers(finding)) {
            for (stack, samples) in finding.stacks {
                if !samples
                    .try_into()
                    .is_ok_and(|samples| self.stacks.add((finding.segindex, finding.slice), stack, samples))
                {
                    self.lost = self.lost.saturating_add(samples);
                }
            }
            for calls in finding.calls {
                self.calls.add(SystemCalls { file: String::new(), ..calls.clone() });
                if !calls.file.is_empty() && self.files.count() < MAX_FILES {
                    self.files.add(SystemCalls { segindex: finding.segindex, ..calls });
                }
            }
        }
    }

    fn publish(&self, attempt: u32, is_sampling: bool) {
        let mut status = self.job.status.lock();
        (status.hosts, status.missing_hosts) =
            (self.hosts.values().cloned().collect(), self.hosts_in(|state| state == ProfileState::Failed));
        status.attempts = attempt;
        if is_sampling {
            status.elapsed_seconds = self.began.elapsed().min(self.duration).as_secs_f64();
        }
        if self.hosts_in(|state| state == ProfileState::Starting).is_empty() {
            status.set_state(ProfileState::Running);
        }
    }
}
