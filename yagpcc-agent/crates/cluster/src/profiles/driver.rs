//! Sees one profile through: chooses its hosts, tries again when one is lost, and publishes the result.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tonic::Status;
use yagpcc_proto::{
    cluster::v1::{CaptureNews, CaptureOrder},
    ext::v1::{ProfileHost, ProfileState, StartProfileRequest},
};
use yagpcc_store::Store;

use super::{
    attempt::{AttemptEvent, ProfileAttempt},
    dispatcher::CaptureDispatcher,
    job::Job,
    results::ProfileResults,
    scope::{ProfileScope, ProfileTarget},
};
use crate::{protocol::random_id, statestore::MembershipSnapshot};

/// The most attempts at one profile. The last goes on without any host that is lost in it.
const MAX_ATTEMPTS: u32 = 3;

/// What a profile needs from the master that runs it.
pub trait ProfiledCluster: Send + Sync + 'static {
    fn members(&self) -> Arc<MembershipSnapshot>;

    /// Lists the hosts that have segments and are not reporting.
    fn absent_hosts(&self) -> Vec<String>;

    /// Leaves a host out of profiles for a while.
    fn blacklist(&self, host: &str);

    fn dispatcher(&self) -> &CaptureDispatcher;

    fn read_store(&self, view: impl FnOnce(&Store));
}

/// The progress of each host, by its name.
type ProfileHosts = BTreeMap<String, ProfileHost>;

