//! The processes that records have come from, and where each record goes.

use bytemuck::Zeroable;
use foldhash::HashMap;
use yagpcc_common::{Identity, Record, kind, limit, role};
use yagpcc_model as model;
use yagpcc_model::{ExecutorId, MetricSet, SessionKey, SessionRef, Timestamp, UNNUMBERED};
use yagpcc_target::ProcessMemory;
use yagpcc_tracker::{
    Backend, Executor, Mark, RawText,
    output::{Output, monotonic},
    reading::Reading,
};

use super::{
    Dialect, Probed,
    decode::{self, Parsed},
};

pub struct Client {
    pub backend: Backend,
    pub server: u8,
    pub born: u64,
    /// As its server sees it.
    pub own_pid: i32,
    /// Parts of a long text, waiting for the record that they belong to.
    text: Vec<u8>,
    /// Its `generation` when a sample last found it idle. Until that changes, only a receive can
    /// start a statement.
    pub idle_at: Option<u64>,
    pub sampled_at: u64,
}

pub struct Dispatched {
    pub executor: Executor,
    pub server: u8,
    pub born: u64,
    pub own_pid: i32,
    pub session: i32,
    pub cluster_start: Option<Timestamp>,
}

pub struct Worker {
    pub leader: i32,
    /// When its first record was written.
    pub seen: u64,
    pub born: u64,
}

/// By the host's pids.
#[derive(Default)]
pub struct Tracked {
    pub clients: HashMap<i32, Box<Client>>,
    pub executors: HashMap<i32, Box<Dispatched>>,
    pub workers: HashMap<i32, Worker>,
    /// Processes that have just executed something named like a server.
    pub starting: Vec<i32>,
}

/// Reads from outside who a backend serves.
pub fn read_identity(pid: i32, probed: &Probed) -> Option<Identity> {
    let mut identity = Identity::zeroed();
    identity.read(&ProcessMemory(pid), &probed.target.server);
    (identity.pid != 0).then_some(identity)
}

/// How a backend came to be known.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub pid: i32,
    pub born: u64,
    pub server: u8,
    pub identity: &'a Identity,
    pub now: &'a Mark,
    /// `None` at its login. Otherwise what it ran last, if it is idle.
    pub earlier: Option<RawText<'a>>,
}

impl Tracked {
    pub fn admit(&mut self, arrival: Arrival, dialect: &Dialect, out: &mut Output) {
        self.close(arrival.pid, out);
        let (mut login, encoding) = decode::login(arrival.identity, dialect.postmaster);
        login.earlier_statement = arrival
            .earlier
            .filter(|raw| !raw.bytes.is_empty())
            .map(|raw| out.analyzer.analyze(&encoding.decode(raw.bytes, raw.cut), raw.cut));
        let (own_pid, &Identity { session, epoch, .. }) = (login.pid, arrival.identity);
        let id = match dialect.traits.greenplum {
            None => own_pid,
            Some(_) if session > 0 => session,
            Some(_) => UNNUMBERED | own_pid,
        };
        let key = SessionKey { id, epoch: if epoch == 0 { dialect.current_epoch() } else { epoch } };
        let backend =
            Backend::new(key, login, encoding, dialect.traits, arrival.now, arrival.earlier.is_none(), out);
        let client = Client {
            backend,
            server: arrival.server,
            born: arrival.born,
            own_pid,
            text: Vec::new(),
            idle_at: None,
            sampled_at: 0,
        };
        self.clients.insert(arrival.pid, Box::new(client));
    }

    /// `found_running` is the epoch of a process that was, or 0 if it does not tell.
    pub fn admit_executor(
        &mut self,
        arrival: Arrival,
        found_running: Option<i32>,
        dialect: &Dialect,
        out: &mut Output,
    ) {
        self.close(arrival.pid, out);
        let Some(greenplum) = dialect.traits.greenplum else { return };
        let (Arrival { pid, born, server, identity, now, .. }, (login, _)) =
            (arrival, decode::login(arrival.identity, dialect.postmaster));
        let description = model::Executor {
            id: ExecutorId { segment: greenplum.segment, pid },
            session: SessionRef {
                id: identity.session,
                cluster_start: Timestamp::from_server(identity.cluster_start),
                epoch: found_running.filter(|&epoch| epoch != 0),
                seen: out.clock.wall(now.at),
            },
            owner: login.owner,
        };
        let cluster_start = description.session.cluster_start;
        let executor =
            Executor::new(description, (dialect.traits, greenplum), now, found_running.is_some(), out);
        let dispatched = Dispatched {
            executor,
            server,
            born,
            own_pid: login.pid,
            session: identity.session,
            cluster_start,
        };
        self.executors.insert(pid, Box::new(dispatched));
    }

    pub fn close(&mut self, pid: i32, out: &mut Output) {
        if let Some(dispatched) = self.executors.remove(&pid) {
            dispatched.executor.close(out);
        }
        if let Some(client) = self.clients.remove(&pid) {
            client.backend.close(out);
        }
    }

    /// Takes in that some of a process's work until now has gone unseen.
    pub fn note_gap(&mut self, pid: i32, out: &mut Output) {
        if let Some(dispatched) = self.executors.get_mut(&pid) {
            dispatched.executor.lose_track(out);
        }
        if let Some(client) = self.clients.get_mut(&pid) {
            client.backend.note_gap(monotonic(), out);
        }
    }

