//! `GetGPHostsRunningQueries`.

use std::cmp::Reverse;

use tonic::Status;
use yagpcc_cluster::ProcessDetail;
use yagpcc_model::{Metric, MetricSet, Metrics, Skew};
use yagpcc_proto::{
    DataQuality, GetGpHostsRunningQueriesReq, GetGpHostsRunningQueriesResponse, GpPidProcInfo,
    RunningHostInfo, RunningQueryInfo,
};
use yagpcc_wire::{WorkState, count, runtime_metrics, skew};

use super::{
    placement::{PlacedHost, Placement, add_on_host, is_workload},
    rows::{RUNTIME, held_by, host_quality, lacks_host, running_row, survey},
};
use crate::api::Api;

const MAX_COSTLIEST_PER_HOST: usize = 100;
/// The most statements that are listed over all hosts, so that the reply stays within its limit.
const MAX_COSTLIEST: usize = 1500;
const COSTLIEST_TEXT_BYTES: usize = 256;

/// The fields that count a host's sessions and statements.
const COUNT_FIELDS: [&str; 3] = ["active_queries", "active_slices", "total_sessions"];
/// The fields that are sums over the running statements, each with the metrics that it depends on.
const SUM_FIELDS: [(&str, MetricSet); 4] = [
    ("disk_usage", MetricSet::of(&[Metric::ReadBytes, Metric::WriteBytes])),
    ("disk_reads", MetricSet::of(&[Metric::ReadBytes])),
    ("disk_writes", MetricSet::of(&[Metric::WriteBytes])),
    ("running_metrics", RUNTIME),
];
/// The fields that sum what the sessions' processes hold.
const HELD_FIELDS: [&str; 3] = ["memory_usage", "private_bytes", "spill_bytes"];

fn add_resources(row: &mut RunningHostInfo, quality: &mut DataQuality, placed: &PlacedHost) {
    row.resources = placed.host.health.as_ref().and_then(|health| health.resources);
    let resources = row.resources.unwrap_or_default();
    match resources.cpu_busy {
        Some(busy) => row.cpu_usage = busy,
        None => quality.missing.push("cpu_usage".into()),
    }
    match resources.load_avg {
        Some(load) => row.avg5 = load.avg5,
        None => quality.missing.push("avg5".into()),
    }
}

fn add_statements(row: &mut RunningHostInfo, quality: &mut DataQuality, placed: &PlacedHost) {
    if !placed.is_current {
        quality.missing.extend(COUNT_FIELDS.map(String::from));
        quality.missing.extend(SUM_FIELDS.map(|(name, _)| name.into()));
        return;
    }
    let running = || placed.sessions.values().filter_map(|on_host| Some((on_host, on_host.running()?)));
    let mut total = Metrics::default();
    for (_, (_, work)) in running() {
        row.active_queries += 1;
        row.active_slices += count(work.running_slices);
        add_on_host(&mut total, &work.metrics);
    }
    row.total_sessions = count(placed.sessions.len());
    row.disk_reads = count(total[Metric::ReadBytes]);
    row.disk_writes = count(total[Metric::WriteBytes]);
    row.disk_usage = row.disk_reads.saturating_add(row.disk_writes);
    let state = if row.active_slices > 0 { WorkState::Active } else { WorkState::Idle };
    row.running_metrics = Some(runtime_metrics(&total, state));
    let cpu_times = running().flat_map(|(_, (_, work))| &work.cpu_times);
    row.skew = Skew::worst(cpu_times.map(|&(_, segment, nanos)| (-1, segment, nanos))).map(skew);

    for (name, metrics) in SUM_FIELDS {
        let has_any = |marked: MetricSet| !marked.within(metrics).is_empty();
        let is_partial = running().any(|(on_host, (statement, _))| {
            lacks_host(placed, on_host) || has_any(statement.quality.missing | statement.quality.partial)
        });
        if is_partial {
            quality.partial.push(name.into());
        }
        if running().any(|(_, (statement, _))| has_any(statement.quality.sampled)) {
            quality.sampled.push(name.into());
        }
    }
}

fn add_processes(
    row: &mut RunningHostInfo,
    quality: &mut DataQuality,
    placed: &PlacedHost,
    processes: Option<Vec<GpPidProcInfo>>,
) {
    let Some(processes) = processes else {
        quality.missing.extend(HELD_FIELDS.map(String::from));
        return;
    };
    let held = held_by(processes.iter());
    row.memory_usage = held.vm_rss;
    row.private_bytes = held.private_bytes;
    row.spill_bytes = held.proc_spill.map_or(0, |spill| spill.size);
    if placed.sessions.values().any(|on_host| on_host.has_unknown_process) {
        quality.partial.extend(HELD_FIELDS.map(String::from));
    }
}

/// The `limit` running statements that have used the most CPU time on a host.
fn costliest(placed: &PlacedHost, limit: usize) -> Vec<RunningQueryInfo> {
    let mut running: Vec<_> =
        placed.sessions.values().filter_map(|on_host| Some((on_host, on_host.running()?))).collect();
    running.sort_by_key(|(_, (_, work))| Reverse(work.metrics[Metric::Cpu]));
    let rows = running.into_iter().take(limit);
    rows.map(|(on_host, running)| running_row(placed, on_host, running, COSTLIEST_TEXT_BYTES)).collect()
}

fn host_row(placed: &PlacedHost, processes: Option<Vec<GpPidProcInfo>>, limit: usize) -> RunningHostInfo {
    let mut row = RunningHostInfo {
        host_name: placed.host.name.clone(),
        segindex: placed.segment_indexes.clone(),
        agent_state: placed.host.state.clone(),
        costliest_queries: costliest(placed, limit),
        ..RunningHostInfo::default()
    };
    let mut quality = host_quality(placed, !placed.is_current);
    add_resources(&mut row, &mut quality, placed);
    add_statements(&mut row, &mut quality, placed);
    add_processes(&mut row, &mut quality, placed, processes);
    // A client of upstream's knows no other mark, and would take a missing figure for zero.
    quality.is_partial = !quality.partial.is_empty() || !quality.missing.is_empty();
    RunningHostInfo { data_quality: Some(quality), ..row }
}

pub async fn list_hosts(
    api: &Api,
    request: GetGpHostsRunningQueriesReq,
) -> Result<GetGpHostsRunningQueriesResponse, Status> {
    let master = api.master()?;
    let limit = request.costliest_queries as usize;
    if limit > MAX_COSTLIEST_PER_HOST {
        return Err(Status::invalid_argument(format!(
            "costliest_queries is at most {MAX_COSTLIEST_PER_HOST}"
        )));
    }
    let Placement(hosts) = Placement::of(api, is_workload);
    let limit = limit.min(MAX_COSTLIEST / hosts.len().max(1));

    let answers = if request.skip_processes {
        vec![None; hosts.len()]
    } else {
        let questions = hosts.values().map(|placed| {
            (placed, placed.sessions.values().flat_map(|on_host| &on_host.processes).copied().collect())
        });
        survey(master, questions.collect(), ProcessDetail::Brief).await
    };
    let rows = hosts.values().zip(answers).map(|(placed, processes)| host_row(placed, processes, limit));
    Ok(GetGpHostsRunningQueriesResponse { hosts: rows.collect() })
}
