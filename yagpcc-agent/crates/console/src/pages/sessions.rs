//! The lists of sessions and of running statements.

use maud::{Markup, html};
use tonic::Status;
use yagpcc_model::Metric;
use yagpcc_present::{MarkedMetrics, blocking_tree, plans};
use yagpcc_proto::{
    GetGpSessionsReq, SessionField, SessionFieldWrapper, SessionFilter, SessionFilterEnum, SessionState,
    SortOrder, get_gp_info_server::GetGpInfo,
};
use yagpcc_wire::query_field;

use crate::{
    layout::Page,
    page_request::PageRequest,
    widgets::{action, badge, figure, session_sql, table_with},
};

/// The fields of the filter form: parameter, label, and what it matches.
const FILTERS: [(&str, &str, SessionFilterEnum); 4] = [
    ("user", "User", SessionFilterEnum::SessionFilterUser),
    ("database", "Database", SessionFilterEnum::SessionFilterDatabase),
    ("application", "Application", SessionFilterEnum::SessionFilterApplicationName),
    ("state", "State", SessionFilterEnum::SessionFilterState),
];

const SESSION_CPU: &str = "session_cpu";

/// Which sessions a list has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SessionList {
    /// Every session, with a column for its total CPU time.
    All,
    /// Those that are running a statement.
    Running,
}

/// The order that puts the highest of `field` first.
pub fn sorted_by(field: SessionField) -> Vec<SessionFieldWrapper> {
    vec![SessionFieldWrapper { field_name: field.into(), order: SortOrder::SortDesc.into() }]
}

fn row(request: &PageRequest, session: &SessionState, kind: SessionList) -> Markup {
    let info = session.session_info.clone().unwrap_or_default();
    let figures = MarkedMetrics::session_query(session);
    let has_statement = session.running_query.is_some_and(|key| key.ccnt != 0);
    let totals = MarkedMetrics::session_totals(session);
    html! {
        tr id={ "s" (blocking_tree::session_id(session)) } {
            td { (blocking_tree::session_id(session)) }
            td.name title=(info.application_name) { (info.user) }
            td.name { (info.database) }
            td {
                @if info.state == "blocked" || info.lock_wait.is_some() { a href="/blocking" title=(yagpcc_present::waits::session_state(session)) { (badge(&info.state)) } }
                @else if info.state.is_empty() { (info.backend_type) }
                @else { (badge(&info.state)) }
            }
            @if kind == SessionList::All { td.n { (figure(&totals.cell(Metric::Cpu))) } }
            @for (_, metric) in Metric::COMMON { td.n { @if has_statement { (figure(&figures.cell(metric))) } } }
            @if kind == SessionList::Running {
                td.n title=[session.progress.as_deref().map(plans::describe_progress)] { (plans::progress_cells(session.progress.as_deref())[0].readable) }
            }
            td.sql { (session_sql(session)) }
            td { (action(request, session)) }
        }
    }
}

/// A table of sessions. With the name of the column that it is sorted by, its headings are links that sort.
pub fn list(
    request: &PageRequest,
    title: &str,
    sessions: &[SessionState],
    kind: SessionList,
    sort: Option<&str>,
) -> Markup {
    let mut names = Metric::COMMON.map(|(name, _)| name).to_vec();
    if kind == SessionList::All {
        names.insert(0, SESSION_CPU);
    }
    let headings = html! {
        th { "Session" } th { "User" } th { "Database" } th { "State" }
        @for name in names {
            th.n aria-sort=[(Some(name) == sort).then_some("descending")] {
                @if sort.is_some() { a href=(request.parameters.link_with("sort", name)) { (name.replace('_', " ")) } } @else { (name) }
            }
        }
        @if kind == SessionList::Running { th.n { "Progress" } }
        th { @if kind == SessionList::All { "Running or last statement" } @else { "Statement" } } th {}
    };
    let if_empty = if kind == SessionList::All { "No session matches." } else { "Nothing is running." };
    table_with(title, &headings, sessions.iter().map(|session| row(request, session, kind)), if_empty)
}

pub async fn sessions(request: &PageRequest<'_>, kind: SessionList) -> Result<Page, Status> {
    let parameters = &request.parameters;
    let only_running = kind == SessionList::Running;
    let sort = parameters.optional("sort").unwrap_or(if only_running { "cpu" } else { SESSION_CPU });
    let field = if sort == SESSION_CPU {
        Some(SessionField::TotalRunningtimeseconds)
    } else {
        Metric::named(sort).and_then(query_field)
    };
    let filters = FILTERS.iter().map(|&(name, _, field)| SessionFilter {
        field_name: field.into(),
        value: parameters.get(name).into(),
    });
    let message = GetGpSessionsReq {
        field: sorted_by(
            field.ok_or_else(|| Status::invalid_argument("there is no such figure to sort by"))?,
        ),
        filter: filters.filter(|filter| !filter.value.is_empty()).collect(),
        hide_empty_queries: only_running,
        show_system: parameters.has("all"),
        page_token: parameters.get("page").into(),
        ..GetGpSessionsReq::default()
    };
    let listed = request.api.get_gp_sessions(request.rpc(message)).await?.into_inner();
    let (title, tab) = if only_running { ("Running queries", "/queries") } else { ("Sessions", "/sessions") };
    let body = html! {
        div.heading {
            h1 { (title) }
            form.filters {
                input type="hidden" name="sort" value=(sort);
                @for (name, label, _) in FILTERS { label { (label) input type="search" name=(name) value=(parameters.get(name)); } }
                label.check { input type="checkbox" name="all" checked[parameters.has("all")]; "System" }
                button { "Filter" }
            }
        }
        (list(request, "", &listed.sessions_state, kind, Some(sort)))
        @if !listed.next_page_token.is_empty() { p { a.button href=(parameters.link_with("page", &listed.next_page_token)) { "The next 100" } } }
    };
    // A later page is not refreshed: it belongs to one listing, whose token expires.
    Ok(Page {
        title: title.into(),
        tab,
        refresh_seconds: if parameters.get("page").is_empty() { 2 } else { 0 },
        body,
    })
}
