//! Asks a new connection which backend serves it.

use std::time::SystemTime;

use tokio_postgres::Client;
use yagpcc_model::{Login, Timestamp};

/// Returns the backend's pid and start. The start is `None` if the role may not see it.
///
/// Call this before any other statement, and tell the store that the backend is the agent's own. Until
/// then the store takes the session for a user's, and records every statement in it except this one.
pub async fn identify_backend(client: &Client) -> Result<(i32, Option<Timestamp>), tokio_postgres::Error> {
    let row = client.query_typed_one(Login::IDENTIFYING_STATEMENT, &[]).await?;
    let started: Option<SystemTime> = row.try_get(1)?;
    Ok((row.try_get(0)?, started.map(Timestamp::from)))
}
