//! The `GetGPInfo` service.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tonic::{Request, Response, Status};
use yagpcc_model::{StackEnd, Timestamp};
use yagpcc_proto::{
    GetGpQueriesReq, GetGpQueryReq, GetGpQueryResponse, GetGpSessionReq, GetGpSessionResponse,
    GetGpSessionsReq, GetGpSessionsResponse, GetTotalSessionsReq, GetTotalSessionsResponse, SessionStat,
    get_gp_info_server::GetGpInfo,
};
use yagpcc_store::SharedStore;
use yagpcc_wire::{query_data, session_state};

use crate::{
    api::Api,
    listing::Listing,
    requests::{NO_SUCH_SESSION, Reply, query_key, session_key},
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
        let session =
            key.and_then(|key| store.session(key)).ok_or_else(|| Status::not_found(NO_SUCH_SESSION))?;
        let details = store.session_details(session, StackEnd::Innermost, &self.identity.hostname, now);
        drop(store);
        Ok(Response::new(GetGpSessionResponse {
            sessions_state: Some(session_state(details, &self.identity, now)),
        }))
    }

    async fn get_gp_query(&self, request: Request<GetGpQueryReq>) -> Reply<GetGpQueryResponse> {
        let key = query_key(request.get_ref().query_key)?;
        await_first_poll(&self.store).await;
        let (query, context) = self.find_query(key).await?;
        let data = query_data(&query, &context, &self.identity, Timestamp::now());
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
}
