//! The `GetGPInfo` service.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tonic::{Request, Response, Status};
use yagpcc_model::Timestamp;
use yagpcc_proto::{
    GetGpQueriesReq, GetGpQueryReq, GetGpQueryResponse, GetGpSessionReq, GetGpSessionResponse,
    GetGpSessionsReq, GetGpSessionsResponse, GetTotalSessionsReq, GetTotalSessionsResponse, SessionStat,
    get_gp_info_server::GetGpInfo,
};

use crate::{
    Api,
    errors::{NO_SUCH_SESSION, query_key, session_key},
    listing::Listing,
    rows::View,
};

const FIRST_POLL_WITHIN: Duration = Duration::from_secs(2);

pub type Reply<T> = Result<Response<T>, Status>;

impl Api {
    /// Builds something from one consistent state of the store.
    pub(super) fn view<T>(&self, innermost: bool, build: impl FnOnce(&View) -> T) -> T {
        build(&View {
            store: &self.store.read(),
            place: &self.identity,
            now: Timestamp::now(),
            innermost,
            stored: None,
        })
    }

    pub(super) fn answer<T>(
        &self,
        innermost: bool,
        build: impl FnOnce(&View) -> Result<T, Status>,
    ) -> Reply<T> {
        self.view(innermost, build).map(Response::new)
    }

    /// A statement that has outlived the last agent must not pass for one that has ended.
    async fn await_first_poll(&self) {
        let began = Instant::now();
        while self.store.read().awaits_first_poll() && began.elapsed() < FIRST_POLL_WITHIN {
            tokio::time::sleep(FIRST_POLL_WITHIN / 100).await;
        }
    }

    fn list(&self, request: GetGpSessionsReq) -> Reply<GetGpSessionsResponse> {
        let listing = Listing::new(request)?;
        self.answer(listing.innermost, |view| listing.page(view, &self.hidden_users, &self.page_key))
    }
}

#[tonic::async_trait]
impl GetGpInfo for Api {
    async fn get_gp_sessions(&self, request: Request<GetGpSessionsReq>) -> Reply<GetGpSessionsResponse> {
        self.list(request.into_inner())
    }

    async fn get_gp_queries(&self, request: Request<GetGpQueriesReq>) -> Reply<GetGpSessionsResponse> {
        let GetGpQueriesReq { field, filter, page_size, page_token } = request.into_inner();
        self.list(GetGpSessionsReq {
            field,
            filter,
            page_size,
            page_token,
            hide_empty_queries: true,
            ..GetGpSessionsReq::default()
        })
    }

    async fn get_gp_session(&self, request: Request<GetGpSessionReq>) -> Reply<GetGpSessionResponse> {
        let key = session_key(request.get_ref().session_key)?;
        self.answer(true, |view| {
            let session = key
                .and_then(|key| view.store.session(key))
                .ok_or_else(|| Status::not_found(NO_SUCH_SESSION))?;
            Ok(GetGpSessionResponse { sessions_state: Some(view.session(session)) })
        })
    }

    async fn get_gp_query(&self, request: Request<GetGpQueryReq>) -> Reply<GetGpQueryResponse> {
        let key = query_key(request.get_ref().query_key)?;
        self.await_first_poll().await;
        let live = self.answer(false, |view| {
            Ok(view.store.query(key).map(|found| view.with_segments(&found, view.stat_of(&found))))
        })?;
        if let queries_data @ Some(_) = live.into_inner() {
            return Ok(Response::new(GetGpQueryResponse { queries_data }));
        }
        let stored = self.recall(key).await?;
        self.answer(false, |view| Ok(GetGpQueryResponse { queries_data: Some(view.stored_query(&stored)) }))
    }

    async fn get_total_sessions_stat(
        &self,
        _: Request<GetTotalSessionsReq>,
    ) -> Reply<GetTotalSessionsResponse> {
        self.answer(false, |view| {
            let mut counts = BTreeMap::<_, f64>::new();
            for session in view.store.sessions() {
                // Upstream's name for the state of a background process.
                *counts
                    .entry(Some(session.state().name).filter(|name| !name.is_empty()).unwrap_or("Unknown"))
                    .or_default() += 1.0;
            }
            let sessions_stat =
                counts.into_iter().map(|(state, count)| SessionStat { state: state.into(), count }).collect();
            Ok(GetTotalSessionsResponse { sessions_stat })
        })
    }
}
