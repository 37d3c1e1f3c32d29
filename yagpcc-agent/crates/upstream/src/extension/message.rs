//! One message, checked, with the figures that mean what they say.

use std::ops::RangeInclusive;

use yagpcc_model::{
    Annotation, Generator, JsonPlans, Level, Metric, MetricSet, Metrics, Quality, SegmentKey,
    StatementStatus, Timestamp,
    sql::{Analyzer, holds_credential, mask_plan},
};
use yagpcc_proto::{GpMetrics, PlanGenerator, QueryInfo, QueryStatus, SetQueryReq};
use yagpcc_wire::from_wire;

use super::json_plan::mask_json_plan;

/// A running time above this is a date. The extension subtracts its baseline from the time of day, and can
/// lack one.
const LIFETIME_SECONDS: f64 = 1e9;
/// How far a message's times may be ahead of this host's clock.
const MAX_AHEAD_SECONDS: i64 = 86_400;

/// The extension cuts a text at its `max_text_size`, between two characters, and does not say so.
const DEFAULT_CUT_LENGTHS: RangeInclusive<usize> = (1 << 20) - 3..=1 << 20;

/// Whether the extension has most likely cut this text.
pub fn is_cut(query_text: &str) -> bool {
    DEFAULT_CUT_LENGTHS.contains(&query_text.len())
}

#[derive(Debug, thiserror::Error)]
pub enum BadMessage {
    #[error("its query_key is missing")]
    NoKey,
    #[error("its ssid or ccnt is negative")]
    Negative,
    #[error("its query_status {0} is unknown")]
    Status(i32),
    #[error("its times are over a day ahead of this host's clock")]
    Time,
}

/// What a process has used for a statement.
#[derive(Debug)]
pub struct MessageFigures {
    pub metrics: Metrics,
    pub quality: Quality,
}

/// What one process says of its part in one statement.
#[derive(Debug)]
pub struct ExtensionMessage {
    /// The epoch as the sender has it.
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
    /// `None` until the process has finished its part.
    pub figures: Option<MessageFigures>,
    /// The sender's pid, or 0 if it is not known.
    pub pid: i32,
    pub received: Timestamp,
}

/// The metrics that the extension can send.
const MEASURED: MetricSet = MetricSet::CPU
    .with(MetricSet::IO)
    .with(MetricSet::BUFFERS)
    .with(MetricSet::SPILL)
    .with(MetricSet::INHERITED)
    .with(MetricSet::PLAN_NODE)
    .with(MetricSet::NETWORK)
    .with(MetricSet::of(&[Metric::Vsize, Metric::Rss, Metric::VmSize, Metric::VmPeak]))
    .with(MetricSet::of(&[Metric::Rows, Metric::Elapsed]));

/// The quality of figures that lack `more`, besides what the extension never measures.
pub fn quality_without(more: MetricSet) -> Quality {
    let missing = more | MetricSet::ALL.without(MEASURED);
    Quality {
        level: Level::Extension,
        missing,
        sampled: MetricSet::CPU.without(missing),
        ..Quality::default()
    }
}

/// Reads a message's figures, and marks those that it lacks. `status` is the message's.
fn read_figures(wire: &GpMetrics, status: Option<StatementStatus>) -> MessageFigures {
    let mut metrics = from_wire(Some(wire));
    let executor = wire.instrumentation.unwrap_or_default();
    let of_plan = MetricSet::BUFFERS | MetricSet::PLAN_NODE | MetricSet::INHERITED | Metric::Rows;
    let mut missing = MetricSet::NONE;
    match wire.system_stat {
        None => missing |= MetricSet::CPU | MetricSet::IO | MetricSet::MEMORY,
        Some(system) if system.running_time_seconds > LIFETIME_SECONDS => {
            missing |= MetricSet::CPU | MetricSet::IO | MetricSet::SPILL;
        }
        Some(_) => {}
    }
    if wire.spill.is_none() {
        missing |= MetricSet::SPILL;
    }
    if (of_plan | Metric::Elapsed).iter().all(|metric| metrics[metric] == 0) {
        missing |= of_plan;
    }
    if executor.sent.is_none() && executor.received.is_none() {
        missing |= MetricSet::MOTION;
    }
    // Until the last message these are the baseline itself.
    if executor.interconnect.is_none() || !status.is_some_and(StatementStatus::is_final) {
        missing |= MetricSet::INTERCONNECT;
    }
    // Later versions of the extension send the motion counters in 64 bits too.
    let long_motion = [executor.sent, executor.received]
        .map(Option::unwrap_or_default)
        .map(|motion| [motion.total_bytes_long, motion.tuple_bytes_long, motion.chunks_long]);
    for (metric, &long) in MetricSet::MOTION.iter().zip(long_motion.as_flattened()) {
        metrics[metric] = metrics[metric].max(long);
    }
    metrics[Metric::Cpu] = metrics[Metric::UserCpu].saturating_add(metrics[Metric::KernelCpu]);
    // Rows move from one to the other when the node's loop is closed.
    metrics[Metric::Rows] = metrics[Metric::Rows].saturating_add(metrics[Metric::NodeTuples]);
    let quality = quality_without(missing);
    metrics.clear(quality.missing);
    MessageFigures { metrics, quality }
}

