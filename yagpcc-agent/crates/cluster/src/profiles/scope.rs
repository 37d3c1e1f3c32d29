//! Decides which sessions a profile samples, and which of their statements it keeps.

use std::collections::{BTreeMap, BTreeSet};

use tonic::Status;
use yagpcc_model::{CommandRange, QueryKey, QueryRecord, SessionKey, SessionRef, Statement, Timestamp};
use yagpcc_proto::cluster::v1 as proto;
use yagpcc_store::Store;

use crate::wire::encode;

/// What a profile is of.
#[derive(Clone, Copy, Debug)]
pub enum ProfileTarget {
    Query(QueryKey),
    Session(SessionKey),
    /// Every statement whose SQL has the shape with this id.
    Shape(u64),
}

impl ProfileTarget {
    /// Checks that the target exists, and completes its key. A nested statement stands for its top-level one.
    pub fn resolve(self, store: &Store) -> Result<Self, Status> {
        let find_session = |key| {
            store
                .session(key)
                .ok_or_else(|| Status::not_found("there is no such session; `yagpcc sessions` lists them"))
        };
        match self {
            Self::Query(key) => {
                let stack = &find_session(key.session)?.stack;
                if let Some(QueryRecord::Precise(statement)) = store.query(key)
                    && stack.iter().any(|running| running.key == statement.key)
                    && let Some(top_level) = stack.first()
                {
                    return Ok(Self::Query(top_level.key));
                }
                Err(Status::failed_precondition(
                    "that statement is not running; `yagpcc queries` lists those that are",
                ))
            }
            Self::Session(key) => Ok(Self::Session(find_session(key)?.key)),
            Self::Shape(_) => Ok(self),
        }
    }

    /// Tells whether the target singles out this statement. A session is kept whole, and singles out none.
    fn selects(self, statement: &Statement) -> bool {
        match self {
            Self::Query(key) => statement.key == key,
            Self::Shape(id) => statement.sql.shape.id == id,
            Self::Session(_) => false,
        }
    }
}

/// The sessions and statements that a profile's target has stood for so far.
pub struct ProfileScope {
    target: ProfileTarget,
    /// The statements found so far, each with the command counts by which its executors know it.
    statements: BTreeMap<QueryKey, CommandRange>,
    /// Those of the statements that were running at the last refresh.
    running: BTreeSet<QueryKey>,
    /// The sessions that the hosts should sample now.
    pub sessions: Vec<proto::Session>,
}

fn command_range(statement: &Statement) -> CommandRange {
    let Some(distribution) = &statement.distribution else { return CommandRange::NONE };
    let own = distribution.commands;
    CommandRange { first: statement.inherited_count().unwrap_or(own.first), last: own.last }
}

impl ProfileScope {
    pub const fn new(target: ProfileTarget) -> Self {
        Self { target, statements: BTreeMap::new(), running: BTreeSet::new(), sessions: Vec::new() }
    }

    /// Finds what the target stands for now.
    pub fn refresh(&mut self, store: &Store) {
        // A statement that has ended since the last refresh may have used more command counts first.
        for key in std::mem::take(&mut self.running) {
            if let Some(QueryRecord::Precise(statement)) = store.query(key) {
                self.statements.insert(key, command_range(&statement));
            }
        }
        self.sessions.clear();
        for session in store.sessions() {
            let selected = session.stack.first().filter(|top_level| self.target.selects(top_level));
            if let Some(statement) = selected {
                self.statements.insert(statement.key, command_range(statement));
                self.running.insert(statement.key);
            }
            if selected.is_some() || matches!(self.target, ProfileTarget::Session(key) if key == session.key)
            {
                self.sessions.push(encode::session(&SessionRef {
                    id: session.key.id,
                    cluster_start: store.server_of(session).and_then(|server| server.info.started),
                    epoch: Some(session.key.epoch),
                    seen: Timestamp(0),
                }));
            }
        }
    }

    /// Tells whether the target has ended. A shape never has, since it may run again.
    pub const fn is_over(&self) -> bool {
        self.sessions.is_empty() && !matches!(self.target, ProfileTarget::Shape(_))
    }

    /// Tells whether a finding belongs to the target, and not to another statement of a sampled session.
    pub fn covers(&self, finding: &proto::Finding) -> bool {
        if matches!(self.target, ProfileTarget::Session(_)) {
            return true;
        }
        // The session's own backend has no slice, and goes by the count in the statement's key.
        let is_from_executor = finding.slice >= 0;
        self.statements.iter().any(|(key, commands)| {
            let has_count =
                if is_from_executor { commands.contains(finding.ccnt) } else { key.ccnt == finding.ccnt };
            key.session.id == finding.session && has_count
        })
    }
}
