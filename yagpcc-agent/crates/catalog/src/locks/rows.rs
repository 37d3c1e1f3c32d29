//! Makes locks of the rows of `pg_locks`, with their owners and the names of what they are on.

use std::{sync::Arc, time::SystemTime};

use foldhash::HashMap;
use tokio_postgres::{Error, Row};
use yagpcc_model::{Activity, ActivitySnapshot, Blocker, LockWait, Precision, Timestamp, UNNUMBERED};

use super::{blocking::Lock, prepared::PreparedTransactions, relation_names::RelationNames};

/// A waiter that changes more tables than this is not searched for the one that it waits in.
const MAX_POSSIBLE_RELATIONS: usize = 64;

/// Describes a session's transaction as one that is in the way.
pub fn blocker_of(session: &Activity) -> Blocker {
    Blocker {
        session: session.session,
        pid: session.login.pid,
        user: session.login.owner.user.clone(),
        application: session.login.application.clone(),
        state: session.state.clone(),
        transaction_start: session.transaction_start,
        ..Blocker::default()
    }
}

/// One process of a cluster.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Process {
    /// `None` on the coordinator, and on PostgreSQL.
    segment: Option<i32>,
    /// It is 0 for a prepared transaction.
    pid: i32,
}

impl Process {
    fn of(lock: &Row) -> Result<Self, Error> {
        Ok(Self {
            segment: lock.try_get::<_, Option<i32>>("segment")?.filter(|&index| index >= 0),
            pid: lock.try_get::<_, Option<i32>>("pid")?.unwrap_or(0),
        })
    }
}

/// What a process's other locks tell of the row that it waits for.
#[derive(Default)]
struct RowClues<'a> {
    /// The table that its tuple lock is in.
    table: Option<&'a str>,
    /// The tables that it is changing.
    changed: Vec<&'a str>,
}

/// What the rows of one reading are looked up in.
struct LockParser<'a> {
    by_pid: HashMap<i32, &'a Activity>,
    by_session: HashMap<i32, &'a Activity>,
    clues: HashMap<Process, RowClues<'a>>,
    names: &'a RelationNames,
    prepared: &'a PreparedTransactions,
}

impl<'a> LockParser<'a> {
    fn add_clue(&mut self, row: &Row) -> Result<(), Error> {
        let Some(relation) = self.names.get(row).filter(|relation| !relation.is_no_table) else {
            return Ok(());
        };
        if !row.try_get::<_, bool>("waits_for_row")? {
            return Ok(());
        }
        let clues = self.clues.entry(Process::of(row)?).or_default();
        if row.try_get::<_, &str>("locktype")? == "tuple" {
            clues.table = Some(&relation.name);
        } else if matches!(row.try_get("mode")?, "RowShareLock" | "RowExclusiveLock") {
            clues.changed.push(&relation.name);
        }
        Ok(())
    }

    /// Returns the id of a lock's session, and that session's row if it has one.
    fn session_of(&self, row: &Row, process: Process) -> Result<(i32, Option<&'a Activity>), Error> {
        let mut id = row.try_get::<_, Option<i32>>("session")?.filter(|&id| id > 0);
        if process.segment.is_some() && process.pid != 0 {
            // A session in utility mode has no id, and is listed under one that is made of its pid.
            id = id.or(Some(process.pid | UNNUMBERED));
        }
        let found = match id {
            // The pid may be a segment's, which means nothing here.
            Some(id) => self.by_session.get(&id),
            None => self.by_pid.get(&process.pid),
        };
        Ok(match found {
            Some(Activity { leader: Some(leader), .. }) => (*leader, self.by_pid.get(leader).copied()),
            Some(session) => (session.session, Some(session)),
            None => (id.unwrap_or(process.pid), None),
        })
    }

    fn parse(&self, row: &Row) -> Result<Lock, Error> {
        let process = Process::of(row)?;
        let (id, session) = self.session_of(row, process)?;
        // While Greenplum commits in two phases, the prepared transactions on its segments are still their session's.
        let mut owner = match (session, self.prepared.owner_of(row)?) {
            (Some(session), _) => blocker_of(session),
            (None, Some(prepared)) => prepared.clone(),
            (None, None) => Blocker { session: id, pid: process.pid, ..Blocker::default() },
        };
        owner.mode = row.try_get("mode")?;
        let mut lock = Lock { object: row.try_get("object")?, ..Lock::default() };
        if !row.try_get::<_, bool>("granted")? {
            owner.is_ahead_in_queue = true;
            let statement_start = session.and_then(|session| session.query_start);
            let since = row.try_get::<_, Option<SystemTime>>("since")?.map(Timestamp::from);
            // Before PostgreSQL 14 the statement's start is the best guide to the queue's order.
            lock.waiting_since = since.or(statement_start);
            lock.wait = Some(LockWait {
                began: since.unwrap_or_default(),
                start_precision: if since.is_some() { Precision::Exact } else { Precision::Estimated },
                statement_start,
                ..self.describe_wait(row, process)?
            });
        }
        lock.owner = Arc::new(owner);
        Ok(lock)
    }

    fn describe_wait(&self, row: &Row, process: Process) -> Result<LockWait, Error> {
        let lock_type: String = row.try_get("locktype")?;
        let mut wait =
            LockWait { item: lock_type.clone(), lock_type, segment: process.segment, ..LockWait::default() };
        if let Some(queue) = row.try_get::<_, Option<String>>("queue")? {
            return Ok(LockWait { item: queue.clone(), relation: queue, in_queue: true, ..wait });
        }
        wait.wanted_mode = row.try_get("mode")?;
        if let Some(relation) = self.names.get(row) {
            wait.item.clone_from(&relation.name);
            wait.relation.clone_from(&relation.name);
        } else if let Some(clues) = self.clues.get(&process) {
            if let Some(table) = clues.table {
                wait.relation = table.into();
            } else if clues.changed.len() <= MAX_POSSIBLE_RELATIONS {
                wait.possible_relations = clues.changed.iter().map(|&table| table.into()).collect();
                wait.possible_relations.sort_unstable();
                wait.possible_relations.dedup();
            }
        }
        Ok(wait)
    }
}

/// Returns the locks on the objects that someone waits for.
pub fn parse_locks(
    rows: &[Row],
    activity: &ActivitySnapshot,
    names: &RelationNames,
    prepared: &PreparedTransactions,
) -> Result<Vec<Lock>, Error> {
    let mut parser = LockParser {
        by_pid: activity.rows.iter().map(|row| (row.login.pid, &**row)).collect(),
        by_session: activity.rows.iter().map(|row| (row.session, &**row)).collect(),
        clues: HashMap::default(),
        names,
        prepared,
    };
    for row in rows {
        parser.add_clue(row)?;
    }
    let contested = rows.iter().filter(|row| matches!(row.try_get("is_calm"), Ok(false)));
    contested.map(|row| parser.parse(row)).collect()
}
