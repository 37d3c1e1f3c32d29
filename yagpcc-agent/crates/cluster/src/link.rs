//! A segment host's side: finds the master, joins it, and keeps four conversations going with it.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prost::Message;
use tokio::{
    sync::{Notify, mpsc},
    task::JoinSet,
    time::{sleep, sleep_until, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    Response, Status, Streaming,
    service::interceptor::InterceptedService,
    transport::{Channel, Endpoint},
};
use yagpcc_model::Timestamp;
use yagpcc_net::{Bearer, root_cause};
use yagpcc_proto::{
    cluster::v1::{self as proto, master_client::MasterClient},
    ext::v1::HostHealth,
};

use crate::{
    CaptureWorker, HEARTBEAT_EVERY, MAX_MESSAGE_BYTES, MEMBERSHIP, MemberIdentity, Overrides, PROTOCOLS,
    SETTINGS, Shutdown, clock::MasterClock, membership::Membership, random_id, topic::Replica,
};

const CONNECT_WITHIN: Duration = Duration::from_secs(2);
const HEARTBEAT_WITHIN: Duration = Duration::from_secs(5);
/// Longer than the master's longest back-off.
const ANSWER_WITHIN: Duration = Duration::from_secs(20);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(2);

const REPORT_EVERY: Duration = Duration::from_millis(500);
/// A larger report is followed by twice the pause.
const LARGE_REPORT_BYTES: usize = 32 << 10;

/// What a link speaks for.
pub trait Local: Send + Sync {
    /// Before the first report under each registration.
    fn start_over(&self);
    fn report(&self) -> proto::Report;
    fn acknowledge(&self, receipt: &proto::Receipt);
    fn health(&self) -> HostHealth;
    fn shutdown(&self) -> &Shutdown;
    fn settings(&self) -> Overrides;
    /// False if they are not in force, and should be offered again.
    fn adopt(&self, settings: Overrides) -> bool;
    /// `None` takes no part in profiles.
    fn station(&self) -> Option<&CaptureWorker> {
        None
    }
}

#[derive(Clone)]
pub struct MasterAddress {
    /// As the user wrote it.
    pub name: String,
    pub endpoint: Endpoint,
    pub bearer: Bearer,
}

type Client = MasterClient<InterceptedService<Channel, Bearer>>;

/// Why there is no master, in words.
struct Lost(String);

impl From<Status> for Lost {
    fn from(status: Status) -> Self {
        Self(std::error::Error::source(&status).map_or_else(|| status.message().into(), root_cause))
    }
}

async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, impl Into<Lost>>>,
) -> Result<T, Lost> {
    timeout(limit, call).await.map_err(|_| Lost("it does not answer".into()))?.map_err(Into::into)
}

