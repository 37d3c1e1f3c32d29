//! Finds the master, registers with it, and keeps the protocol's streams going.

use std::{
    convert::Infallible,
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prost::Message;
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{sleep, sleep_until, timeout_at},
};
use yagpcc_host::{LocalHost, OutsiderWatch};
use yagpcc_model::Timestamp;
use yagpcc_proto::{cluster::v1 as proto, ext::v1::HostHealth};

use super::{
    clock::MasterClock,
    connection::{
        DELAYED_ANSWER_TIMEOUT, LinkError, MasterAddress, MasterClient, PROMPT_ANSWER_TIMEOUT, RequestStream,
        within,
    },
    shutdown::Shutdown,
};
use crate::{
    profiles::CaptureWorker,
    protocol::{
        HEARTBEAT_INTERVAL, MEMBERSHIP_TOPIC, MemberIdentity, PROTOCOL_VERSIONS, SETTINGS_TOPIC,
        answer_survey, random_id,
    },
    settings::Overrides,
    statestore::{Membership, Replica},
};

const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(100);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(2);

const REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// A report over this size is followed by twice the usual pause.
const LARGE_REPORT_BYTES: usize = 32 << 10;

/// The host on whose behalf a [`Link`] talks to the master: a real one, or one in a benchmark.
pub trait LinkedHost: Send + Sync {
    /// Called before the first report under each registration.
    fn on_registration(&self);

    /// Makes the next report. The link fills in the registration and the clock offset.
    fn report(&self) -> proto::Report;

    fn on_receipt(&self, receipt: &proto::Receipt);

    fn health(&self) -> HostHealth;

    fn shutdown(&self) -> &Shutdown;

    /// Returns the overrides in force on the host.
    fn settings(&self) -> Overrides;

    /// Puts the cluster's overrides in force. Returns false if it could not, and wants them offered again.
    fn adopt_settings(&self, settings: Overrides) -> bool;

    /// Returns what runs the host's captures, or `None` if the host takes no part in profiles.
    fn capture_worker(&self) -> Option<&CaptureWorker> {
        None
    }

    /// Returns what reads the host's processes, or `None` if the host answers no questions about them.
    fn local_host(&self) -> Option<&LocalHost> {
        None
    }
}

/// The master with which this agent is registered.
struct JoinedMaster {
    name: String,
    client: MasterClient,
    registration: u64,
}

/// Everything behind the link's lock.
#[derive(Default)]
pub(super) struct LinkState {
    joined: Option<JoinedMaster>,
    /// Why there is no master. It is empty while there is one.
    pub error: String,
    master_incarnation: u64,
    /// Whether the master's last answer said that it is beside a running coordinator.
    master_has_coordinator: bool,
    clock: MasterClock,
    /// The size of all the reports sent so far.
    sent_bytes: u64,
    pub membership: Membership,
}

impl LinkState {
    pub fn master_name(&self) -> Option<&str> {
        self.joined.as_ref().map(|joined| joined.name.as_str())
    }

    /// Returns how far this host's clock is behind the master's, in nanoseconds.
    fn clock_offset(&self) -> i64 {
        self.clock.offset(Instant::now(), Timestamp::now())
    }
}

/// A segment agent's link to its master.
pub struct Link<H> {
    pub(super) identity: MemberIdentity,
    pub local: H,
    /// The coordinator's master and the standby's, in any order.
    masters: Vec<MasterAddress>,
    /// Tells this process from any other that gives the same host name.
    incarnation: u64,
    pub(super) state: Mutex<LinkState>,
    /// Cuts short the pause before the next report.
    pub(super) report_now: Notify,
}

/// Returns between half and all of `pause`, so that hosts that lost their master together do not all
/// come back together.
fn jittered(pause: Duration) -> Duration {
    let random_byte = u32::from(random_id().to_le_bytes()[1]);
    pause / 2 + pause / 2 * random_byte / 255
}

