//! Plays a table's steps to a tracker, and gathers its reports.

use std::sync::{Arc, Mutex};

use bytemuck::Zeroable;
use yagpcc_common::{Labels, Lost, ProbeGeneration, ProbeSet, Window, limit};
use yagpcc_model::{
    self as model, ExecutorId, Login, Metric, Role, RoleDirectory, SegmentKey, SessionKey, SessionRef,
    Timestamp,
    sql::{Analyzer, Encoding},
};

use super::{lines::line, steps::Step, store::MemoryStore};
use crate::{
    BackendEvent, BackendSample, BackendTracker, CcntAllocator, CounterSnapshot, EncodedText, ExecutorSample,
    ExecutorStart, ExecutorTracker, FirstSeen, Flush, GreenplumCapabilities, NestedCall, NewBackend,
    Observation, OwnedText, PlanSample, PreparedSource, PreparedTextReader, ProcessCounters, ProcessExit,
    ReplyExtent, Reporter, RequestPart, RoundTrip, ServerCapabilities, Sighting, Sleepers, SocketBuffers,
    StatementSample, TripBytes, WallClock,
};

pub const GREENPLUM: GreenplumCapabilities =
    GreenplumCapabilities { segment: SegmentKey::COORDINATOR, has_wide_motion: false, counts_packets: false };

pub const MILLISECOND: u64 = 1_000_000;
const SESSION: SessionKey = SessionKey { id: 7, epoch: 1 };

/// The process that a table is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TableSubject {
    Postgres,
    Coordinator,
    Executor,
}

/// Asserts that the steps give exactly these lines. Every table begins with all probes attached.
#[track_caller]
pub fn check(subject: TableSubject, steps: &[Step], expected: &[&str]) {
    assert_eq!(play(subject, steps), expected);
}

/// The lines that the steps give.
pub fn play(subject: TableSubject, steps: &[Step]) -> Vec<String> {
    let reports = Arc::new(Mutex::new(Vec::new()));
    let sent = Arc::clone(&reports);
    let out = Reporter::new(
        Analyzer::default(),
        CcntAllocator::new(Box::new(MemoryStore::default()), 0),
        Box::new(MemoryStore::default()),
        WallClock { origin: Timestamp(0) },
        Box::new(move |batch, _| sent.lock().unwrap().append(batch)),
    );
    let mut player = Player::new(subject, out);
    for &step in steps {
        player.play(step);
    }
    player.out.flush();
    reports.lock().unwrap().iter().filter_map(line).collect()
}

/// A simulated process, and its tracker.
struct Player {
    subject: TableSubject,
    backend: Option<BackendTracker>,
    executor: Option<ExecutorTracker>,
    out: Reporter,
    now: CounterSnapshot,
    received: Option<u64>,
    query_start: Timestamp,
    in_transaction: bool,
    lost: Lost,
    /// What the receive buffer holds.
    request: Vec<u8>,
    has_flushed: bool,
    /// What the send buffer holds in the middle of a round trip.
    unsent: Vec<u8>,
    /// What the backend's memory holds.
    labels: Labels,
}

fn raw(text: &str) -> EncodedText<'_> {
    EncodedText { bytes: text.as_bytes(), cut: false }
}

fn packed(sqlstate: &str) -> u64 {
    sqlstate.bytes().rev().fold(0, |packed, character| packed << 6 | u64::from(character - b'0'))
}

const fn stack_pointer(depth: u64) -> u64 {
    0x100_0000 - depth * 0x1000
}

/// The bytes of messages that are each a type and a body. A request's are parted by `|`, with `,` for a NUL.
fn frame<'a>(messages: impl Iterator<Item = &'a str>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for message in messages.filter(|message| !message.is_empty()) {
        bytes.push(message.as_bytes()[0]);
        bytes.extend(u32::try_from(message.len() + 3).unwrap().to_be_bytes());
        bytes.extend(message[1..].replace(',', "\0").replace('_', " ").bytes());
    }
    bytes
}

/// The backend's prepared statements that no Parse has shown: each name stands for `select NAME`. The one
/// named `later` is prepared after all of a table's steps.
#[derive(Debug)]
struct EarlierStatements;

