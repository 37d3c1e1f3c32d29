//! What `top` asks the agent.

use tonic::Status;
use yagpcc_present::{blocking_tree, units};
use yagpcc_proto::{
    GetGpQueryReq, GetGpSessionsReq, GetTotalSessionsReq, QueryKey, SessionField, SessionFieldWrapper,
    SessionFilter, SessionStat, SessionState, SortOrder, TerminateQueryRequest, TerminateResponseStatusCode,
    TotalQueryData,
    action_service_client::ActionServiceClient,
    ext::v1::{AgentStatus, GetStatusRequest, agent_client::AgentClient},
    get_gp_info_client::GetGpInfoClient,
};

use crate::client::{AgentChannel, rpc_error};

/// The most sessions that are listed: those whose statements have used the most CPU.
pub const MAX_ROWS: usize = 500;

/// Which of its screens `top` shows, and so what it asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TopView {
    #[default]
    Queries,
    Blocking,
    Query(QueryKey),
}

/// The agent's replies for one update of the screen.
#[derive(Default)]
pub struct TopSnapshot {
    pub view: TopView,
    pub agent: AgentStatus,
    pub states: Vec<SessionStat>,
    /// The sessions that run something; in the blocking view, the blocked ones and their blockers.
    pub sessions: Vec<SessionState>,
    pub query: Option<TotalQueryData>,
}

/// Lists the sessions that match or, with no filter, those that run something.
async fn list(connection: &AgentChannel, filter: Vec<SessionFilter>) -> Result<Vec<SessionState>, Status> {
    let request = GetGpSessionsReq {
        field: vec![SessionFieldWrapper {
            field_name: SessionField::QueryRunningtimeseconds.into(),
            order: SortOrder::SortDesc.into(),
        }],
        hide_empty_queries: filter.is_empty(),
        // A blocker can be any process.
        show_system: !filter.is_empty(),
        filter,
        page_size: MAX_ROWS.try_into().unwrap_or(0),
        ..GetGpSessionsReq::default()
    };
    Ok(GetGpInfoClient::new(connection.clone()).get_gp_sessions(request).await?.into_inner().sessions_state)
}

async fn blocked_and_blockers(connection: &AgentChannel) -> Result<Vec<SessionState>, Status> {
    let mut sessions = list(connection, blocking_tree::blocked_filter()).await?;
    sessions.retain(blocking_tree::is_blocked);
    if let Some(blockers) = blocking_tree::missing_blockers_filter(&sessions) {
        sessions.extend(list(connection, blockers).await?);
    }
    Ok(sessions)
}

fn describe(status: Status) -> String {
    if std::error::Error::source(&status).is_some() {
        "the agent does not answer; trying again".into()
    } else {
        rpc_error(status).to_string()
    }
}

async fn try_snapshot(connection: AgentChannel, view: TopView) -> Result<TopSnapshot, Status> {
    let mut info = GetGpInfoClient::new(connection.clone());
    let agent = AgentClient::new(connection.clone()).get_status(GetStatusRequest {}).await?.into_inner();
    let states =
        info.get_total_sessions_stat(GetTotalSessionsReq::default()).await?.into_inner().sessions_stat;
    let mut snapshot = TopSnapshot { view, agent, states, ..TopSnapshot::default() };
    match view {
        TopView::Queries => snapshot.sessions = list(&connection, Vec::new()).await?,
        TopView::Blocking => snapshot.sessions = blocked_and_blockers(&connection).await?,
        TopView::Query(key) => {
            let reply = info.get_gp_query(GetGpQueryReq { query_key: Some(key) }).await?;
            snapshot.query = reply.into_inner().queries_data;
        }
    }
    Ok(snapshot)
}

/// Fetches what a view shows. The error is what to tell the user.
pub async fn snapshot(connection: AgentChannel, view: TopView) -> Result<TopSnapshot, String> {
    try_snapshot(connection, view).await.map_err(describe)
}

/// Cancels a statement, and returns what to tell the user.
pub async fn cancel(connection: AgentChannel, key: QueryKey) -> String {
    match ActionServiceClient::new(connection)
        .terminate_query(TerminateQueryRequest { query_key: Some(key) })
        .await
    {
        Ok(reply) if reply.get_ref().status_code() == TerminateResponseStatusCode::Success => {
            format!("{} has been told to stop", units::key(Some(key)))
        }
        Ok(reply) => reply.into_inner().status_text,
        Err(status) => format!("it was not cancelled: {}", rpc_error(status)),
    }
}