    /// Gives up on workers whose exit was lost.
    pub fn forget_workers(&mut self, is_lost: impl Fn(i32, &Worker) -> bool) {
        for (_, worker) in self.workers.extract_if(|&pid, worker| is_lost(pid, worker)) {
            if let Some(leader) = self.clients.get_mut(&worker.leader) {
                leader.backend.lose_worker();
            }
        }
    }

    /// The host's pid of a client's backend, which is its own unless the server is in a container.
    pub fn host_pid(&self, server: u8, own_pid: i32) -> Option<i32> {
        let is_it = |client: &Client| (client.server, client.own_pid) == (server, own_pid);
        if self.clients.get(&own_pid).is_some_and(|client| is_it(client)) {
            return Some(own_pid);
        }
        self.clients.iter().find(|(_, client)| is_it(client)).map(|(&pid, _)| pid)
    }

    #[inline]
    pub fn take<'a>(&mut self, bytes: &[u8], dialects: impl Fn(u8) -> Option<&'a Dialect>, out: &mut Output) {
        let Some(parsed) = Parsed::new(bytes) else {
            if let [kind::SERVER_STARTING, _, _, _, pid @ ..] = bytes {
                self.starting.extend(pid.first_chunk().copied().map(i32::from_ne_bytes));
            }
            return;
        };
        let record = parsed.record;
        let Some(dialect) = dialects(record.server) else { return };
        let pid = record.pid.cast_signed();
        if !self.workers.is_empty() && matches!(record.kind, kind::COMPLETE | kind::ROUND_TRIP) {
            // A leader waits for its workers to exit, so their last records should have come.
            self.forget_workers(|_, worker| worker.leader == pid);
        }
        let mut now = parsed.mark(dialect.buffers.as_ref());
        now.mode = now.mode.capped_at(dialect.top_tier);
        if let Some(client) = self.clients.get_mut(&pid).filter(|client| client.born == record.born) {
            client.take(&parsed, &mut now, dialect, out);
        } else if let Some(it) = self.executors.get_mut(&pid).filter(|it| it.born == record.born) {
            it.executor.note_losses(record.lost, out);
            if let Some(interconnect) = parsed.interconnect() {
                it.executor.record(&interconnect);
            } else if let Some(event) = parsed.event(&[], dialect.text_limit) {
                it.executor.apply(&event, &mut now, out);
            }
        } else {
            self.take_from_stranger(&parsed, &mut now, dialect, out);
        }
        if record.kind == kind::EXIT {
            self.close(pid, out);
        }
    }

    #[cold]
    fn take_from_stranger(&mut self, parsed: &Parsed, now: &mut Mark, dialect: &Dialect, out: &mut Output) {
        let &Record { kind, born, server, args, .. } = parsed.record;
        let pid = parsed.record.pid.cast_signed();
        match kind {
            kind::LOGIN => {
                if let Ok(identity) = bytemuck::try_pod_read_unaligned(parsed.text) {
                    // A page that was never touched cannot be read, and holds zeros.
                    now.buffers_stale = false;
                    let arrival = Arrival { pid, born, server, identity: &identity, now, earlier: None };
                    if args[0] == u64::from(role::EXECUTOR) {
                        let now = &Mark { reading: Reading::default(), ..*now };
                        self.admit_executor(Arrival { now, ..arrival }, None, dialect, out);
                    } else {
                        self.admit(arrival, dialect, out);
                    }
                }
            }
            kind::WORKER => {
                let leader = self.host_pid(server, args[0].try_into().unwrap_or(0));
                self.workers.extend(leader.map(|leader| (pid, Worker { leader, seen: now.at, born })));
            }
            kind::EXIT => {
                let worker = self.workers.remove(&pid).filter(|worker| worker.born == born);
                if let Some(leader) = worker.and_then(|worker| self.clients.get_mut(&worker.leader)) {
                    // The server itself adds a worker's buffer counts to its leader's.
                    MetricSet::BUFFERS.iter().for_each(|metric| now.reading[metric] = 0);
                    now.reading.workers_lived = now.at.saturating_sub(born);
                    leader.backend.add_worker(&now.reading);
                } else if parsed.record.lost.top_level != 0 {
                    // It may be a worker whose first record was lost, and then anyone's.
                    let running = self
                        .clients
                        .values_mut()
                        .filter(|client| client.server == server && client.backend.is_running());
                    running.for_each(|client| client.backend.lose_worker());
                }
            }
            // Its login was lost. The next round of samples takes it in.
            _ => {}
        }
    }
}

impl Client {
    #[inline]
    fn take(&mut self, parsed: &Parsed, now: &mut Mark, dialect: &Dialect, out: &mut Output) {
        let record = parsed.record;
        self.backend.note_losses(record.lost, out);
        if let Some(interconnect) = parsed.interconnect() {
            return self.backend.record(&interconnect, record.ccnt);
        }
        let mut parts = std::mem::take(&mut self.text);
        let is_next_part = record.text_offset as usize == parts.len() && parts.len() < limit::TEXT;
        let text = match record.text_offset {
            0 if record.kind != kind::TEXT_PART => parsed.text,
            0 => return self.text = parsed.text.to_vec(),
            _ if is_next_part => {
                parts.extend_from_slice(parsed.text);
                if record.kind == kind::TEXT_PART {
                    return self.text = parts;
                }
                &parts
            }
            // A part was lost, and the rest would pass for a different statement.
            _ => &[],
        };
        if let Some(event) = parsed.event(text, dialect.text_limit) {
            self.backend.apply(&event, now, out);
        }
    }
}
