//! Runs an agent that has been built, and shuts it down.

use std::{convert::Infallible, fmt::Display, fs::File, path::PathBuf, pin::Pin, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use nix::sys::signal::{Signal, raise};
use tokio::{signal::unix, task::block_in_place};
use yagpcc_api::{Api, JoinListener, Listeners, enforce_rules};
use yagpcc_collector::Collector;
use yagpcc_os::heap::release_freed_memory;
use yagpcc_otlp::SpanExport;
use yagpcc_pgconn::Dsn;
use yagpcc_upstream::pull::HostServices;

use super::{
    archive::CloseArchive,
    catalog,
    cluster::{self, StoppedBy},
    console::ConsoleEndpoint,
};
use crate::signals::StopSignals;

const TRIM_INTERVAL: Duration = Duration::from_secs(20);

/// An agent that is collecting.
pub struct RunningAgent {
    /// The API, which also holds the store, the catalog, history and the cluster node.
    pub api: Arc<Api>,
    pub dsn: Option<Dsn>,
    pub close_archive: Option<CloseArchive>,
    pub span_export: Option<SpanExport>,
    /// The path of the API's socket in the state directory.
    pub socket: PathBuf,
    pub collector: Collector,
    pub state_lock: File,
}

/// The ports and sockets that are bound and wait to be served.
pub struct Endpoints {
    pub api: Listeners,
    pub console: ConsoleEndpoint,
    /// Where other agents join, on a master that accepts them.
    pub join_listener: Option<Box<JoinListener>>,
    /// Upstream's services, which the API's listeners serve too.
    pub host_services: Arc<HostServices>,
    /// Serves the ports that upstream's agent has.
    pub upstream: Pin<Box<dyn Future<Output = Result<()>>>>,
}

impl RunningAgent {
    /// Serves until the agent has been asked to stop and has delivered its figures, or a part of it fails.
    pub async fn run(
        &self,
        endpoints: Endpoints,
        stop_signals: StopSignals,
        suspend_signals: unix::Signal,
    ) -> Result<StoppedBy> {
        let api = &self.api;
        let serve_api = endpoints.api.serve(Arc::clone(api), |routes| endpoints.host_services.add_to(routes));
        tokio::select! {
            stopped_by = cluster::run_until_stopped(api, endpoints.join_listener, stop_signals) => stopped_by,
            never = enforce_rules(api) => match never {},
            never = trim_heaps() => match never {},
            served = endpoints.upstream => Err(stopped_serving("upstream's ports", served.err())),
            served = endpoints.console.serve(Arc::clone(api)) => Err(stopped_serving("the console", served.err())),
            served = serve_api => Err(stopped_serving("the API", served.err())),
            () = self.follow_servers(suspend_signals) => {
                Err(anyhow!("the collector has stopped, which is a bug; please report the lines above"))
            }
        }
    }

    /// Keeps the catalog connected, except while the agent is suspended. Ends only if the collector does.
    async fn follow_servers(&self, mut suspend_signals: unix::Signal) {
        loop {
            tokio::select! {
                () = catalog::follow(&self.api, self.dsn.clone()) => return,
                Some(()) = suspend_signals.recv() => {}
            }
            self.suspend().await;
        }
    }

    /// Stops the process until SIGCONT, as Ctrl-Z asks.
    ///
    /// Probes that nobody reads would go on costing the database, and a smart shutdown would wait for
    /// the agent's connections, so both go first.
    async fn suspend(&self) {
        let _paused = self.api.history.pause().await;
        self.api.catalog.disconnect().await;
        self.collector.handle.while_suspended(|| _ = raise(Signal::SIGSTOP)).await;
    }

    /// Writes out what is left, and gives up the state directory.
    pub async fn shut_down(self) {
        self.api.health.finish_shutdown().await;
        if let Some(close_archive) = self.close_archive {
            close_archive.await;
        }
        block_in_place(|| self.api.rules.close());
        self.api.history.close().await;
        if let Some(span_export) = self.span_export {
            span_export.close().await;
        }
        // A socket that stays is replaced at the next start.
        let _ = std::fs::remove_file(self.socket);
        drop(self.api);
        // The next agent must not start while this one's collector may still write its state.
        drop(self.collector);
        drop(self.state_lock);
    }
}

/// Returns freed memory to the system at intervals.
///
/// What is kept for long is scattered among what is not, so glibc can rarely shrink a heap from its end.
async fn trim_heaps() -> Infallible {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        release_freed_memory();
    }
}

/// The error for a listener that has ended, which none does of its own accord.
fn stopped_serving(what: &str, cause: Option<impl Display>) -> anyhow::Error {
    match cause {
        Some(cause) => anyhow!("cannot go on serving {what}: {cause:#}"),
        None => anyhow!("cannot go on serving {what}"),
    }
}
