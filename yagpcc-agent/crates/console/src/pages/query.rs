//! One statement in full.

use maud::{Markup, html};
use tonic::Status;
use yagpcc_api::Right;
use yagpcc_model::Metric;
use yagpcc_present::{
    MarkedMetrics,
    statement::{INTERCONNECT_GROUPS, METRIC_GROUPS, facts, note_below},
    units, waits,
};
use yagpcc_proto::{
    GetGpQueryReq, GetGpSessionReq, QueryDesc, QueryStat, SessionKey, TotalQueryData,
    ext::v1::{
        GetQueryPlanRequest, GetQuerySlicesRequest, GetRelatedQueriesRequest, agent_server::Agent,
        history_server::History,
    },
    get_gp_info_server::GetGpInfo,
};

use super::{breakdown, plan, profile, related, rules, slices};
use crate::{
    layout::Page,
    page_request::{PageRequest, parse_query_key},
    widgets::{badge, figure, sql_link, table, tile},
};

pub async fn fetch_query(request: &PageRequest<'_>, key: &str) -> Result<TotalQueryData, Status> {
    let reply = request
        .api
        .get_gp_query(request.rpc(GetGpQueryReq { query_key: Some(parse_query_key(key)?) }))
        .await?;
    Ok(reply.into_inner().queries_data.unwrap_or_default())
}

/// The nested statements that the statement's session is running, if this is one of them.
async fn stack(request: &PageRequest<'_>, stat: &QueryStat) -> Vec<QueryDesc> {
    if stat.completed {
        return Vec::new();
    }
    let Some(key) = stat.query_key else { return Vec::new() };
    let message = GetGpSessionReq {
        session_key: Some(SessionKey { sess_id: key.ssid.into(), tm_id: key.tmid.into() }),
    };
    // Its session may have ended since.
    let session = request
        .api
        .get_gp_session(request.rpc(message))
        .await
        .ok()
        .and_then(|reply| reply.into_inner().sessions_state);
    session
        .map(|session| session.running_queries_stack)
        .filter(|stack| stack.iter().any(|frame| frame.query_key == Some(key)))
        .unwrap_or_default()
}

/// Lists the facts that the heading and the alerts do not show.
fn fact_list(stat: &QueryStat) -> Markup {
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
                            "started" => (yagpcc_present::local_time::cell(stat.start_time).readable),
                            "ended" => (yagpcc_present::local_time::cell(stat.end_time).readable),
                            _ => (fact),
                        }
                    }
                }
            }
        }
    }
}

fn stack_table(stack: &[QueryDesc], shown: &QueryStat) -> Markup {
    let rows = stack.iter().map(|frame| {
        let text = frame.query_info.as_ref().map_or("", |info| &info.query_text);
        html! {
            tr.root[frame.query_key == shown.query_key] {
                td.n { (frame.query_level) }
                td { (badge(units::status(frame.query_status(), None))) }
                td.sql { (sql_link(frame.query_key, text)) }
            }
        }
    });
    table("Nested statements", &["#Depth", "Status", "Statement"], rows, "")
}

fn metric_groups(stat: &QueryStat, figures: &MarkedMetrics) -> Markup {
    let interconnect = if stat.slices > 1 { &INTERCONNECT_GROUPS[..] } else { &[] };
    html! {
        div.groups #figures {
            @for (title, metrics) in interconnect.iter().chain(METRIC_GROUPS) {
                section.card {
                    h2 { (title) }
                    dl { @for (label, metric) in *metrics { div { dt { (label) } dd { (figure(&figures.cell(*metric))) } } } }
                    @if let Some(note) = note_below(title, stat) { p.quiet { (note) } }
                }
            }
        }
    }
}

pub async fn query(request: &PageRequest<'_>, key: &str) -> Result<Page, Status> {
    let data = fetch_query(request, key).await?;
    let stat = data.query_stat.unwrap_or_default();
    let key = units::key(stat.query_key);
    let quality = stat.data_quality.as_ref();
    let stack = stack(request, &stat).await;
    let message = request.rpc(GetRelatedQueriesRequest { query_key: stat.query_key });
    let related =
        request.api.get_related_queries(message).await.map(tonic::Response::into_inner).unwrap_or_default();
    let profile = profile::render(request, &stat, &related.rule_hits).await;
    let message = request.rpc(GetQueryPlanRequest { query_key: stat.query_key, with_explain_json: false });
    let query_plan = request.api.get_query_plan(message).await?.into_inner();
    let is_distributed = stat.slices > 1;
    let message = request.rpc(GetQuerySlicesRequest { query_key: stat.query_key, slice_ids: Vec::new() });
    // This fails for a record that adds up short statements, which has no slices.
    let query_slices = if is_distributed { request.api.get_query_slices(message).await.ok() } else { None };
    let figures = MarkedMetrics::new(stat.total_query_metrics.as_ref(), quality, procfs::page_size());
    let info = stat.query_info.clone().unwrap_or_default();
    let body = html! {
        div.heading {
            h1 { "Query " (key) " " (badge(waits::query_status(&stat))) }
            @if request.right == Right::Admin && !stat.completed { a.button.danger #cancel href={ "/query/" (key) "/cancel" } { "Cancel…" } }
        }
        div #problems {
            @for (name, fact) in facts(&stat).iter().filter(|(name, fact)| ["error", "blocked"].contains(name) && !fact.is_empty()) {
                p.alert { @if *name == "blocked" { a href="/blocking" { "Blocked" } ": " } (fact) }
            }
        }
        div #rule-hits { (rules::hits_on_statement(&related.rule_hits)) }
        div #findings { (plan::findings(&query_plan)) }
        div.tiles { @for (name, metric) in Metric::COMMON { (tile(name, &figure(&figures.cell(metric)), None)) } }
        section.card #text { pre tabindex="0" { (info.query_text) @if info.query_text_cut { "…" } } (fact_list(&stat)) }
        @if let Some(whole) = &stat.time_breakdown { (breakdown::render(whole, &data.segment_query_metrics, &figures)) }
        div #related { (related::render(&stat, &related)) }
        (plan::render(&query_plan, &info))
        (profile.markup)
        @if stack.len() > 1 { div #stack { (stack_table(&stack, &stat)) } }
        @if let Some(query_slices) = &query_slices { div #slices { (slices::render(request, query_slices.get_ref(), &figures)) } }
        (metric_groups(&stat, &figures))
    };
    let is_settled = !profile.is_running
        && stat.completed
        && stat.aggregated_metrics.is_none()
        && quality.is_none_or(|quality| quality.freshness_ms == 0);
    Ok(Page {
        title: format!("Query {key}"),
        tab: "/queries",
        refresh_seconds: if is_settled { 0 } else { 2 },
        body,
    })
}
