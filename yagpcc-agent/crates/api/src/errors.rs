//! Keys from requests, and the errors that every service gives for them.

use tonic::Status;
use yagpcc_model::{QueryKey, SessionKey};

pub fn query_key(key: Option<yagpcc_proto::QueryKey>) -> Result<QueryKey, Status> {
    let key =
        key.ok_or_else(|| Status::invalid_argument("query_key is missing; take one from GetGPQueries"))?;
    Ok(SessionKey { id: key.ssid, epoch: key.tmid }.query(key.ccnt))
}

/// `None` if it is too large to name any session.
pub fn session_key(key: Option<yagpcc_proto::SessionKey>) -> Result<Option<SessionKey>, Status> {
    let key =
        key.ok_or_else(|| Status::invalid_argument("session_key is missing; take one from GetGPSessions"))?;
    Ok(key.sess_id.try_into().ok().zip(key.tm_id.try_into().ok()).map(|(id, epoch)| SessionKey { id, epoch }))
}

pub const NO_SUCH_SESSION: &str = "no such session: it has ended, or belongs to an earlier run of the server";

/// A value of one of the API's enums.
pub fn known<T: TryFrom<i32>>(value: i32, what: &str) -> Result<T, Status> {
    T::try_from(value).map_err(|_| Status::invalid_argument(format!("{value} is not a {what}")))
}

pub fn no_such_query(key: QueryKey) -> Status {
    Status::not_found(format!(
        "no query {key}: it is too old, or the key is wrong; GetGPSessions lists present ones"
    ))
}
