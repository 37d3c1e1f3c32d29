//! `yagpcc sessions` and `yagpcc queries`.

use anyhow::Result;
use clap::Args;
use yagpcc_model::Metric;
use yagpcc_present::{Cell, MarkedMetrics, plans, record_calls, units, waits};
use yagpcc_proto::{
    GetGpSessionsReq, GetGpSessionsResponse, QueryStat, SessionField, SessionFieldWrapper, SessionFilter,
    SessionFilterEnum, SessionState, SortOrder,
    ext::v1::{ListCostliestQueriesRequest, agent_client::AgentClient},
    get_gp_info_client::GetGpInfoClient,
};

use crate::{
    client::{ClientArgs, rpc_error},
    output::{Format, print_json, print_rows, print_sorted_rows},
};

const MAX_PAGE_ROWS: u32 = 1000;

/// What `sessions` and `queries` share.
#[derive(Args)]
#[group(id = "selection")]
struct SessionSelection {
    /// The highest of this first: time, cpu, read, written, spill, rows or any metric's name, of the statement; or `session_cpu`
    #[arg(long, value_name = "METRIC", value_parser = parse_sort_key)]
    sort: Option<SortColumn>,
    /// Repeatable, as the next four are
    #[arg(long, value_name = "NAME")]
    user: Vec<String>,
    #[arg(long, value_name = "NAME")]
    database: Vec<String>,
    #[arg(long, alias = "app", value_name = "NAME")]
    application: Vec<String>,
    /// active, idle, 'idle in transaction', blocked, waiting or orphaned
    #[arg(long, value_delimiter = ',')]
    state: Vec<String>,
    /// A host that runs one of its processes
    #[arg(long, value_name = "NAME")]
    host: Vec<String>,
    /// How many rows [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  yagpcc sessions --state blocked\n  yagpcc sessions --user etl --sort spill --limit 10\n  yagpcc sessions --format csv"
)]
pub struct SessionsArgs {
    /// Also list background processes, hidden users and the agent's own connections
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    selection: SessionSelection,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  yagpcc queries --sort time --limit 5\n  yagpcc queries --database sales --sort read\n  yagpcc queries --costliest"
)]
pub struct QueriesArgs {
    /// List the N statements in the agent's memory that used the most CPU, finished ones too
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "20", conflicts_with = "selection")]
    costliest: Option<u32>,
    #[command(flatten)]
    selection: SessionSelection,
    #[command(flatten)]
    client: ClientArgs,
}

/// What a list of sessions is sorted by.
#[derive(Clone, Copy)]
struct SortColumn {
    field: SessionField,
    /// The column that shows the field; empty if none does.
    column: &'static str,
}

const BY_SESSION_CPU: SortColumn =
    SortColumn { field: SessionField::TotalRunningtimeseconds, column: "session_cpu" };
const BY_QUERY_CPU: SortColumn = SortColumn { field: SessionField::QueryRunningtimeseconds, column: "cpu" };

fn parse_sort_key(name: &str) -> Result<SortColumn, &'static str> {
    if name.trim().eq_ignore_ascii_case(BY_SESSION_CPU.column) {
        return Ok(BY_SESSION_CPU);
    }
    let metric = Metric::named(name)
        .ok_or("it is time, cpu, read, written, spill, rows, session_cpu, or a name from docs/api.md")?;
    let column = Metric::COMMON.iter().find(|common| common.1 == metric).map_or("", |common| common.0);
    let field = yagpcc_wire::query_field(metric).ok_or("the API cannot sort by that metric")?;
    Ok(SortColumn { field, column })
}

/// Fetches pages until there are `limit` sessions, or no more.
async fn fetch_sessions(
    client: &ClientArgs,
    mut request: GetGpSessionsReq,
    limit: u32,
) -> Result<GetGpSessionsResponse> {
    let mut agent = GetGpInfoClient::new(client.connect().await?);
    let mut all = GetGpSessionsResponse::default();
    request.page_size = MAX_PAGE_ROWS.min(limit).into();
    loop {
        let page = agent.get_gp_sessions(request.clone()).await.map_err(rpc_error)?.into_inner();
        all.sessions_state.extend(page.sessions_state);
        if page.next_page_token.is_empty() || all.sessions_state.len() >= limit as usize {
            break;
        }
        request.page_token = page.next_page_token;
    }
    all.sessions_state.truncate(limit as usize);
    Ok(all)
}

