//! Turns ring records into the tracker's events and snapshots.
//!
//! A record has three arguments whose meaning depends on its kind. They get their names here, and go no
//! further.

use std::sync::{Arc, LazyLock};

use yagpcc_common::{Identity, Interconnect, Labels, Record, flag, kind, occasion, role};
use yagpcc_model::{
    Generator, Login, Metric, Owner, Timestamp,
    sql::{Encoding, TextEnding, mask_label},
};
use yagpcc_target::c_string;
use yagpcc_tracker::{
    BackendEvent, BackendState, CounterSnapshot, EncodedText, NestedCall, Observation, Occasion,
    ProcessCounters, ProcessExit, ReplyExtent, RequestPart, RoundTrip, TripBytes, rows_in_tag,
};

use super::format::RecordFormat;

static PAGE_SIZE: LazyLock<u64> = LazyLock::new(procfs::page_size);

/// A record with its variable parts.
pub struct ParsedRecord<'a> {
    pub record: &'a Record,
    pub text: &'a [u8],
    /// Bytes from the send buffer.
    pub reply: &'a [u8],
    /// Bytes from the receive buffer.
    request: &'a [u8],
}

/// What a process's first record says that it is.
pub enum Introduction {
    Backend(Identity),
    Executor(Identity),
    /// A parallel worker of the backend that its server knows by this pid.
    Worker {
        leader: i32,
    },
}

/// The probes write 0 for a time or an address that they do not know.
const fn known(value: u64) -> Option<u64> {
    if value == 0 { None } else { Some(value) }
}

fn int(value: u64) -> i32 {
    value.try_into().unwrap_or(0)
}

const fn process_exit(wait_status: i32) -> ProcessExit {
    if libc::WIFSIGNALED(wait_status) {
        return ProcessExit::Signal(libc::WTERMSIG(wait_status));
    }
    match libc::WEXITSTATUS(wait_status) {
        0 => ProcessExit::Clean,
        code => ProcessExit::Code(code),
    }
}

/// The pid in the short record that tells of a process which has executed something named like a server.
pub fn starting_server(bytes: &[u8]) -> Option<i32> {
    let [kind::SERVER_STARTING, _, _, _, pid @ ..] = bytes else { return None };
    pid.first_chunk().copied().map(i32::from_ne_bytes)
}

