//! What `top` asks the agent.

use tonic::Status;
use yagpcc_present::{tree, units};
use yagpcc_proto::{
    GetGpQueryReq, GetGpSessionsReq, GetTotalSessionsReq, QueryKey, SessionField, SessionFieldWrapper,
    SessionFilter, SessionStat, SessionState, SortOrder, TerminateQueryRequest, TerminateResponseStatusCode,
    TotalQueryData,
    action_service_client::ActionServiceClient,
    ext::v1::{AgentStatus, GetStatusRequest, agent_client::AgentClient},
    get_gp_info_client::GetGpInfoClient,
};

use super::state::View;
use crate::client::{Connection, failed};

/// Of more running statements, those that have used the most CPU.
pub const MAX_ROWS: usize = 500;

#[derive(Default)]
pub struct Picture {
    pub view: View,
    pub agent: AgentStatus,
    pub states: Vec<SessionStat>,
    /// Those that run something; or those that are blocked, and their blockers.
    pub sessions: Vec<SessionState>,
    pub query: Option<TotalQueryData>,
}

async fn list(connection: &Connection, filter: Vec<SessionFilter>) -> Result<Vec<SessionState>, Status> {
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

async fn blocked_and_blockers(connection: &Connection) -> Result<Vec<SessionState>, Status> {
    let mut sessions = list(connection, tree::blocked()).await?;
    if let Some(blockers) = tree::other_blockers(&sessions) {
        sessions.extend(list(connection, blockers).await?);
    }
    Ok(sessions)
}

fn describe(status: Status) -> String {
    if std::error::Error::source(&status).is_some() {
        "the agent does not answer; trying again".into()
    } else {
        failed(status).to_string()
    }
}

pub async fn picture(connection: Connection, view: View) -> Result<Picture, String> {
    let (mut info, mut picture) =
        (GetGpInfoClient::new(connection.clone()), Picture { view, ..Picture::default() });
    let ask = async {
        picture.agent =
            AgentClient::new(connection.clone()).get_status(GetStatusRequest {}).await?.into_inner();
        picture.states =
            info.get_total_sessions_stat(GetTotalSessionsReq::default()).await?.into_inner().sessions_stat;
        match view {
            View::Queries => picture.sessions = list(&connection, Vec::new()).await?,
            View::Blocking => picture.sessions = blocked_and_blockers(&connection).await?,
            View::Query(key) => {
                picture.query = info
                    .get_gp_query(GetGpQueryReq { query_key: Some(key) })
                    .await?
                    .into_inner()
                    .queries_data;
            }
        }
        Ok(())
    };
    ask.await.map_err(describe).map(|()| picture)
}

/// Returns what to tell the user.
pub async fn cancel(connection: Connection, key: QueryKey) -> String {
    match ActionServiceClient::new(connection)
        .terminate_query(TerminateQueryRequest { query_key: Some(key) })
        .await
    {
        Ok(reply) if reply.get_ref().status_code() == TerminateResponseStatusCode::Success => {
            format!("{} has been told to stop", units::key(Some(key)))
        }
        Ok(reply) => reply.into_inner().status_text,
        Err(status) => format!("it was not cancelled: {}", failed(status)),
    }
}