/// Lists the hosts of `group`, or with an empty one all hosts. Those that cannot take part start as failed.
fn choose_hosts(cluster: &impl ProfiledCluster, group: &str) -> Result<ProfileHosts, Status> {
    // A host with no agent is in no group.
    let absent = if group.is_empty() { cluster.absent_hosts() } else { Vec::new() };
    let snapshot = cluster.members();
    if !group.is_empty() && !snapshot.groups.contains_key(group) {
        return Err(Status::not_found("no host is in that group; `yagpcc cluster` lists them"));
    }
    let mut hosts = ProfileHosts::new();
    let mut add = |name: &str, state: ProfileState, error: &str| {
        let host = ProfileHost {
            name: name.into(),
            state: state.into(),
            error: error.into(),
            ..ProfileHost::default()
        };
        hosts.insert(name.into(), host);
    };
    for name in &absent {
        add(name, ProfileState::Failed, "it has segments, and no agent that answers");
    }
    for (name, member) in &snapshot.members {
        if !group.is_empty() && member.group != group {
            continue;
        }
        if snapshot.groups[&member.group].contains(name) {
            add(name, ProfileState::Starting, "");
        } else if member.quiescing {
            add(name, ProfileState::Failed, "its agent is stopping");
        } else {
            add(name, ProfileState::Failed, "it is blacklisted");
        }
    }
    Ok(hosts)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum AttemptOutcome {
    Complete,
    /// A host was lost. What the others had found until then is kept.
    LostHost,
}

/// The task that runs one profile.
pub struct ProfileDriver<C> {
    cluster: Arc<C>,
    job: Arc<Job>,
    scope: ProfileScope,
    /// What the orders of all attempts have in common.
    order: CaptureOrder,
    began: Instant,
    duration: Duration,
    /// The number of the present attempt, from 1.
    attempt: u32,
    /// The time spent sampling, which leaves out the wait for the hosts' results.
    sampled_for: Duration,
    hosts: ProfileHosts,
    results: ProfileResults,
}

impl<C: ProfiledCluster> ProfileDriver<C> {
    /// Chooses the hosts, and publishes the job's first status.
    pub fn new(
        cluster: Arc<C>,
        job: Arc<Job>,
        target: ProfileTarget,
        request: &StartProfileRequest,
    ) -> Result<Self, Status> {
        let mut driver = Self {
            hosts: choose_hosts(&*cluster, &request.host_group)?,
            cluster,
            job,
            scope: ProfileScope::new(target),
            order: CaptureOrder {
                hertz: request.hertz,
                syscalls: request.syscalls,
                ..CaptureOrder::default()
            },
            began: Instant::now(),
            duration: Duration::from_secs(request.seconds.into()),
            attempt: 1,
            sampled_for: Duration::ZERO,
            results: ProfileResults::default(),
        };
        driver.note_sampling();
        driver.publish_progress();
        Ok(driver)
    }

    pub async fn run(mut self) {
        while self.run_attempt().await == AttemptOutcome::LostHost
            && self.may_retry()
            && !self.is_time_to_finish()
        {
            self.attempt += 1;
        }
        let state =
            if self.has_host_in(ProfileState::Done) { ProfileState::Done } else { ProfileState::Failed };
        // The status stays locked, so whoever sees the final state also finds the stacks.
        let mut status = self.job.status.lock();
        let stacks = self.results.summarize(&mut status);
        status.set_state(state);
        self.job.stacks.get_or_init(|| stacks);
    }

    async fn run_attempt(&mut self) -> AttemptOutcome {
        let cluster = Arc::clone(&self.cluster);
        let order = CaptureOrder { instance: random_id(), ..self.order.clone() };
        let hosts = self.host_names(|state| state != ProfileState::Failed);
        let mut attempt = ProfileAttempt::new(cluster.dispatcher(), order, hosts);
        let earlier = self.hosts.clone();
        let mut outcome = AttemptOutcome::Complete;
        cluster.read_store(|store| self.scope.refresh(store));
        while !attempt.is_over() {
            let will_retry = outcome == AttemptOutcome::LostHost && self.may_retry();
            let is_finishing = self.is_time_to_finish() || will_retry;
            if is_finishing {
                attempt.finish();
            }
            let events = attempt.step(&self.scope.sessions).await;
            // The scope must know the latest statements before it is asked about findings.
            cluster.read_store(|store| self.scope.refresh(store));
            for event in events {
                match event {
                    AttemptEvent::News(host, news) => self.on_news(host, news, &earlier),
                    AttemptEvent::Lost(name) => {
                        self.on_lost(name);
                        outcome = AttemptOutcome::LostHost;
                    }
                }
            }
            if !is_finishing {
                self.note_sampling();
            }
            self.publish_progress();
        }
        outcome
    }

    /// Adds a host's progress to what it had after the `earlier` attempts, and keeps its findings.
    fn on_news(&mut self, mut host: ProfileHost, news: CaptureNews, earlier: &ProfileHosts) {
        let before = &earlier[&host.name];
        host.samples = host.samples.saturating_add(before.samples);
        host.processes = host.processes.max(before.processes);
        self.hosts.insert(host.name.clone(), host);
        self.results.add_lost(news.lost);
        for finding in news.findings {
            if self.scope.covers(&finding) {
                self.results.add(finding);
            }
        }
    }

    fn on_lost(&mut self, name: String) {
        tracing::warn!("{name} has stopped answering in the middle of a profile, and is blacklisted");
        self.cluster.blacklist(&name);
        let host = self.hosts.entry(name).or_default();
        host.set_state(ProfileState::Failed);
        host.error = "it has stopped answering".into();
    }

    fn note_sampling(&mut self) {
        self.sampled_for = self.began.elapsed().min(self.duration);
    }

    fn publish_progress(&self) {
        let mut status = self.job.status.lock();
        status.hosts = self.hosts.values().cloned().collect();
        status.missing_hosts = self.host_names(|state| state == ProfileState::Failed);
        status.attempts = self.attempt;
        status.elapsed_seconds = self.sampled_for.as_secs_f64();
        if !self.has_host_in(ProfileState::Starting) {
            status.set_state(ProfileState::Running);
        }
    }

    const fn may_retry(&self) -> bool {
        self.attempt < MAX_ATTEMPTS
    }

    fn is_time_to_finish(&self) -> bool {
        self.began.elapsed() >= self.duration || self.scope.is_over() || self.job.is_stop_requested()
    }

    fn has_host_in(&self, state: ProfileState) -> bool {
        self.hosts.values().any(|host| host.state() == state)
    }

    fn host_names(&self, is_wanted: impl Fn(ProfileState) -> bool) -> Vec<String> {
        self.hosts.values().filter(|host| is_wanted(host.state())).map(|host| host.name.clone()).collect()
    }
}
