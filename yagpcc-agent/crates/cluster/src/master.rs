//! The master's side: who has joined, and the thread that puts their reports in the store.

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use prost::Message;
use tokio::sync::{Notify, oneshot};
use tonic::Status;
use yagpcc_model::{HostReport, Report, Timestamp};
use yagpcc_proto::{cluster::v1 as proto, ext::v1::HostHealth};
use yagpcc_store::{Coverage, Store};

use crate::{
    HEARTBEAT_EVERY, MAX_HOSTS, MemberIdentity, Overrides, SettingsError, Tuner,
    inbox::Inbox,
    membership::{Membership, Snapshot},
    millis,
    profiles::{Board, CaptureWorker, Jobs},
    random_id,
    statestore::Statestore,
};

const LAST_REPORTS_WITHIN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Failed,
    Stopped,
}

/// What is known of a host that has joined at some time.
#[derive(Debug, Default)]
pub(super) struct Known {
    pub health: Option<HostHealth>,
    /// `None` while it is registered.
    pub fate: Option<Fate>,
    stop_within_ms: Option<u64>,
}

#[derive(Default)]
pub(super) struct State {
    pub statestore: Statestore,
    pub membership: Membership,
    pub known: BTreeMap<String, Known>,
    /// The version of the topic that `membership` has.
    taken_version: u64,
}

impl State {
    pub fn update_membership(&mut self) {
        let topic = &self.statestore.membership;
        if std::mem::replace(&mut self.taken_version, topic.version) != topic.version {
            self.membership.take(topic.iter());
        }
    }
}

/// For the thread that applies reports. They are queued with the state locked, and so in its order.
enum Job {
    Registered(u64),
    Report(proto::Report, oneshot::Sender<proto::Receipt>),
    Gone(Fate),
    Forgotten,
}

fn work(jobs: &mpsc::Receiver<(Arc<str>, Job)>, store: &RwLock<Store>) {
    let mut inboxes = HashMap::<_, Inbox>::default();
    for (host, job) in jobs {
        let inbox = inboxes.entry(Arc::clone(&host)).or_default();
        match job {
            Job::Registered(incarnation) => inbox.register(incarnation),
            // If its stream has ended, the next report gets the same answer.
            Job::Report(message, answer) => _ = answer.send(inbox.apply(&host, message, store)),
            Job::Gone(Fate::Failed) => store.write().apply(Report::HostGone(host)),
            Job::Gone(Fate::Stopped) => {
                let (segments, running, rosters) = (Some(Vec::new()), Some(Vec::new()), Some(Vec::new()));
                store.write().apply(Report::Host(Box::new(HostReport {
                    host,
                    segments,
                    running,
                    executors: rosters,
                    ..HostReport::default()
                })));
            }
            Job::Forgotten => _ = inboxes.remove(&host),
        }
    }
}

pub struct Master {
    pub(super) identity: MemberIdentity,
    incarnation: u64,
    pub(super) tuner: Tuner,
    pub(super) state: Mutex<State>,
    /// Each stream has at most one report in it.
    jobs: mpsc::Sender<(Arc<str>, Job)>,
    /// As of the last tick, so that a heartbeat never waits for the store.
    has_coordinator: AtomicBool,
    stop: Notify,
    pub(super) board: Board,
    pub profiles: Jobs,
}

impl Master {
    pub fn start(identity: MemberIdentity, tuner: Tuner) -> io::Result<Arc<Self>> {
        let ((jobs, queue), store) = (mpsc::channel(), Arc::clone(&tuner.store));
        let has_coordinator = store.read().has_coordinator().into();
        thread::Builder::new().name("reports".into()).spawn(move || work(&queue, &store))?;
        let mut state = State::default();
        state.statestore.membership.put(&identity.host, Some(identity.member(false).encode_to_vec()));
        state.membership.recover(Instant::now());
        let master = Self {
            identity,
            incarnation: random_id(),
            tuner,
            state: state.into(),
            jobs,
            has_coordinator,
            stop: Notify::new(),
            board: Board::default(),
            profiles: Jobs::default(),
        };
        master.publish_settings();
        Ok(Arc::new(master))
    }

