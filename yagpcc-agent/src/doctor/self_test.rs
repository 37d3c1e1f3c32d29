//! Attaches the probes for a moment, and gives each of them a reason to fire.

use std::time::Duration;

use anyhow::Result;
use yagpcc_catalog::{Connector, LoggedPolls, Purpose};
use yagpcc_collector::{Bounds, Collector, CollectorSettings, ebpf::Kernel};
use yagpcc_model::{CollectorStatus, Metric, ServerInfo};
use yagpcc_pgconn::{Dsn, describe};
use yagpcc_store::{SharedStore, Store};
use yagpcc_target::Postmaster;

/// The comment that each test statement begins with, by which it is found in the store.
const MARKER: &str = "/* yagpcc doctor */";

/// How long a test statement may take. A frozen segment ignores the server's own statement timeout.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(6);

/// How long the backends of the closed connections are given to exit.
const BACKEND_EXIT_DELAY: Duration = Duration::from_millis(100);

/// The test statements for every server: nested statements, a spill, a parallel worker and an error.
///
/// They read no table and change nothing. The last one leaves an error in the server's log.
const STATEMENTS: [&str; 4] = [
    "do $$ begin execute 'show work_mem'; perform 1 / (count(*) - 1); exception when division_by_zero then end $$",
    "set work_mem = '64kB'; select count(*) from generate_series(1, 20000)",
    "select set_config(name, 'on', false) from pg_settings where name in ('force_parallel_mode', 'debug_parallel_query'); select 1",
    "select 'this error tests a probe'::int",
];

/// A statement that moves a row from every Greenplum segment.
const GREENPLUM_DISPATCH: &str = "select count(*) from gp_dist_random('gp_id')";
/// A statement that spills on Greenplum, which has a setting of its own for that.
const GREENPLUM_SPILL: &str = "set statement_mem = '1MB'; select count(*) from generate_series(1, 100000)";

/// The result of testing every server at one collector level.
pub struct SelfTest {
    /// The kernel's features, if eBPF was used.
    pub kernel: Option<Kernel>,
    pub status: CollectorStatus,
    pub servers: Vec<TestedServer>,
}

pub struct TestedServer {
    pub info: ServerInfo,
    pub connection: ConnectionTest,
    /// Whether the probes reported a test statement with its text, or on a segment its part in one.
    pub was_captured: bool,
}

/// What came of connecting to a server.
pub enum ConnectionTest {
    Connected(SessionFacts),
    /// The connection failed, for this reason.
    Failed(String),
    /// None was tried, because a segment is tested through its coordinator.
    ThroughCoordinator,
}

/// What the test learned in its session on a server.
pub struct SessionFacts {
    /// Whether the agent's role can see other users' sessions.
    pub sees_everyone: bool,
    pub is_superuser: bool,
    /// Whether a Greenplum coordinator runs statements by itself, as after `gpstart -m`.
    is_in_utility_mode: bool,
    /// What the agent's polls add to the server's log, if they add anything.
    pub logged_polls: Option<LoggedPolls>,
    /// Why a Greenplum coordinator cannot run a statement on its segments, which leaves the probes untested.
    pub dispatch_error: Option<String>,
}

impl TestedServer {
    /// Whether the test statements were run on this server.
    pub const fn ran_statements(&self) -> bool {
        self.info.probed
            && matches!(self.connection, ConnectionTest::Connected(SessionFacts { dispatch_error: None, .. }))
    }

    fn has_dispatched(&self) -> bool {
        let ConnectionTest::Connected(session) = &self.connection else { return false };
        self.info.is_coordinator() && self.ran_statements() && !session.is_in_utility_mode
    }
}

impl SelfTest {
    pub async fn run(bounds: &Bounds, settings: CollectorSettings, dsn: Option<&Dsn>) -> Result<Self> {
        // With no threshold, every statement is kept with its text.
        let store = SharedStore::new(Duration::ZERO);
        let collector = Collector::start(bounds.clone(), settings, None, store.sink())?;
        let running = collector.handle.servers.borrow().clone();
        let mut servers = Vec::new();
        for info in running {
            let connection = test_connection(&info, dsn).await;
            servers.push(TestedServer { info, connection, was_captured: false });
        }
        // One probe fires when any program is executed, and another when a backend exits.
        std::process::Command::new("/proc/self/exe").arg("--version").output()?;
        tokio::time::sleep(BACKEND_EXIT_DELAY).await;
        collector.handle.refresh().await;

        let store = store.read();
        for server in &mut servers {
            server.was_captured = has_test_statement(&store, &server.info);
        }
        Ok(Self { kernel: collector.kernel, status: store.servers().collector().clone(), servers })
    }

    /// Whether a Greenplum coordinator has sent the test statements to its segments.
    pub fn has_dispatched(&self) -> bool {
        self.servers.iter().any(TestedServer::has_dispatched)
    }
}

async fn test_connection(info: &ServerInfo, dsn: Option<&Dsn>) -> ConnectionTest {
    if !info.takes_clients() {
        return ConnectionTest::ThroughCoordinator;
    }
    let Ok(Some(postmaster)) = Postmaster::at(info.pid, &[]) else {
        return ConnectionTest::Failed("the server has stopped".into());
    };
    match run_session(Connector::new(postmaster, dsn.cloned()), info).await {
        Ok(session) => ConnectionTest::Connected(session),
        Err(why) => ConnectionTest::Failed(why),
    }
}

/// Connects as the agent would, and runs the test statements if the server has probes.
async fn run_session(connector: Connector, info: &ServerInfo) -> Result<SessionFacts, String> {
    let postmaster = &connector.postmaster;
    let connection = connector.connect(Purpose::default()).await.map_err(|error| error.to_string())?;
    let logged_polls =
        LoggedPolls::on(&connection, postmaster, info.probed).await.map_err(|error| describe(&error))?;
    let execute = async |statement: &str| {
        let marked = format!("{MARKER} {statement}");
        match tokio::time::timeout(STATEMENT_TIMEOUT, connection.client.batch_execute(&marked)).await {
            Ok(outcome) => outcome.map_err(|error| describe(&error)),
            Err(_) => Err("a segment does not answer".into()),
        }
    };
    let dispatch_error = if info.probed { run_statements(postmaster, execute).await.err() } else { None };
    Ok(SessionFacts {
        sees_everyone: connection.sees_everyone,
        is_superuser: connection.is_superuser,
        is_in_utility_mode: postmaster.is_in_utility_mode,
        logged_polls,
        dispatch_error,
    })
}

/// Runs the test statements, and fails only if a Greenplum coordinator cannot dispatch.
///
/// Any other statement that fails shows as a probe that did not fire.
async fn run_statements(
    postmaster: &Postmaster,
    execute: impl AsyncFn(&str) -> Result<(), String>,
) -> Result<(), String> {
    if postmaster.product.is_greenplum() {
        execute(GREENPLUM_DISPATCH).await?;
        let _ = execute(GREENPLUM_SPILL).await;
    }
    for statement in STATEMENTS {
        let _ = execute(statement).await;
    }
    Ok(())
}

/// Whether the store has a test statement that this server ran, or on a segment had a part in.
fn has_test_statement(store: &Store, server: &ServerInfo) -> bool {
    let mut statements = store.precise().filter(|statement| statement.sql.text.starts_with(MARKER));
    if server.takes_clients() {
        return statements.any(|statement| Some(statement.key.session.epoch) == server.epoch);
    }
    statements.any(|statement| {
        statement.segment_work().is_some_and(|work| {
            work.iter_up_to(Metric::Cpu).any(|(executor, _)| Some(executor.segment) == server.segment)
        })
    })
}
