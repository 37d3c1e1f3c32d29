//! The `ActionService`: cancels and moves statements, and ends sessions.

use foldhash::HashSet;
use tonic::{Request, Response, Status};
use yagpcc_model::{SessionKey, StackEnd};
use yagpcc_proto::{
    MoveQueryToResourceGroupRequest, TerminateQueryRequest, TerminateResponse, TerminateResponseStatusCode,
    TerminateResponses, TerminateSessionRequest, TerminateSessionsRequest,
    action_service_server::ActionService,
};
use yagpcc_store::LiveSession;

use super::audit::log_action;
use crate::{
    actions::{NotDone, cancel, move_query, terminate},
    api::Api,
    requests::{Reply, query_key, session_key},
};

fn log_outcome<T>(request: &Request<T>, what: &str, outcome: &Result<(), NotDone>) {
    log_action(request, what, outcome.as_ref().map_or_else(NotDone::message, |()| "done"));
}

fn response(outcome: &Result<(), NotDone>) -> TerminateResponse {
    let (code, text) = match outcome {
        Ok(()) => (TerminateResponseStatusCode::Success, ""),
        Err(not_done) => (TerminateResponseStatusCode::Error, not_done.message()),
    };
    TerminateResponse { status_code: code.into(), status_text: text.into(), session_key: None }
}

fn reply(outcome: Result<(), NotDone>) -> Reply<TerminateResponse> {
    match outcome {
        Err(NotDone::Failed(status)) => Err(status),
        answer => Ok(Response::new(response(&answer))),
    }
}

/// Whether a session is running a statement with that id, ours or the server's, or ran one last.
fn has_query(session: &LiveSession, id: u64) -> bool {
    let mut statements = session.stack.iter().chain(session.shown(StackEnd::Outermost));
    statements
        .any(|statement| statement.sql.shape.id == id || statement.server_query_id.cast_unsigned() == id)
        || session.shown_sql(StackEnd::Outermost).is_some_and(|sql| sql.shape.id == id)
}

fn is_wanted(session: &LiveSession, request: &TerminateSessionsRequest) -> bool {
    let owner = &session.login.owner;
    (request.query_id == 0 || has_query(session, request.query_id))
        && (request.database.is_empty() || request.database == owner.database)
        && (request.username.is_empty() || request.username == owner.user)
}

/// The keys of the sessions that a request would end, in order.
fn matching_sessions(api: &Api, request: &TerminateSessionsRequest) -> Vec<SessionKey> {
    let among: HashSet<_> = request.among.iter().map(|key| (key.sess_id, key.tm_id)).collect();
    let is_among = |key: SessionKey| {
        among.is_empty()
            || among.contains(&(key.id.into(), 0))
            || among.contains(&(key.id.into(), key.epoch.into()))
    };
    let mut keys: Vec<_> = api
        .store
        .read()
        .sessions()
        .filter(|session| {
            is_among(session.key) && !session.is_system(&api.hidden_users) && is_wanted(session, request)
        })
        .map(|session| session.key)
        .collect();
    keys.sort_unstable();
    keys
}

#[tonic::async_trait]
impl ActionService for Api {
    async fn terminate_query(&self, request: Request<TerminateQueryRequest>) -> Reply<TerminateResponse> {
        let key = query_key(request.get_ref().query_key)?;
        let outcome = cancel(self, key, None).await;
        log_outcome(&request, &format!("cancel of query {key}"), &outcome);
        reply(outcome)
    }

    async fn terminate_session(&self, request: Request<TerminateSessionRequest>) -> Reply<TerminateResponse> {
        let given = request.get_ref().session_key;
        self.collector.refresh().await;
        let outcome = terminate(self, session_key(given)?, None).await;
        log_outcome(
            &request,
            &format!("termination of session {}", given.unwrap_or_default().sess_id),
            &outcome,
        );
        reply(outcome)
    }

    async fn terminate_sessions(
        &self,
        request: Request<TerminateSessionsRequest>,
    ) -> Reply<TerminateResponses> {
        let wanted = request.get_ref();
        if wanted.database.is_empty() && wanted.username.is_empty() && wanted.query_id == 0 {
            return Err(Status::invalid_argument("set at least one of database, username and query_id"));
        }
        self.collector.refresh().await;
        let mut terminate_response = Vec::new();
        for key in matching_sessions(self, wanted) {
            let mut entry = TerminateResponse::default();
            if !wanted.dry_run {
                let outcome = terminate(self, Some(key), None).await;
                log_outcome(&request, &format!("termination of session {}", key.id), &outcome);
                // One that the server refuses must not hide what has become of the others.
                entry = response(&outcome);
            }
            entry.session_key = Some(yagpcc_wire::session_key(key));
            terminate_response.push(entry);
        }
        Ok(Response::new(TerminateResponses { terminate_response }))
    }

    async fn move_query_to_resource_group(
        &self,
        request: Request<MoveQueryToResourceGroupRequest>,
    ) -> Reply<()> {
        let key = query_key(request.get_ref().query_key)?;
        let group = &request.get_ref().resource_group_name;
        if !yagpcc_rules::Action::is_group_name(group) {
            return Err(Status::invalid_argument(
                "resource_group_name must be 1 to 63 bytes, without quotes, semicolons or control characters",
            ));
        }
        let outcome = move_query(self, key, group, None).await;
        log_outcome(&request, &format!("move of query {key} to {group:?}"), &outcome);
        match outcome {
            Ok(()) => Ok(Response::new(())),
            Err(NotDone::Missed(why) | NotDone::Unfit(why)) => Err(Status::not_found(why)),
            Err(NotDone::Failed(status)) => Err(status),
        }
    }
}