impl<H: LinkedHost> Link<H> {
    pub fn new(identity: MemberIdentity, masters: Vec<MasterAddress>, local: H) -> Arc<Self> {
        let state = LinkState { error: "it has not been asked yet".into(), ..LinkState::default() };
        Arc::new(Self {
            identity,
            local,
            masters,
            incarnation: random_id(),
            state: Mutex::new(state),
            report_now: Notify::new(),
        })
    }

    /// Stays joined to a master, and looks for one again, with growing pauses, whenever it is lost.
    pub async fn run(&self) -> Infallible {
        if self.masters.is_empty() {
            self.state.lock().error = "none is set".into();
            return pending().await;
        }
        let mut pause = FIRST_RETRY_PAUSE;
        loop {
            let mut reasons = Vec::new();
            for master in self.candidates().await {
                let Err(LinkError(reason)) = self.stay_joined(master).await;
                if let Some(worker) = self.local.capture_worker() {
                    worker.apply_orders(Vec::new());
                }
                reasons.push(format!("{}: {reason}", master.name));
                let had_joined = self.state.lock().joined.take().is_some();
                if had_joined {
                    pause = FIRST_RETRY_PAUSE;
                    break;
                }
            }
            self.set_error(&reasons.join("; "));
            sleep(jittered(pause)).await;
            pause = MAX_RETRY_PAUSE.min(2 * pause);
        }
    }

    /// Notes why there is no master, and logs it unless the reason is the same as last time.
    fn set_error(&self, error: &str) {
        let previous = std::mem::replace(&mut self.state.lock().error, error.into());
        if previous != error {
            tracing::warn!("no master, so reports are buffered: {error:?}");
        }
    }

    /// Returns the masters to try: the one beside a running coordinator, or else all of them.
    async fn candidates(&self) -> Vec<&MasterAddress> {
        let preferred = if self.masters.len() > 1 { self.find_coordinator().await } else { None };
        match preferred {
            Some(name) => self.masters.iter().filter(|master| master.name == name).collect(),
            None => self.masters.iter().collect(),
        }
    }

    /// Asks all masters at once, and names the first to say that it is beside a running coordinator.
    async fn find_coordinator(&self) -> Option<String> {
        let ask = |master: MasterAddress| async move { (master.has_coordinator().await, master.name) };
        let mut answers: JoinSet<_> = self.masters.iter().cloned().map(ask).collect();
        while let Some(answer) = answers.join_next().await {
            if let Ok((true, name)) = answer {
                return Some(name);
            }
        }
        None
    }

    /// Registers with a master, and runs the streams until one of them fails.
    async fn stay_joined(&self, master: &MasterAddress) -> Result<Infallible, LinkError> {
        // Heartbeats have a connection of their own, so that no large report holds them up.
        let mut control = master.connect().await?;
        let bulk = master.connect().await?;
        let proto::Registration { id: registration, has_surveys, .. } =
            self.register(master, &mut control).await?;
        tracing::info!("joined the master at {}", master.name);
        self.local.on_registration();
        tokio::select! {
            lost = self.send_heartbeats(control, registration) => lost,
            lost = self.follow_topics(bulk.clone(), registration) => lost,
            lost = self.run_captures(bulk.clone(), registration) => lost,
            lost = self.answer_surveys(bulk.clone(), registration), if has_surveys => lost,
            lost = self.send_reports(bulk, registration) => lost,
            lost = self.watch_for_failover(master) => lost,
        }
    }

