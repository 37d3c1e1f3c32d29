//! A statement's segments and slices as protobuf.

use std::collections::{BTreeMap, BTreeSet};

use yagpcc_model::{
    AgentIdentity, BusiestProcesses, Execution, Metric, QueryKey, SegmentHosts, SegmentKey, SliceStats,
    StatementProcesses,
};
use yagpcc_proto::{self as proto, ext::v1 as ext};

use crate::{
    limits::fit_in_reply,
    metrics::{breakdown, to_wire},
    values::{key, segment_key, skew, status, time},
};

/// Names a segment's host as it was stored, or else as it is known now, or else as this host.
fn host_name<'a>(
    segment: SegmentKey,
    execution: &'a Execution,
    hosts: &'a SegmentHosts,
    identity: &'a AgentIdentity,
) -> &'a str {
    let stored = execution.stored_hosts.get(&segment).map(String::as_str);
    stored.or_else(|| hosts.name(segment)).unwrap_or(&identity.hostname)
}

fn end_time(stats: &SliceStats) -> Option<prost_types::Timestamp> {
    stats.status.is_final().then(|| time(stats.observed))
}

/// The only entry that a server with no segments has.
pub fn whole_as_segment(whole: &proto::QueryStat) -> proto::SegmentMetrics {
    proto::SegmentMetrics {
        cluster_id: whole.cluster_id.clone(),
        hostname: whole.hostname.clone(),
        collect_time: whole.collect_time,
        segment_key: Some(segment_key(SegmentKey::COORDINATOR)),
        query_status: whole.query_status,
        start_time: whole.start_time,
        end_time: whole.end_time,
        segment_metrics: whole.total_query_metrics,
        query_key: whole.query_key,
        query_info: None,
        skew: None,
        time_breakdown: whole.time_breakdown,
    }
}

/// The breakdown of the process that holds a segment's others up, over the time that the segment took part.
fn segment_breakdown(segment: SegmentKey, processes: &[SliceStats]) -> Option<proto::TimeBreakdown> {
    let busiest = processes.iter().max_by_key(|stats| stats.own_time())?;
    let began = processes.iter().map(|stats| stats.began).min()?;
    let observed = processes.iter().map(|stats| stats.observed).max()?;

    // Once it has finished, the segment's time goes on for as long as the others wait.
    let longest_wait = processes.iter().map(|stats| stats.metrics[Metric::InterconnectWait]).max()?;
    let longer = longest_wait.saturating_sub(busiest.metrics[Metric::InterconnectWait]);
    let mut metrics = busiest.metrics.clone();
    metrics.add(Metric::InterconnectWait, observed.nanos_since(busiest.observed).min(longer));
    breakdown(&metrics, observed.nanos_since(began), (segment.index, busiest.slice))
}

/// Returns each segment's part of `whole`, and gives that the breakdown that only those can tell.
pub fn segment_metrics(
    execution: &Execution,
    whole: &mut proto::QueryStat,
    hosts: &SegmentHosts,
    identity: &AgentIdentity,
) -> Vec<proto::SegmentMetrics> {
    let StatementProcesses { coordinator, backend, .. } = &execution.processes;
    let elapsed = backend.metrics[Metric::Elapsed];
    let backend_slice = (coordinator.index, backend.slice);
    let mut busiest = BusiestProcesses::default();
    let mut parts = Vec::new();
    execution.processes.for_each_segment(|segment, processes| {
        // Growing by doubling would copy thousands of large entries.
        if parts.len() == 1 {
            parts.reserve(hosts.agents.len());
        }
        for executor in processes.iter().filter(|stats| stats.slice >= 0) {
            busiest.add(segment, executor);
        }
        let time_breakdown = if segment == *coordinator {
            breakdown(&backend.metrics, elapsed, backend_slice)
        } else {
            segment_breakdown(segment, processes)
        };
        let Some((sum, others)) = processes.split_first_mut() else { return };
        for other in others {
            sum.merge(other);
        }
        parts.push(proto::SegmentMetrics {
            cluster_id: whole.cluster_id.clone(),
            hostname: host_name(segment, execution, hosts, identity).into(),
            collect_time: Some(time(sum.observed)),
            segment_key: Some(segment_key(segment)),
            query_status: status(sum.status).into(),
            start_time: Some(time(sum.began)),
            end_time: end_time(sum),
            segment_metrics: Some(to_wire(&sum.metrics)),
            query_key: whole.query_key,
            query_info: None,
            skew: whole.skew.filter(|skew| skew.segindex == segment.index),
            time_breakdown,
        });
    });
    let divided = busiest.divide(&backend.metrics);
    let slowest = divided.slowest.map_or(backend_slice, |(segment, slice)| (segment.index, slice));
    whole.time_breakdown = breakdown(&divided.times, elapsed, slowest);
    parts
}

/// Lists the `wanted` slices of a statement on each segment, or with none wanted, every slice.
pub fn query_slices(
    query: QueryKey,
    execution: &Execution,
    wanted: &[i64],
    hosts: &SegmentHosts,
    identity: &AgentIdentity,
) -> ext::QuerySlices {
    let processes = &execution.processes;
    let host = |segment| host_name(segment, execution, hosts, identity);
    let wanted: BTreeSet<_> = wanted.iter().collect();
    let cells = processes.slices_by(|segment, slice| (i64::from(slice), segment)).into_iter();
    let cells = cells.filter(|((slice, _), _)| wanted.is_empty() || wanted.contains(slice));
    let slices = fit_in_reply(cells.map(|((slice_id, segment), stats)| ext::SliceMetrics {
        slice_id,
        segment_key: Some(segment_key(segment)),
        hostname: host(segment).into(),
        status: status(stats.status).into(),
        start_time: Some(time(stats.began)),
        end_time: end_time(&stats),
        metrics: Some(to_wire(&stats.metrics)),
    }));

    let mut memory =
        BTreeMap::from([(host(processes.coordinator), processes.backend.metrics[Metric::PrivateBytes])]);
    for (executor, bytes) in processes.work.private_bytes() {
        let sum = memory.entry(host(executor.segment)).or_default();
        *sum = sum.saturating_add(bytes);
    }
    let memory = memory
        .into_iter()
        .map(|(name, private_bytes)| ext::HostMemory { hostname: name.into(), private_bytes });
    ext::QuerySlices {
        query_key: Some(key(query)),
        slices: slices.messages,
        truncated: slices.is_truncated,
        skew: execution.skew.map(skew),
        hosts: memory.collect(),
    }
}
