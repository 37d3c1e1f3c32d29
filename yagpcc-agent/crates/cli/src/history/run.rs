//! Makes the call that each subcommand of `yagpcc history` stands for, and prints the reply.

use std::time::Duration;

use anyhow::{Result, bail};
use yagpcc_model::Metric;
use yagpcc_present::{history_gap, text::one_line};
use yagpcc_proto::ext::v1::{self as ext, agent_client::AgentClient, history_client::HistoryClient};

use super::{
    options::{HistoryArgs, HistoryCommand},
    tables::HistoryTables,
};
use crate::{
    client::{AgentChannel, rpc_error},
    output::{Format, print_json},
};

/// How long a call may take. It is past the agent's own limit, so that the agent's reason is the one shown.
const CALL_TIMEOUT: Duration = Duration::from_secs(35);
const MAX_PAGE_ROWS: u32 = 1000;

/// Rows of a listing, and the token for those after them; empty if there are none.
struct PagedRows<T> {
    rows: Vec<T>,
    next_token: String,
}

/// Joins pages until there are `limit` rows, or no more. `fetch` takes a page's size and its token.
async fn fetch_pages<T>(
    limit: u32,
    mut fetch: impl AsyncFnMut(u32, String) -> Result<PagedRows<T>, tonic::Status>,
) -> Result<PagedRows<T>> {
    let mut rows = Vec::new();
    let mut token = String::new();
    loop {
        let wanted = limit.saturating_sub(rows.len().try_into()?);
        let page = fetch(wanted.min(MAX_PAGE_ROWS), token).await.map_err(rpc_error)?;
        rows.extend(page.rows);
        token = page.next_token;
        if token.is_empty() || rows.len() >= limit as usize {
            return Ok(PagedRows { rows, next_token: token });
        }
    }
}

async fn list_queries(
    options: &HistoryArgs,
    history: &mut HistoryClient<AgentChannel>,
) -> Result<ext::ListQueriesResponse> {
    // Made once, so that every page covers the same period.
    let filter = options.filter();
    let fetch = async |limit, page_token| {
        let request = ext::ListQueriesRequest {
            filter: Some(filter.clone()),
            order_by: options.sort.clone().unwrap_or_default(),
            limit,
            page_token,
        };
        let page = history.list_queries(request).await?.into_inner();
        Ok(PagedRows { rows: page.queries, next_token: page.next_page_token })
    };
    let all = fetch_pages(options.limit, fetch).await?;
    Ok(ext::ListQueriesResponse { queries: all.rows, next_page_token: all.next_token })
}

async fn list_sessions(
    options: &HistoryArgs,
    history: &mut HistoryClient<AgentChannel>,
) -> Result<ext::ListSessionSnapshotsResponse> {
    let filter = options.filter();
    let fetch = async |limit, page_token| {
        let request = ext::ListSessionSnapshotsRequest { filter: Some(filter.clone()), limit, page_token };
        let page = history.list_session_snapshots(request).await?.into_inner();
        Ok(PagedRows { rows: page.sessions, next_token: page.next_page_token })
    };
    let all = fetch_pages(options.limit, fetch).await?;
    Ok(ext::ListSessionSnapshotsResponse { sessions: all.rows, next_page_token: all.next_token })
}

/// Prints a reply as JSON, or else by `print_table`.
fn print_reply(
    format: Format,
    type_name: &str,
    reply: &impl prost::Message,
    print_table: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if format == Format::Json {
        print_json(&format!("yagpcc.ext.v1.{type_name}"), reply)
    } else {
        print_table()
    }
}

