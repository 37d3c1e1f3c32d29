//! Attaches the probes for a moment and gives each of them a reason to fire.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use parking_lot::RwLock;

use crate::{
    catalog::{Connector, Dsn},
    collect::{Collector, Settings, ebpf::Kernel},
    model::{CollectorStatus, ServerInfo},
    store::Store,
    target::Postmaster,
};

const MARKER: &str = "/* yagpcc doctor */";

/// They read no table and change nothing. The last one leaves an error in the server's log.
const STATEMENTS: [&str; 4] = [
    "do $$ begin execute 'show work_mem'; perform 1 / (count(*) - 1); exception when division_by_zero then end $$",
    "set work_mem = '64kB'; select count(*) from generate_series(1, 20000)",
    "select set_config(name, 'on', false) from pg_settings where name in ('force_parallel_mode', 'debug_parallel_query'); select 1",
    "select 'this error tests a probe'::int",
];

pub struct Outcome {
    pub kernel: Option<Kernel>,
    pub status: CollectorStatus,
    pub servers: Vec<Tested>,
}

pub struct Tested {
    pub info: ServerInfo,
    /// Whether its role sees everyone, or why there is no connection.
    pub connection: Result<bool, String>,
    /// Whether the probes reported our statements, with their text.
    pub seen: bool,
}

async fn exercise(postmaster: Postmaster, dsn: Option<Dsn>, probed: bool) -> Result<bool, String> {
    let connection =
        Connector::new(postmaster, dsn).connect(None).await.map_err(|error| error.to_string())?;
    for statement in STATEMENTS.iter().filter(|_| probed) {
        // One that fails shows as a probe that did not fire.
        let _ = connection.client.batch_execute(&format!("{MARKER} {statement}")).await;
    }
    Ok(connection.sees_everyone)
}

pub async fn run(settings: Settings, dsn: Option<&Dsn>) -> Result<Outcome> {
    let store = Arc::new(RwLock::new(Store::new(Duration::ZERO)));
    let collector = Collector::start(settings, super::serve::into_store(&store))?;
    let running = collector.handle.servers.borrow().clone();
    let mut connections = Vec::new();
    for info in &running {
        connections.push(match Postmaster::at(info.pid, &[]) {
            Ok(Some(postmaster)) => exercise(postmaster, dsn.cloned(), info.probed).await,
            _ => Err("the server has stopped".into()),
        });
    }
    // Something has to be executed, and our backends have to exit.
    std::process::Command::new("/proc/self/exe").arg("--version").output()?;
    tokio::time::sleep(Duration::from_millis(100)).await;
    collector.handle.refresh().await;

    let store = store.read();
    let tested = |(info, connection): (ServerInfo, _)| Tested {
        seen: store
            .precise()
            .any(|seen| Some(seen.key.session.epoch) == info.epoch && seen.sql.text.starts_with(MARKER)),
        info,
        connection,
    };
    Ok(Outcome {
        kernel: collector.kernel,
        status: store.collector.clone(),
        servers: running.into_iter().zip(connections).map(tested).collect(),
    })
}
