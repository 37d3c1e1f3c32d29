//! Stands in for `yagp_hooks_collector`, which needs a patched server: its frames, and its events in
//! their order, with the fields that each has and the quirks of their figures.

use std::{
    io::{self, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::Path,
    time::{Duration, SystemTime},
};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use prost::Message;
use yagpcc_proto::{
    AdditionalQueryInfo, GpMetrics, InterconnectStat, MetricInstrumentation, NetworkStat, PlanGenerator,
    QueryInfo, QueryKey, QueryStatus, SegmentKey, SetQueryReq, SpillInfo, SystemStat,
};

pub const PLAN: &str = "Gather Motion 2:1  (slice1; segments: 2)  (cost=0.00..431.00 rows=1 width=8)\n  ->  Seq Scan on public.t\n        Filter: (t.n = 4711)";
pub const TEMPLATE: &str =
    "Gather Motion $1:$2  (slice1; segments: $3)\n  ->  Seq Scan on public.t\n        Filter: (t.n = $4)";
pub const ANALYSIS: &str =
    "Gather Motion 2:1  (actual time=1.5..2.5 rows=42 loops=1)\n        Filter: (t.n = 4711)";
pub const QUERY_ID: u64 = 3_000_000_001;
pub const PLAN_ID: u64 = 77;

/// With no `kind`, the classic form.
pub fn frame(kind: Option<u16>, payload: &[u8]) -> Vec<u8> {
    let length = u32::try_from(payload.len()).expect("it is small") | u32::from(kind.is_some()) << 31;
    let kind = kind.map(|kind| u32::from(kind).to_ne_bytes());
    [&length.to_ne_bytes()[..], kind.as_ref().map_or(&[], |it| it), payload].concat()
}

/// One connection, which fails rather than wait for a place in the listener's queue.
pub fn send(path: &Path, request: &SetQueryReq) -> io::Result<()> {
    let unconnected = socket(
        AddressFamily::Unix,
        SockType::Stream,
        SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    connect(unconnected.as_raw_fd(), &UnixAddr::new(path)?)?;
    let mut stream = UnixStream::from(unconnected);
    let bytes = frame(None, &request.encode_to_vec());
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        match stream.write(rest) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                std::thread::sleep(Duration::from_millis(1));
            }
            written => rest = &rest[written?..],
        }
    }
    Ok(())
}

/// One process's part in one query.
#[derive(Clone)]
pub struct Process {
    pub key: QueryKey,
    /// -1 for the coordinator's backend.
    pub segment: i32,
    pub slice: i64,
    pub level: i64,
    pub text: String,
    pub submitted: SystemTime,
    pub elapsed: Duration,
    /// Of user time. It has half as much kernel time, and reads a thousand bytes for each.
    pub seconds: u32,
}

impl Process {
    pub fn backend(key: QueryKey, text: &str) -> Self {
        let elapsed = Duration::from_millis(250);
        Self {
            key,
            segment: -1,
            slice: -1,
            level: 0,
            text: text.into(),
            submitted: SystemTime::now() - elapsed,
            elapsed,
            seconds: 2,
        }
    }

    /// Its `tmid` is its own, as on Cloudberry.
    #[must_use]
    pub fn executor(&self, segment: i32, slice: i64, seconds: u32) -> Self {
        Self {
            key: QueryKey { tmid: self.key.tmid + 9, ..self.key },
            segment,
            slice,
            level: 0,
            seconds,
            ..self.clone()
        }
    }

    fn metrics(&self, sent_packets: i64) -> GpMetrics {
        let user = f64::from(self.seconds);
        GpMetrics {
            system_stat: Some(SystemStat {
                // The extension has wall time here.
                running_time_seconds: 999.0,
                user_time_seconds: user,
                kernel_time_seconds: user / 2.0,
                rchar: u64::from(self.seconds) * 1000,
                rss: 500,
                ..SystemStat::default()
            }),
            instrumentation: Some(MetricInstrumentation {
                tuplecount: 42,
                firsttuple: 0.125,
                shared_blks_hit: 10,
                sent: Some(NetworkStat { total_bytes: 100, ..NetworkStat::default() }),
                interconnect: Some(InterconnectStat {
                    snd_pkt_num: sent_packets,
                    ..InterconnectStat::default()
                }),
                ..MetricInstrumentation::default()
            }),
            spill: Some(SpillInfo { file_count: 1, total_bytes: 4096 }),
            times: None,
        }
    }

    /// SUBMIT, START, END and DONE. Each long text is sent once, and END has the interconnect's baseline.
    pub fn events(&self) -> [SetQueryReq; 4] {
        let names = QueryInfo {
            user_name: "etl".into(),
            database_name: "sales".into(),
            rsgname: "batch".into(),
            ..QueryInfo::default()
        };
        let ids = QueryInfo {
            generator: PlanGenerator::Optimizer.into(),
            query_id: QUERY_ID,
            plan_id: PLAN_ID,
            ..names.clone()
        };
        let submitted = Some(self.submitted.into());
        let ended = Some((self.submitted + self.elapsed).into());
        let event = |status: QueryStatus, info, start_time, end_time, query_metrics| SetQueryReq {
            query_status: status.into(),
            datetime: submitted,
            query_key: Some(self.key),
            segment_key: Some(SegmentKey { dbid: self.segment + 2, segindex: self.segment }),
            query_info: (self.segment < 0).then_some(info),
            query_metrics,
            submit_time: submitted,
            start_time,
            end_time,
            add_info: Some(AdditionalQueryInfo {
                nested_level: self.level,
                error_message: String::new(),
                slice_id: self.slice,
            }),
        };
        let planned =
            QueryInfo { plan_text: PLAN.into(), template_plan_text: TEMPLATE.into(), ..ids.clone() };
        [
            event(
                QueryStatus::Submit,
                QueryInfo { query_text: self.text.clone(), template_query_text: self.text.clone(), ..names },
                None,
                None,
                None,
            ),
            event(QueryStatus::Start, planned, submitted, None, Some(GpMetrics::default())),
            event(QueryStatus::End, ids.clone(), submitted, ended, Some(self.metrics(1_000_000))),
            event(
                QueryStatus::Done,
                QueryInfo { analyze_text: ANALYSIS.into(), ..ids },
                submitted,
                ended,
                Some(self.metrics(7)),
            ),
        ]
    }
}
