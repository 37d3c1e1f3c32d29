//! The log's record of who has changed what.

use tonic::{Request, Response, Status};

use crate::{auth::Caller, requests::Reply};

pub fn log_action<Q>(request: &Request<Q>, what: &str, outcome: &str) {
    tracing::info!(target: "yagpcc::audit", "{what} by {}: {outcome}", Caller::of(request));
}

/// Logs the outcome of a request, and makes the reply of it. `what` may quote the request, and so is cut.
pub fn audited<Q, A>(request: &Request<Q>, what: &str, outcome: Result<A, Status>) -> Reply<A> {
    log_action(request, &format!("{what:.512}"), outcome.as_ref().map_or_else(Status::message, |_| "done"));
    outcome.map(Response::new)
}
