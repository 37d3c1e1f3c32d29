//! The agent's store and API, in this process, filled with sessions that do not exist.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use yagpcc_api::{
    AccessControl, Api, ConsoleUrl, Health, Listeners, PageKey, ShapeCounters, StatementCounters,
};
use yagpcc_cluster::{ClusterNode, Master, MemberIdentity, Overrides, Tuner, Tuning};
use yagpcc_collector::{Bounds, Collector, CollectorSettings, RequestedLevel};
use yagpcc_history as history;
use yagpcc_model::{
    Activity, ActivitySnapshot, AgentIdentity, ExtensionCounts, Login, Metric, MetricSet, Metrics, Owner,
    Quality, Report, SessionKey, SessionUsage, Statement, StatementStatus, Timestamp,
    sql::{Analyzer, TextEnding},
};
use yagpcc_net::TlsFiles;
use yagpcc_rules::{RuleSettings, Rules, RulesSurroundings};
use yagpcc_store::SharedStore;
use yagpcc_target::Layouts;

pub struct Server {
    pub address: String,
    _running: (Runtime, Collector, TempDir),
}

/// A store with that many idle sessions, each of which has run one statement.
fn store(sessions: i32) -> SharedStore {
    let store = SharedStore::new(Duration::ZERO);
    let mut analyzer = Analyzer::default();
    let now = Timestamp::now();
    let quality =
        Quality { missing: MetricSet::PLAN_NODE, sampled: MetricSet::CPU_SPLIT, ..Quality::default() };
    let mut rows = Vec::new();
    for id in 1..=sessions {
        let session = SessionKey { id, epoch: 1 };
        let owner =
            Arc::new(Owner { user: "postgres".into(), database: "postgres".into(), ..Owner::default() });
        let login = Login {
            pid: id,
            owner: Arc::clone(&owner),
            started: Some(now),
            backend_type: Login::CLIENT.into(),
            ..Login::default()
        };
        let mut metrics = Metrics::default();
        for metric in MetricSet::COUNTERS.iter() {
            metrics[metric] = 1000;
        }
        metrics[Metric::Cpu] = u64::from(id.cast_unsigned().wrapping_mul(2_654_435_761));
        let statement = Statement {
            key: session.query(1),
            parent: None,
            depth: 0,
            owner,
            sql: analyzer
                .analyze(&format!("select count(*) from generate_series(1, {id})"), TextEnding::Whole),
            server_query_id: 0,
            calls: 1,
            status: StatementStatus::Done,
            failure: None,
            submitted: now,
            started: Some(now),
            observed: now,
            activity_start: None,
            quality,
            metrics: metrics.clone(),
            distribution: None,
            plan: None,
        };
        rows.push(Arc::new(Activity {
            session: id,
            login: login.clone(),
            state: "idle".into(),
            ..Activity::default()
        }));
        store.apply(Report::SessionOpened(session, Box::new(login)));
        store.apply(Report::Statement(Arc::new(statement)));
        store.apply(Report::Usage(Box::new(SessionUsage {
            session,
            observed: now,
            metrics,
            quality,
            lost_records: 0,
            in_transaction: false,
        })));
    }
    store.apply(Report::Activity(Arc::new(ActivitySnapshot {
        roles: Arc::default(),
        postmaster: 0,
        epoch: 1,
        taken: now,
        text_limit: 0,
        rows,
    })));
    store
}

impl Server {
    pub fn start(sessions: i32) -> Result<Self> {
        let runtime = Runtime::new()?;
        let directory = tempfile::tempdir()?;
        // The API wants a collector. This one watches a directory with no server in it.
        let settings = CollectorSettings::new(
            RequestedLevel::Procfs,
            vec![directory.path().into()],
            Layouts::load(&[])?,
        );
        let collector =
            Collector::start(Bounds::default(), settings, None, Box::new(|reports, _| reports.clear()))?;
        let store = store(sessions);
        let tuner = Tuner {
            own: Tuning { requested_level: RequestedLevel::Procfs, budget: 0.0, min_precise: Duration::ZERO },
            group: String::new(),
            state_directory: directory.path().into(),
            store: store.clone(),
            collector: collector.handle.clone(),
            in_force: Overrides::default().into(),
        };
        let history_settings = history::HistorySettings {
            location: history::Location::Off,
            retention: Duration::MAX,
            max_bytes: 0,
            min_free_bytes: None,
            snapshot_every: Duration::ZERO,
            hostname: String::new(),
        };
        let surroundings = RulesSurroundings {
            identity: AgentIdentity::default(),
            console_url: None,
            redacts_constants: false,
            keep_hit: Box::new(|_| {}),
        };
        let api = Api {
            rules: Arc::new(Rules::open(RuleSettings::default(), directory.path(), surroundings)),
            extension_counts: Box::new(ExtensionCounts::default),
            health: runtime.block_on(async { Health::start(store.clone()) }),
            history: Arc::new(
                runtime
                    .block_on(async { history::History::start(history_settings, Arc::new(store.clone())) })?,
            ),
            node: ClusterNode::Master(Master::start(
                MemberIdentity { host: "made-up".into(), group: String::new() },
                tuner,
            )?),
            access: AccessControl::new(None, ConsoleUrl::TurnedOff, store.clone()),
            store,
            collector: collector.handle.clone(),
            catalog: Arc::default(),
            plans_after: None,
            counters: StatementCounters::default(),
            shapes: ShapeCounters::default(),
            identity: AgentIdentity::default(),
            hidden_users: Vec::new(),
            page_key: PageKey::generate()?,
            span_counts: None,
        };
        let listeners = runtime.block_on(async {
            Listeners::bind(Some(([127, 0, 0, 1], 0).into()), &TlsFiles::default(), true, directory.path())
        })?;
        let address = listeners.address.context("it listens on TCP")?.to_string();
        runtime.spawn(listeners.serve(Arc::new(api), |_| {}));
        Ok(Self { address, _running: (runtime, collector, directory) })
    }
}
