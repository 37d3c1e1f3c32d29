//! What `/metrics` tells Prometheus.

use std::collections::BTreeMap;

use tonic::{Request, Status};
use yagpcc_api::Api;
use yagpcc_model::{Level, Metric};
use yagpcc_proto::{
    GetGpHostsRunningQueriesReq, GetTotalSessionsReq, SessionStat,
    ext::v1::{self as ext, agent_server::Agent, cluster_server::Cluster, history_server::History},
    get_gp_info_server::GetGpInfo,
};

use crate::{
    exposition::Exposition,
    host_metrics::{add_resources, add_workload},
    rule_metrics::add_rules,
    server_metrics::add_servers,
    span_metrics::add_spans,
    workload_metrics::add_clients,
};

/// The counters that are labelled by database and user: metric, name and help text.
const BY_OWNER: [(Metric, &str, &str); 8] = [
    (Metric::Cpu, "cpu_seconds_total", "CPU time"),
    (Metric::Rchar, "read_bytes_total", "Bytes read, from the page cache too"),
    (Metric::Wchar, "written_bytes_total", "Bytes written"),
    (Metric::ReadBytes, "storage_read_bytes_total", "Bytes read from storage"),
    (Metric::WriteBytes, "storage_written_bytes_total", "Bytes written for storage"),
    (Metric::SpillBytes, "spill_bytes_total", "Bytes in temporary files"),
    (Metric::SentTotalBytes, "interconnect_sent_bytes_total", "Bytes sent by motions"),
    (Metric::Retransmits, "interconnect_retransmits_total", "Interconnect packets sent again"),
];

/// The session states that are reported even at zero, so that a rule can compare them.
const USUAL_STATES: [&str; 5] = ["active", "blocked", "idle", "idle in transaction", "waiting"];

fn add_statements(out: &mut Exposition, totals: &ext::RunningTotals) {
    let outcomes = [("done", totals.done), ("error", totals.failed), ("canceled", totals.canceled)];
    out.by_label(
        "statements_total",
        "Top-level statements that have ended",
        "status",
        outcomes.map(|(name, count)| (name, count as f64)),
    );
    out.histogram(
        "statement_duration_seconds",
        "Their elapsed time",
        totals.durations.iter().map(|bucket| (bucket.up_to_seconds, bucket.statements)),
        outcomes.iter().map(|(_, count)| count).sum::<u64>() - totals.untimed,
        totals.elapsed_seconds,
    );
    out.single(
        "estimated_statements_total",
        "Those of the statements that were estimated from samples",
        totals.estimated as f64,
    );
    for (metric, name, help) in BY_OWNER {
        let samples = totals.owners.iter().map(|owner| {
            ([&*owner.database, &*owner.user], owner.figures.get(metric.name()).copied().unwrap_or(0.0))
        });
        out.labelled(name, help, ["database", "user"], samples);
    }
}

fn add_agent(out: &mut Exposition, agent: &ext::AgentStatus) {
    out.by_label("build_info", "Always 1", "version", [(&*agent.version, 1.0)]);
    out.by_label(
        "collector_level",
        "1 for the lowest level of any server on this host",
        "level",
        Level::ALL.map(|level| (level.name(), (level.name() == agent.collector_level).into())),
    );
    out.single(
        "overhead_ratio",
        "The share of the host's CPU that monitoring takes, as estimated",
        agent.overhead,
    );
    out.single("overhead_budget_ratio", "The share that the probes may take", agent.overhead_budget);
    out.single(
        "dropped_records_total",
        "Records that the kernel side could not deliver",
        agent.dropped_records as f64,
    );
    if let Some(counts) = agent.extension.filter(|counts| *counts != ext::ExtensionCounts::default()) {
        let outcomes = [
            ("taken", counts.messages - counts.dropped),
            ("dropped", counts.dropped),
            ("skipped", counts.skipped),
            ("refused", counts.refused),
        ];
        out.by_label(
            "extension_messages_total",
            "Messages from a server's extension",
            "outcome",
            outcomes.map(|(name, count)| (name, count as f64)),
        );
    }
    out.single("servers", "Postmasters watched on this host", agent.servers.len() as f64);
    out.single(
        "disconnected_servers",
        "Those that SQL does not reach",
        agent.servers.iter().filter(|server| !server.connection_error.is_empty()).count() as f64,
    );
}