impl PreparedTextReader for EarlierStatements {
    fn named(&self, name: &[u8]) -> Option<PreparedSource> {
        let text = OwnedText { bytes: [b"select ", name].concat(), cut: false };
        let prepared_at = Timestamp(if name == b"later" { i64::MAX } else { 0 });
        (name != b"gone").then_some(PreparedSource { text, prepared_at, read_at: 0 })
    }
}

impl Player {
    fn new(subject: TableSubject, out: Reporter) -> Self {
        let generation = ProbeGeneration::default().changed_to(ProbeSet::Nested);
        let now = CounterSnapshot {
            at: MILLISECOND,
            generation,
            session: SESSION.id,
            ..CounterSnapshot::default()
        };
        let mut player = Self {
            subject,
            backend: None,
            executor: None,
            out,
            now,
            received: None,
            query_start: Timestamp(0),
            in_transaction: false,
            lost: Lost::default(),
            request: Vec::new(),
            has_flushed: false,
            unsent: Vec::new(),
            labels: Labels::zeroed(),
        };
        player.out.estimator.configure(2 * MILLISECOND, 0.0);
        player.track(FirstSeen::AtLogin);
        player
    }

    fn track(&mut self, first_seen: FirstSeen) {
        let greenplum = if self.subject == TableSubject::Postgres { None } else { Some(GREENPLUM) };
        let capabilities =
            ServerCapabilities { greenplum, sums_fetches: true, ..ServerCapabilities::default() };
        if self.subject == TableSubject::Executor {
            let executor = model::Executor {
                id: ExecutorId { segment: GREENPLUM.segment, pid: 1 },
                session: SessionRef { id: SESSION.id, cluster_start: None, epoch: None, seen: Timestamp(0) },
                owner: Arc::default(),
            };
            let start = match first_seen {
                FirstSeen::AtLogin => ExecutorStart::BetweenMessages,
                FirstSeen::Later => ExecutorStart::InMessage(self.now.ccnt),
            };
            self.executor = Some(ExecutorTracker::new(
                executor,
                capabilities,
                GREENPLUM,
                &self.now,
                start,
                &mut self.out,
            ));
        } else {
            let backend = NewBackend {
                key: SESSION,
                login: Login::default(),
                encoding: Encoding::default(),
                capabilities,
                first_seen,
                prepared_texts: Some(Arc::new(EarlierStatements)),
                roles: Arc::default(),
            };
            self.backend = Some(BackendTracker::new(backend, &self.now, &mut self.out));
        }
    }

