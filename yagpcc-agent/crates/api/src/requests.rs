//! Reads the keys and enums in requests, and words the errors that several services give.

use tonic::{Response, Status};
use yagpcc_history::HistoryError;
use yagpcc_model::{QueryKey, SessionKey};
use yagpcc_store::Store;

pub type Reply<T> = Result<Response<T>, Status>;

/// The largest request that a service takes. It leaves room for the longest page token.
pub const MAX_REQUEST_BYTES: usize = 1 << 20;

pub const NO_SUCH_SESSION: &str = "no such session: it has ended, or belongs to an earlier run of the server";

pub fn query_key(key: Option<yagpcc_proto::QueryKey>) -> Result<QueryKey, Status> {
    let key =
        key.ok_or_else(|| Status::invalid_argument("query_key is missing; take one from GetGPQueries"))?;
    Ok(SessionKey { id: key.ssid, epoch: key.tmid }.query(key.ccnt))
}

/// Reads a session's key. `None` if its numbers are too large to name any session.
pub fn session_key(key: Option<yagpcc_proto::SessionKey>) -> Result<Option<SessionKey>, Status> {
    let key =
        key.ok_or_else(|| Status::invalid_argument("session_key is missing; take one from GetGPSessions"))?;
    match (key.sess_id.try_into(), key.tm_id.try_into()) {
        (Ok(id), Ok(epoch)) => Ok(Some(SessionKey { id, epoch })),
        _ => Ok(None),
    }
}

/// Refuses a key with no `tmid` if several servers have a session with its id.
pub fn refuse_ambiguous(store: &Store, key: SessionKey) -> Result<(), Status> {
    let sessions = store.sessions_named(key);
    if sessions.len() < 2 {
        return Ok(());
    }
    let names: Vec<_> = sessions.iter().map(|session| format!("{}-{}", session.epoch, session.id)).collect();
    Err(Status::invalid_argument(format!(
        "several servers have a session {}, so the key needs its TMID: {}",
        key.id,
        names.join(" or ")
    )))
}

/// Reads a value of one of the API's enums.
pub fn enum_value<T: TryFrom<i32>>(value: i32, enum_name: &str) -> Result<T, Status> {
    T::try_from(value).map_err(|_| Status::invalid_argument(format!("{value} is not a {enum_name}")))
}

pub fn no_such_query(key: QueryKey) -> Status {
    Status::not_found(format!(
        "no query {key}: it is too old, or the key is wrong; `yagpcc queries` and GetGPQueries list present ones"
    ))
}

pub fn history_refusal(error: &HistoryError) -> Status {
    match error {
        HistoryError::Refused(_) => Status::failed_precondition(error.to_string()),
        HistoryError::TooSlow => Status::deadline_exceeded(error.to_string()),
        _ => Status::unavailable(error.to_string()),
    }
}
