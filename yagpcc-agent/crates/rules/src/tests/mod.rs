//! Tests of rules against a store that is fed by hand, for what a real server cannot be made to do on cue.

mod deciding;
mod figures;

use std::{sync::Arc, time::Duration};

use tempfile::TempDir;
use yagpcc_model::{
    Activity, ActivitySnapshot, AgentIdentity, Level, Login, Owner, Report, RuleHit, ServerInfo, SessionKey,
    Statement, StatementStatus, Timestamp,
};
use yagpcc_store::SharedStore;

use crate::{Condition, Review, Rule, RuleSettings, Rules, RulesSurroundings};

const POSTMASTER: i32 = 1;
const EPOCH: i32 = 100;
const SECOND: u64 = 1_000_000_000;

fn rule(action: &str, conditions: &[(&str, &str)]) -> Rule {
    let conditions = conditions.iter().map(|(name, text)| Condition::parse(name, text).unwrap()).collect();
    Rule { name: action.into(), action: action.parse().unwrap(), conditions, ..Rule::default() }
}

const fn session(id: i32) -> SessionKey {
    SessionKey { id, epoch: EPOCH }
}

/// A server with rules on it. Its times are given in seconds from its start.
struct Site {
    store: SharedStore,
    rules: Rules,
    settings: RuleSettings,
    directory: TempDir,
    origin: Timestamp,
    rows: Vec<Activity>,
}

fn open_rules(settings: &RuleSettings, directory: &TempDir) -> Rules {
    let surroundings = RulesSurroundings {
        identity: AgentIdentity::default(),
        console_url: None,
        redacts_constants: false,
        keep_hit: Box::new(|_| {}),
    };
    Rules::open(settings.clone(), directory.path(), surroundings)
}

fn new_store(level: Level) -> SharedStore {
    let store = SharedStore::new(Duration::ZERO);
    let server = ServerInfo {
        pid: POSTMASTER,
        epoch: Some(EPOCH),
        probed: level != Level::Procfs,
        ..ServerInfo::default()
    };
    store.apply(Report::Servers(vec![server]));
    store
}

impl Site {
    fn new(level: Level, rules: Vec<Rule>) -> Self {
        Self::with(level, RuleSettings { rules, ..RuleSettings::default() })
    }

    fn with(level: Level, settings: RuleSettings) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let rules = open_rules(&settings, &directory);
        Self {
            store: new_store(level),
            rules,
            settings,
            directory,
            origin: Timestamp::now(),
            rows: Vec::new(),
        }
    }

    /// Stops the agent, and starts one that knows no session yet.
    fn restart(&mut self, level: Level) {
        self.rules.close();
        self.rules = open_rules(&self.settings, &self.directory);
        self.store = new_store(level);
        self.rows.clear();
    }

    const fn at(&self, seconds: u64) -> Timestamp {
        self.origin.plus_nanos(seconds * SECOND)
    }

    /// A statement that began at the site's start, as it is read at `seconds`.
    fn statement(&self, id: i32, level: Level, seconds: u64) -> Statement {
        let mut statement =
            Statement::example(session(id).query(1), "select slow()", self.origin, seconds * SECOND);
        statement.status = StatementStatus::Started;
        statement.activity_start = Some(self.origin);
        statement.quality.level = level;
        statement.owner =
            Arc::new(Owner { user: "alice".into(), database: "sales".into(), ..Owner::default() });
        statement
    }

    /// Reports a running statement, and a poll of the same time that finds it.
    fn report(&mut self, statement: Statement) {
        let (id, taken) = (statement.key.session.id, statement.observed);
        if self.rows.iter().all(|row| row.session != id) {
            let login = Login {
                pid: id,
                postmaster: POSTMASTER,
                owner: Arc::clone(&statement.owner),
                client_port: -1,
                started: Some(self.origin),
                backend_type: Login::CLIENT.into(),
                ..Login::default()
            };
            self.store.apply(Report::SessionOpened(session(id), Box::new(login.clone())));
            self.rows.push(Activity { session: id, login, state: "active".into(), ..Activity::default() });
        }
        let row = self.rows.iter_mut().find(|row| row.session == id).unwrap();
        row.query_start = statement.activity_start;
        row.transaction_start = Some(self.origin);
        self.store.apply(Report::Statement(Arc::new(statement)));
        self.poll(taken);
    }

    fn poll(&self, taken: Timestamp) {
        let rows = self.rows.iter().cloned().map(Arc::new).collect();
        let snapshot = ActivitySnapshot {
            postmaster: POSTMASTER,
            epoch: EPOCH,
            taken,
            text_limit: 1024,
            rows,
            roles: Arc::default(),
        };
        self.store.apply(Report::Activity(Arc::new(snapshot)));
    }

    fn review(&self, seconds: u64) -> Review {
        self.rules.review(&self.store, self.at(seconds))
    }

    fn hits(&self) -> Vec<RuleHit> {
        self.rules.recent_hits()
    }

    /// Reports a statement, and returns how many actions the rules then order.
    fn orders_for(&mut self, statement: Statement) -> usize {
        let now = statement.observed;
        self.report(statement);
        self.rules.review(&self.store, now).orders.len()
    }
}