    fn play(&mut self, step: Step) {
        let received = self.received;
        match step {
            Step::Work(millis) => {
                self.now.at += millis * MILLISECOND;
                self.now.counters[Metric::Cpu] += millis * MILLISECOND;
            }
            Step::Wait(millis) => self.now.at += millis * MILLISECOND,
            Step::Count(ccnt) => self.now.ccnt = ccnt,
            Step::NewSessionId(id) => {
                self.now.session = id;
                self.now.ccnt = 0;
            }
            Step::Receive => {
                self.received = Some(self.now.at);
                self.query_start = self.out.clock.wall(self.now.at);
            }
            Step::InTransaction => self.in_transaction = true,
            Step::Labels(..) | Step::UnseenLabels(..) | Step::Roles(_) => self.play_labels(step),
            Step::Begin(text) => {
                self.query_start = self.out.clock.wall(self.now.at);
                self.apply(&BackendEvent::Begin { text: raw(text), received, unsent: 0 });
            }
            Step::Execute(row_limit) => self.apply(&BackendEvent::Execute { row_limit }),
            Step::Complete(rows) => self.apply(&BackendEvent::Complete { rows, unsent: 0 }),
            Step::Error(sqlstate) => {
                self.apply(&BackendEvent::Error {
                    sqlstate: packed(sqlstate),
                    message: raw(""),
                    is_fatal: false,
                });
            }
            Step::Ready => self.end_round_trip(Some(self.trip(raw(""), TripBytes::default()))),
            Step::ReadyWithNothing => self.end_round_trip(None),
            Step::Request(_)
            | Step::RequestPart(_)
            | Step::EncryptedPart(_)
            | Step::Flush(_)
            | Step::Reply(..) => self.play_bytes(step),
            Step::OpenWindow(number) => self.now.window = Window(number),
            Step::CloseWindow => self.now.window = Window::CLOSED,
            Step::Start
            | Step::Observe(..)
            | Step::Calls(..)
            | Step::SendUnseen
            | Step::Scan(_)
            | Step::WorkerTick(_)
            | Step::WorkerExit(_)
            | Step::Estimate => self.play_sampled(step),
            Step::Interrupted(text) => self.apply(&BackendEvent::Interrupted { text: raw(text), received }),
            Step::Exit(how) => self.apply(&BackendEvent::Exit { how, received, slice: 1 }),
            Step::Plan(..)
            | Step::Cursor(..)
            | Step::Utility(..)
            | Step::CursorEnd(_)
            | Step::PlanEnd(..)
            | Step::UtilityReturn(_)
            | Step::Catch(..) => self.play_nested(step),
            Step::Answer(slice) => {
                self.apply(&BackendEvent::DispatchDone { received, slice });
                self.received = None;
            }
            Step::SamplePlanning(text) => self.sample(Some(self.running(text))),
            Step::Sample(text) => {
                self.sample(Some(StatementSample { executing: true, ..self.running(text) }));
            }
            Step::SampleCancelling(text) => {
                self.sample(Some(StatementSample { cancelling: true, ..self.running(text) }));
            }
            Step::SampleWithNothingNested(text) => {
                let plans = Some(PlanSample { began: self.now.at, ..PlanSample::default() });
                self.sample(Some(StatementSample { executing: true, plans, ..self.running(text) }));
            }
            Step::NestedProbesGone => self.backend.as_mut().unwrap().on_nested_probes_gone(&mut self.out),
            Step::SampleIdle => self.sample(None),
            Step::Tick => self.backend.as_mut().unwrap().expire_pause(self.now.at, &mut self.out),
            Step::Probes(probes) => self.now.generation = self.now.generation.changed_to(probes),
            Step::LoseRecord => self.lose(Lost { top_level: self.lost.top_level + 1, ..self.lost }),
            Step::LoseNestedRecord => self.lose(Lost { nested: self.lost.nested + 1, ..self.lost }),
            Step::Gap => self.backend.as_mut().unwrap().on_gap(self.now.at, &mut self.out),
            Step::Stop(work) => {
                self.out.hand_over(work, |out| close(&mut self.backend, &mut self.executor, out));
            }
            Step::Restart(text) => {
                self.track(FirstSeen::Later);
                if let Some(backend) = &mut self.backend {
                    backend.on_labels(&self.labels);
                    backend.resume(self.query_start, raw(text), &mut self.out);
                    backend.trace_resumed(raw(text), self.now.generation, &mut self.out);
                }
            }
            Step::Close => close(&mut self.backend, &mut self.executor, &mut self.out),
        }
    }

    fn play_labels(&mut self, step: Step) {
        let backend = self.backend.as_mut().unwrap();
        match step {
            Step::Labels(application, role) | Step::UnseenLabels(application, role) => {
                self.labels = Labels { role, user: 10, has_application: 1, ..Labels::zeroed() };
                let name = bytemuck::bytes_of_mut(&mut self.labels.application);
                name[..application.len()].copy_from_slice(application.as_bytes());
                if matches!(step, Step::Labels(..)) {
                    backend.on_labels(&self.labels);
                }
            }
            Step::Roles(roles) => {
                let mut directory = RoleDirectory::default();
                for &(oid, name) in roles {
                    directory.roles.insert(oid, Role { name: name.into(), ..Role::default() });
                }
                backend.on_directory(&Arc::new(directory));
            }
            _ => unreachable!("it is no step of the labels"),
        }
    }

