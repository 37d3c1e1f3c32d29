//! Turns ring records into the tracker's events.

use std::sync::{Arc, LazyLock};

use yagpcc_common::{Identity, Interconnect, Record, flag, kind};
use yagpcc_model::{
    Generator, Login, Metric, Owner, Timestamp,
    sql::{Encoding, mask_label},
};
use yagpcc_target::{BufferLayout, c_string};
use yagpcc_tracker::{Event, Exchange, Mark, Plan, RawText, RoundTrip, reading::Reading, rows_in_tag};

static PAGE_SIZE: LazyLock<u64> = LazyLock::new(procfs::page_size);

/// A record with its variable parts.
pub struct Parsed<'a> {
    pub record: &'a Record,
    pub text: &'a [u8],
    reply: &'a [u8],
    request: &'a [u8],
}

impl<'a> Parsed<'a> {
    /// `None` if the lengths do not add up.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        let (record, rest) = bytes.split_at_checked(size_of::<Record>())?;
        let record: &Record = bytemuck::try_from_bytes(record).ok()?;
        let (text, rest) = rest.split_at_checked(record.text_len as usize)?;
        let (reply, request) = rest.split_at_checked(record.reply_len.into())?;
        Some(Self { record, text, reply, request })
    }

    const fn has(&self, flag: u16) -> bool {
        self.record.flags & flag != 0
    }

    /// `buffers` is `None` where they cannot be read at all.
    #[inline]
    pub fn mark(&self, buffers: Option<&BufferLayout>) -> Mark {
        let (counters, page) = (&self.record.counters, *PAGE_SIZE);
        let mut reading = Reading::default();
        *reading.run(Metric::Cpu) = [counters.cpu_ns, counters.user_ns, counters.kernel_ns];
        reading.programs_cpu = counters.programs_ns;
        reading.queued = counters.queued_ns;
        *reading.run(Metric::Rchar) = counters.io;
        let (vsize, peak) = (counters.vsize_pages.wrapping_mul(page), counters.peak_pages.wrapping_mul(page));
        *reading.run(Metric::Vsize) =
            [vsize, counters.rss_pages, vsize >> 10, peak >> 10, counters.private_pages.wrapping_mul(page)];
        *reading.run(Metric::SpillFiles) = [counters.spill_files, counters.spill_bytes];
        if let Some(layout) = buffers {
            *reading.run(Metric::SharedHit) = layout.decode(&counters.buffers);
        }
        let buffers_stale = buffers.is_some() && self.has(flag::BUFFERS_UNREADABLE);
        let &Record { at, generation: mode, session, ccnt, .. } = self.record;
        let newest_child = counters.newest_child.try_into().unwrap_or(0);
        Mark { at, mode, reading, buffers_stale, session, ccnt, newest_child }
    }

    #[inline]
    pub fn interconnect(&self) -> Option<Interconnect> {
        (self.record.kind == kind::INTERCONNECT).then(|| bytemuck::try_pod_read_unaligned(self.text).ok())?
    }

    /// `whole_text` is the record's text with the parts that went ahead of it.
    #[inline]
    pub fn event<'t>(&self, whole_text: &'t [u8], text_limit: usize) -> Option<Event<'t>> {
        let [first, second, third] = self.record.args;
        let known = |value: u64| (value != 0).then_some(value);
        let text = RawText {
            bytes: if self.has(flag::TEXT_UNREADABLE) { &[] } else { whole_text },
            cut: self.has(flag::TEXT_CUT),
        };
        // The copy in the status entry is cut silently.
        let status_text = RawText { cut: text.cut || text.bytes.len() + 1 == text_limit, ..text };
        Some(match self.record.kind {
            kind::BEGIN => Event::Begin { text, received: known(first) },
            // "All rows" is the largest `long`.
            kind::EXECUTE => Event::Execute { row_limit: if first > u32::MAX.into() { 0 } else { first } },
            kind::COMPLETE => Event::Complete { rows: first.max(rows_in_tag(text.bytes)) },
            kind::ROUND_TRIP => Event::Idle {
                trip: self.has(flag::STATEMENT).then(|| RoundTrip {
                    text: status_text,
                    received: known(first),
                    activity_start: Timestamp::from_server(second.cast_signed()),
                    server_query_id: third.cast_signed(),
                    exchange: if self.has(flag::WHOLE_REPLY) && !self.reply.is_empty() {
                        Exchange::from_whole_reply(self.reply)
                    } else {
                        Exchange::from_tails(self.reply, self.request)
                    },
                }),
                in_transaction: self.has(flag::IN_TRANSACTION),
            },
            kind::ERROR => Event::Error { sqlstate: first, message: text },
            kind::INTERRUPTED => Event::Interrupted { text: status_text, received: known(first) },
            kind::NESTED_START | kind::NESTED_UTILITY => Event::NestedStart(Plan {
                query_desc: known(first),
                stack_pointer: second,
                text_address: third,
                text: (!self.has(flag::OWN_PLAN)).then_some(text),
                cursor: self.has(flag::CURSOR),
                generator: known(first).map(|_| {
                    if self.has(flag::OPTIMIZED) { Generator::Optimizer } else { Generator::Planner }
                }),
            }),
            kind::NESTED_END => Event::NestedEnd { query_desc: first, rows: second },
            kind::UTILITY_RETURN => Event::UtilityReturn { stack_pointer: first },
            kind::NESTED_CATCH => {
                Event::NestedCatch { sqlstate: first, message: text, stack_pointer: second }
            }
            kind::EXIT => Event::Exit {
                wait_status: first.try_into().unwrap_or(0),
                received: known(second),
                slice: third.try_into().unwrap_or(0),
            },
            kind::DISPATCH_DONE => {
                Event::DispatchDone { received: known(first), slice: second.try_into().unwrap_or(0) }
            }
            _ => return None,
        })
    }
}

pub fn login(identity: &Identity, postmaster: i32) -> (Login, Encoding) {
    let encoding = Encoding::named(&String::from_utf8_lossy(c_string(&identity.encoding)));
    let text = |bytes: &[u8]| encoding.decode(c_string(bytes), false).into_owned();
    let login = Login {
        pid: identity.pid.try_into().unwrap_or(0),
        postmaster,
        owner: Arc::new(Owner {
            user: text(&identity.user),
            database: text(&identity.database),
            ..Owner::default()
        }),
        application: mask_label(text(&identity.application)),
        client_address: Some(text(&identity.client_host))
            .filter(|host| host != "[local]")
            .unwrap_or_default(),
        client_port: text(&identity.client_port).parse().unwrap_or(-1),
        started: Timestamp::from_server(identity.backend_start),
        backend_type: Login::CLIENT.into(),
        earlier_statement: None,
    };
    (login, encoding)
}
