//! `yagpcc sessions` and `yagpcc queries`.

use anyhow::Result;
use clap::Args;
use yagpcc_proto::{
    GetGpSessionsReq, GetGpSessionsResponse, QueryStat, SessionField, SessionFieldWrapper, SessionState,
    SortOrder,
    ext::v1::{ListCostliestQueriesRequest, agent_client::AgentClient},
    get_gp_info_client::GetGpInfoClient,
};

use super::{
    client::{ClientOptions, Connection, failed},
    output::{Cell, Format, print_json, print_rows},
    units::{self, Figures},
};
use crate::model::Metric;

const TEXT_WIDTH: usize = 60;

#[derive(Args)]
pub struct SessionsOptions {
    /// Also list background processes, hidden users and the agent's own connections
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    client: ClientOptions,
}

#[derive(Args)]
pub struct QueriesOptions {
    /// List the N statements in the agent's memory that used the most CPU, finished ones too
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "20")]
    costliest: Option<u32>,
    #[command(flatten)]
    client: ClientOptions,
}

/// Every page, with the most CPU first.
async fn list(
    connection: Connection,
    mut request: GetGpSessionsReq,
    by: SessionField,
) -> Result<GetGpSessionsResponse> {
    let (mut client, mut all) = (GetGpInfoClient::new(connection), GetGpSessionsResponse::default());
    request.field = vec![SessionFieldWrapper { field_name: by.into(), order: SortOrder::SortDesc.into() }];
    request.page_size = 1000;
    loop {
        let page = client.get_gp_sessions(request.clone()).await.map_err(failed)?.into_inner();
        all.sessions_state.extend(page.sessions_state);
        if page.next_page_token.is_empty() {
            return Ok(all);
        }
        request.page_token = page.next_page_token;
    }
}

fn costs(figures: Option<&Figures>) -> [Cell; Metric::COMMON.len()] {
    Metric::COMMON.map(|(_, metric)| figures.map(|figures| figures.cell(metric)).unwrap_or_default())
}

fn header<'a>(before: &[&'a str]) -> Vec<&'a str> {
    [before, &Metric::COMMON.map(|(name, _)| name), &["query"]].concat()
}

fn session_row(session: &SessionState) -> Vec<Cell> {
    let (info, quality) = (session.session_info.clone().unwrap_or_default(), session.data_quality.as_ref());
    let key = units::key(session.running_query);
    let state = match (info.blocked_by_sess_id, &*info.state) {
        (0, "") => info.backend_type,
        (0, _) => info.state,
        (blocker, _) => format!("blocked by {blocker}"),
    };
    let totals =
        Figures { scope: "total_metrics.", ..Figures::new(session.total_metrics.as_ref(), quality, 0) };
    let figures = (!key.is_empty()).then(|| Figures::new(session.query_metrics.as_ref(), quality, 0));
    let mut row = vec![
        Cell::text(session.session_key.unwrap_or_default().sess_id.to_string()),
        Cell::text(info.user),
        Cell::text(info.database),
        Cell::text(state),
        totals.cell(Metric::Cpu),
        Cell::text(key),
        Cell::text(units::status(session.running_query_status(), quality)),
    ];
    row.extend(costs(figures.as_ref()));
    row.push(Cell::shortened(
        session.running_query_info.as_ref().map_or("", |info| &info.query_text),
        TEXT_WIDTH,
    ));
    row
}

fn print_sessions(format: Format, listed: &GetGpSessionsResponse) -> Result<()> {
    if format == Format::Json {
        return print_json("yagpcc.GetGPSessionsResponse", listed);
    }
    let rows: Vec<_> = listed.sessions_state.iter().map(session_row).collect();
    print_rows(
        format,
        &header(&["session", "user", "database", "state", "session_cpu", "key", "status"]),
        &rows,
    )
}

pub async fn sessions(options: SessionsOptions) -> Result<()> {
    let request = GetGpSessionsReq { show_system: options.all, ..GetGpSessionsReq::default() };
    print_sessions(
        options.client.format,
        &list(options.client.connect().await?, request, SessionField::TotalRunningtimeseconds).await?,
    )
}

fn costliest_row(stat: &QueryStat) -> Vec<Cell> {
    let (info, quality) = (stat.query_info.clone().unwrap_or_default(), stat.data_quality.as_ref());
    let calls = stat.aggregated_metrics.map_or(1, |aggregated| aggregated.calls);
    let mut row = vec![
        Cell::text(units::key(stat.query_key)),
        Cell::text(units::status(stat.query_status(), quality)),
        Cell { is_figure: true, ..Cell::text(calls.to_string()) },
    ];
    row.extend(costs(Some(&Figures::new(stat.total_query_metrics.as_ref(), quality, 0))));
    let use_template = calls > 1 && !info.template_query_text.is_empty();
    row.push(Cell::shortened(
        if use_template { &info.template_query_text } else { &info.query_text },
        TEXT_WIDTH,
    ));
    row
}

pub async fn queries(options: QueriesOptions) -> Result<()> {
    let (connection, format) = (options.client.connect().await?, options.client.format);
    let Some(limit) = options.costliest else {
        let request = GetGpSessionsReq { hide_empty_queries: true, ..GetGpSessionsReq::default() };
        return print_sessions(
            format,
            &list(connection, request, SessionField::QueryRunningtimeseconds).await?,
        );
    };
    let request =
        ListCostliestQueriesRequest { limit: limit.into(), ..ListCostliestQueriesRequest::default() };
    let listed =
        AgentClient::new(connection).list_costliest_queries(request).await.map_err(failed)?.into_inner();
    if format == Format::Json {
        return print_json("yagpcc.ext.v1.ListCostliestQueriesResponse", &listed);
    }
    print_rows(
        format,
        &header(&["key", "status", "calls"]),
        &listed.queries.iter().map(costliest_row).collect::<Vec<_>>(),
    )
}