    async fn register(
        &self,
        master: &MasterAddress,
        client: &mut MasterClient,
    ) -> Result<proto::Registration, LinkError> {
        let request = proto::RegisterRequest {
            host: self.identity.host.clone(),
            incarnation: self.incarnation,
            oldest_protocol: *PROTOCOL_VERSIONS.start(),
            newest_protocol: *PROTOCOL_VERSIONS.end(),
            settings: self.local.settings().0.into_iter().collect(),
        };
        let asked = Instant::now();
        let reply = within(PROMPT_ANSWER_TIMEOUT, client.register(request)).await?.into_inner();
        let mut state = self.state.lock();
        if state.master_incarnation != reply.master_incarnation {
            state.master_incarnation = reply.master_incarnation;
            state.membership.begin_recovery(asked);
            state.clock = MasterClock::default();
        }
        state.clock.observe(asked, Instant::now(), Timestamp(reply.time));
        state.joined =
            Some(JoinedMaster { name: master.name.clone(), client: client.clone(), registration: reply.id });
        state.error.clear();
        state.master_has_coordinator = true;
        Ok(reply)
    }

    /// Returns the host's health, with the link's own figures added.
    pub(super) fn health(&self) -> HostHealth {
        let health = self.local.health();
        let state = self.state.lock();
        HostHealth {
            sent_bytes: state.sent_bytes,
            clock_offset_ms: state.clock_offset() / 1_000_000,
            ..health
        }
    }

    async fn send_heartbeats(
        &self,
        mut client: MasterClient,
        registration: u64,
    ) -> Result<Infallible, LinkError> {
        let mut stream = RequestStream::open(|requests| client.heartbeats(requests)).await?;
        loop {
            let watch = self.local.local_host().map(|host| &host.outsiders);
            let outsiders = watch.and_then(OutsiderWatch::latest).map(|busiest| proto::Outsiders { busiest });
            let heartbeat = proto::Heartbeat { registration, health: Some(self.health()), outsiders };
            let asked = Instant::now();
            let reply = stream.ask(heartbeat, PROMPT_ANSWER_TIMEOUT).await?;
            {
                let mut state = self.state.lock();
                state.clock.observe(asked, Instant::now(), Timestamp(reply.time));
                state.master_has_coordinator = reply.has_coordinator;
            }
            if let Some(watch) = watch.filter(|_| reply.wants_outsiders) {
                watch.want();
            }
            match reply.stop_within_ms {
                None => {}
                Some(0) => self.local.shutdown().begin(None),
                Some(millis) => self.local.shutdown().begin(Some(Duration::from_millis(millis))),
            }
            sleep_until((asked + HEARTBEAT_INTERVAL).into()).await;
        }
    }

    /// Keeps copies of the topics. The master sets the pace, by holding back each answer.
    async fn follow_topics(
        &self,
        mut client: MasterClient,
        registration: u64,
    ) -> Result<Infallible, LinkError> {
        let mut stream = RequestStream::open(|requests| client.topics(requests)).await?;
        let mut members = Replica::default();
        let mut settings = Replica::default();
        let mut skipped = false;
        loop {
            let versions =
                [(MEMBERSHIP_TOPIC.into(), members.version), (SETTINGS_TOPIC.into(), settings.version)];
            let member = self.unlisted_entry(&members);
            let request = proto::TopicRequest { registration, versions: versions.into(), skipped, member };
            let mut deltas = stream.ask(request, DELAYED_ANSWER_TIMEOUT).await?.deltas;
            skipped = false;
            if let Some(delta) = deltas.remove(MEMBERSHIP_TOPIC) {
                // After a delta that does not fit, an empty copy asks for the whole topic.
                members = members.after(delta).unwrap_or_default();
                self.apply_members(&members);
            }
            if let Some(delta) = deltas.remove(SETTINGS_TOPIC) {
                match settings.after(delta) {
                    Some(updated) if self.local.adopt_settings(to_overrides(&updated)) => settings = updated,
                    _ => skipped = true,
                }
            }
        }
    }

    /// Returns this agent's entry for the membership topic, unless the topic has it as it is.
    fn unlisted_entry(&self, members: &Replica) -> Option<proto::Member> {
        let quiescing = self.local.shutdown().schedule().is_some();
        let entry = proto::Member { quiescing, ..self.identity.member() };
        let is_listed = members.entries.get(&self.identity.host) == Some(&entry.encode_to_vec());
        if is_listed { None } else { Some(entry) }
    }