/// The status that a message gives its statement, or `None` if it only adds to what is known.
fn read_status(wire: i32) -> Result<Option<StatementStatus>, BadMessage> {
    Ok(match QueryStatus::try_from(wire).map_err(|_| BadMessage::Status(wire))? {
        QueryStatus::Unspecified => None,
        QueryStatus::Submit => Some(StatementStatus::Submitted),
        QueryStatus::Start | QueryStatus::End => Some(StatementStatus::Started),
        QueryStatus::Cancelling => Some(StatementStatus::Cancelling),
        QueryStatus::Done | QueryStatus::QueryDone => Some(StatementStatus::Done),
        QueryStatus::Error => Some(StatementStatus::Failed),
        QueryStatus::Canceled => Some(StatementStatus::Canceled),
    })
}

impl ExtensionMessage {
    /// Checks a request from the process `pid`, and fills in the times that it lacks.
    pub fn new(request: SetQueryReq, pid: i32, received: Timestamp) -> Result<Self, BadMessage> {
        let key = request.query_key.ok_or(BadMessage::NoKey)?;
        if key.ssid < 0 || key.ccnt < 0 {
            return Err(BadMessage::Negative);
        }
        let status = read_status(request.query_status)?;
        let times = [request.datetime, request.submit_time, request.start_time, request.end_time];
        if times.iter().flatten().any(|time| time.seconds > received.seconds() + MAX_AHEAD_SECONDS) {
            return Err(BadMessage::Time);
        }
        let [sent, submitted, mut started, mut ended] = times.map(|time| {
            let time = time.filter(|time| time.seconds > 0)?;
            std::time::SystemTime::try_from(time).ok().map(Timestamp::from)
        });
        if started.is_none() && status == Some(StatementStatus::Started) {
            started = Some(sent.unwrap_or(received));
        }
        let submitted = submitted.or(started).or(sent).unwrap_or(received);
        if ended.is_none() && status.is_some_and(StatementStatus::is_final) {
            // The extension leaves `datetime` as it was in its first message.
            ended = Some(sent.filter(|&sent| sent > submitted).unwrap_or(received));
        }
        let more = request.add_info;
        Ok(Self {
            tmid: key.tmid,
            session: key.ssid,
            ccnt: key.ccnt,
            segment: request.segment_key.map_or(SegmentKey::COORDINATOR, |segment| SegmentKey {
                index: segment.segindex.max(-1),
                dbid: segment.dbid.max(0),
            }),
            slice: more.as_ref().and_then(|more| more.slice_id.try_into().ok()).unwrap_or(0),
            level: more.as_ref().map(|more| more.nested_level),
            status,
            submitted,
            started,
            ended,
            info: request.query_info,
            error: more.map(|more| more.error_message).unwrap_or_default(),
            figures: request
                .query_metrics
                .filter(|wire| *wire != GpMetrics::default())
                .map(|wire| read_figures(&wire, status)),
            pid,
            received,
        })
    }

    /// Whether the client's backend has sent it. An entry-db executor is on the coordinator too, and tells
    /// nothing of the query.
    pub const fn is_from_backend(&self) -> bool {
        self.segment.is_coordinator() && (self.slice <= 0 || self.info.is_some())
    }

    pub fn is_last(&self) -> bool {
        self.status.is_some_and(StatementStatus::is_final)
    }

    /// The message's plans and ids, with their credentials masked.
    pub fn annotation(&self, analyzer: &Analyzer) -> Annotation {
        let none = QueryInfo::default();
        let info = self.info.as_ref().unwrap_or(&none);
        let conceal = |text| analyzer.conceal(text).map(String::from);
        let conceal_json =
            |json| if analyzer.redacts_constants() { String::new() } else { mask_json_plan(json) };
        // The extension takes only constants out of a template, and a foreign table's program is none.
        let template = mask_plan(&info.template_plan_text);
        let figures =
            self.figures.as_ref().filter(|figures| !figures.quality.missing.contains(Metric::NodeLoops));
        Annotation {
            plan_id: info.plan_id,
            plan: conceal(&info.plan_text).unwrap_or_else(|| template.to_string()),
            template: template.into(),
            analysis: conceal(&info.analyze_text).unwrap_or_default(),
            json: JsonPlans {
                plan: conceal_json(&info.plan_json),
                analysis: conceal_json(&info.analyze_json),
            },
            generator: match info.generator() {
                PlanGenerator::Unspecified => None,
                PlanGenerator::Planner => Some(Generator::Planner),
                PlanGenerator::Optimizer => Some(Generator::Optimizer),
            },
            server_query_id: info.query_id.cast_signed(),
            root: figures.map(|figures| {
                [Metric::NodeLoops, Metric::NodeTuples, Metric::NodeFirstTuple, Metric::NodeStartup]
                    .map(|metric| figures.metrics[metric])
            }),
            is_top_level: self.level.is_none_or(|level| level == 0),
            holds_credential: holds_credential(&info.query_text),
            shape: 0,
        }
    }
}
