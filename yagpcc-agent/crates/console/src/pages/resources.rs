//! The part of the Hosts page that has each host's resources, and the statements that use them.

use maud::{Markup, html};
use tonic::{Code, Status};
use yagpcc_present::hosts::{host_figures, query_figures};
use yagpcc_proto::{
    GetGpHostsRunningQueriesReq, RunningHostInfo, RunningQueryInfo, get_gp_info_server::GetGpInfo,
};

use crate::{
    page_request::PageRequest,
    widgets::{badge, figure, sql_link, table},
};

const QUERIES_PER_HOST: u32 = 5;

const HOST_HEADINGS: [&str; 13] = [
    "Host",
    "#CPU %",
    "#Load",
    "#Memory %",
    "#Free memory",
    "#Read/s",
    "#Written/s",
    "#Disk busy %",
    "#Free disk",
    "#Sessions",
    "#Queries",
    "#Private memory",
    "#Spill",
];

const QUERY_HEADINGS: [&str; 10] = [
    "Host",
    "User",
    "State",
    "#Time",
    "#CPU",
    "#Private memory",
    "#Disk read",
    "#Disk written",
    "#Spill",
    "Query",
];

fn host_row(host: &RunningHostInfo) -> Markup {
    html! { tr { td.name { (host.host_name) } @for cell in host_figures(host) { td.n { (figure(&cell)) } } } }
}

fn query_row(host: &str, query: &RunningQueryInfo) -> Markup {
    html! {
        tr {
            td.name { (host) } td.name { (query.user_name) } td { (badge(&query.state)) }
            @for cell in query_figures(query) { td.n { (figure(&cell)) } }
            td.sql { (sql_link(query.query_key, &query.query_text)) }
        }
    }
}

/// The two tables, or nothing on a segment's agent, which does not know the sessions.
pub async fn resources(request: &PageRequest<'_>) -> Result<Markup, Status> {
    let wanted = GetGpHostsRunningQueriesReq { costliest_queries: QUERIES_PER_HOST, skip_processes: false };
    let hosts = match request.api.get_gp_hosts_running_queries(request.rpc(wanted)).await {
        Err(status) if status.code() == Code::FailedPrecondition => return Ok(html! {}),
        reply => reply?.into_inner().hosts,
    };
    let queries = hosts
        .iter()
        .flat_map(|host| host.costliest_queries.iter().map(|query| query_row(&host.host_name, query)));
    Ok(html! {
        (table("Resources", &HOST_HEADINGS, hosts.iter().map(host_row), ""))
        (table("Costliest running queries on each host", &QUERY_HEADINGS, queries, "None is running."))
    })
}
