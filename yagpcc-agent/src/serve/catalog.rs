//! Wiring of the catalog, which holds the agent's SQL connections.

use std::sync::Arc;

use anyhow::{Result, bail};
use yagpcc_api::Api;
use yagpcc_catalog::{ConnectError, Connector, Purpose};
use yagpcc_model::{LiveState, Report, SegmentKey};
use yagpcc_pgconn::Dsn;
use yagpcc_target::{Postmaster, Search};

/// Fails if the only servers are out of the agent's reach, or if the DSN is wrong.
pub async fn check_servers(search: Search, dsn: Option<&Dsn>) -> Result<()> {
    if let Some(why) = search.why_out_of_reach()
        && search.found.is_empty()
    {
        bail!(why);
    }
    match dsn {
        Some(dsn) => check_dsn(dsn, search.found).await,
        None => Ok(()),
    }
}

/// Fails if the DSN leads to none of the running servers. With none running, nobody can tell.
async fn check_dsn(dsn: &Dsn, running: Vec<Postmaster>) -> Result<()> {
    let mut outcome = Ok(());
    for postmaster in running {
        let takes_clients =
            postmaster.segment.is_none_or(SegmentKey::is_coordinator) && !postmaster.is_mirror();
        if !takes_clients {
            continue;
        }
        match Connector::new(postmaster, Some(dsn.clone())).by_dsn(Purpose::default()).await {
            // An untrusted process at the DSN's address must not be able to keep the agent from starting.
            Ok(_) | Err(ConnectError::Busy(_) | ConnectError::Untrusted(_)) => return Ok(()),
            Err(error) => outcome = Err(error.into()),
        }
    }
    outcome
}

/// Keeps the catalog connected to the servers that the collector finds. Ends only if the collector does.
pub async fn follow(api: &Api, dsn: Option<Dsn>) {
    let collector = api.collector.clone();
    let store = api.store.clone();
    let forward = Arc::new(move |report| match report {
        // The poll of sessions is the collector's input: it finds sessions and statements in it, and the store
        // must have those first. A failure of that poll must not overtake its last result.
        Report::Activity(_) | Report::ConnectionLost(..) => collector.forward(report),
        _ => store.apply(report),
    });
    let store = api.store.clone();
    let waits_on_segments = Arc::new(move |pid| store.read().waits_on_segments(pid));
    let store = api.store.clone();
    let claim_backend = Arc::new(move |pid, started| store.claim_backend(pid, started));
    let pacer = Arc::clone(&api.collector.poll_pacer);
    let pace = Arc::new(move |cpu| {
        pacer.charge(cpu);
        pacer.delay()
    });
    api.catalog
        .follow(dsn, api.collector.servers.clone(), forward, waits_on_segments, claim_backend, pace)
        .await;
}
