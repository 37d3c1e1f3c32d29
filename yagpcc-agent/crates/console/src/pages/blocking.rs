//! The tree of lock waits.

use maud::html;
use tonic::Status;
use yagpcc_model::Metric;
use yagpcc_present::{tree, units::Figures};
use yagpcc_proto::{GetGpSessionsReq, SessionFilter, SessionState, get_gp_info_server::GetGpInfo};

use crate::{
    layout::Page,
    parts::{action, badge, figure, session_sql, table},
    visit::Visit,
};

const MAX_ROWS: i64 = 500;
const DEEPEST_INDENT: usize = 12;

async fn list(visit: &Visit<'_>, filter: Vec<SessionFilter>) -> Result<Vec<SessionState>, Status> {
    let request =
        GetGpSessionsReq { filter, show_system: true, page_size: MAX_ROWS, ..GetGpSessionsReq::default() };
    Ok(visit.api.get_gp_sessions(visit.request(request)).await?.into_inner().sessions_state)
}

pub async fn blocking(visit: &Visit<'_>) -> Result<Page, Status> {
    let mut sessions = list(visit, tree::blocked()).await?;
    let is_cut = i64::try_from(sessions.len()) == Ok(MAX_ROWS);
    if let Some(blockers) = tree::other_blockers(&sessions) {
        sessions.extend(list(visit, blockers).await?);
    }
    let rows = tree::arrange(&sessions).into_iter().map(|(session, depth)| {
        let info = session.session_info.clone().unwrap_or_default();
        let figures = Figures::new(session.query_metrics.as_ref(), session.data_quality.as_ref(), 0);
        html! {
            tr.root[depth == 0] id={ "s" (tree::id(session)) } {
                td { @if depth > 0 { span.branch { ("   ".repeat(DEEPEST_INDENT.min(depth) - 1)) "└─ " } } (tree::id(session)) }
                td.name { (info.user) } td.name { (info.application_name) } td { (badge(&info.state)) }
                td title=[Some(&info.locked_mode).filter(|mode| !mode.is_empty()).map(|mode| format!("Its blocker has {mode}"))] { (tree::wants(session)) }
                td.n { @if !session.running_queries_stack.is_empty() { (figure(&figures.cell(Metric::Elapsed))) } }
                td.sql { (session_sql(session)) } td { (action(visit, session)) }
            }
        }
    });
    let headings =
        ["Session", "User", "Application", "State", "Waits for", "#Time", "Running or last statement", ""];
    let body = html! {
        div.heading { h1 { "Who blocks whom" } @if is_cut { p { "Only the first " (MAX_ROWS) " blocked sessions are shown." } } }
        (table("", &headings, rows, "Nobody waits for a lock."))
    };
    Ok(Page { title: "Blocking".into(), tab: "/blocking", refresh: 2, body })
}