    fn apply_members(&self, members: &Replica) {
        let membership = &mut self.state.lock().membership;
        membership.apply(members.entries.iter());
        // A recovery keeps the members of the last snapshot, so that must be up to date.
        membership.snapshot(Instant::now());
    }

    async fn send_reports(
        &self,
        mut client: MasterClient,
        registration: u64,
    ) -> Result<Infallible, LinkError> {
        let mut stream = RequestStream::open(|requests| client.reports(requests)).await?;
        loop {
            let began = Instant::now();
            let mut report = proto::Report { registration, ..self.local.report() };
            let bytes = report.encoded_len();
            let sequence = report.sequence;
            let has_backlog = report.present.is_none();
            {
                let mut state = self.state.lock();
                report.clock_offset = state.clock_offset();
                state.sent_bytes += bytes as u64;
            }
            let receipt = stream.ask(report, DELAYED_ANSWER_TIMEOUT).await?;
            self.local.on_receipt(&receipt);
            // A backlog goes out without pauses, for as long as the master accepts it.
            if has_backlog && receipt.report == sequence {
                continue;
            }
            let pause = if bytes > LARGE_REPORT_BYTES { 2 * REPORT_INTERVAL } else { REPORT_INTERVAL };
            // Whether it times out or not, the next report is due.
            let _ = timeout_at((began + pause).into(), self.report_now.notified()).await;
        }
    }

    /// Trades the news of this host's captures for the master's orders.
    async fn run_captures(
        &self,
        mut client: MasterClient,
        registration: u64,
    ) -> Result<Infallible, LinkError> {
        let Some(worker) = self.local.capture_worker() else { return pending().await };
        let mut stream = RequestStream::open(|requests| client.captures(requests)).await?;
        loop {
            let request = proto::CaptureRequest { registration, news: worker.take_news() };
            let reply = stream.ask(request, DELAYED_ANSWER_TIMEOUT).await?;
            worker.apply_orders(reply.orders);
        }
    }

    /// Answers the master's questions about this host's processes.
    async fn answer_surveys(
        &self,
        mut client: MasterClient,
        registration: u64,
    ) -> Result<Infallible, LinkError> {
        let Some(host) = self.local.local_host() else { return pending().await };
        let mut stream = RequestStream::open(|requests| client.surveys(requests)).await?;
        let mut answer = None;
        loop {
            let request = proto::SurveyRequest { registration, answer };
            answer = match stream.ask(request, DELAYED_ANSWER_TIMEOUT).await?.question {
                Some(question) => answer_survey(host, question).await,
                None => None,
            };
        }
    }

    /// Fails once another master has the coordinator. A master can outlive its coordinator, whose
    /// standby has then taken over.
    async fn watch_for_failover(&self, master: &MasterAddress) -> Result<Infallible, LinkError> {
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            let may_have_moved = self.masters.len() > 1 && !self.state.lock().master_has_coordinator;
            if may_have_moved
                && let Some(name) = self.find_coordinator().await
                && name != master.name
            {
                return Err(LinkError(format!("the coordinator is now at {name}")));
            }
        }
    }

    /// Tells the master, if there is one, that this agent has stopped and not failed.
    pub async fn leave(&self) {
        let joined = self.state.lock().joined.take();
        let Some(JoinedMaster { mut client, registration, .. }) = joined else { return };
        let last_heartbeat = proto::Heartbeat { registration, health: Some(self.health()), outsiders: None };
        if let Err(LinkError(reason)) = within(HEARTBEAT_INTERVAL, client.unregister(last_heartbeat)).await {
            tracing::warn!("the master was not told that this agent has stopped: {reason:?}");
        }
    }
}

fn to_overrides(settings: &Replica) -> Overrides {
    let entries = settings.entries.iter();
    Overrides(
        entries.map(|(key, value)| (key.clone(), String::from_utf8_lossy(value).into_owned())).collect(),
    )
}
