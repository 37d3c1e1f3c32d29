//! The `ActionService`: cancels and moves statements, and ends sessions.

use std::time::Duration;

use foldhash::HashSet;
use tonic::{Request, Response, Status};
use yagpcc_catalog::{Action, ActionError, BackendId};
use yagpcc_model::{Level, Login, QueryKey, Report, SessionKey, StackEnd, Timestamp};
use yagpcc_proto::{
    MoveQueryToResourceGroupRequest, TerminateQueryRequest, TerminateResponse, TerminateResponseStatusCode,
    TerminateResponses, TerminateSessionRequest, TerminateSessionsRequest,
    action_service_server::ActionService,
};
use yagpcc_store::{LiveSession, Store};

use super::audit::log_action;
use crate::{
    api::Api,
    requests::{NO_SUCH_SESSION, Reply, query_key, refuse_ambiguous, session_key},
};

/// The server's longest name.
const MAX_GROUP_NAME_BYTES: usize = 63;

/// A statement's `query_start` changes as it goes from Bind to Execute, which can happen between
/// our look and our signal.
const MAX_ATTEMPTS: usize = 3;

/// At the `extension` level a statement's `query_start` comes with the next poll, which is within this.
const NEXT_POLL: Duration = Duration::from_secs(1);

/// Why an action has not been done.
enum NotDone {
    /// Its target is gone or unfit. That is an answer, and no error of the call.
    Missed(String),
    Failed(Status),
}

impl NotDone {
    fn no_such_session() -> Self {
        Self::Missed(NO_SUCH_SESSION.into())
    }

    fn not_running(key: QueryKey) -> Self {
        Self::Missed(format!("query {key} is not running"))
    }

    fn message(&self) -> &str {
        match self {
            Self::Missed(why) => why,
            Self::Failed(status) => status.message(),
        }
    }
}

impl From<ActionError> for NotDone {
    fn from(error: ActionError) -> Self {
        Self::Failed(match error {
            ActionError::Unavailable(_) => Status::unavailable(error.to_string()),
            ActionError::Denied(_) => Status::permission_denied(error.to_string()),
            ActionError::NoResourceGroups | ActionError::Refused(_) => {
                Status::failed_precondition(error.to_string())
            }
        })
    }
}

/// The process to signal.
struct TargetBackend {
    postmaster: i32,
    backend: BackendId,
}

impl TargetBackend {
    fn of(session: &LiveSession, store: &Store) -> Result<Self, NotDone> {
        let server = store.server_of(session).ok_or_else(NotDone::no_such_session)?;
        let backend = BackendId { pid: session.login.pid, started: session.login.started };
        Ok(Self { postmaster: server.info.pid, backend })
    }
}

/// A top-level statement that is running right now.
struct TargetStatement {
    key: QueryKey,
    process: TargetBackend,
    /// The `query_start` by which the server's views know it.
    query_start: Timestamp,
}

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

/// Finds the top-level statement that `key` runs in.
async fn find_running(api: &Api, key: QueryKey) -> Result<TargetStatement, NotDone> {
    api.collector.refresh().await;
    let is_unpolled = |session: &LiveSession| {
        session
            .stack
            .first()
            .is_some_and(|top| top.quality.level == Level::Extension && top.activity_start.is_none())
    };
    if api.store.read().session(key.session).is_some_and(is_unpolled) {
        tokio::time::sleep(NEXT_POLL).await;
    }
    let store = api.store.read();
    refuse_ambiguous(&store, key.session).map_err(NotDone::Failed)?;
    let session = store.session(key.session).ok_or_else(NotDone::no_such_session)?;
    let top = match session.stack.first() {
        Some(top) if store.is_running(key) => top,
        _ => return Err(NotDone::not_running(key)),
    };
    let Some(query_start) = top.activity_start else {
        let why = "the server does not track this session's statements; set track_activities = on";
        return Err(NotDone::Missed(why.into()));
    };
    let process = TargetBackend::of(session, &store)?;
    Ok(TargetStatement { key: session.key.query(top.key.ccnt), process, query_start })
}

