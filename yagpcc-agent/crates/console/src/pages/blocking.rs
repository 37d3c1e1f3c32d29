//! The tree of lock waits.

use maud::html;
use tonic::Status;
use yagpcc_model::Metric;
use yagpcc_present::{MarkedMetrics, blocking_tree, waits};
use yagpcc_proto::{GetGpSessionsReq, SessionFilter, SessionState, get_gp_info_server::GetGpInfo};

use crate::{
    layout::Page,
    page_request::PageRequest,
    widgets::{action, badge, figure, session_sql, sql_link, table},
};

const MAX_ROWS: i64 = 500;
const MAX_INDENT: usize = 12;

async fn fetch_sessions(
    request: &PageRequest<'_>,
    filter: Vec<SessionFilter>,
) -> Result<Vec<SessionState>, Status> {
    let message =
        GetGpSessionsReq { filter, show_system: true, page_size: MAX_ROWS, ..GetGpSessionsReq::default() };
    Ok(request.api.get_gp_sessions(request.rpc(message)).await?.into_inner().sessions_state)
}

pub async fn blocking(request: &PageRequest<'_>) -> Result<Page, Status> {
    let mut sessions = fetch_sessions(request, blocking_tree::blocked_filter()).await?;
    let is_cut = i64::try_from(sessions.len()) == Ok(MAX_ROWS);
    sessions.retain(blocking_tree::is_blocked);
    if let Some(blockers) = blocking_tree::missing_blockers_filter(&sessions) {
        sessions.extend(fetch_sessions(request, blockers).await?);
    }
    let rows = blocking_tree::arrange(&sessions).into_iter().map(|(session, depth)| {
        let info = session.session_info.clone().unwrap_or_default();
        let figures = MarkedMetrics::session_query(session);
        html! {
            tr.root[depth == 0] id={ "s" (blocking_tree::session_id(session)) } {
                td { @if depth > 0 { span.branch { ("   ".repeat(MAX_INDENT.min(depth) - 1)) "└─ " } } (blocking_tree::session_id(session)) }
                td.name { (info.user) } td.name { (info.application_name) } td { (badge(&if depth == 0 { waits::session_state(session) } else { info.state.clone() })) }
                td title=[Some(&info.locked_mode).filter(|mode| !mode.is_empty()).map(|mode| format!("Its blocker has {mode}"))] { (blocking_tree::wanted_lock(session)) }
                td.n { (figure(&blocking_tree::transaction_age(session))) }
                td.n { @if !session.running_queries_stack.is_empty() { (figure(&figures.cell(Metric::Elapsed))) } }
                td.sql {
                    (session_sql(session))
                    @if let Some(blocker) = blocking_tree::earlier_locking_statement(session, &sessions) {
                        br; "Took the lock: " (sql_link(blocker.statement.as_ref().and_then(|it| it.query_key), &waits::locking_statement(blocker)))
                    }
                }
                td { (action(request, session)) }
            }
        }
    });
    let headings = [
        "Session",
        "User",
        "Application",
        "State",
        "Waits for",
        "#Transaction",
        "#Time",
        "Running or last statement",
        "",
    ];
    let body = html! {
        div.heading { h1 { "Who blocks whom" } @if is_cut { p { "Only the first " (MAX_ROWS) " blocked sessions are shown." } } }
        (table("", &headings, rows, "Nobody waits for a lock."))
    };
    Ok(Page { title: "Blocking".into(), tab: "/blocking", refresh_seconds: 2, body })
}