    fn queue(&self, host: &str, job: Job) {
        // Without the thread, whose panic has been printed, reports go unanswered and stay with their hosts.
        let _ = self.jobs.send((host.into(), job));
    }

    /// Runs the failure detector and this host's captures, until this agent is asked to stop.
    pub async fn run(&self) {
        let station = CaptureWorker::new(self.tuner.collector.clone());
        let mut captures = std::pin::pin!(self.board.serve(&self.identity.host, &station));
        loop {
            tokio::select! {
                () = self.stop.notified() => return,
                () = tokio::time::sleep(HEARTBEAT_EVERY) => self.tick(),
                never = &mut captures => match never {},
            }
        }
    }

    /// The members, and the hosts that have segments and do not report.
    pub(super) fn roll_call(&self) -> (Arc<Snapshot>, Vec<String>) {
        let (store, now) = (self.tuner.store.read(), Timestamp::now());
        let absent = store
            .coverage
            .completeness(now, None, now)
            .missing
            .into_iter()
            .flatten()
            .map(Into::into)
            .collect();
        drop(store);
        let mut state = self.state.lock();
        state.update_membership();
        (state.membership.snapshot(Instant::now()), absent)
    }

    pub(super) async fn exchange_captures(
        &self,
        request: proto::CaptureRequest,
    ) -> Result<proto::CaptureOrders, Status> {
        let host = self.state.lock().statestore.subscriber(request.registration)?.host.clone();
        Ok(proto::CaptureOrders { orders: self.board.exchange(&host, request.news).await })
    }

