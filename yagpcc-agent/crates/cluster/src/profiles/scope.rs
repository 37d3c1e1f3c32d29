//! Which sessions a profile looks at, and which of their statements it keeps.

use std::collections::{BTreeMap, BTreeSet};

use tonic::Status;
use yagpcc_model::{CommandRange, QueryKey, SessionKey, SessionRef, Statement, Timestamp};
use yagpcc_proto::cluster::v1::{Finding, Session as SessionMessage};
use yagpcc_store::{QueryRecord, Store};

use crate::wire;

#[derive(Clone, Copy, Debug)]
pub enum Target {
    Query(QueryKey),
    Session(SessionKey),
    Shape(u64),
}

impl Target {
    /// With its key in full, and of the top-level statement.
    pub fn resolve(self, store: &Store) -> Result<Self, Status> {
        let session = |key| {
            store
                .session(key)
                .ok_or_else(|| Status::not_found("there is no such session; `yagpcc sessions` lists them"))
        };
        Ok(match self {
            Self::Query(key) => {
                let stack = &session(key.session)?.stack;
                let is_running = matches!(store.query(key), Some(QueryRecord::Precise(it)) if stack.iter().any(|running| running.key == it.key));
                let top = stack.first().filter(|_| is_running);
                Self::Query(
                    top.ok_or_else(|| {
                        Status::failed_precondition(
                            "that statement is not running; `yagpcc queries` lists those that are",
                        )
                    })?
                    .key,
                )
            }
            Self::Session(key) => Self::Session(session(key)?.key),
            Self::Shape(_) => self,
        })
    }
}

pub struct Scope {
    target: Target,
    /// The statements that have been found, with the counts that their executors know them by.
    statements: BTreeMap<QueryKey, CommandRange>,
    running: BTreeSet<QueryKey>,
    pub sessions: Vec<SessionMessage>,
}

fn counts(statement: &Statement) -> CommandRange {
    statement.distribution.as_ref().map_or(CommandRange::NONE, |distribution| distribution.commands)
}

impl Scope {
    pub const fn new(target: Target) -> Self {
        Self { target, statements: BTreeMap::new(), running: BTreeSet::new(), sessions: Vec::new() }
    }

    pub fn refresh(&mut self, store: &Store) {
        for key in std::mem::take(&mut self.running) {
            if let Some(QueryRecord::Precise(statement)) = store.query(key) {
                self.statements.insert(key, counts(&statement));
            }
        }
        self.sessions.clear();
        for session in store.sessions() {
            let top = session.stack.first().filter(|top| match self.target {
                Target::Query(key) => top.key == key,
                Target::Shape(id) => top.sql.shape.id == id,
                Target::Session(_) => false,
            });
            if let Some(top) = top {
                self.statements.insert(top.key, counts(top));
                self.running.insert(top.key);
            }
            if top.is_some() || matches!(self.target, Target::Session(key) if key == session.key) {
                let (SessionKey { id, epoch }, cluster_start) =
                    (session.key, store.server(session).and_then(|server| server.info.started));
                self.sessions.push(wire::session(&SessionRef {
                    id,
                    cluster_start,
                    epoch: Some(epoch),
                    seen: Timestamp(0),
                }));
            }
        }
    }

    /// A shape may run again.
    pub const fn is_over(&self) -> bool {
        self.sessions.is_empty() && !matches!(self.target, Target::Shape(_))
    }

    pub fn covers(&self, finding: &Finding) -> bool {
        let is_its = |(key, counts): (&QueryKey, &CommandRange)| {
            key.session.id == finding.session
                && if finding.slice < 0 { key.ccnt == finding.ccnt } else { counts.contains(finding.ccnt) }
        };
        matches!(self.target, Target::Session(_)) || self.statements.iter().any(is_its)
    }
}
