//! Cancels and moves statements, and ends sessions, for people and for rules alike.
//!
//! Each action finds its target in the store, and has the server check that target as it signals it.

use std::time::Duration;

use tonic::Status;
use yagpcc_catalog::{Action, ActionError, BackendId};
use yagpcc_model::{ExpectedActivity, Level, Login, QueryKey, Report, SessionKey, Timestamp};
use yagpcc_store::{LiveSession, Store};

use crate::{
    api::Api,
    requests::{NO_SUCH_SESSION, refuse_ambiguous},
};

/// A statement's `query_start` changes as it goes from Bind to Execute, which can happen between
/// our look and our signal.
const MAX_ATTEMPTS: usize = 3;

/// At the `extension` level a statement's `query_start` comes with the next poll, which is within this.
const NEXT_POLL: Duration = Duration::from_secs(1);

/// Why an action has not been done.
pub enum NotDone {
    /// The statement or the session has ended. The RPC succeeds, and its reply says so.
    Missed(String),
    /// The statement or the session cannot be acted on. The RPC succeeds, and its reply says why.
    Unfit(String),
    Failed(Status),
}

impl NotDone {
    fn no_such_session() -> Self {
        Self::Missed(NO_SUCH_SESSION.into())
    }

    pub fn not_running(key: QueryKey) -> Self {
        Self::Missed(format!("query {key} is not running"))
    }

    pub fn message(&self) -> &str {
        match self {
            Self::Missed(why) | Self::Unfit(why) => why,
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

/// For a rule's action, what its target must still be doing. A person's action has none.
pub type Expected = Option<ExpectedActivity>;

/// The process to signal.
struct TargetBackend {
    postmaster: i32,
    backend: BackendId,
}

impl TargetBackend {
    fn of(session: &LiveSession, store: &Store, expected: Expected) -> Result<Self, NotDone> {
        let server = store.server_of(session).ok_or_else(NotDone::no_such_session)?;
        let backend = BackendId { pid: session.login.pid, started: session.login.started, expected };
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

/// Finds the top-level statement that `key` runs in.
async fn find_running(api: &Api, key: QueryKey, expected: Expected) -> Result<TargetStatement, NotDone> {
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
        return Err(NotDone::Unfit(why.into()));
    };
    let process = TargetBackend::of(session, &store, expected)?;
    Ok(TargetStatement { key: session.key.query(top.key.ccnt), process, query_start })
}

/// Does what `action_for` makes of a running statement's `query_start`. Returns the top-level statement's key.
async fn act_on_query(
    api: &Api,
    key: QueryKey,
    expected: Expected,
    action_for: impl Fn(Timestamp) -> Action,
) -> Result<QueryKey, NotDone> {
    let mut tried = None;
    for _ in 0..MAX_ATTEMPTS {
        let TargetStatement { key, process, query_start } = find_running(api, key, expected).await?;
        if tried.replace(query_start) == Some(query_start) {
            break;
        }
        if api.catalog.act(process.postmaster, &process.backend, &action_for(query_start)).await? {
            return Ok(key);
        }
    }
    Err(NotDone::not_running(key))
}

pub async fn cancel(api: &Api, key: QueryKey, expected: Expected) -> Result<(), NotDone> {
    let signalled = act_on_query(api, key, expected, Action::Cancel).await?;
    api.store.apply(Report::CancelSent(signalled));
    Ok(())
}

pub async fn move_query(api: &Api, key: QueryKey, group: &str, expected: Expected) -> Result<(), NotDone> {
    let postmaster = {
        let store = api.store.read();
        let own = store.session(key.session).and_then(|session| store.server_of(session));
        own.or_else(|| store.servers().iter().find(|server| server.info.takes_clients()))
            .map(|server| server.info.pid)
    };
    let postmaster =
        postmaster.ok_or_else(|| NotDone::Failed(Status::unavailable("no server is running")))?;
    api.catalog.require_resource_groups(postmaster).await?;
    act_on_query(api, key, expected, |query_start| Action::Move(query_start, group.into())).await?;
    Ok(())
}

/// Finds the backend of a session that may be ended.
fn find_terminable(
    store: &Store,
    key: Option<SessionKey>,
    expected: Expected,
) -> Result<TargetBackend, NotDone> {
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
        return TargetBackend::of(session, store, expected);
    };
    Err(NotDone::Unfit(why_not))
}

pub async fn terminate(api: &Api, key: Option<SessionKey>, expected: Expected) -> Result<(), NotDone> {
    let target = find_terminable(&api.store.read(), key, expected)?;
    let was_there = api.catalog.act(target.postmaster, &target.backend, &Action::Terminate).await?;
    if was_there { Ok(()) } else { Err(NotDone::no_such_session()) }
}