    /// Gives the hosts a moment to report their parts of the last statements, which history then has whole.
    pub async fn await_last_reports(&self) {
        let (began, wanted) = (Instant::now(), Coverage::last_work(Timestamp::now()));
        while began.elapsed() < LAST_REPORTS_WITHIN
            && self.tuner.store.read().coverage.settled(wanted) < wanted
        {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    fn tick(&self) {
        if let Some(store) = self.tuner.store.try_read_for(Duration::from_millis(10)) {
            self.has_coordinator.store(store.has_coordinator(), Ordering::Relaxed);
            if store.unplaced_work().is_some() {
                self.tuner.collector.reinspect_greenplum();
            }
        }
        let mut state = self.state.lock();
        let (suspects, failed) = state.statestore.tick();
        for host in &suspects {
            state.membership.blacklist.add(host, Instant::now());
        }
        for host in failed {
            tracing::warn!("the agent on {host} has failed: its heartbeats have stopped");
            self.part(&mut state, &host, Fate::Failed);
        }
    }

    fn part(&self, state: &mut State, host: &str, fate: Fate) {
        let known = state.known.entry(host.into()).or_default();
        (known.fate, known.stop_within_ms) = (Some(fate), None);
        self.queue(host, Job::Gone(fate));
    }

    pub(super) fn has_coordinator(&self) -> bool {
        self.tuner.store.read().has_coordinator()
    }

    pub(super) fn is_standby(&self) -> bool {
        let store = self.tuner.store.read();
        store.collector.has_standby() && !store.has_coordinator()
    }

    pub(super) fn register(
        &self,
        request: proto::RegisterRequest,
        address: &str,
    ) -> Result<proto::Registration, Status> {
        if self.is_standby() {
            return Err(Status::failed_precondition(
                "this master's coordinator is a standby, and it waits for its promotion",
            ));
        }
        if request.host == self.identity.host {
            return Err(Status::already_exists(format!(
                "{} is the master's own name; pass another --hostname",
                request.host
            )));
        }
        let mut state = self.state.lock();
        let (id, protocol) = state.statestore.register(&request, address.into())?;
        if state.known.len() >= 2 * MAX_HOSTS {
            state
                .known
                .extract_if(.., |host, it| it.fate.is_some() && *host != request.host)
                .for_each(|(host, _)| self.queue(&host, Job::Forgotten));
        }
        state.known.entry(request.host.clone()).or_default().fate = None;
        self.queue(&request.host, Job::Registered(request.incarnation));
        drop(state);
        tracing::info!("the agent on {} has joined from {address}", request.host);

        let theirs = Overrides(request.settings.into_iter().collect());
        let newer = |ours: &Overrides| {
            if theirs.revision() > ours.revision() {
                theirs.check().map(|()| theirs)
            } else {
                Ok(ours.clone())
            }
        };
        if let Err(error) = self.change_settings(newer) {
            tracing::warn!("cannot take the newer settings that {} has: {error}", request.host);
        }
        Ok(proto::Registration {
            id,
            protocol,
            master_incarnation: self.incarnation,
            time: Timestamp::now().0,
        })
    }

    pub(super) fn heartbeat(&self, heartbeat: proto::Heartbeat) -> Result<proto::HeartbeatReply, Status> {
        let state = &mut *self.state.lock();
        let subscriber = state.statestore.subscriber(heartbeat.registration)?;
        subscriber.missed = 0;
        let known = state.known.entry(subscriber.host.clone()).or_default();
        // The request is repeated until a heartbeat after it shows that it has arrived.
        let is_stopping = heartbeat.health.as_ref().is_some_and(|health| health.shutdown.is_some());
        let stop_within_ms = if is_stopping { known.stop_within_ms.take() } else { known.stop_within_ms };
        known.health = heartbeat.health;
        let has_coordinator = self.has_coordinator.load(Ordering::Relaxed);
        Ok(proto::HeartbeatReply { time: Timestamp::now().0, has_coordinator, stop_within_ms })
    }

    pub(super) fn unregister(&self, last: proto::Heartbeat) -> Result<proto::HeartbeatReply, Status> {
        let registration = last.registration;
        let (reply, mut state) = (self.heartbeat(last)?, self.state.lock());
        if let Some(host) = state.statestore.unregister(registration) {
            tracing::info!("the agent on {host} has stopped");
            self.part(&mut state, &host, Fate::Stopped);
        }
        Ok(reply)
    }

    pub(super) async fn exchange_topics(
        &self,
        request: proto::TopicRequest,
    ) -> Result<proto::TopicUpdate, Status> {
        let pause = self.state.lock().statestore.take(&request)?;
        tokio::time::sleep(pause).await;
        self.state.lock().statestore.update_for(request.registration)
    }

    pub(super) async fn take_report(&self, report: proto::Report) -> Result<proto::Receipt, Status> {
        let (answer, receipt) = oneshot::channel();
        self.queue(
            &self.state.lock().statestore.subscriber(report.registration)?.host,
            Job::Report(report, answer),
        );
        receipt.await.map_err(|_| Status::internal("the master has stopped taking reports, which is a bug"))
    }

    fn publish_settings(&self) {
        let in_force = self.tuner.in_force.lock();
        let entries = in_force.0.iter().map(|(key, value)| (key.clone(), value.clone().into_bytes()));
        self.state.lock().statestore.settings.replace(&entries.collect());
    }

    pub fn change_settings(
        &self,
        change: impl FnOnce(&Overrides) -> Result<Overrides, SettingsError>,
    ) -> Result<Overrides, SettingsError> {
        self.tuner.change(change)?;
        self.publish_settings();
        Ok(self.tuner.in_force.lock().clone())
    }

    /// With no `within`, the host keeps its own deadline.
    pub fn stop_agent(&self, host: &str, within: Option<Duration>) -> Result<(), Status> {
        if host == self.identity.host {
            self.stop.notify_one();
            return Ok(());
        }
        match self.state.lock().known.get_mut(host) {
            Some(Known { fate: None, stop_within_ms, .. }) => {
                *stop_within_ms = Some(within.map_or(0, millis));
            }
            Some(_) => {
                return Err(Status::failed_precondition(format!(
                    "the agent on {host} is gone already, or cannot be reached"
                )));
            }
            None => return Err(Status::not_found("no agent has that name; `yagpcc cluster` lists them")),
        }
        Ok(())
    }
}
