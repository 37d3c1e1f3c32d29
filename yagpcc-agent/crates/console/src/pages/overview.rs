//! The first page: what is wrong, the load, and the costliest running statements.

use maud::{Markup, html};
use tonic::Status;
use yagpcc_model::{Metric, Timestamp};
use yagpcc_present::{Mark, units};
use yagpcc_proto::{
    GetGpSessionsReq, GetTotalSessionsReq, SessionField,
    ext::v1::{
        self as ext, LoadPoint, agent_server::Agent, cluster_server::Cluster, history_server::History,
    },
    get_gp_info_server::GetGpInfo,
};

use super::sessions::{SessionList, list, sorted_by};
use crate::{
    chart::{Chart, ChartPoint},
    layout::Page,
    page_request::PageRequest,
    widgets::tile,
};

/// The time that each point of the load covers.
const STEP_SECONDS: i64 = 5;
const MIN_PERIOD_SECONDS: i64 = 120;

fn rate(point: &LoadPoint, metric: Metric) -> f64 {
    point.rates.get(metric.name()).copied().unwrap_or(0.0)
}

fn number(value: f64) -> String {
    if value < 100.0 { ((value * 10.0).round() / 10.0).to_string() } else { format!("{value:.0}") }
}

fn bytes_per_second(value: f64) -> String {
    format!("{}/s", units::amount(Metric::Rchar, value, 0).readable)
}

fn charts(points: &[LoadPoint]) -> Markup {
    let now = Timestamp::now().seconds();
    let start = |point: &LoadPoint| point.time.unwrap_or_default().seconds - STEP_SECONDS;
    let end = points.last().map_or(now, |last| start(last) + STEP_SECONDS);
    let period = points.first().map_or(end, start).min(end - MIN_PERIOD_SECONDS)..end;
    let line = |name, value: &dyn Fn(&LoadPoint) -> f64| {
        let exact = |point| ChartPoint { time: start(point), value: value(point), marks: Vec::new() };
        (name, points.iter().map(exact).collect())
    };
    let statements = points.iter().map(|point| ChartPoint {
        time: start(point),
        value: point.statements_per_second,
        marks: Vec::from_iter(point.is_estimated.then_some(Mark::Sampled)),
    });
    let rate_line = |name, metric| line(name, &|point| rate(point, metric));
    let chart = |title, lines, format| {
        Chart { title, period: period.clone(), step: STEP_SECONDS, lines, format }.render()
    };
    let mut moved = vec![
        rate_line("read", Metric::Rchar),
        rate_line("written", Metric::Wchar),
        rate_line("spill", Metric::SpillBytes),
    ];
    if points.iter().any(|point| rate(point, Metric::SentTotalBytes) > 0.0) {
        moved.push(rate_line("motion", Metric::SentTotalBytes));
    }
    html! {
        div.charts {
            (chart("CPU", vec![rate_line("cores", Metric::Cpu)], &number))
            (chart("Sessions", vec![line("running", &|point| point.running as f64), line("waiting", &|point| point.waiting as f64)], &number))
            (chart("Statements", vec![("per second", statements.collect())], &number))
            (chart("Data", moved, &bytes_per_second))
        }
    }
}

/// Lists the reasons that the agent's figures may be stale or incomplete.
async fn problems(request: &PageRequest<'_>, agent: &ext::AgentStatus) -> Result<Vec<String>, Status> {
    let hosts = request.api.get_cluster(request.rpc(ext::GetClusterRequest {})).await?.into_inner().hosts;
    let history =
        request.api.get_history_status(request.rpc(ext::GetHistoryStatusRequest {})).await?.into_inner();
    let absent: Vec<_> = hosts
        .iter()
        .filter(|host| ["suspect", "failed", "no agent"].contains(&&*host.state))
        .map(|host| &*host.name)
        .collect();
    let disconnected = agent.servers.iter().filter(|server| !server.connection_error.is_empty());
    let mut problems: Vec<_> = disconnected
        .map(|server| format!("Sessions and locks are stale: {}", server.connection_error))
        .collect();
    if agent.servers.is_empty() {
        problems.push("No running server has been found.".into());
    }
    if !absent.is_empty() {
        problems.push(format!("Figures lack the part of {}.", absent.join(", ")));
    }
    if !history.error.is_empty() && history.location != "off" {
        problems.push(format!("History is not being written: {}", history.error));
    }
    Ok(problems)
}

pub async fn overview(request: &PageRequest<'_>) -> Result<Page, Status> {
    let api = request.api;
    let agent = api.get_status(request.rpc(ext::GetStatusRequest {})).await?.into_inner();
    let states = api
        .get_total_sessions_stat(request.rpc(GetTotalSessionsReq::default()))
        .await?
        .into_inner()
        .sessions_stat;
    let load = api.get_load(request.rpc(ext::GetLoadRequest {})).await?.into_inner().points;
    let problems = problems(request, &agent).await?;
    let message = GetGpSessionsReq {
        field: sorted_by(SessionField::QueryRunningtimeseconds),
        hide_empty_queries: true,
        page_size: 10,
        ..GetGpSessionsReq::default()
    };
    let running = api.get_gp_sessions(request.rpc(message)).await?.into_inner().sessions_state;
    let count = |state: &str| states.iter().find(|stat| stat.state == state).map_or(0.0, |stat| stat.count);
    let body = html! {
        h1.hidden { "Overview" }
        div #problems { @for problem in problems { p.alert { (problem) " " a href="/hosts" { "Details" } } } }
        div.tiles {
            (tile("Active", &html! { (count("active")) }, Some("/queries")))
            (tile("Blocked", &html! { span.urgent[count("blocked") > 0.0] { (count("blocked")) } }, Some("/blocking")))
            (tile("Queued", &html! { (count("waiting")) }, Some("/sessions?state=waiting")))
            (tile("Idle in transaction", &html! { (count("idle in transaction")) }, Some("/sessions?state=idle+in+transaction")))
            (tile("Idle", &html! { (count("idle")) }, Some("/sessions?state=idle")))
            (tile(&format!("Overhead at {}", agent.collector_level), &html! { (format!("{:.2}%", agent.overhead * 100.0)) }, Some("/hosts")))
        }
        (charts(&load))
        (list(request, "Running now, by CPU", &running, SessionList::Running, None))
    };
    Ok(Page { title: "Overview".into(), tab: "/", refresh_seconds: 2, body })
}