impl SessionSelection {
    /// Adds the filters and the order to `request`, and prints the sessions that match.
    async fn print(
        self,
        client: &ClientArgs,
        mut request: GetGpSessionsReq,
        default_sort: SortColumn,
    ) -> Result<()> {
        let SortColumn { field, column } = self.sort.unwrap_or(default_sort);
        request.field =
            vec![SessionFieldWrapper { field_name: field.into(), order: SortOrder::SortDesc.into() }];
        for (kind, values) in [
            (SessionFilterEnum::SessionFilterUser, self.user),
            (SessionFilterEnum::SessionFilterDatabase, self.database),
            (SessionFilterEnum::SessionFilterApplicationName, self.application),
            (SessionFilterEnum::SessionFilterState, self.state),
            (SessionFilterEnum::SessionFilterHost, self.host),
        ] {
            request
                .filter
                .extend(values.into_iter().map(|value| SessionFilter { field_name: kind.into(), value }));
        }
        let is_of_running = request.hide_empty_queries;
        let all = fetch_sessions(client, request, self.limit.unwrap_or(u32::MAX)).await?;
        if client.format == Format::Json {
            return print_json("yagpcc.GetGPSessionsResponse", &all);
        }
        let mut header = header(&["session", "user", "database", "state", "session_cpu", "key", "status"]);
        let mut rows: Vec<_> = all.sessions_state.iter().map(session_row).collect();
        if is_of_running {
            // Scripts may count CSV's columns, and a table ends with the text.
            let place = header.len() - usize::from(client.format == Format::Table);
            header.splice(place..place, plans::PROGRESS_COLUMNS);
            for (row, session) in rows.iter_mut().zip(&all.sessions_state) {
                row.splice(place..place, plans::progress_cells(session.progress.as_deref()));
            }
        }
        print_sorted_rows(client.format, &header, &rows, column)
    }
}

/// The cells of the common metrics, which are blank if there is no statement.
fn costs(figures: Option<&MarkedMetrics>) -> [Cell; Metric::COMMON.len()] {
    Metric::COMMON.map(|(_, metric)| figures.map(|figures| figures.cell(metric)).unwrap_or_default())
}

fn header<'a>(before: &[&'a str]) -> Vec<&'a str> {
    [before, &Metric::COMMON.map(|(name, _)| name), &["query"]].concat()
}

fn session_row(session: &SessionState) -> Vec<Cell> {
    let info = session.session_info.clone().unwrap_or_default();
    let key = units::key(session.running_query);
    let totals = MarkedMetrics::session_totals(session);
    let figures = if key.is_empty() { None } else { Some(MarkedMetrics::session_query(session)) };
    let mut row = vec![
        Cell::text(session.session_key.unwrap_or_default().sess_id.to_string()),
        Cell::text(info.user),
        Cell::text(info.database),
        Cell::text(waits::session_state(session)),
        totals.cell(Metric::Cpu),
        Cell::text(key),
        Cell::text(waits::session_query_status(session)),
    ];
    row.extend(costs(figures.as_ref()));
    row.push(Cell::elastic(session.running_query_info.as_ref().map_or("", |info| &info.query_text)));
    row
}

pub async fn sessions(options: SessionsArgs) -> Result<()> {
    let request = GetGpSessionsReq { show_system: options.all, ..GetGpSessionsReq::default() };
    options.selection.print(&options.client, request, BY_SESSION_CPU).await
}

fn costliest_row(stat: &QueryStat) -> Vec<Cell> {
    let info = stat.query_info.clone().unwrap_or_default();
    let quality = stat.data_quality.as_ref();
    let mut row = vec![
        Cell::text(units::key(stat.query_key)),
        Cell::text(units::status(stat.query_status(), quality)),
        record_calls(stat),
    ];
    row.extend(costs(Some(&MarkedMetrics::new(stat.total_query_metrics.as_ref(), quality, 0))));
    let is_several = stat.aggregated_metrics.is_some_and(|bucket| bucket.calls > 1);
    let use_template = is_several && !info.template_query_text.is_empty();
    row.push(Cell::elastic(if use_template { &info.template_query_text } else { &info.query_text }));
    row
}

pub async fn queries(options: QueriesArgs) -> Result<()> {
    let Some(limit) = options.costliest else {
        let request = GetGpSessionsReq { hide_empty_queries: true, ..GetGpSessionsReq::default() };
        return options.selection.print(&options.client, request, BY_QUERY_CPU).await;
    };
    let connection = options.client.connect().await?;
    let format = options.client.format;
    let request =
        ListCostliestQueriesRequest { limit: limit.into(), ..ListCostliestQueriesRequest::default() };
    let listed =
        AgentClient::new(connection).list_costliest_queries(request).await.map_err(rpc_error)?.into_inner();
    if format == Format::Json {
        return print_json("yagpcc.ext.v1.ListCostliestQueriesResponse", &listed);
    }
    print_rows(
        format,
        &header(&["key", "status", "calls"]),
        &listed.queries.iter().map(costliest_row).collect::<Vec<_>>(),
    )
}