fn add_history(out: &mut Exposition, history: &ext::HistoryStatus) {
    out.single("history_failing", "1 while history is not being written", (!history.error.is_empty()).into());
    out.single("history_waiting_records", "Records that wait to be stored", history.waiting as f64);
    out.single("history_dropped_records_total", "Records that could not wait", history.dropped as f64);
    out.single(
        "history_rejected_records_total",
        "Records that history's database refused",
        history.rejected as f64,
    );
    out.single("history_size_bytes", "The size of history", history.bytes as f64);
}

fn add_hosts(out: &mut Exposition, hosts: &[ext::Host]) {
    let per_host = |figure: fn(&ext::Host) -> Option<f64>| {
        hosts.iter().filter_map(move |host| Some((&*host.name, figure(host)?)))
    };
    let is_up = |host: &ext::Host| {
        Some(["alive", "quiescing", "blacklisted", "probation"].contains(&&*host.state).into())
    };
    out.by_label("host_up", "1 if the host's agent is reporting", "host", per_host(is_up));
    out.by_label(
        "host_lag_seconds",
        "The age of the host's figures",
        "host",
        per_host(|host| Some(host.lag_ms? as f64 / 1000.0)),
    );
    out.by_label(
        "host_dropped_records_total",
        "Records that its kernel could not deliver",
        "host",
        per_host(|host| Some(host.health.as_ref()?.dropped_records as f64)),
    );
    out.by_label(
        "host_overflowed_statements_total",
        "Statements whose work left its full buffer",
        "host",
        per_host(|host| Some(host.health.as_ref()?.overflowed as f64)),
    );
}

fn add_sessions(out: &mut Exposition, states: &[SessionStat]) {
    let mut counts: BTreeMap<_, _> = USUAL_STATES.map(|state| (state, 0.0)).into();
    for stat in states {
        let state = if stat.state == "Unknown" { "background" } else { &stat.state };
        counts.insert(state, stat.count);
    }
    out.by_label("sessions", "Sessions and background processes", "state", counts);
}

/// Asks the API for its figures, and returns them in the text format of Prometheus.
pub async fn render(api: &Api) -> Result<String, Status> {
    let sessions =
        api.get_total_sessions_stat(Request::new(GetTotalSessionsReq::default())).await?.into_inner();
    let totals = api.get_totals(Request::new(ext::GetTotalsRequest {})).await?.into_inner();
    let agent = api.get_status(Request::new(ext::GetStatusRequest {})).await?.into_inner();
    let history = api.get_history_status(Request::new(ext::GetHistoryStatusRequest {})).await?.into_inner();
    let cluster = api.get_cluster(Request::new(ext::GetClusterRequest {})).await?.into_inner();

    let mut out = Exposition::default();
    add_sessions(&mut out, &sessions.sessions_stat);
    add_statements(&mut out, &totals);
    add_spans(&mut out, api.span_counts.as_deref());
    add_agent(&mut out, &agent);
    if history.location != "off" {
        add_history(&mut out, &history);
    }
    add_servers(&mut out, &agent, &api.identity.hostname);
    add_hosts(&mut out, &cluster.hosts);
    add_resources(&mut out, &cluster.hosts);
    if cluster.role != "segment" {
        add_rules(&mut out, &api.rules.status());
        add_clients(&mut out, api);
        // Anyone may scrape, so a scrape must make no host read its processes.
        let request = GetGpHostsRunningQueriesReq { costliest_queries: 0, skip_processes: true };
        add_workload(
            &mut out,
            &api.get_gp_hosts_running_queries(Request::new(request)).await?.get_ref().hosts,
        );
    }
    out.text().map_err(|error| Status::internal(error.to_string()))
}
