//! The `ActionService`.

use tonic::{Request, Response, Status};
use yagpcc_catalog::{Action, ActionError, Backend};
use yagpcc_model::{Level, Login, QueryKey, Report, SessionKey, Timestamp};
use yagpcc_proto::{
    MoveQueryToResourceGroupRequest, TerminateQueryRequest, TerminateResponse, TerminateResponseStatusCode,
    TerminateResponses, TerminateSessionRequest, TerminateSessionsRequest,
    action_service_server::ActionService,
};
use yagpcc_store::{Session, Store};

use crate::{
    Api,
    access::Caller,
    errors::{NO_SUCH_SESSION, query_key, session_key},
    info::Reply,
};

/// The server's longest name.
const MAX_GROUP_NAME_BYTES: usize = 63;

/// A statement's `query_start` changes as it goes from Bind to Execute, which can happen between
/// our look and our signal.
const ATTEMPTS: usize = 3;

/// At the `extension` level a statement's `query_start` comes with the next poll, which is within this.
const NEXT_POLL: std::time::Duration = std::time::Duration::from_secs(1);

/// Why nothing was done, when it is the target's doing and not the request's.
type Missed = String;

struct Target {
    key: SessionKey,
    postmaster: i32,
    backend: Backend,
    /// Of its top-level statement, or 0.
    ccnt: i32,
}

fn target(store: &Store, session: &Session) -> Result<Target, Missed> {
    let server = store.server(session).ok_or(NO_SUCH_SESSION)?;
    let backend = Backend { pid: session.login.pid, started: session.login.started };
    Ok(Target {
        key: session.key,
        postmaster: server.info.pid,
        backend,
        ccnt: session.stack.first().map_or(0, |top| top.key.ccnt),
    })
}

fn refusal(error: &ActionError) -> Status {
    match error {
        ActionError::Unavailable(_) => Status::unavailable(error.to_string()),
        ActionError::Denied(_) => Status::permission_denied(error.to_string()),
        ActionError::NoResourceGroups | ActionError::Refused(_) => {
            Status::failed_precondition(error.to_string())
        }
    }
}

/// Writes the audit line.
fn log<T>(request: &Request<T>, what: &str, outcome: &Result<Result<(), Missed>, Status>) {
    let caller = request.extensions().get::<Caller>().map_or("unknown", |caller| &caller.0);
    let outcome = match outcome {
        Ok(Ok(())) => "done",
        Ok(Err(why)) => why,
        Err(status) => status.message(),
    };
    tracing::info!(target: "yagpcc::audit", "{what} by {caller}: {outcome}");
}

fn matches(request: &TerminateSessionsRequest, session: &Session) -> bool {
    let (owner, id) = (&session.login.owner, request.query_id);
    let mut statements = session.stack.iter().map(|it| &**it).chain(session.shown(false));
    let has_query = id == 0
        || statements.any(|it| it.sql.shape.id == id || it.server_query_id.cast_unsigned() == id)
        || session.shown_sql(false).is_some_and(|sql| sql.shape.id == id);
    has_query
        && [(&request.database, &owner.database), (&request.username, &owner.user)]
            .iter()
            .all(|(wanted, own)| wanted.is_empty() || wanted == own)
}

fn respond(outcome: Result<(), Missed>) -> TerminateResponse {
    let code = if outcome.is_ok() {
        TerminateResponseStatusCode::Success
    } else {
        TerminateResponseStatusCode::Error
    };
    TerminateResponse {
        status_code: code.into(),
        status_text: outcome.err().unwrap_or_default(),
        session_key: None,
    }
}

impl Api {
    /// The backend that is running `key` right now, and the statement's `query_start`.
    async fn running(&self, key: QueryKey) -> Result<(Target, Timestamp), Missed> {
        self.collector.refresh().await;
        let is_unpolled = |it: &Session| {
            it.stack
                .first()
                .is_some_and(|top| top.quality.level == Level::Extension && top.activity_start.is_none())
        };
        if self.store.read().session(key.session).is_some_and(is_unpolled) {
            tokio::time::sleep(NEXT_POLL).await;
        }
        let store = self.store.read();
        let session = store.session(key.session).ok_or(NO_SUCH_SESSION)?;
        let top = session.stack.first().filter(|_| store.is_running(key));
        let top = top.ok_or_else(|| format!("query {key} is not running"))?;
        let start = top
            .activity_start
            .ok_or("the server does not track this session's statements; set track_activities = on")?;
        Ok((target(&store, session)?, start))
    }

    async fn act_on_query(
        &self,
        key: QueryKey,
        action: impl Fn(Timestamp) -> Action,
    ) -> Result<Result<(), Missed>, Status> {
        let mut tried = None;
        for _ in 0..ATTEMPTS {
            let (target, start) = match self.running(key).await {
                Ok(found) if tried != Some(found.1) => found,
                Ok(_) => break,
                Err(missed) => return Ok(Err(missed)),
            };
            tried = Some(start);
            let action = action(start);
            if self
                .catalog
                .act(target.postmaster, &target.backend, &action)
                .await
                .map_err(|error| refusal(&error))?
            {
                if matches!(action, Action::Cancel(_)) {
                    self.collector.forward(Report::CancelSent(target.key.query(target.ccnt)));
                }
                return Ok(Ok(()));
            }
        }
        Ok(Err(format!("query {key} is not running")))
    }

