//! `yagpcc hosts`.

use anyhow::Result;
use clap::Args;
use yagpcc_present::{
    Cell,
    hosts::{HOST_FIGURES, QUERY_FIGURES, host_figures, query_figures, query_key},
    legend,
    text::one_line,
};
use yagpcc_proto::{
    GetGpHostRunningQueriesReq, GetGpHostRunningQueriesResponse, GetGpHostsRunningQueriesReq,
    RunningHostInfo, RunningQueryInfo, get_gp_info_client::GetGpInfoClient,
};

use crate::{
    client::{AgentChannel, ClientArgs, rpc_error},
    output::{Format, marks_cell, print_json, print_line, print_rows},
};

/// A page ends at the limit of a reply long before it has this many rows.
const WHOLE_PAGE_ROWS: i64 = 1_000_000;

#[derive(Args)]
#[command(after_help = "Examples:\n  yagpcc hosts\n  yagpcc hosts --queries 10\n  yagpcc hosts sdw1")]
pub struct HostsArgs {
    /// List every session on this host, idle ones too
    host: Option<String>,
    /// How many of each host's running statements to list, those with the most CPU time first
    #[arg(long, value_name = "N", default_value_t = 3, conflicts_with = "host", value_parser = clap::value_parser!(u32).range(..=100))]
    queries: u32,
    #[command(flatten)]
    client: ClientArgs,
}

fn host_row(host: &RunningHostInfo) -> Vec<Cell> {
    [&host.host_name, &host.agent_state].map(Cell::text).into_iter().chain(host_figures(host)).collect()
}

fn query_row(host: &str, query: &RunningQueryInfo) -> Vec<Cell> {
    let names = [host, &query_key(query), &query.user_name, &query.db_name, &query.state].map(Cell::text);
    names.into_iter().chain(query_figures(query)).chain([Cell::elastic(&query.query_text)]).collect()
}

/// Prints rows whose figures can have marks. CSV gets a last column for them.
fn print_marked(format: Format, header: &[&str], rows: &[Vec<Cell>]) -> Result<()> {
    if format != Format::Csv {
        return print_rows(format, header, rows);
    }
    let with_marks = |row: &Vec<Cell>| [&row[..], &[marks_cell(header, row)]].concat();
    print_rows(format, &[header, &["marks"]].concat(), &rows.iter().map(with_marks).collect::<Vec<_>>())
}

fn print_queries(format: Format, rows: &[Vec<Cell>]) -> Result<()> {
    let header = [&["host", "key", "user", "database", "state"][..], &QUERY_FIGURES, &["query"]].concat();
    print_marked(format, &header, rows)
}

/// Explains a table's signs, on standard error so that a pipe does not read it.
fn print_legend<'a>(format: Format, rows: impl IntoIterator<Item = &'a Vec<Cell>>) {
    let legend = legend(rows.into_iter().flatten());
    if format == Format::Table && !legend.is_empty() {
        eprintln!("{legend}");
    }
}

/// Prints the hosts, and under them each one's costliest statements. CSV has only the hosts.
async fn all_hosts(mut client: GetGpInfoClient<AgentChannel>, queries: u32, format: Format) -> Result<()> {
    let request = GetGpHostsRunningQueriesReq { costliest_queries: queries, skip_processes: false };
    let reply = client.get_gp_hosts_running_queries(request).await.map_err(rpc_error)?.into_inner();
    if format == Format::Json {
        return print_json("yagpcc.GetGPHostsRunningQueriesResponse", &reply);
    }
    let hosts: Vec<_> = reply.hosts.iter().map(host_row).collect();
    print_marked(format, &[&["host", "state"][..], &HOST_FIGURES].concat(), &hosts)?;

    let mut queries = Vec::new();
    for host in &reply.hosts {
        queries.extend(host.costliest_queries.iter().map(|query| query_row(&host.host_name, query)));
    }
    if format == Format::Table && !queries.is_empty() {
        print_line("")?;
        print_queries(format, &queries)?;
    }
    print_legend(format, hosts.iter().chain(&queries));
    Ok(())
}

/// Prints one host's sessions: those with the most CPU time first, and then those with the most memory.
async fn one_host(mut client: GetGpInfoClient<AgentChannel>, name: String, format: Format) -> Result<()> {
    let mut whole = GetGpHostRunningQueriesResponse::default();
    loop {
        let request = GetGpHostRunningQueriesReq {
            host_name: name.clone(),
            page_size: WHOLE_PAGE_ROWS,
            page_token: whole.next_page_token,
        };
        let mut page = client.get_gp_host_running_queries(request).await.map_err(rpc_error)?.into_inner();
        whole.queries.append(&mut page.queries);
        whole = GetGpHostRunningQueriesResponse { queries: whole.queries, ..page };
        if whole.next_page_token.is_empty() {
            break;
        }
    }
    if format == Format::Json {
        return print_json("yagpcc.GetGPHostRunningQueriesResponse", &whole);
    }
    let cost = |query: &RunningQueryInfo| {
        query
            .runtime_metrics
            .as_ref()
            .map(|used| (!query.is_idle, used.utime + used.stime, used.private_bytes))
    };
    whole.queries.sort_by_key(|query| std::cmp::Reverse(cost(query)));
    let rows: Vec<_> = whole.queries.iter().map(|query| query_row(&whole.host_name, query)).collect();
    print_queries(format, &rows)?;
    if whole.data_quality.is_some_and(|quality| quality.is_partial) {
        eprintln!("yagpcc: no agent is reporting from {}, so the list is stale", one_line(&whole.host_name));
    }
    print_legend(format, &rows);
    Ok(())
}

pub async fn run(options: HostsArgs) -> Result<()> {
    let client = GetGpInfoClient::new(options.client.connect().await?);
    match options.host {
        Some(name) => one_host(client, name, options.client.format).await,
        None => all_hosts(client, options.queries, options.client.format).await,
    }
}
