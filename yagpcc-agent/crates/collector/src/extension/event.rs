//! One message, checked, with the figures that mean what they say.

use std::ops::RangeInclusive;

use yagpcc_model::{
    Annotation, Generator, Level, Metric, MetricSet, Metrics, Quality, SegmentKey, StatementStatus,
    Timestamp,
    sql::{Analyzer, holds_credential, mask_plan},
};
use yagpcc_proto::{GpMetrics, PlanGenerator, QueryInfo, QueryStatus, SetQueryReq};
use yagpcc_wire::from_wire;

/// The extension subtracts its baseline from the time of day, so without one this field is a date.
const LIFETIME_SECONDS: f64 = 1e9;
const MAX_AHEAD_SECONDS: i64 = 86_400;

/// The extension cuts a text at its `max_text_size`, between two characters, and does not say so.
const DEFAULT_CUT_LENGTHS: RangeInclusive<usize> = (1 << 20) - 3..=1 << 20;

pub fn is_cut(query_text: &str) -> bool {
    DEFAULT_CUT_LENGTHS.contains(&query_text.len())
}

#[derive(Debug, thiserror::Error)]
pub enum BadEvent {
    #[error("its query_key is missing")]
    NoKey,
    #[error("its ssid or ccnt is negative")]
    Negative,
    #[error("its query_status {0} is unknown")]
    Status(i32),
    #[error("its times are over a day ahead of this host's clock")]
    Time,
}

#[derive(Debug)]
pub struct Event {
    pub tmid: i32,
    pub session: i32,
    pub ccnt: i32,
    pub segment: SegmentKey,
    pub slice: i32,
    /// How deeply it is nested, if it says.
    pub level: Option<i64>,
    /// `None` if it only adds to what is known.
    pub status: Option<StatementStatus>,
    pub submitted: Timestamp,
    pub started: Option<Timestamp>,
    pub ended: Option<Timestamp>,
    pub info: Option<QueryInfo>,
    pub error: String,
    /// Only once the process has finished its part.
    pub figures: Option<(Metrics, Quality)>,
    pub pid: i32,
    pub received: Timestamp,
}

/// With what the extension never measures as missing, and `more`.
pub fn quality(more: MetricSet) -> Quality {
    let missing = more | MetricSet::TIMES | Metric::PrivateBytes | Metric::StartupTime;
    Quality {
        level: Level::Extension,
        missing,
        sampled: MetricSet::CPU.without(missing),
        ..Quality::default()
    }
}

fn figures(wire: &GpMetrics, is_last: bool) -> (Metrics, Quality) {
    let (mut metrics, executor) = (from_wire(Some(wire)), wire.instrumentation.unwrap_or_default());
    let node = MetricSet::BUFFERS | MetricSet::PLAN_NODE | MetricSet::INHERITED | Metric::Rows;
    let has_no_baseline = wire.system_stat.is_some_and(|it| it.running_time_seconds > LIFETIME_SECONDS);
    let lacks = [
        (MetricSet::CPU | MetricSet::IO | MetricSet::MEMORY, wire.system_stat.is_none()),
        (MetricSet::SPILL, wire.spill.is_none()),
        (MetricSet::CPU | MetricSet::IO | MetricSet::SPILL, has_no_baseline),
        (node, (node | Metric::Elapsed).iter().all(|metric| metrics[metric] == 0)),
        (MetricSet::MOTION, executor.sent.is_none() && executor.received.is_none()),
        // Until the last message these are the baseline itself.
        (MetricSet::INTERCONNECT, executor.interconnect.is_none() || !is_last),
    ];
    let quality =
        quality(lacks.into_iter().filter(|lack| lack.1).fold(MetricSet::NONE, |all, lack| all | lack.0));
    let long = [executor.sent, executor.received]
        .map(Option::unwrap_or_default)
        .map(|it| [it.total_bytes_long, it.tuple_bytes_long, it.chunks_long]);
    MetricSet::MOTION
        .iter()
        .zip(long.as_flattened())
        .for_each(|(metric, &long)| metrics[metric] = metrics[metric].max(long));
    metrics[Metric::Cpu] = metrics[Metric::UserCpu].saturating_add(metrics[Metric::KernelCpu]);
    // Rows move from one to the other when the node's loop is closed.
    metrics[Metric::Rows] = metrics[Metric::Rows].saturating_add(metrics[Metric::NodeTuples]);
    metrics.clear(quality.missing);
    (metrics, quality)
}