impl<'a> ParsedRecord<'a> {
    /// `None` if the lengths do not add up.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        let (record, rest) = bytes.split_at_checked(size_of::<Record>())?;
        let record: &Record = bytemuck::try_from_bytes(record).ok()?;
        let (text, rest) = rest.split_at_checked(record.text_len as usize)?;
        let (reply, request) = rest.split_at_checked(record.reply_len.into())?;
        Some(Self { record, text, reply, request })
    }

    pub const fn has(&self, flag: u16) -> bool {
        self.record.flags & flag != 0
    }

    /// The process's counters at the moment of the record.
    #[inline]
    pub fn snapshot(&self, format: &RecordFormat) -> CounterSnapshot {
        let raw = &self.record.counters;
        let page = *PAGE_SIZE;
        let mut counters = ProcessCounters::default();
        counters[Metric::Cpu] = raw.cpu_ns;
        counters[Metric::UserCpu] = raw.user_ns;
        counters[Metric::KernelCpu] = raw.kernel_ns;
        counters.set_from(Metric::Rchar, &raw.io);
        counters[Metric::MinorFaults] = raw.minor_faults;
        counters[Metric::MajorFaults] = raw.major_faults;
        counters[Metric::Vsize] = raw.vsize_pages.wrapping_mul(page);
        counters[Metric::Rss] = raw.rss_pages;
        counters[Metric::VmSize] = raw.vsize_pages.wrapping_mul(page) >> 10;
        counters[Metric::VmPeak] = raw.peak_pages.wrapping_mul(page) >> 10;
        counters[Metric::PrivateBytes] = raw.private_pages.wrapping_mul(page);
        counters[Metric::SpillFiles] = raw.spill_files;
        counters[Metric::SpillBytes] = raw.spill_bytes;
        counters.programs_cpu = raw.programs_ns;
        counters.queued = raw.queued_ns;
        format.counters.decode(&raw.buffers, &raw.wal, |metric, value| counters[metric] = value);
        CounterSnapshot {
            at: self.record.at,
            generation: self.record.generation.capped_at(format.max_probe_set),
            window: self.record.window,
            changes: (self.record.changes != 0).then_some(self.record.changes),
            counters,
            server_counters_stale: self.has(flag::USAGE_UNREADABLE),
            failed_workers: 0,
            session: self.record.session,
            ccnt: self.record.ccnt,
            newest_child: raw.newest_child.try_into().unwrap_or(0),
        }
    }

    /// The record as a part of a request.
    pub fn request_part(&self) -> RequestPart<'a> {
        match self.record.args {
            [0, ..] => RequestPart::Plain(self.request),
            [len, ..] => RequestPart::Decrypted {
                buffer: self.request,
                record_len: len.try_into().unwrap_or(usize::MAX),
            },
        }
    }

    /// The reading of an interconnect, if the record is one.
    #[inline]
    pub fn interconnect(&self) -> Option<Interconnect> {
        if self.record.kind != kind::INTERCONNECT {
            return None;
        }
        bytemuck::try_pod_read_unaligned(self.text).ok()
    }

    /// The record as a report of its session's labels.
    pub fn labels(&self) -> Option<Labels> {
        bytemuck::try_pod_read_unaligned(self.text).ok()
    }

    /// What the process is, if this is its first record.
    pub fn introduction(&self) -> Option<Introduction> {
        match (self.record.kind, self.record.args) {
            (kind::LOGIN, [process_role, ..]) => {
                let identity = bytemuck::try_pod_read_unaligned(self.text).ok()?;
                if process_role == u64::from(role::EXECUTOR) {
                    Some(Introduction::Executor(identity))
                } else {
                    Some(Introduction::Backend(identity))
                }
            }
            (kind::WORKER, [leader, ..]) => Some(Introduction::Worker { leader: int(leader) }),
            _ => None,
        }
    }

    /// How the process has ended, if this is its last record.
    pub fn how_it_exited(&self) -> ProcessExit {
        let [wait_status, ..] = self.record.args;
        process_exit(int(wait_status))
    }

    /// The record as an event, if it is one. `whole_text` is its text with the parts that went ahead of it.
    #[inline]
    pub fn event<'t>(&'t self, whole_text: &'t [u8]) -> Option<BackendEvent<'t>> {
        let bytes = if self.has(flag::TEXT_UNREADABLE) { &[] } else { whole_text };
        let text = EncodedText { bytes, cut: self.has(flag::TEXT_CUT) };
        Some(match (self.record.kind, self.record.args) {
            (kind::BEGIN, [received, unsent, _]) => BackendEvent::Begin {
                text,
                received: known(received),
                unsent: unsent.try_into().unwrap_or(0),
            },
            // "All rows" is the largest `long`.
            (kind::EXECUTE, [count, ..]) => {
                BackendEvent::Execute { row_limit: if count > u32::MAX.into() { 0 } else { count } }
            }
            (kind::COMPLETE, [rows, unsent, _]) => BackendEvent::Complete {
                rows: rows.max(rows_in_tag(bytes)),
                unsent: unsent.try_into().unwrap_or(0),
            },
            (kind::ROUND_TRIP, _) => BackendEvent::Idle {
                trip: self.round_trip(text),
                in_transaction: self.has(flag::IN_TRANSACTION),
            },
            (kind::ERROR, [sqlstate, ..]) => {
                BackendEvent::Error { sqlstate, message: text, is_fatal: self.has(flag::FATAL) }
            }
            (kind::OBSERVED, _) => BackendEvent::Observed(self.observation(text)?),
            (kind::INTERRUPTED, [received, ..]) => {
                BackendEvent::Interrupted { text, received: known(received) }
            }
            (kind::NESTED_START | kind::NESTED_UTILITY, _) => {
                BackendEvent::NestedStart(self.nested_call(text))
            }
            (kind::NESTED_END, [query_desc, rows, _]) => BackendEvent::NestedEnd { query_desc, rows },
            (kind::UTILITY_RETURN, [stack_pointer, ..]) => BackendEvent::UtilityReturn { stack_pointer },
            (kind::NESTED_CATCH, [sqlstate, stack_pointer, _]) => {
                BackendEvent::NestedCatch { sqlstate, message: text, stack_pointer }
            }
            (kind::EXIT, [_, received, slice]) => {
                BackendEvent::Exit { how: self.how_it_exited(), received: known(received), slice: int(slice) }
            }
            (kind::DISPATCH_DONE, [received, slice, _]) => {
                BackendEvent::DispatchDone { received: known(received), slice: int(slice) }
            }
            _ => return None,
        })
    }

    #[inline]
    fn round_trip<'t>(&'t self, text: EncodedText<'t>) -> Option<RoundTrip<'t>> {
        if !self.has(flag::STATEMENT) {
            return None;
        }
        let [received, activity_start, server_query_id] = self.record.args;
        let extent = match (self.has(flag::WHOLE_REPLY), self.has(flag::FOLLOWED)) {
            (true, _) => ReplyExtent::Whole,
            (false, true) => ReplyExtent::Followed,
            (false, false) => ReplyExtent::End,
        };
        Some(RoundTrip {
            text,
            received: known(received),
            activity_start: Timestamp::from_server(activity_start.cast_signed()),
            server_query_id: server_query_id.cast_signed(),
            bytes: TripBytes { reply: self.reply, extent, request: self.request },
        })
    }

    fn observation<'t>(&'t self, text: EncodedText<'t>) -> Option<Observation<'t>> {
        let [occasion, activity_start, server_query_id] = self.record.args;
        let occasion = match occasion {
            occasion::TICK => Occasion::Tick,
            occasion::REQUEST => Occasion::Request,
            occasion::FAILURE => Occasion::Failure,
            occasion::NEXT_MESSAGE => Occasion::NextMessage,
            occasion::FLUSH => Occasion::Flush,
            _ => return None,
        };
        let state = match (self.has(flag::IDLE), self.has(flag::EXECUTING)) {
            (true, _) => BackendState::Idle { in_transaction: self.has(flag::IN_TRANSACTION) },
            (false, true) => BackendState::Executing,
            (false, false) => BackendState::Preparing,
        };
        Some(Observation {
            occasion,
            state,
            text: (!self.has(flag::SAME_TEXT) && occasion != Occasion::Request).then_some(text),
            buffers: yagpcc_tracker::SocketBuffers { reply: self.reply, request: self.request },
            activity_start: Timestamp::from_server(activity_start.cast_signed()),
            server_query_id: server_query_id.cast_signed(),
        })
    }

    #[inline]
    fn nested_call<'t>(&self, text: EncodedText<'t>) -> NestedCall<'t> {
        let [query_desc, stack_pointer, text_address] = self.record.args;
        let generator = if self.has(flag::OPTIMIZED) {
            Generator::Optimizer
        } else if self.has(flag::FELL_BACK) {
            Generator::Fallback
        } else {
            Generator::Planner
        };
        NestedCall {
            query_desc: known(query_desc),
            stack_pointer,
            text_address,
            text: if self.has(flag::OWN_PLAN) { None } else { Some(text) },
            is_cursor: self.has(flag::CURSOR),
            generator: if query_desc == 0 { None } else { Some(generator) },
        }
    }
}

/// The login that a process's identity describes, and the encoding of its database.
pub fn login(identity: &Identity, postmaster: i32) -> (Login, Encoding) {
    let encoding = Encoding::named(&String::from_utf8_lossy(c_string(&identity.encoding)));
    let text = |bytes: &[u8]| encoding.decode(c_string(bytes), TextEnding::Whole).into_owned();
    let owner = Owner {
        user: text(&identity.user),
        database: text(&identity.database),
        application: mask_label(text(&identity.application)),
        client_address: Some(text(&identity.client_host))
            .filter(|host| host != "[local]")
            .unwrap_or_default(),
        ..Owner::default()
    };
    let login = Login {
        pid: identity.pid.try_into().unwrap_or(0),
        postmaster,
        application: owner.application.clone(),
        client_address: owner.client_address.clone(),
        owner: Arc::new(owner),
        client_port: text(&identity.client_port).parse().unwrap_or(-1),
        started: Timestamp::from_server(identity.backend_start),
        backend_type: Login::CLIENT.into(),
        earlier_statement: None,
    };
    (login, encoding)
}