    fn play_bytes(&mut self, step: Step) {
        match step {
            Step::Request(messages) => self.request = frame(messages.split('|')),
            Step::RequestPart(messages) => {
                self.request = frame(messages.split('|'));
                self.backend.as_mut().unwrap().on_request_part(
                    RequestPart::Plain(&self.request),
                    &self.now,
                    &mut self.out,
                );
            }
            Step::EncryptedPart(messages) => {
                let mut buffer = frame(messages.split('|'));
                // The buffer has older bytes past the record's text.
                buffer.extend([b'E'; 24]);
                let record_len = if messages.is_empty() { 16_384 } else { buffer.len() };
                let part = RequestPart::Decrypted {
                    buffer: if messages.is_empty() { &[] } else { &buffer },
                    record_len,
                };
                self.backend.as_mut().unwrap().on_request_part(part, &self.now, &mut self.out);
            }
            Step::Flush(messages) => {
                self.has_flushed = true;
                self.backend.as_mut().unwrap().on_reply_part(&frame(messages.split(' ')), &self.now);
            }
            Step::Reply(text, messages) => self.reply(text, messages),
            _ => unreachable!("it is no step of the socket buffers"),
        }
    }

    fn start_unseen(&mut self, changes: u32) {
        self.query_start = self.out.clock.wall(self.now.at);
        self.now.changes = Some(self.now.changes.unwrap_or(0) + changes);
    }

    fn play_sampled(&mut self, step: Step) {
        let at = self.now.at;
        match step {
            Step::Start => self.start_unseen(20),
            Step::Calls(calls, messages) => {
                self.start_unseen(8 * calls);
                self.unsent.extend(frame(messages.split(' ')).repeat(calls as usize));
            }
            Step::SendUnseen => self.unsent.clear(),
            Step::Observe(occasion, state, text) => {
                let (reply, request) = (self.unsent.clone(), self.request.clone());
                self.apply(&BackendEvent::Observed(Observation {
                    occasion,
                    state,
                    text: Some(raw(text)),
                    buffers: SocketBuffers { reply: &reply, request: &request },
                    activity_start: Some(self.query_start),
                    server_query_id: 0,
                }));
            }
            Step::Scan(text) => {
                let start = self.query_start;
                let sighting = Sighting { start, server_query_id: 0, at, next_at: at + 50 * MILLISECOND };
                let read = || Some((OwnedText { bytes: text.into(), cut: false }, self.labels));
                self.backend.as_mut().unwrap().on_sighting(sighting, read, &mut self.out);
            }
            Step::WorkerTick(text) => {
                let tick = Observation {
                    occasion: crate::Occasion::Tick,
                    state: crate::BackendState::Preparing,
                    text: Some(raw(text)),
                    buffers: SocketBuffers::default(),
                    activity_start: Some(self.query_start),
                    server_query_id: 0,
                };
                self.backend.as_mut().unwrap().on_worker_tick(&tick, at, &mut self.out);
            }
            Step::WorkerExit(millis) => {
                let mut worker = ProcessCounters::default();
                worker.workers_lived = millis * MILLISECOND;
                worker[Metric::Cpu] = worker.workers_lived;
                worker[Metric::Rchar] = millis;
                let born = at - worker.workers_lived;
                self.backend.as_mut().unwrap().on_worker_exit(worker, born, ProcessExit::Clean);
            }
            Step::Estimate => {
                self.apply(&BackendEvent::Idle { trip: None, in_transaction: false });
                self.backend.as_mut().unwrap().flush_sampling(&mut self.out);
                self.out.estimator.on_window(at);
                self.out.send_estimates(at, Flush::All);
            }
            _ => unreachable!("it is no step of the level `sampled`"),
        }
    }