impl MasterAddress {
    async fn connect(&self) -> Result<Client, Lost> {
        let channel = within(CONNECT_WITHIN, async {
            self.endpoint.connect().await.map_err(|error| Lost(root_cause(&error)))
        })
        .await?;
        Ok(MasterClient::with_interceptor(channel, self.bearer.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    async fn has_coordinator(self) -> Result<bool, Lost> {
        let mut client = self.connect().await?;
        Ok(within(CONNECT_WITHIN, client.describe(proto::DescribeRequest {}))
            .await?
            .into_inner()
            .has_coordinator)
    }
}

/// A stream on which each message gets one answer.
struct Conversation<Q, A>(mpsc::Sender<Q>, Streaming<A>);

impl<Q, A> Conversation<Q, A> {
    async fn open<F: Future<Output = Result<Response<Streaming<A>>, Status>>>(
        call: impl FnOnce(ReceiverStream<Q>) -> F,
    ) -> Result<Self, Lost> {
        let (questions, stream) = mpsc::channel(1);
        Ok(Self(questions, within(HEARTBEAT_WITHIN, call(stream.into())).await?.into_inner()))
    }

    async fn ask(&mut self, question: Q, limit: Duration) -> Result<A, Lost> {
        // If the stream has ended, the answer says why.
        let _ = self.0.try_send(question);
        within(limit, self.1.message()).await?.ok_or_else(|| Lost("it closed the stream".into()))
    }
}

struct Joined {
    name: String,
    client: Client,
    registration: u64,
}

#[derive(Default)]
pub(super) struct State {
    joined: Option<Joined>,
    pub error: String,
    master_incarnation: u64,
    has_coordinator: bool,
    clock: MasterClock,
    sent_bytes: u64,
    pub membership: Membership,
}

impl State {
    pub fn master(&self) -> Option<&str> {
        self.joined.as_ref().map(|joined| &*joined.name)
    }
}

pub struct Link<L> {
    pub(super) identity: MemberIdentity,
    pub local: L,
    masters: Vec<MasterAddress>,
    incarnation: u64,
    pub(super) state: Mutex<State>,
    hurry: Notify,
}

impl<L: Local> Link<L> {
    pub fn new(identity: MemberIdentity, masters: Vec<MasterAddress>, local: L) -> Arc<Self> {
        let state = State { error: "it has not been asked yet".into(), ..State::default() }.into();
        Arc::new(Self { identity, local, masters, incarnation: random_id(), state, hurry: Notify::new() })
    }

    pub async fn run(&self) -> Infallible {
        if self.masters.is_empty() {
            self.state.lock().error = "none is set".into();
            return std::future::pending().await;
        }
        let mut pause = FIRST_RETRY;
        loop {
            let mut reasons = Vec::new();
            let preferred = if self.masters.len() > 1 { self.find_coordinator().await } else { None };
            for master in self
                .masters
                .iter()
                .filter(|master| preferred.as_ref().is_none_or(|name| *name == master.name))
            {
                let Err(Lost(why)) = self.attend(master).await;
                self.local.station().inspect(|station| station.follow(Vec::new()));
                reasons.push(format!("{}: {why}", master.name));
                if self.state.lock().joined.take().is_some() {
                    pause = FIRST_RETRY;
                    break;
                }
            }
            let error = reasons.join("; ");
            if std::mem::replace(&mut self.state.lock().error, error.clone()) != error {
                tracing::warn!("no master, so reports are buffered: {error:?}");
            }
            // Hosts that lost their master together should not come back together.
            sleep(pause / 2 + pause / 2 * u32::from(random_id().to_le_bytes()[1]) / 255).await;
            pause = LONGEST_RETRY.min(2 * pause);
        }
    }

    /// The first master to say that it is beside a running coordinator.
    async fn find_coordinator(&self) -> Option<String> {
        let ask =
            |master: MasterAddress| async move { (master.name.clone(), master.has_coordinator().await) };
        let mut asking: JoinSet<_> = self.masters.iter().cloned().map(ask).collect();
        while let Some(answer) = asking.join_next().await {
            if let Ok((name, Ok(true))) = answer {
                return Some(name);
            }
        }
        None
    }

    async fn attend(&self, master: &MasterAddress) -> Result<Infallible, Lost> {
        let (mut client, bulk) = (master.connect().await?, master.connect().await?);
        let request = proto::RegisterRequest {
            host: self.identity.host.clone(),
            incarnation: self.incarnation,
            oldest_protocol: *PROTOCOLS.start(),
            newest_protocol: *PROTOCOLS.end(),
            settings: self.local.settings().0.into_iter().collect(),
        };
        let asked = Instant::now();
        let registration = within(HEARTBEAT_WITHIN, client.register(request)).await?.into_inner();
        {
            let mut state = self.state.lock();
            if std::mem::replace(&mut state.master_incarnation, registration.master_incarnation)
                != registration.master_incarnation
            {
                state.membership.recover(asked);
                state.clock = MasterClock::default();
            }
            state.clock.observe(asked, Instant::now(), Timestamp(registration.time));
            state.joined = Some(Joined {
                name: master.name.clone(),
                client: client.clone(),
                registration: registration.id,
            });
            (state.error, state.has_coordinator) = (String::new(), true);
        }
        tracing::info!("joined the master at {}", master.name);
        self.local.start_over();
        tokio::select! {
            lost = self.beat(client, registration.id) => lost,
            lost = self.subscribe(bulk.clone(), registration.id) => lost,
            lost = self.capture(bulk.clone(), registration.id) => lost,
            lost = self.report(bulk, registration.id) => lost,
            lost = self.watch_for_failover(master) => lost,
        }
    }

    pub(super) fn health(&self) -> HostHealth {
        let (health, state) = (self.local.health(), self.state.lock());
        HostHealth {
            sent_bytes: state.sent_bytes,
            clock_offset_ms: state.clock.offset(Instant::now(), Timestamp::now()) / 1_000_000,
            ..health
        }
    }

    async fn beat(&self, mut client: Client, registration: u64) -> Result<Infallible, Lost> {
        let mut conversation = Conversation::open(|stream| client.heartbeats(stream)).await?;
        loop {
            let (heartbeat, asked) =
                (proto::Heartbeat { registration, health: Some(self.health()) }, Instant::now());
            let reply = conversation.ask(heartbeat, HEARTBEAT_WITHIN).await?;
            {
                let mut state = self.state.lock();
                state.clock.observe(asked, Instant::now(), Timestamp(reply.time));
                state.has_coordinator = reply.has_coordinator;
            }
            if let Some(millis) = reply.stop_within_ms {
                self.local.shutdown().begin((millis != 0).then(|| Duration::from_millis(millis)));
            }
            sleep_until((asked + HEARTBEAT_EVERY).into()).await;
        }
    }

    async fn subscribe(&self, mut client: Client, registration: u64) -> Result<Infallible, Lost> {
        let mut conversation = Conversation::open(|stream| client.topics(stream)).await?;
        let (mut members, mut settings, mut skipped) = (Replica::default(), Replica::default(), false);
        loop {
            let own = self.identity.member(self.local.shutdown().schedule().is_some());
            let is_listed = members.entries.get(&self.identity.host) == Some(&own.encode_to_vec());
            let versions = [(MEMBERSHIP.into(), members.version), (SETTINGS.into(), settings.version)].into();
            let request =
                proto::TopicRequest { registration, versions, skipped, member: (!is_listed).then_some(own) };
            let mut deltas = conversation.ask(request, ANSWER_WITHIN).await?.deltas;
            skipped = false;
            if let Some(delta) = deltas.remove(MEMBERSHIP) {
                members = members.after(delta).unwrap_or_default();
                let membership = &mut self.state.lock().membership;
                membership.take(members.entries.iter());
                membership.snapshot(Instant::now());
            }
            if let Some(delta) = deltas.remove(SETTINGS) {
                let as_text = |(key, value): (&String, &Vec<u8>)| {
                    (key.clone(), String::from_utf8_lossy(value).into_owned())
                };
                match settings
                    .after(delta)
                    .filter(|new| self.local.adopt(Overrides(new.entries.iter().map(as_text).collect())))
                {
                    Some(new) => settings = new,
                    None => skipped = true,
                }
            }
        }
    }

    async fn report(&self, mut client: Client, registration: u64) -> Result<Infallible, Lost> {
        let mut conversation = Conversation::open(|stream| client.reports(stream)).await?;
        loop {
            let began = Instant::now();
            let mut report = proto::Report { registration, ..self.local.report() };
            let (bytes, sequence, is_whole) =
                (report.encoded_len(), report.sequence, report.present.is_some());
            {
                let mut state = self.state.lock();
                report.clock_offset = state.clock.offset(Instant::now(), Timestamp::now());
                state.sent_bytes += bytes as u64;
            }
            let receipt = conversation.ask(report, ANSWER_WITHIN).await?;
            self.local.acknowledge(&receipt);
            if is_whole || receipt.report != sequence {
                let pause = if bytes > LARGE_REPORT_BYTES { 2 * REPORT_EVERY } else { REPORT_EVERY };
                // Either way it is time for the next.
                let _ = tokio::time::timeout_at((began + pause).into(), self.hurry.notified()).await;
            }
        }
    }

    async fn capture(&self, mut client: Client, registration: u64) -> Result<Infallible, Lost> {
        let Some(station) = self.local.station() else { return std::future::pending().await };
        let mut conversation = Conversation::open(|stream| client.captures(stream)).await?;
        loop {
            let request = proto::CaptureRequest { registration, news: station.news() };
            station.follow(conversation.ask(request, ANSWER_WITHIN).await?.orders);
        }
    }

    /// An agent can outlive its coordinator, whose standby has then taken over.
    async fn watch_for_failover(&self, master: &MasterAddress) -> Result<Infallible, Lost> {
        loop {
            sleep(HEARTBEAT_EVERY).await;
            let may_have_moved = self.masters.len() > 1 && !self.state.lock().has_coordinator;
            if may_have_moved
                && let Some(name) = self.find_coordinator().await.filter(|name| *name != master.name)
            {
                return Err(Lost(format!("the coordinator is now at {name}")));
            }
        }
    }

    /// Sends the next report without the usual pause.
    pub(super) fn hurry(&self) {
        self.hurry.notify_one();
    }

    /// Tells the master, if there is one, that this host has stopped and not failed.
    pub async fn leave(&self) {
        let joined = self.state.lock().joined.take();
        if let Some(Joined { mut client, registration, .. }) = joined {
            let last = proto::Heartbeat { registration, health: Some(self.health()) };
            if let Err(Lost(why)) = within(HEARTBEAT_EVERY, client.unregister(last)).await {
                tracing::warn!("the master was not told that this agent has stopped: {why:?}");
            }
        }
    }
}
