//! One statement in full.

use maud::{Markup, html};
use tonic::Status;
use yagpcc_api::Right;
use yagpcc_model as model;
use yagpcc_model::Metric;
use yagpcc_present::{
    statement::{LINES, NETWORK_LINES, facts, shown_plan},
    units,
    units::Figures,
};
use yagpcc_proto::{
    GetGpQueryReq, GetGpSessionReq, QueryDesc, QueryKey, QueryStat, SessionKey, TotalQueryData,
    ext::v1::{GetQuerySlicesRequest, agent_server::Agent},
    get_gp_info_server::GetGpInfo,
};

use super::{breakdown, profile, slices};
use crate::{
    layout::Page,
    parts::{badge, figure, sql_link, table, tile},
    visit::Visit,
};

pub fn parse_key(text: &str) -> Result<QueryKey, Status> {
    text.parse()
        .map(yagpcc_wire::key)
        .map_err(|why: model::BadQueryKey| Status::invalid_argument(why.to_string()))
}

async fn data(visit: &Visit<'_>, key: &str) -> Result<TotalQueryData, Status> {
    let reply =
        visit.api.get_gp_query(visit.request(GetGpQueryReq { query_key: Some(parse_key(key)?) })).await?;
    Ok(reply.into_inner().queries_data.unwrap_or_default())
}

pub async fn stat(visit: &Visit<'_>, key: &str) -> Result<QueryStat, Status> {
    Ok(data(visit, key).await?.query_stat.unwrap_or_default())
}

async fn stack(visit: &Visit<'_>, stat: &QueryStat) -> Vec<QueryDesc> {
    let Some(key) = stat.query_key.filter(|_| !stat.completed) else { return Vec::new() };
    let request = GetGpSessionReq {
        session_key: Some(SessionKey { sess_id: key.ssid.into(), tm_id: key.tmid.into() }),
    };
    // Its session may have ended since.
    let session = visit
        .api
        .get_gp_session(visit.request(request))
        .await
        .ok()
        .and_then(|reply| reply.into_inner().sessions_state);
    session
        .map(|session| session.running_queries_stack)
        .filter(|stack| stack.iter().any(|it| it.query_key == Some(key)))
        .unwrap_or_default()
}

fn about(stat: &QueryStat) -> Markup {
    let shown = facts(stat)
        .into_iter()
        .filter(|(name, fact)| !fact.is_empty() && !["key", "status", "error", "blocked"].contains(name));
    html! {
        dl.facts {
            @for (name, fact) in shown {
                div {
                    dt { (name.replace('_', " ")) }
                    dd {
                        @match name {
                            "inside" => a href={ "/query/" (fact) } { (fact) },
                            "query_id" => a href={ "/history?query_id=" (fact) } title="This shape's history" { (fact) },
                            "started" => (yagpcc_present::moment::cell(stat.start_time).readable),
                            "ended" => (yagpcc_present::moment::cell(stat.end_time).readable),
                            _ => (fact),
                        }
                    }
                }
            }
        }
    }
}

pub async fn query(visit: &Visit<'_>, key: &str) -> Result<Page, Status> {
    let data = data(visit, key).await?;
    let stat = data.query_stat.unwrap_or_default();
    let (profile, is_profiling) = profile::render(visit, &stat).await;
    let (key, quality, stack) =
        (units::key(stat.query_key), stat.data_quality.as_ref(), stack(visit, &stat).await);
    let is_distributed = stat.slices > 1;
    let request = visit.request(GetQuerySlicesRequest { query_key: stat.query_key, slice_ids: Vec::new() });
    // A bucket has none.
    let parts = if is_distributed { visit.api.get_query_slices(request).await.ok() } else { None };
    let (figures, info) = (
        Figures::new(stat.total_query_metrics.as_ref(), quality, procfs::page_size()),
        stat.query_info.clone().unwrap_or_default(),
    );
    let frame = |it: &QueryDesc| {
        let text = it.query_info.as_ref().map_or("", |info| &info.query_text);
        html! { tr.root[it.query_key == stat.query_key] { td.n { (it.query_level) } td { (badge(units::status(it.query_status(), None))) } td.sql { (sql_link(it.query_key, text)) } } }
    };
    let body = html! {
        div.heading {
            h1 { "Query " (key) " " (badge(units::status(stat.query_status(), quality))) }
            @if visit.right == Right::Admin && !stat.completed { a.button.danger #cancel href={ "/query/" (key) "/cancel" } { "Cancel…" } }
        }
        div #problems {
            @for (name, fact) in facts(&stat).iter().filter(|(name, fact)| ["error", "blocked"].contains(name) && !fact.is_empty()) {
                p.alert { @if *name == "blocked" { a href="/blocking" { "Blocked" } ": " } (fact) }
            }
        }
        div.tiles { @for (name, metric) in Metric::COMMON { (tile(name, &figure(&figures.cell(metric)), None)) } }
        section.card #text { pre tabindex="0" { (info.query_text) @if info.query_text_cut { "…" } } (about(&stat)) }
        @if let Some(whole) = &stat.time_breakdown { (breakdown::render(whole, &data.segment_query_metrics, &figures)) }
        @if !info.plan_text.is_empty() { section.card #plan { h2 { "Plan" } pre.plan tabindex="0" { (shown_plan(&info)) } } }
        (profile)
        @if stack.len() > 1 { div #stack { (table("Nested statements", &["#Depth", "Status", "Statement"], stack.iter().map(frame), "")) } }
        @if let Some(parts) = &parts { div #slices { (slices::render(visit, parts.get_ref(), &figures)) } }
        div.groups #figures {
            @for (name, lines) in NETWORK_LINES.iter().filter(|_| is_distributed).chain(&LINES) {
                section.card { h2 { (name) } dl { @for (label, metric) in *lines { div { dt { (label) } dd { (figure(&figures.cell(*metric))) } } } } }
            }
        }
    };
    let is_settled = !is_profiling
        && stat.completed
        && stat.aggregated_metrics.is_none()
        && quality.is_none_or(|it| it.freshness_ms == 0);
    Ok(Page { title: format!("Query {key}"), tab: "/queries", refresh: if is_settled { 0 } else { 2 }, body })
}