    fn play_nested(&mut self, step: Step) {
        match step {
            Step::Plan(depth, text) => self.apply(&BackendEvent::NestedStart(call(depth, text))),
            Step::Cursor(depth, text) => {
                // Its address differs from that of the siblings which start at its depth.
                let cursor = NestedCall { is_cursor: true, query_desc: Some(0), ..call(depth, text) };
                self.apply(&BackendEvent::NestedStart(cursor));
            }
            Step::Utility(depth, text) => {
                self.apply(&BackendEvent::NestedStart(NestedCall { query_desc: None, ..call(depth, text) }));
            }
            Step::CursorEnd(rows) => self.apply(&BackendEvent::NestedEnd { query_desc: 0, rows }),
            Step::PlanEnd(depth, rows) => self.apply(&BackendEvent::NestedEnd { query_desc: depth, rows }),
            Step::UtilityReturn(depth) => {
                self.apply(&BackendEvent::UtilityReturn { stack_pointer: stack_pointer(depth) });
            }
            Step::Catch(depth, sqlstate) => self.apply(&BackendEvent::NestedCatch {
                sqlstate: packed(sqlstate),
                message: raw(""),
                stack_pointer: stack_pointer(depth) + 1,
            }),
            _ => unreachable!("it is no step of a nested statement"),
        }
    }

    fn apply(&mut self, event: &BackendEvent) {
        let mut now = self.now;
        match &mut self.backend {
            Some(backend) => backend.apply(event, &mut now, &mut self.out),
            None => self.executor.as_mut().unwrap().apply(event, &mut now, &mut self.out),
        }
    }

    fn trip<'a>(&self, text: EncodedText<'a>, bytes: TripBytes<'a>) -> RoundTrip<'a> {
        let activity_start = Some(self.query_start);
        RoundTrip { text, received: self.received, activity_start, server_query_id: 0, bytes }
    }

    fn reply(&mut self, text: &str, messages: &str) {
        let request = std::mem::take(&mut self.request);
        let mut reply = frame(messages.split(' '));
        let mut extent = ReplyExtent::Whole;
        if std::mem::take(&mut self.has_flushed) {
            extent = ReplyExtent::Followed;
            reply.splice(..0, [0; limit::REPLY_OVERLAP]);
        }
        let text =
            text.strip_suffix("...").map_or(raw(text), |start| EncodedText { cut: true, ..raw(start) });
        self.end_round_trip(Some(self.trip(text, TripBytes { reply: &reply, extent, request: &request })));
    }

    fn end_round_trip(&mut self, trip: Option<RoundTrip>) {
        self.apply(&BackendEvent::Idle { trip, in_transaction: self.in_transaction });
        self.received = None;
    }

    fn lose(&mut self, lost: Lost) {
        self.lost = lost;
        match &mut self.backend {
            Some(backend) => backend.on_lost_count(lost, &mut self.out),
            None => self.executor.as_mut().unwrap().on_lost_count(lost, &mut self.out),
        }
    }

    fn running(&self, text: &str) -> StatementSample {
        let is_known = self.backend.as_ref().is_some_and(BackendTracker::knows_text);
        StatementSample {
            text: if is_known { None } else { Some(OwnedText { bytes: text.into(), cut: false }) },
            received: self.received,
            activity_start: Some(self.query_start),
            ..StatementSample::default()
        }
    }

    fn sample(&mut self, running: Option<StatementSample>) {
        let snapshot = self.now;
        let in_flight = ProcessCounters::default();
        if let Some(backend) = &mut self.backend {
            backend.on_sample(
                BackendSample {
                    snapshot,
                    in_flight,
                    running,
                    idle: None,
                    labels: Some(Box::new(self.labels)),
                    untracked: false,
                },
                &mut self.out,
            );
            return;
        }
        let sample = ExecutorSample {
            snapshot,
            in_flight,
            newest_program: None,
            received: self.received.unwrap(),
            slice: 1,
            waits_for_lock: false,
            network: None,
            sleepers: Sleepers::new(),
            nodes: None,
        };
        self.executor.as_mut().unwrap().on_sample(sample, &mut self.out);
    }
}

fn call(depth: u64, text: &str) -> NestedCall<'_> {
    NestedCall {
        query_desc: Some(depth),
        stack_pointer: stack_pointer(depth),
        text_address: text.len() as u64,
        text: Some(raw(text)),
        is_cursor: false,
        generator: None,
    }
}

fn close(backend: &mut Option<BackendTracker>, executor: &mut Option<ExecutorTracker>, out: &mut Reporter) {
    if let Some(backend) = backend.take() {
        backend.close(out);
    }
    if let Some(executor) = executor.take() {
        executor.close(out);
    }
}
