//! Attaches the probes for a moment and gives each of them a reason to fire.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use parking_lot::RwLock;
use yagpcc_catalog::{Connector, LoggedPolls, Purpose};
use yagpcc_collector::{Bounds, Collector, CollectorSettings, ebpf::Kernel};
use yagpcc_model::{CollectorStatus, Metric, ServerInfo};
use yagpcc_pgconn::{Dsn, describe};
use yagpcc_store::Store;
use yagpcc_target::Postmaster;

const MARKER: &str = "/* yagpcc doctor */";

/// A frozen segment is deaf to the statement timeout.
const PATIENCE: Duration = Duration::from_secs(6);

/// They read no table and change nothing. The last one leaves an error in the server's log.
const STATEMENTS: [&str; 4] = [
    "do $$ begin execute 'show work_mem'; perform 1 / (count(*) - 1); exception when division_by_zero then end $$",
    "set work_mem = '64kB'; select count(*) from generate_series(1, 20000)",
    "select set_config(name, 'on', false) from pg_settings where name in ('force_parallel_mode', 'debug_parallel_query'); select 1",
    "select 'this error tests a probe'::int",
];

/// The first moves a row from every segment. The second spills, which Greenplum's own setting decides.
const ON_GREENPLUM: [&str; 2] = [
    "select count(*) from gp_dist_random('gp_id')",
    "set statement_mem = '1MB'; select count(*) from generate_series(1, 100000)",
];

pub struct Outcome {
    pub kernel: Option<Kernel>,
    pub status: CollectorStatus,
    pub servers: Vec<Tested>,
}

pub struct Tested {
    pub info: ServerInfo,
    /// `None` for a segment, which is tested through its coordinator.
    pub connection: Option<Result<Rights, String>>,
    /// Whether the probes reported our statements, with their text; for a segment, its part in one.
    pub seen: bool,
}

impl Tested {
    pub const fn is_exercised(&self) -> bool {
        self.info.probed && matches!(self.connection, Some(Ok(Rights { dispatch_error: None, .. })))
    }

    /// Whether it has sent our statements to its segments.
    pub fn has_dispatched(&self) -> bool {
        let is_in_utility_mode = matches!(self.connection, Some(Ok(Rights { is_in_utility_mode: true, .. })));
        self.info.is_coordinator() && self.is_exercised() && !is_in_utility_mode
    }
}

pub struct Rights {
    pub sees_everyone: bool,
    pub is_superuser: bool,
    /// A Greenplum coordinator runs statements by itself, as after `gpstart -m`.
    pub is_in_utility_mode: bool,
    /// `None` if the server's log gets no line for a poll.
    pub logged_polls: Option<LoggedPolls>,
    /// Why a Greenplum coordinator cannot run a statement on its segments, which leaves the probes untested.
    pub dispatch_error: Option<String>,
}

async fn exercise(postmaster: Postmaster, dsn: Option<Dsn>, probed: bool) -> Result<Rights, String> {
    let distributed = postmaster.segment.map(|_| ON_GREENPLUM);
    let connector = Connector::new(postmaster, dsn);
    let connection = connector.connect(Purpose::default()).await.map_err(|error| error.to_string())?;
    let logged_polls = LoggedPolls::on(&connection, &connector.postmaster, probed)
        .await
        .map_err(|error| describe(&error))?;
    let mut dispatch_error = None;
    for statement in distributed.into_iter().flatten().chain(STATEMENTS).filter(|_| probed) {
        let marked = format!("{MARKER} {statement}");
        let error = match tokio::time::timeout(PATIENCE, connection.client.batch_execute(&marked)).await {
            Ok(outcome) => outcome.err().map(|error| describe(&error)),
            Err(_) => Some("a segment does not answer".into()),
        };
        // Any other that fails shows as a probe that did not fire.
        if statement == ON_GREENPLUM[0] && error.is_some() {
            dispatch_error = error;
            break;
        }
    }
    Ok(Rights {
        sees_everyone: connection.sees_everyone,
        is_superuser: connection.is_superuser,
        is_in_utility_mode: connector.postmaster.is_in_utility_mode,
        logged_polls,
        dispatch_error,
    })
}

pub async fn run(bounds: &Bounds, settings: CollectorSettings, dsn: Option<&Dsn>) -> Result<Outcome> {
    let store = Arc::new(RwLock::new(Store::new(Duration::ZERO)));
    let collector = Collector::start_within(bounds.clone(), settings, super::serve::into_store(&store))?;
    let running = collector.handle.servers.borrow().clone();
    let mut connections = Vec::new();
    for info in &running {
        connections.push(match Postmaster::at(info.pid, &[]) {
            _ if !info.takes_clients() => None,
            Ok(Some(postmaster)) => Some(exercise(postmaster, dsn.cloned(), info.probed).await),
            _ => Some(Err("the server has stopped".into())),
        });
    }
    // Something has to be executed, and our backends have to exit.
    std::process::Command::new("/proc/self/exe").arg("--version").output()?;
    tokio::time::sleep(Duration::from_millis(100)).await;
    collector.handle.refresh().await;

    let store = store.read();
    let tested = |(info, connection): (ServerInfo, _)| Tested {
        seen: store.precise().filter(|seen| seen.sql.text.starts_with(MARKER)).any(|seen| {
            if info.takes_clients() {
                Some(seen.key.session.epoch) == info.epoch
            } else {
                seen.segment_work().is_some_and(|shares| {
                    shares.iter_up_to(Metric::Cpu).any(|(executor, _)| Some(executor.segment) == info.segment)
                })
            }
        }),
        info,
        connection,
    };
    Ok(Outcome {
        kernel: collector.kernel,
        status: store.collector.clone(),
        servers: running.into_iter().zip(connections).map(tested).collect(),
    })
}
