//! The cluster's hosts and agents, and what this one costs and lacks.

use maud::{Markup, html};
use tonic::Status;
use yagpcc_model::Metric;
use yagpcc_present::{Cell, local_time};
use yagpcc_proto::ext::v1::{
    self as ext, agent_server::Agent, cluster_server::Cluster, history_server::History,
};

use super::resources::resources;
use crate::{
    layout::Page,
    page_request::PageRequest,
    server_metrics::title,
    widgets::{amount, badge, figure, table, tile},
};

/// The hosts' resources change no more often, and each refresh makes every host read its sessions' processes.
const REFRESH_SECONDS: u32 = 5;

/// A cell with a value in the unit of `metric`, or the mark for what is not known.
fn optional_cell(metric: Metric, value: Option<f64>) -> Markup {
    html! { td.n { (value.map_or_else(|| figure(&Cell::missing()), |value| amount(metric, value))) } }
}

fn host_row(host: &ext::Host) -> Markup {
    let health = host.health.as_ref();
    html! {
        tr {
            td.name { (host.name) } td { (badge(&host.state)) } td.name { (host.group) } td { (health.map_or("", |health| &health.collector_level)) } td { (host.version) }
            td.n { (amount(Metric::Rows, host.segments.len() as f64)) }
            (optional_cell(Metric::Elapsed, host.lag_ms.map(|lag| lag as f64 / 1000.0)))
            (optional_cell(Metric::Rows, health.map(|health| health.dropped_records as f64)))
            (optional_cell(Metric::Rows, health.map(|health| health.overflowed as f64)))
            (optional_cell(Metric::Rchar, health.map(|health| health.buffered_bytes as f64)))
        }
    }
}

fn server_row(server: &ext::Server) -> Markup {
    html! {
        tr {
            td { (title(server)) } td { (server.pid) } td { (server.data_directory) } td { (server.collector_level) }
            td.n { (amount(Metric::Cpu, server.audited_cpu_seconds)) }
            td.n { (amount(Metric::Cpu, server.unattributed_cpu_seconds)) }
            td.wrap {
                @if !server.connection_error.is_empty() { div.urgent { (server.connection_error) } }
                @for limitation in &server.gaps { div { (limitation.what) ": " (limitation.why) @if !limitation.remedy.is_empty() { "; " (limitation.remedy) } } }
            }
        }
    }
}

pub async fn hosts(request: &PageRequest<'_>) -> Result<Page, Status> {
    let agent = request.api.get_status(request.rpc(ext::GetStatusRequest {})).await?.into_inner();
    let cluster = request.api.get_cluster(request.rpc(ext::GetClusterRequest {})).await?.into_inner();
    let history =
        request.api.get_history_status(request.rpc(ext::GetHistoryStatusRequest {})).await?.into_inner();
    let resources = resources(request).await?;
    let percent = |share: f64| html! { (format!("{:.2}%", share * 100.0)) };
    let history_facts = [
        ("location", html! { (history.location) }),
        ("oldest", html! { (local_time::cell(history.oldest).readable) }),
        (
            "size",
            html! { (amount(Metric::Rchar, history.bytes as f64)) " of " (amount(Metric::Rchar, history.max_bytes as f64)) },
        ),
        ("waiting", html! { (history.waiting) }),
        ("dropped", html! { (history.dropped) }),
        ("rejected", html! { (history.rejected) }),
    ];
    let body = html! {
        div.heading { h1 { "Hosts and overhead" } p { "At " (agent.collector_level) ": " (agent.level_reason) } }
        div.tiles {
            (tile("Level", &html! { (agent.collector_level) }, None))
            (tile("Of the host's CPU", &percent(agent.overhead), None))
            (tile("Budget", &percent(agent.overhead_budget), None))
            (tile("Statements seen", &html! { (agent.statements) }, None))
            (tile("Dropped records", &html! { span.urgent[agent.dropped_records > 0] { (agent.dropped_records) } }, None))
            (tile("Level changes", &html! { (agent.level_changes) }, None))
        }
        (resources)
        (table("Agents", &["Host", "State", "Group", "Level", "Version", "#Primaries", "#Lag", "#Drops", "#Overflow", "#Buffered"], cluster.hosts.iter().map(host_row), ""))
        (table("Servers on this host", &["Server", "Pid", "Data directory", "Level", "#CPU audited", "#In no statement", "Not measured"], agent.servers.iter().map(server_row), "None is running."))
        section.card {
            h2 { "History" }
            @if history.location == "off" { p.empty { "It is off." } } @else {
                @if !history.error.is_empty() { p.alert { (history.error) } }
                dl.facts { @for (name, value) in history_facts { div { dt { (name) } dd { (value) } } } }
            }
        }
    };
    Ok(Page { title: "Hosts".into(), tab: "/hosts", refresh_seconds: REFRESH_SECONDS, body })
}