async fn run_subcommand(
    options: &HistoryArgs,
    history: &mut HistoryClient<AgentChannel>,
    tables: &HistoryTables,
) -> Result<()> {
    let mut filter = options.filter();
    let order_by = options.sort.clone().unwrap_or_default();
    let limit = options.limit;
    let format = options.client.format;
    match options.command {
        None => {
            let reply = list_queries(options, history).await?;
            print_reply(format, "ListQueriesResponse", &reply, || tables.queries(&reply.queries))
        }
        Some(HistoryCommand::Top { by }) => {
            let by = ext::Grouping::from(by);
            let request = ext::GroupQueriesRequest { filter: Some(filter), by: by.into(), order_by, limit };
            let reply = history.group_queries(request).await.map_err(rpc_error)?.into_inner();
            print_reply(format, "GroupQueriesResponse", &reply, || tables.groups(&reply.groups, by))
        }
        Some(HistoryCommand::Compare { by, before_since, before_until }) => {
            let by = ext::Grouping::from(by);
            let request = ext::ComparePeriodsRequest {
                filter: Some(filter),
                before_since,
                before_until,
                by: by.into(),
                metric: order_by,
                limit,
            };
            let reply = history.compare_periods(request).await.map_err(rpc_error)?.into_inner();
            print_reply(format, "ComparePeriodsResponse", &reply, || {
                tables.regressions(&reply.regressions, by)
            })
        }
        Some(_) if options.sort.is_some() => {
            bail!("--sort is for `history`, `history top` and `history compare`")
        }
        Some(HistoryCommand::Series { shape, step }) => {
            filter.query_ids.extend(shape);
            let request = ext::GetSeriesRequest {
                filter: Some(filter),
                step: step.map(TryInto::try_into).transpose()?,
            };
            let reply = history.get_series(request).await.map_err(rpc_error)?.into_inner();
            print_reply(format, "Series", &reply, || tables.series(&reply.points))
        }
        Some(HistoryCommand::Plans { shape }) => {
            filter.query_ids.extend(shape);
            let request = ext::ListPlansRequest {
                only_changed: filter.query_ids.is_empty(),
                filter: Some(filter),
                limit,
            };
            let reply = history.list_plans(request).await.map_err(rpc_error)?.into_inner();
            print_reply(format, "ListPlansResponse", &reply, || tables.plans(&reply.plans))
        }
        Some(HistoryCommand::Sessions) => {
            let reply = list_sessions(options, history).await?;
            print_reply(format, "ListSessionSnapshotsResponse", &reply, || tables.sessions(&reply.sessions))
        }
        Some(HistoryCommand::Status) => {
            let status = fetch_status(history).await?;
            print_reply(format, "HistoryStatus", &status, || tables.status(&status))
        }
    }
}

async fn fetch_status(history: &mut HistoryClient<AgentChannel>) -> Result<ext::HistoryStatus> {
    Ok(history.get_history_status(ext::GetHistoryStatusRequest {}).await.map_err(rpc_error)?.into_inner())
}

pub async fn run(options: HistoryArgs) -> Result<()> {
    let connection = options.client.connect_with_timeout(CALL_TIMEOUT).await?;
    let agent = AgentClient::new(connection.clone())
        .get_status(ext::GetStatusRequest {})
        .await
        .map_err(rpc_error)?
        .into_inner();
    let tables = HistoryTables {
        format: options.client.format,
        page_size: agent.page_size_bytes,
        sorted_by: options.sort.as_deref().and_then(Metric::named),
        is_greenplum: agent.servers.iter().any(|server| server.segment_key.is_some()),
    };
    let mut history = HistoryClient::new(connection);
    run_subcommand(&options, &mut history, &tables).await?;
    let status = fetch_status(&mut history).await?;
    if !matches!(options.command, Some(HistoryCommand::Status)) {
        warn_if_incomplete(&options, &status);
    }
    Ok(())
}

fn warn_if_incomplete(options: &HistoryArgs, status: &ext::HistoryStatus) {
    if !status.error.is_empty() || status.dropped != 0 || status.rejected != 0 {
        eprintln!(
            "yagpcc: this may be incomplete: {} records wait, {} were dropped and {} were rejected. {}",
            status.waiting,
            status.dropped,
            status.rejected,
            one_line(&status.error)
        );
    }
    if let Some(warning) = history_gap::warning(status, options.earliest_second()) {
        eprintln!("yagpcc: {warning}");
    }
}