    async fn terminate(&self, key: Option<SessionKey>) -> Result<Result<(), Missed>, Status> {
        let found = {
            let store = self.store.read();
            match key.and_then(|key| store.session(key)) {
                Some(session) if session.is_own() => Err("that is one of the agent's own connections".into()),
                Some(session) if session.is_orphaned => {
                    Err("its backend is gone; ListExecutors has the pids of what is left on the segments"
                        .into())
                }
                Some(session)
                    if session.login.backend_type != Login::CLIENT
                        && session.login.owner.database.is_empty() =>
                {
                    Err(format!(
                        "that is the server's {}, not a session that can be ended",
                        session.login.backend_type
                    ))
                }
                Some(session) => target(&store, session),
                None => Err(NO_SUCH_SESSION.into()),
            }
        };
        let Ok(target) = &found else { return Ok(found.map(drop)) };
        let signalled = self
            .catalog
            .act(target.postmaster, &target.backend, &Action::Terminate)
            .await
            .map_err(|error| refusal(&error))?;
        Ok(signalled.then_some(()).ok_or_else(|| NO_SUCH_SESSION.into()))
    }

    async fn move_query(&self, key: QueryKey, group: &str) -> Result<Result<(), Missed>, Status> {
        let server = {
            let store = self.store.read();
            store
                .session(key.session)
                .and_then(|session| store.server(session))
                .or(store.servers.iter().find(|server| server.info.takes_clients()))
                .map(|server| server.info.pid)
        };
        let server = server.ok_or_else(|| Status::unavailable("no server is running"))?;
        self.catalog.require_resource_groups(server).await.map_err(|error| refusal(&error))?;
        self.act_on_query(key, |start| Action::Move(start, group.into())).await
    }
}

#[tonic::async_trait]
impl ActionService for Api {
    async fn terminate_query(&self, request: Request<TerminateQueryRequest>) -> Reply<TerminateResponse> {
        let key = query_key(request.get_ref().query_key)?;
        let outcome = self.act_on_query(key, Action::Cancel).await;
        log(&request, &format!("cancel of query {key}"), &outcome);
        outcome.map(respond).map(Response::new)
    }

    async fn terminate_session(&self, request: Request<TerminateSessionRequest>) -> Reply<TerminateResponse> {
        let given = request.get_ref().session_key;
        self.collector.refresh().await;
        let outcome = self.terminate(session_key(given)?).await;
        log(&request, &format!("termination of session {}", given.unwrap_or_default().sess_id), &outcome);
        outcome.map(respond).map(Response::new)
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
        let among: foldhash::HashSet<_> = wanted.among.iter().map(|key| (key.sess_id, key.tm_id)).collect();
        let is_target = |it: &&Session| {
            let is_among = among.is_empty()
                || [0, it.key.epoch].iter().any(|&epoch| among.contains(&(it.key.id.into(), epoch.into())));
            is_among && !it.is_system(&self.hidden_users) && matches(wanted, it)
        };
        let mut keys: Vec<_> = self.store.read().sessions().filter(is_target).map(|it| it.key).collect();
        keys.sort_unstable();
        let mut terminate_response = Vec::new();
        for key in keys {
            let mut response = TerminateResponse::default();
            if !wanted.dry_run {
                let outcome = self.terminate(Some(key)).await;
                log(&request, &format!("termination of session {}", key.id), &outcome);
                // One that the server refuses must not hide what has become of the others.
                response = respond(outcome.unwrap_or_else(|status| Err(status.message().into())));
            }
            let session_key =
                Some(yagpcc_proto::SessionKey { sess_id: key.id.into(), tm_id: key.epoch.into() });
            terminate_response.push(TerminateResponse { session_key, ..response });
        }
        Ok(Response::new(TerminateResponses { terminate_response }))
    }

    async fn move_query_to_resource_group(
        &self,
        request: Request<MoveQueryToResourceGroupRequest>,
    ) -> Reply<()> {
        let (key, group) = (query_key(request.get_ref().query_key)?, &request.get_ref().resource_group_name);
        let is_odd = |character: char| character.is_control() || matches!(character, '\'' | '"' | ';');
        if group.is_empty() || group.len() > MAX_GROUP_NAME_BYTES || group.contains(is_odd) {
            return Err(Status::invalid_argument(
                "resource_group_name must be 1 to 63 bytes, without quotes, semicolons or control characters",
            ));
        }
        let outcome = self.move_query(key, group).await;
        log(&request, &format!("move of query {key} to {group:?}"), &outcome);
        outcome?.map(Response::new).map_err(Status::not_found)
    }
}