/// Does what `action_for` makes of a running statement's `query_start`. Returns the top-level statement's key.
async fn act_on_query(
    api: &Api,
    key: QueryKey,
    action_for: impl Fn(Timestamp) -> Action,
) -> Result<QueryKey, NotDone> {
    let mut tried = None;
    for _ in 0..MAX_ATTEMPTS {
        let TargetStatement { key, process, query_start } = find_running(api, key).await?;
        if tried.replace(query_start) == Some(query_start) {
            break;
        }
        if api.catalog.act(process.postmaster, &process.backend, &action_for(query_start)).await? {
            return Ok(key);
        }
    }
    Err(NotDone::not_running(key))
}

async fn cancel(api: &Api, key: QueryKey) -> Result<(), NotDone> {
    let signalled = act_on_query(api, key, Action::Cancel).await?;
    api.store.apply(Report::CancelSent(signalled));
    Ok(())
}

async fn move_query(api: &Api, key: QueryKey, group: &str) -> Result<(), NotDone> {
    let postmaster = {
        let store = api.store.read();
        let own = store.session(key.session).and_then(|session| store.server_of(session));
        own.or_else(|| store.servers().iter().find(|server| server.info.takes_clients()))
            .map(|server| server.info.pid)
    };
    let postmaster =
        postmaster.ok_or_else(|| NotDone::Failed(Status::unavailable("no server is running")))?;
    api.catalog.require_resource_groups(postmaster).await?;
    act_on_query(api, key, |query_start| Action::Move(query_start, group.into())).await?;
    Ok(())
}

/// Finds the backend of a session that may be ended.
fn find_terminable(store: &Store, key: Option<SessionKey>) -> Result<TargetBackend, NotDone> {
    let key = key.ok_or_else(NotDone::no_such_session)?;
    refuse_ambiguous(store, key).map_err(NotDone::Failed)?;
    let session = store.session(key).ok_or_else(NotDone::no_such_session)?;
    let login = &session.login;
    let why_not = if session.is_own() {
        "that is one of the agent's own connections".into()
    } else if session.is_orphaned {
        "its backend is gone; ListExecutors has the pids of what is left on the segments".into()
    } else if login.backend_type != Login::CLIENT && login.owner.database.is_empty() {
        format!("that is the server's {}, not a session that can be ended", login.backend_type)
    } else {
        return TargetBackend::of(session, store);
    };
    Err(NotDone::Missed(why_not))
}

async fn terminate(api: &Api, key: Option<SessionKey>) -> Result<(), NotDone> {
    let target = find_terminable(&api.store.read(), key)?;
    let was_there = api.catalog.act(target.postmaster, &target.backend, &Action::Terminate).await?;
    if was_there { Ok(()) } else { Err(NotDone::no_such_session()) }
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
        let outcome = cancel(self, key).await;
        log_outcome(&request, &format!("cancel of query {key}"), &outcome);
        reply(outcome)
    }

    async fn terminate_session(&self, request: Request<TerminateSessionRequest>) -> Reply<TerminateResponse> {
        let given = request.get_ref().session_key;
        self.collector.refresh().await;
        let outcome = terminate(self, session_key(given)?).await;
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
                let outcome = terminate(self, Some(key)).await;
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
        let is_forbidden = |character: char| character.is_control() || matches!(character, '\'' | '"' | ';');
        if group.is_empty() || group.len() > MAX_GROUP_NAME_BYTES || group.contains(is_forbidden) {
            return Err(Status::invalid_argument(
                "resource_group_name must be 1 to 63 bytes, without quotes, semicolons or control characters",
            ));
        }
        let outcome = move_query(self, key, group).await;
        log_outcome(&request, &format!("move of query {key} to {group:?}"), &outcome);
        match outcome {
            Ok(()) => Ok(Response::new(())),
            Err(NotDone::Missed(why)) => Err(Status::not_found(why)),
            Err(NotDone::Failed(status)) => Err(status),
        }
    }
}