impl Event {
    pub fn new(request: SetQueryReq, pid: i32, received: Timestamp) -> Result<Self, BadEvent> {
        let key = request.query_key.ok_or(BadEvent::NoKey)?;
        if key.ssid < 0 || key.ccnt < 0 {
            return Err(BadEvent::Negative);
        }
        let status = match QueryStatus::try_from(request.query_status)
            .map_err(|_| BadEvent::Status(request.query_status))?
        {
            QueryStatus::Unspecified => None,
            QueryStatus::Submit => Some(StatementStatus::Submitted),
            QueryStatus::Start | QueryStatus::End => Some(StatementStatus::Started),
            QueryStatus::Cancelling => Some(StatementStatus::Cancelling),
            QueryStatus::Done | QueryStatus::QueryDone => Some(StatementStatus::Done),
            QueryStatus::Error => Some(StatementStatus::Failed),
            QueryStatus::Canceled => Some(StatementStatus::Canceled),
        };
        let times = [request.datetime, request.submit_time, request.start_time, request.end_time];
        if times.iter().flatten().any(|time| time.seconds > received.seconds() + MAX_AHEAD_SECONDS) {
            return Err(BadEvent::Time);
        }
        let [sent, submitted, started, ended] = times.map(|time| {
            time.filter(|it| it.seconds > 0)
                .and_then(|it| std::time::SystemTime::try_from(it).ok())
                .map(Timestamp::from)
        });
        let is_last = status.is_some_and(StatementStatus::is_final);
        let started =
            started.or((status == Some(StatementStatus::Started)).then(|| sent.unwrap_or(received)));
        let submitted = submitted.or(started).or(sent).unwrap_or(received);
        // The extension leaves `datetime` as it was in its first message.
        let ended = ended.or(is_last.then(|| sent.filter(|&sent| sent > submitted).unwrap_or(received)));
        let more = request.add_info;
        Ok(Self {
            tmid: key.tmid,
            session: key.ssid,
            ccnt: key.ccnt,
            segment: request.segment_key.map_or(SegmentKey::COORDINATOR, |it| SegmentKey {
                index: it.segindex.max(-1),
                dbid: it.dbid.max(0),
            }),
            slice: more.as_ref().and_then(|it| it.slice_id.try_into().ok()).unwrap_or(0),
            level: more.as_ref().map(|it| it.nested_level),
            status,
            submitted,
            started,
            ended,
            info: request.query_info,
            error: more.map(|it| it.error_message).unwrap_or_default(),
            figures: request
                .query_metrics
                .filter(|it| *it != GpMetrics::default())
                .map(|it| figures(&it, is_last)),
            pid,
            received,
        })
    }

    /// An entry-db executor is on the coordinator too, and tells nothing of the query.
    pub const fn is_from_backend(&self) -> bool {
        self.segment.is_coordinator() && (self.slice <= 0 || self.info.is_some())
    }

    pub fn is_last(&self) -> bool {
        self.status.is_some_and(StatementStatus::is_final)
    }

    pub fn annotation(&self, analyzer: &Analyzer) -> Annotation {
        let none = QueryInfo::default();
        let info = self.info.as_ref().unwrap_or(&none);
        let conceal = |text| analyzer.conceal(text).map(String::from);
        // The extension takes only constants out of a template, and a foreign table's program is none.
        let template = mask_plan(&info.template_plan_text);
        let figures =
            self.figures.as_ref().filter(|(_, quality)| !quality.missing.contains(Metric::NodeLoops));
        Annotation {
            plan_id: info.plan_id,
            plan: conceal(&info.plan_text).unwrap_or_else(|| template.to_string()),
            template: template.into(),
            analysis: conceal(&info.analyze_text).unwrap_or_default(),
            generator: match info.generator() {
                PlanGenerator::Unspecified => None,
                PlanGenerator::Planner => Some(Generator::Planner),
                PlanGenerator::Optimizer => Some(Generator::Optimizer),
            },
            server_query_id: info.query_id.cast_signed(),
            root: figures.map(|(metrics, _)| {
                [Metric::NodeLoops, Metric::NodeTuples, Metric::NodeFirstTuple, Metric::NodeStartup]
                    .map(|it| metrics[it])
            }),
            is_top_level: self.level.is_none_or(|level| level == 0),
            holds_credential: holds_credential(&info.query_text),
            shape: 0,
        }
    }
}
