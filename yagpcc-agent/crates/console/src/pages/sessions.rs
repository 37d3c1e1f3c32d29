//! The lists of sessions and of running statements.

use maud::{Markup, html};
use tonic::Status;
use yagpcc_model::Metric;
use yagpcc_present::{tree, units::Figures};
use yagpcc_proto::{
    GetGpSessionsReq, SessionField, SessionFieldWrapper, SessionFilter, SessionFilterEnum, SessionState,
    SortOrder, get_gp_info_server::GetGpInfo,
};
use yagpcc_wire::query_field;

use crate::{
    layout::Page,
    parts::{action, badge, figure, session_sql, table_with},
    visit::Visit,
};

const FILTERS: [(&str, &str, SessionFilterEnum); 4] = [
    ("user", "User", SessionFilterEnum::SessionFilterUser),
    ("database", "Database", SessionFilterEnum::SessionFilterDatabase),
    ("application", "Application", SessionFilterEnum::SessionFilterApplicationName),
    ("state", "State", SessionFilterEnum::SessionFilterState),
];

const SESSION_CPU: &str = "session_cpu";

pub fn sorted_by(field: SessionField) -> Vec<SessionFieldWrapper> {
    vec![SessionFieldWrapper { field_name: field.into(), order: SortOrder::SortDesc.into() }]
}

fn row(visit: &Visit, session: &SessionState, with_total: bool) -> Markup {
    let (info, quality) = (session.session_info.clone().unwrap_or_default(), session.data_quality.as_ref());
    let (figures, has_statement) = (
        Figures::new(session.query_metrics.as_ref(), quality, 0),
        session.running_query.is_some_and(|key| key.ccnt != 0),
    );
    let totals =
        Figures { scope: "total_metrics.", ..Figures::new(session.total_metrics.as_ref(), quality, 0) };
    html! {
        tr id={ "s" (tree::id(session)) } {
            td { (tree::id(session)) }
            td.name title=(info.application_name) { (info.user) }
            td.name { (info.database) }
            td {
                @if info.state == "blocked" { a href="/blocking" { (badge(&info.state)) } }
                @else if info.state.is_empty() { (info.backend_type) }
                @else { (badge(&info.state)) }
            }
            @if with_total { td.n { (figure(&totals.cell(Metric::Cpu))) } }
            @for (_, metric) in Metric::COMMON { td.n { @if has_statement { (figure(&figures.cell(metric))) } } }
            td.sql { (session_sql(session)) }
            td { (action(visit, session)) }
        }
    }
}

/// With no `sort`, the headings are no links.
pub fn list(
    visit: &Visit,
    title: &str,
    sessions: &[SessionState],
    with_total: bool,
    sort: Option<&str>,
) -> Markup {
    let names = with_total.then_some(SESSION_CPU).into_iter().chain(Metric::COMMON.map(|common| common.0));
    let headings = html! {
        th { "Session" } th { "User" } th { "Database" } th { "State" }
        @for name in names {
            th.n aria-sort=[(Some(name) == sort).then_some("descending")] {
                @if sort.is_some() { a href=(visit.parameters.with("sort", name)) { (name.replace('_', " ")) } } @else { (name) }
            }
        }
        th { @if with_total { "Running or last statement" } @else { "Statement" } } th {}
    };
    let if_empty = if with_total { "No session matches." } else { "Nothing is running." };
    table_with(title, &headings, sessions.iter().map(|session| row(visit, session, with_total)), if_empty)
}

pub async fn sessions(visit: &Visit<'_>, only_running: bool) -> Result<Page, Status> {
    let given = &visit.parameters;
    let sort = Some(given.get("sort")).filter(|sort| !sort.is_empty()).unwrap_or(if only_running {
        "cpu"
    } else {
        SESSION_CPU
    });
    let field = if sort == SESSION_CPU {
        Some(SessionField::TotalRunningtimeseconds)
    } else {
        Metric::named(sort).and_then(query_field)
    };
    let filters = FILTERS
        .iter()
        .map(|&(name, _, kind)| SessionFilter { field_name: kind.into(), value: given.get(name).into() });
    let request = GetGpSessionsReq {
        field: sorted_by(
            field.ok_or_else(|| Status::invalid_argument("there is no such figure to sort by"))?,
        ),
        filter: filters.filter(|filter| !filter.value.is_empty()).collect(),
        hide_empty_queries: only_running,
        show_system: !given.get("all").is_empty(),
        page_token: given.get("page").into(),
        ..GetGpSessionsReq::default()
    };
    let listed = visit.api.get_gp_sessions(visit.request(request)).await?.into_inner();
    let (title, tab) = if only_running { ("Running queries", "/queries") } else { ("Sessions", "/sessions") };
    let body = html! {
        div.heading {
            h1 { (title) }
            form.filters {
                input type="hidden" name="sort" value=(sort);
                @for (name, label, _) in FILTERS { label { (label) input type="search" name=(name) value=(given.get(name)); } }
                label.check { input type="checkbox" name="all" checked[!given.get("all").is_empty()]; "System" }
                button { "Filter" }
            }
        }
        (list(visit, "", &listed.sessions_state, !only_running, Some(sort)))
        @if !listed.next_page_token.is_empty() { p { a.button href=(given.with("page", &listed.next_page_token)) { "The next 100" } } }
    };
    // A later page is a moment of one walk, and its token expires.
    Ok(Page { title: title.into(), tab, refresh: if given.get("page").is_empty() { 2 } else { 0 }, body })
}
