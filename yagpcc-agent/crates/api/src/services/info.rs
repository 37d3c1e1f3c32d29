//! The `GetGPInfo` service.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use prost::Message;
use tonic::{Code, Request, Response, Status};
use yagpcc_model::{QueryKind, StackEnd, Timestamp};
use yagpcc_proto::{
    GetGpExtensionsReq, GetGpExtensionsResponse, GetGpHostRunningQueriesReq, GetGpHostRunningQueriesResponse,
    GetGpHostsRunningQueriesReq, GetGpHostsRunningQueriesResponse, GetGpPidProcInfoReq, GetGpQueriesReq,
    GetGpQueryReq, GetGpQueryResponse, GetGpQueryRunningMatricsReq, GetGpQueryRunningMatricsResponse,
    GetGpSessionReq, GetGpSessionResponse, GetGpSessionsReq, GetGpSessionsResponse, GetTotalSessionsReq,
    GetTotalSessionsResponse, GpPidProcInfoResponse, ListDatabasesReq, ListDatabasesResponse, SessionStat,
    get_gp_info_server::GetGpInfo,
};
use yagpcc_store::SharedStore;
use yagpcc_wire::{add_json_plans, query_data, query_stat, running_matrix, session_state};

use crate::{
    api::Api,
    databases, hosts,
    listing::Listing,
    requests::{NO_SUCH_SESSION, Reply, query_key, refuse_ambiguous, session_key},
};

const FIRST_POLL_WITHIN: Duration = Duration::from_secs(2);

/// Waits until the running statements are known. One that has outlived the last agent is in history, and must
/// not pass for one that has ended.
async fn await_first_poll(store: &SharedStore) {
    let began = Instant::now();
    while store.read().servers().awaits_first_poll() && began.elapsed() < FIRST_POLL_WITHIN {
        tokio::time::sleep(FIRST_POLL_WITHIN / 100).await;
    }
}

fn list(api: &Api, request: GetGpSessionsReq) -> Reply<GetGpSessionsResponse> {
    let page = Listing::new(request)?.page(&api.store, &api.identity, &api.hidden_users, &api.page_key)?;
    Ok(Response::new(page))
}

#[tonic::async_trait]
impl GetGpInfo for Api {
    async fn get_gp_sessions(&self, request: Request<GetGpSessionsReq>) -> Reply<GetGpSessionsResponse> {
        list(self, request.into_inner())
    }

    async fn get_gp_queries(&self, request: Request<GetGpQueriesReq>) -> Reply<GetGpSessionsResponse> {
        let GetGpQueriesReq { field, filter, page_size, page_token } = request.into_inner();
        list(
            self,
            GetGpSessionsReq {
                field,
                filter,
                page_size,
                page_token,
                hide_empty_queries: true,
                ..GetGpSessionsReq::default()
            },
        )
    }

    async fn get_gp_session(&self, request: Request<GetGpSessionReq>) -> Reply<GetGpSessionResponse> {
        let key = session_key(request.get_ref().session_key)?;
        let store = self.store.read();
        let now = Timestamp::now();
        let key = key.ok_or_else(|| Status::not_found(NO_SUCH_SESSION))?;
        refuse_ambiguous(&store, key)?;
        let session = store.session(key).ok_or_else(|| Status::not_found(NO_SUCH_SESSION))?;
        let details = store.session_details(session, StackEnd::Innermost, &self.identity.hostname, now);
        drop(store);
        let sent = details.shown.as_ref().and_then(|shown| shown.json_plans().cloned());
        let mut state = session_state(details, &self.identity, now);
        let bytes = state.encoded_len();
        if let (Some(info), Some(quality)) = (&mut state.running_query_info, &mut state.data_quality) {
            add_json_plans(info, quality, sent.as_deref(), bytes);
        }
        Ok(Response::new(GetGpSessionResponse { sessions_state: Some(state) }))
    }

    async fn get_gp_query(&self, request: Request<GetGpQueryReq>) -> Reply<GetGpQueryResponse> {
        let key = query_key(request.get_ref().query_key)?;
        await_first_poll(&self.store).await;
        let (query, context) = self.find_query(key).await?;
        let mut data = query_data(&query, &context, &self.identity, Timestamp::now());
        let bytes = data.encoded_len();
        if let QueryKind::Precise(execution) = &query.kind
            && let Some(stat) = &mut data.query_stat
            && let (Some(info), Some(quality)) = (&mut stat.query_info, &mut stat.data_quality)
        {
            add_json_plans(info, quality, execution.json_plans.as_deref(), bytes);
        }
        Ok(Response::new(GetGpQueryResponse { queries_data: Some(data) }))
    }

    async fn get_total_sessions_stat(
        &self,
        _: Request<GetTotalSessionsReq>,
    ) -> Reply<GetTotalSessionsResponse> {
        let store = self.store.read();
        let mut counts = BTreeMap::<_, f64>::new();
        for session in store.sessions() {
            let state = match session.state().name {
                // Upstream's name for the state of a background process.
                "" => "Unknown",
                name => name,
            };
            *counts.entry(state).or_default() += 1.0;
        }
        let counts = counts.into_iter().map(|(state, count)| SessionStat { state: state.into(), count });
        Ok(Response::new(GetTotalSessionsResponse { sessions_stat: counts.collect() }))
    }

    async fn get_gp_extensions(
        &self,
        request: Request<GetGpExtensionsReq>,
    ) -> Reply<GetGpExtensionsResponse> {
        databases::list_extensions(self, &request.get_ref().database_name).await.map(Response::new)
    }

    async fn list_databases(&self, _: Request<ListDatabasesReq>) -> Reply<ListDatabasesResponse> {
        databases::list_databases(self).await.map(Response::new)
    }

    async fn get_gp_query_running_matrics(
        &self,
        request: Request<GetGpQueryRunningMatricsReq>,
    ) -> Reply<GetGpQueryRunningMatricsResponse> {
        let nothing = || Ok(Response::new(GetGpQueryRunningMatricsResponse::default()));
        let mut key = query_key(request.get_ref().query_key)?;
        await_first_poll(&self.store).await;
        if key.ccnt == 0 {
            let store = self.store.read();
            refuse_ambiguous(&store, key.session)?;
            let Some(running) = store.session(key.session).and_then(|session| session.stack.first()) else {
                return nothing();
            };
            key = running.key;
        }
        let (query, context) = match self.find_query(key).await {
            Err(status) if status.code() == Code::NotFound => return nothing(),
            found => found?,
        };
        let QueryKind::Precise(execution) = &query.kind else { return nothing() };
        let stat = query_stat(&query, &context, &self.identity, Timestamp::now());
        Ok(Response::new(running_matrix(execution, stat.data_quality.unwrap_or_default())))
    }

    async fn get_gp_hosts_running_queries(
        &self,
        request: Request<GetGpHostsRunningQueriesReq>,
    ) -> Reply<GetGpHostsRunningQueriesResponse> {
        hosts::list_hosts(self, request.into_inner()).await.map(Response::new)
    }

    async fn get_gp_host_running_queries(
        &self,
        request: Request<GetGpHostRunningQueriesReq>,
    ) -> Reply<GetGpHostRunningQueriesResponse> {
        hosts::list_host_queries(self, request.into_inner()).await.map(Response::new)
    }

    async fn get_gp_pid_proc_info(
        &self,
        request: Request<GetGpPidProcInfoReq>,
    ) -> Reply<GpPidProcInfoResponse> {
        hosts::list_processes(self, request.into_inner()).await.map(Response::new)
    }
}
