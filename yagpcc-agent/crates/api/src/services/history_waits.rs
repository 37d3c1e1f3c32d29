//! The calls of the `History` service about waits and about transactions.

use tonic::Status;
use yagpcc_history::{Filter, RootBlocker, TransactionOrder, WaitSessions};
use yagpcc_model::{Cost, Metric, SessionKey};
use yagpcc_proto::ext::v1 as ext;
use yagpcc_wire::{blocker, fit_in_reply, recorded_wait, time, transaction, wait_precision};

use super::{
    history::scan,
    history_requests::{filter, invalid, limit},
};
use crate::{api::Api, requests::session_key};

/// Reads the key of a session that a request need not name.
fn optional_session(key: Option<yagpcc_proto::SessionKey>) -> Result<Option<SessionKey>, Status> {
    if key.is_none() {
        return Ok(None);
    }
    session_key(key)?.map_or_else(|| invalid("no session has such an id"), |key| Ok(Some(key)))
}

fn listing_filter(given: Option<ext::HistoryFilter>) -> Result<Filter, Status> {
    let filter = filter(given)?;
    if !filter.suits_listings() {
        return invalid(
            "waits and transactions are filtered only by time, user, database, application, query id and text",
        );
    }
    Ok(filter)
}

fn root_blocker(root: RootBlocker) -> ext::RootBlocker {
    ext::RootBlocker {
        blocker: Some(blocker(&root.blocker)),
        tm_id: root.epoch.into(),
        seconds: root.nanos as f64 / 1e9,
        precision: wait_precision(root.precision).into(),
        waits: root.waits,
        sessions: root.sessions,
        first_time: Some(time(root.during.start)),
        last_time: Some(time(root.during.end)),
        lock_type: root.lock_type,
        relation: root.relation,
    }
}

pub async fn blockers(
    api: &Api,
    request: ext::ListBlockersRequest,
) -> Result<ext::ListBlockersResponse, Status> {
    let filter = listing_filter(request.filter)?;
    let sessions = WaitSessions {
        waiter: optional_session(request.waiter)?,
        blocker: optional_session(request.blocker)?,
    };
    let limit = limit(request.limit)?;
    let period = filter.period.clone();
    let (roots, coverage) =
        scan(api, period, move |reader| reader.root_blockers(&filter, sessions, limit)).await?;
    Ok(ext::ListBlockersResponse {
        blockers: fit_in_reply(roots.into_iter().map(root_blocker)).messages,
        coverage,
    })
}

pub async fn waits(api: &Api, request: ext::ListWaitsRequest) -> Result<ext::ListWaitsResponse, Status> {
    let filter = listing_filter(request.filter)?;
    let sessions = WaitSessions {
        waiter: optional_session(request.waiter)?,
        blocker: optional_session(request.blocker)?,
    };
    let by_length = match &*request.order_by.trim().to_lowercase() {
        "" => false,
        "time" => true,
        _ => return invalid("waits are sorted by time, or else the newest come first"),
    };
    let limit = limit(request.limit)?;
    let period = filter.period.clone();
    // The extra row tells whether there are more.
    let (waits, coverage) =
        scan(api, period, move |reader| reader.waits(&filter, sessions, by_length, limit + 1)).await?;
    let listed = fit_in_reply(waits.iter().take(limit).map(recorded_wait)).messages;
    Ok(ext::ListWaitsResponse { has_more: listed.len() < waits.len(), waits: listed, coverage })
}

fn transaction_order(name: &str) -> Result<TransactionOrder, Status> {
    match (&*name.trim().to_lowercase(), Metric::named(name)) {
        ("", _) => Ok(TransactionOrder::Start),
        ("length", _) => Ok(TransactionOrder::Length),
        ("idle", _) => Ok(TransactionOrder::Idle),
        (_, Some(metric)) if Cost::ALL.contains(metric) => Ok(TransactionOrder::Cost(metric)),
        _ => invalid("transactions are sorted by length, idle, time, cpu, read, written, spill or rows"),
    }
}

pub async fn transactions(
    api: &Api,
    request: ext::ListTransactionsRequest,
) -> Result<ext::ListTransactionsResponse, Status> {
    let filter = listing_filter(request.filter)?;
    let session = optional_session(request.session)?;
    let order = transaction_order(&request.order_by)?;
    let limit = limit(request.limit)?;
    let period = filter.period.clone();
    let (found, coverage) =
        scan(api, period, move |reader| reader.transactions(&filter, session, order, limit + 1)).await?;
    let listed = fit_in_reply(found.iter().take(limit).map(transaction)).messages;
    Ok(ext::ListTransactionsResponse { has_more: listed.len() < found.len(), transactions: listed, coverage })
}
