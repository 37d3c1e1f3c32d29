//! The rows for one session on one host, and the marks that the calls about hosts share.

use std::sync::Arc;

use tokio::task::JoinSet;
use yagpcc_cluster::{Master, ProcessDetail};
use yagpcc_model::{Metric, MetricSet, Quality, Skew, Statement, Timestamp};
use yagpcc_proto::{DataQuality, GpPidProcInfo, RunningQueryInfo, RuntimeMetrics, SegmentProcess};
use yagpcc_wire::{WorkState, count, key, marks, runtime_metrics, skew, time};

use super::placement::{PlacedHost, SessionOnHost, WorkOnHost};

/// The metrics that a `RuntimeMetrics` has.
pub const RUNTIME: MetricSet = MetricSet::CPU.with(MetricSet::IO).with(HELD);
/// Those of them that an idle session has.
const HELD: MetricSet =
    MetricSet::of(&[Metric::Rss, Metric::VmPeak, Metric::PrivateBytes]).with(MetricSet::SPILL);

/// Asks hosts about processes, all at once. An answer is `None` if its host has given none.
pub async fn survey(
    master: &Arc<Master>,
    questions: Vec<(&PlacedHost, Vec<SegmentProcess>)>,
    detail: ProcessDetail,
) -> Vec<Option<Vec<GpPidProcInfo>>> {
    let mut answers = vec![None; questions.len()];
    let mut tasks = JoinSet::new();
    for (index, (placed, processes)) in questions.into_iter().enumerate() {
        // The store's list of a silent host's processes is stale, and asking would only take time.
        if placed.is_current {
            let master = Arc::clone(master);
            let name = placed.host.name.clone();
            tasks.spawn(async move { (index, master.read_processes(&name, processes, detail).await) });
        }
    }
    for (index, answer) in tasks.join_all().await {
        answers[index] = answer;
    }
    answers
}

/// Adds up the memory and the temporary files that processes hold.
pub fn held_by<'a>(processes: impl Iterator<Item = &'a GpPidProcInfo>) -> RuntimeMetrics {
    let mut sum = RuntimeMetrics { state: WorkState::Idle.name().into(), ..RuntimeMetrics::default() };
    let spill = sum.proc_spill.insert(yagpcc_proto::ProcSpill::default());
    for process in processes {
        if let Some(status) = &process.proc_status {
            sum.vm_peak = sum.vm_peak.saturating_add(status.vm_peak);
            sum.vm_rss = sum.vm_rss.saturating_add(status.vm_rss);
            sum.private_bytes = sum.private_bytes.saturating_add(status.rss_anon);
        }
        if let Some(own) = process.proc_spill {
            spill.size = spill.size.saturating_add(own.size);
            spill.files = spill.files.saturating_add(own.files);
        }
    }
    sum
}

/// Says whether one host is in some figures, and how old its part is.
pub fn host_quality(placed: &PlacedHost, is_missing: bool) -> DataQuality {
    let mut quality = DataQuality {
        segments_expected: 1,
        segments_received: (!is_missing).into(),
        freshness_ms: placed.host.lag_ms.map_or(0, count),
        collector_level: placed.host.health.iter().map(|health| &*health.collector_level).collect(),
        ..DataQuality::default()
    };
    if is_missing {
        quality.missing_hosts.push(placed.host.name.clone());
        quality.partial.push("segments".into());
        quality.is_partial = true;
    }
    quality
}

/// Whether a session's running statement lacks some of its work on this host.
pub fn lacks_host(placed: &PlacedHost, session: &SessionOnHost) -> bool {
    !placed.is_current || session.session.coverage.missing.iter().any(|name| placed.goes_by(name))
}

/// Adds the marks of some metrics to what is known of their host.
fn with_marks(mut host: DataQuality, quality: &Quality) -> DataQuality {
    let within = Quality {
        missing: quality.missing.within(RUNTIME),
        sampled: quality.sampled.within(RUNTIME),
        partial: quality.partial.within(RUNTIME),
        ..*quality
    };
    let marks = marks(&within);
    host.partial.extend(marks.partial);
    DataQuality {
        is_partial: !host.partial.is_empty(),
        missing: marks.missing,
        sampled: marks.sampled,
        batch: marks.batch,
        ..host
    }
}

/// The row of a session whose statement has used the host. Its text is cut to `max_text_bytes`.
pub fn running_row(
    placed: &PlacedHost,
    on_host: &SessionOnHost,
    (statement, work): (&Statement, &WorkOnHost),
    max_text_bytes: usize,
) -> RunningQueryInfo {
    let text = &statement.sql.text;
    let state = if work.running_slices > 0 { WorkState::Active } else { WorkState::Idle };
    let mut quality = with_marks(host_quality(placed, lacks_host(placed, on_host)), &statement.quality);
    quality.collector_level = statement.quality.level.name().into();
    quality.freshness_ms =
        quality.freshness_ms.max(count(Timestamp::now().since(statement.observed).as_millis()));
    if statement.sql.is_missing() {
        quality.missing.push("query_text".into());
    }
    RunningQueryInfo {
        query_key: Some(key(statement.key)),
        user_name: statement.owner.user.clone(),
        db_name: statement.owner.database.clone(),
        query_text: text[..text.floor_char_boundary(max_text_bytes)].into(),
        runtime_metrics: Some(runtime_metrics(&work.metrics, state)),
        skew: Skew::worst(work.cpu_times.iter().copied()).map(skew),
        data_quality: Some(quality),
        state: on_host.session.state.clone(),
        is_idle: false,
        submit_time: Some(time(statement.submitted)),
    }
}

/// The row of a session that only holds processes on the host. `held` is `None` if the host has not said what.
pub fn idle_row(
    placed: &PlacedHost,
    on_host: &SessionOnHost,
    held: Option<RuntimeMetrics>,
) -> RunningQueryInfo {
    let session = &on_host.session;
    let mut quality = Quality { missing: RUNTIME, ..Quality::default() };
    if held.is_some() && !on_host.processes.is_empty() {
        quality.missing = RUNTIME.without(HELD);
        if on_host.has_unknown_process {
            quality.partial = HELD;
        }
    }
    RunningQueryInfo {
        query_key: Some(key(session.key.query(-1))),
        user_name: session.owner.user.clone(),
        db_name: session.owner.database.clone(),
        runtime_metrics: Some(held.unwrap_or_else(|| held_by(std::iter::empty()))),
        data_quality: Some(with_marks(host_quality(placed, !placed.is_current), &quality)),
        state: if session.running.is_some() { WorkState::Idle.name().into() } else { session.state.clone() },
        is_idle: true,
        ..RunningQueryInfo::default()
    }
}
