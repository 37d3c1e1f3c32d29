//! The master agent: answers each message of the protocol, and detects hosts that have failed.

use std::{
    io,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prost::Message;
use tokio::{
    sync::{Notify, oneshot},
    time::sleep,
};
use tonic::Status;
use yagpcc_host::LocalHost;
use yagpcc_model::{Timestamp, WorkSpan};
use yagpcc_proto::cluster::v1 as proto;
use yagpcc_store::Store;

use super::{
    hosts::{Departure, MasterState},
    report_queue::{HostEvent, ReportQueue},
};
use crate::{
    profiles::{CaptureDispatcher, CaptureWorker, ProfileRegistry, ProfiledCluster},
    protocol::{HEARTBEAT_INTERVAL, MAX_HOSTS, MemberIdentity, millis, random_id},
    settings::{Overrides, SettingsError, Tuner},
    statestore::MembershipSnapshot,
    store_access,
};

/// How long a master that is stopping waits for the hosts' last reports.
const LAST_REPORTS_TIMEOUT: Duration = Duration::from_secs(2);
const LAST_REPORTS_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// When this many hosts are known, those that have left are forgotten.
const MAX_KNOWN_HOSTS: usize = 2 * MAX_HOSTS;

/// The agent beside the coordinator, which the other agents join.
pub struct Master {
    pub(super) identity: MemberIdentity,
    /// Tells this process from any earlier master.
    incarnation: u64,
    pub(super) tuner: Tuner,
    pub(crate) local_host: Arc<LocalHost>,
    pub(super) state: Mutex<MasterState>,
    reports: ReportQueue,
    /// Whether a coordinator ran here on the last tick. Heartbeats use this, so as not to wait for the store.
    had_coordinator: AtomicBool,
    stop_requested: Notify,
    dispatcher: CaptureDispatcher,
    pub profiles: ProfileRegistry,
}

impl Master {
    /// Makes a master whose only member is itself, and starts its threads.
    pub fn start(identity: MemberIdentity, tuner: Tuner) -> io::Result<Arc<Self>> {
        let mut state = MasterState::default();
        state.statestore.membership.put(&identity.host, Some(identity.member().encode_to_vec()));
        state.membership.begin_recovery(Instant::now());
        let master = Self {
            identity,
            incarnation: random_id(),
            state: Mutex::new(state),
            had_coordinator: AtomicBool::new(store_access::has_coordinator(&tuner.store)),
            reports: ReportQueue::start(tuner.store.clone())?,
            local_host: LocalHost::start(tuner.collector.servers.clone())?,
            tuner,
            stop_requested: Notify::new(),
            dispatcher: CaptureDispatcher::default(),
            profiles: ProfileRegistry::default(),
        };
        master.publish_settings();
        Ok(Arc::new(master))
    }

    /// Runs the failure detector and this host's captures, until this agent is asked to stop.
    pub async fn run(&self) {
        let worker = CaptureWorker::new(self.tuner.collector.clone());
        let mut captures = pin!(self.dispatcher.serve_locally(&self.identity.host, &worker));
        loop {
            tokio::select! {
                () = self.stop_requested.notified() => return,
                () = sleep(HEARTBEAT_INTERVAL) => self.tick(),
                never = &mut captures => match never {},
            }
        }
    }

    fn tick(&self) {
        if let Some(view) = store_access::try_tick_view(&self.tuner.store) {
            self.had_coordinator.store(view.has_coordinator, Ordering::Relaxed);
            if view.has_unplaced_work {
                self.tuner.collector.reinspect_greenplum();
            }
        }
        let mut state = self.state.lock();
        let silent = state.statestore.tick();
        for host in &silent.suspect {
            state.membership.blacklist.add(host, Instant::now());
        }
        for host in &silent.failed {
            tracing::warn!("the agent on {host} has failed: its heartbeats have stopped");
            self.on_departure(&mut state, host, Departure::Failed);
        }
    }

    fn on_departure(&self, state: &mut MasterState, host: &str, departure: Departure) {
        let known = state.hosts.entry(host.into()).or_default();
        known.departure = Some(departure);
        known.stop_within_ms = None;
        known.surveys = None;
        known.outsiders = None;
        self.reports.push(host, HostEvent::Departed(departure));
    }

    /// Gives the hosts a moment to report their parts of the last statements, so history has them whole.
    pub async fn await_last_reports(&self) {
        let began = Instant::now();
        let last_work = WorkSpan::last_work(Timestamp::now());
        while began.elapsed() < LAST_REPORTS_TIMEOUT
            && !store_access::is_settled(&self.tuner.store, last_work)
        {
            sleep(LAST_REPORTS_POLL_INTERVAL).await;
        }
    }

    /// Changes the overrides here, publishes them to the other hosts, and returns those now in force.
    pub fn change_settings(
        &self,
        change: impl FnOnce(&Overrides) -> Result<Overrides, SettingsError>,
    ) -> Result<Overrides, SettingsError> {
        self.tuner.change(change)?;
        self.publish_settings();
        Ok(self.tuner.overrides())
    }

    fn publish_settings(&self) {
        // The overrides stay locked, so that older ones cannot be published after newer ones.
        let in_force = self.tuner.in_force.lock();
        let entries = in_force.0.iter().map(|(key, value)| (key.clone(), value.clone().into_bytes()));
        self.state.lock().statestore.settings.replace(&entries.collect());
    }

    /// Asks the agent on `host` to stop. With no `within`, that agent keeps its own deadline.
    pub fn stop_agent(&self, host: &str, within: Option<Duration>) -> Result<(), Status> {
        if host == self.identity.host {
            self.stop_requested.notify_one();
            return Ok(());
        }
        let mut state = self.state.lock();
        let Some(known) = state.hosts.get_mut(host) else {
            return Err(Status::not_found("no agent has that name; `yagpcc cluster` lists them"));
        };
        if known.departure.is_some() {
            return Err(Status::failed_precondition(format!(
                "the agent on {host} is gone already, or cannot be reached"
            )));
        }
        known.stop_within_ms = Some(within.map_or(0, millis));
        Ok(())
    }
}

/// The answers to the protocol's messages.
impl Master {
    pub(super) fn describe(&self) -> proto::Description {
        proto::Description { has_coordinator: store_access::has_coordinator(&self.tuner.store) }
    }

    pub(super) fn register(
        &self,
        request: proto::RegisterRequest,
        address: &str,
    ) -> Result<proto::Registration, Status> {
        let host = &request.host;
        if store_access::is_standby(&self.tuner.store) {
            return Err(Status::failed_precondition(
                "this master's coordinator is a standby, and it waits for its promotion",
            ));
        }
        if *host == self.identity.host {
            return Err(Status::already_exists(format!(
                "{host} is the master's own name; pass another --hostname"
            )));
        }
        let mut state = self.state.lock();
        let admission = state.statestore.register(&request, address.into())?;
        if state.hosts.len() >= MAX_KNOWN_HOSTS {
            let departed =
                state.hosts.extract_if(.., |name, known| known.departure.is_some() && name != host);
            for (name, _) in departed {
                self.reports.push(&name, HostEvent::Forgotten);
            }
        }
        let known = state.hosts.entry(host.clone()).or_default();
        known.departure = None;
        known.surveys = None;
        self.reports.push(host, HostEvent::Registered { incarnation: request.incarnation });
        drop(state);
        tracing::info!("the agent on {host} has joined from {address}");

        self.adopt_if_newer(host, Overrides(request.settings.into_iter().collect()));
        Ok(proto::Registration {
            id: admission.registration,
            protocol: admission.protocol,
            master_incarnation: self.incarnation,
            time: Timestamp::now().0,
            has_surveys: true,
        })
    }

    /// Adopts a joining host's overrides if they are newer, as they are after a failover.
    fn adopt_if_newer(&self, host: &str, theirs: Overrides) {
        let adopted = self.change_settings(|ours| {
            if theirs.revision() > ours.revision() { theirs.validated() } else { Ok(ours.clone()) }
        });
        if let Err(error) = adopted {
            tracing::warn!("cannot take the newer settings that {host} has: {error}");
        }
    }

    pub(super) fn on_heartbeat(&self, heartbeat: proto::Heartbeat) -> Result<proto::HeartbeatReply, Status> {
        let state = &mut *self.state.lock();
        let subscriber = state.statestore.subscriber(heartbeat.registration)?;
        subscriber.on_heartbeat();
        let known = state.hosts.entry(subscriber.host.clone()).or_default();
        // A request to stop is repeated until a heartbeat shows that the agent is stopping, and once
        // more then, since the agent may have begun to stop with a later deadline.
        let stop_within_ms = known.stop_within_ms;
        if heartbeat.health.as_ref().is_some_and(|health| health.shutdown.is_some()) {
            known.stop_within_ms = None;
        }
        known.health = heartbeat.health;
        known.outsiders = heartbeat.outsiders.map(|outsiders| outsiders.busiest);
        let wants_outsiders = std::mem::take(&mut known.wants_outsiders);
        let has_coordinator = self.had_coordinator.load(Ordering::Relaxed);
        Ok(proto::HeartbeatReply {
            time: Timestamp::now().0,
            has_coordinator,
            stop_within_ms,
            wants_outsiders,
        })
    }

    pub(super) fn unregister(
        &self,
        last_heartbeat: proto::Heartbeat,
    ) -> Result<proto::HeartbeatReply, Status> {
        let registration = last_heartbeat.registration;
        let reply = self.on_heartbeat(last_heartbeat)?;
        let mut state = self.state.lock();
        if let Some(host) = state.statestore.unregister(registration) {
            tracing::info!("the agent on {host} has stopped");
            self.on_departure(&mut state, &host, Departure::Stopped);
        }
        Ok(reply)
    }

    /// Answers a subscriber with what it lacks, once its next update is due.
    pub(super) async fn on_topic_request(
        &self,
        request: proto::TopicRequest,
    ) -> Result<proto::TopicUpdate, Status> {
        let pause = self.state.lock().statestore.on_topic_request(&request)?;
        sleep(pause).await;
        self.state.lock().statestore.update_for(request.registration)
    }

    pub(super) async fn on_report(&self, report: proto::Report) -> Result<proto::Receipt, Status> {
        let (reply, receipt) = oneshot::channel();
        {
            let mut state = self.state.lock();
            let subscriber = state.statestore.subscriber(report.registration)?;
            self.reports.push(&subscriber.host, HostEvent::Report { report, reply });
        }
        receipt.await.map_err(|_| Status::internal("the master has stopped taking reports, which is a bug"))
    }

    pub(super) async fn on_capture_request(
        &self,
        request: proto::CaptureRequest,
    ) -> Result<proto::CaptureOrders, Status> {
        let host = self.state.lock().statestore.subscriber(request.registration)?.host.clone();
        Ok(proto::CaptureOrders { orders: self.dispatcher.exchange(&host, request.news).await })
    }
}

impl ProfiledCluster for Master {
    fn members(&self) -> Arc<MembershipSnapshot> {
        self.state.lock().current_membership().snapshot(Instant::now())
    }

    fn absent_hosts(&self) -> Vec<String> {
        store_access::absent_hosts(&self.tuner.store)
    }

    fn blacklist(&self, host: &str) {
        self.state.lock().membership.blacklist.add(host, Instant::now());
    }

    fn dispatcher(&self) -> &CaptureDispatcher {
        &self.dispatcher
    }

    fn read_store(&self, view: impl FnOnce(&Store)) {
        store_access::read(&self.tuner.store, view);
    }
}
