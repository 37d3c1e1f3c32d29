//! `/metrics`, in Prometheus's text format.

use std::{collections::BTreeMap, fmt::Write};

use tonic::{Request, Status};
use yagpcc_proto::{
    GetTotalSessionsReq,
    ext::v1::{self as ext, agent_server::Agent, cluster_server::Cluster, history_server::History},
    get_gp_info_server::GetGpInfo,
};

use crate::{
    api::Api,
    model::{Level, Metric},
};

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

/// These are there even at zero, so that a rule can compare them.
const USUAL_STATES: [&str; 5] = ["active", "blocked", "idle", "idle in transaction", "waiting"];

#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// The name tells the type, and the samples that follow belong to it.
    fn family(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") {
            "counter"
        } else if name.ends_with("_duration_seconds") {
            "histogram"
        } else {
            "gauge"
        };
        let _ = writeln!(self.0, "# HELP yagpcc_{name} {help}.\n# TYPE yagpcc_{name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &[(&str, &str)], value: f64) {
        let label = |(name, value): &(&str, &str)| {
            format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
        };
        let labels = if labels.is_empty() {
            String::new()
        } else {
            format!("{{{}}}", labels.iter().map(label).collect::<Vec<_>>().join(","))
        };
        let _ = writeln!(self.0, "yagpcc_{name}{labels} {value}");
    }

    fn one(&mut self, name: &str, help: &str, value: f64) {
        self.family(name, help);
        self.sample(name, &[], value);
    }

    fn by<'a>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        samples: impl IntoIterator<Item = (&'a str, f64)>,
    ) {
        self.family(name, help);
        samples.into_iter().for_each(|(value, number)| self.sample(name, &[(label, value)], number));
    }

    fn statements(&mut self, totals: &ext::RunningTotals) {
        let outcomes = [("done", totals.done), ("error", totals.failed), ("canceled", totals.canceled)]
            .map(|(name, count)| (name, count as f64));
        self.by("statements_total", "Top-level statements that have ended", "status", outcomes);
        self.family("statement_duration_seconds", "Their elapsed time");
        let all = outcomes.iter().map(|it| it.1).sum();
        for (bound, count) in totals
            .durations
            .iter()
            .map(|it| (it.up_to_seconds.to_string(), it.statements as f64))
            .chain([("+Inf".into(), all)])
        {
            self.sample("statement_duration_seconds_bucket", &[("le", &bound)], count);
        }
        self.sample("statement_duration_seconds_sum", &[], totals.elapsed_seconds);
        self.sample("statement_duration_seconds_count", &[], all);
        for (metric, name, help) in BY_OWNER {
            self.family(name, help);
            for owner in &totals.owners {
                self.sample(
                    name,
                    &[("database", &owner.database), ("user", &owner.user)],
                    owner.figures.get(metric.name()).copied().unwrap_or(0.0),
                );
            }
        }
    }

    fn agent(&mut self, agent: &ext::AgentStatus, history: &ext::HistoryStatus) {
        self.by("build_info", "Always 1", "version", [(&*agent.version, 1.0)]);
        self.by(
            "collector_level",
            "1 for the level that this agent collects at",
            "level",
            Level::ALL.map(|it| (it.name(), (it.name() == agent.collector_level).into())),
        );
        self.one(
            "overhead_ratio",
            "The share of the host's CPU that monitoring takes, as estimated",
            agent.overhead,
        );
        self.one("overhead_budget_ratio", "The share that the probes may take", agent.overhead_budget);
        self.one(
            "dropped_records_total",
            "Records that the kernel side could not deliver",
            agent.dropped_records as f64,
        );
        if let Some(counts) = agent.extension.filter(|it| *it != ext::ExtensionCounts::default()) {
            let outcomes = [
                ("taken", counts.messages - counts.dropped),
                ("dropped", counts.dropped),
                ("skipped", counts.skipped),
                ("refused", counts.refused),
            ];
            self.by(
                "extension_messages_total",
                "Messages from a server's extension",
                "outcome",
                outcomes.map(|(name, count)| (name, count as f64)),
            );
        }
        self.one("servers", "Postmasters watched on this host", agent.servers.len() as f64);
        self.one(
            "disconnected_servers",
            "Those that SQL does not reach",
            agent.servers.iter().filter(|it| !it.connection_error.is_empty()).count() as f64,
        );
        if history.location != "off" {
            self.one(
                "history_failing",
                "1 while history is not being written",
                (!history.error.is_empty()).into(),
            );
            self.one("history_waiting_records", "Records that wait to be stored", history.waiting as f64);
            self.one("history_dropped_records_total", "Records that could not wait", history.dropped as f64);
            self.one("history_size_bytes", "The size of history", history.bytes as f64);
        }
    }

    fn hosts(&mut self, hosts: &[ext::Host]) {
        let each = |figure: fn(&ext::Host) -> Option<f64>| {
            hosts.iter().filter_map(move |host| Some((&*host.name, figure(host)?)))
        };
        let is_up = |host: &ext::Host| {
            Some(["alive", "quiescing", "blacklisted", "probation"].contains(&&*host.state).into())
        };
        self.by("host_up", "1 if the host's agent is reporting", "host", each(is_up));
        self.by(
            "host_lag_seconds",
            "The age of the host's figures",
            "host",
            each(|host| Some(host.lag_ms? as f64 / 1000.0)),
        );
        self.by(
            "host_dropped_records_total",
            "Records that its kernel could not deliver",
            "host",
            each(|host| Some(host.health.as_ref()?.dropped_records as f64)),
        );
        self.by(
            "host_overflowed_statements_total",
            "Statements whose work left its full buffer",
            "host",
            each(|host| Some(host.health.as_ref()?.overflowed as f64)),
        );
    }
}

pub async fn render(api: &Api) -> Result<String, Status> {
    let states = api
        .get_total_sessions_stat(Request::new(GetTotalSessionsReq::default()))
        .await?
        .into_inner()
        .sessions_stat;
    let mut counts: BTreeMap<_, _> = USUAL_STATES.map(|state| (state, 0.0)).into();
    counts.extend(
        states.iter().map(|it| (if it.state == "Unknown" { "background" } else { &*it.state }, it.count)),
    );
    let mut out = Exposition::default();
    out.by("sessions", "Sessions and background processes", "state", counts);
    out.statements(api.get_totals(Request::new(ext::GetTotalsRequest {})).await?.get_ref());
    let agent = api.get_status(Request::new(ext::GetStatusRequest {})).await?;
    out.agent(
        agent.get_ref(),
        api.get_history_status(Request::new(ext::GetHistoryStatusRequest {})).await?.get_ref(),
    );
    out.hosts(&api.get_cluster(Request::new(ext::GetClusterRequest {})).await?.get_ref().hosts);
    Ok(out.0)
}
