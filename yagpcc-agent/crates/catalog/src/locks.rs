//! Polls `pg_locks`, but only while someone waits: reading it briefly stops the lock manager.
//!
//! On Greenplum it also asks every segment, and hangs for as long as one of them does. So the
//! coordinator's own locks are read in utility mode, and the segments' only while an executor waits,
//! by one connection at a time that nothing else depends on.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use foldhash::HashMap;
use tokio::{sync::watch, task::JoinSet, time::timeout};
use tokio_postgres::{Error, Row};
use yagpcc_model::{
    Activity, ActivitySnapshot, LockSnapshot, LockWait, Report, SessionKey, Timestamp, UNNUMBERED,
};
use yagpcc_pgconn::describe;

use crate::{
    blocking::{self, Lock},
    callbacks::{Forward, WaitsOnSegments},
    connect::Connector,
    connection::{Connection, Purpose},
    persistent::PersistentConnection,
    relation_names::RelationNames,
    sql,
};

/// How long a poll waits for the segments before it makes do with the coordinator's locks.
const SEGMENTS_TIMEOUT: Duration = Duration::from_secs(1);

/// Reads every lock on an object that someone waits for.
async fn contested_locks(connection: &Connection) -> Result<Vec<Row>, Error> {
    let query = sql::contested_locks_query(&connection.client).await?;
    connection.client.query(&query, &[]).await
}

/// Reads the locks of a whole Greenplum cluster, in a task that may outlast the poll that began it.
#[derive(Default)]
struct SegmentLockReader {
    /// The connection, between two readings.
    idle: Option<Connection>,
    /// The reading that is under way, of which there is at most one.
    reading: JoinSet<Option<(Connection, Vec<Row>)>>,
}

impl SegmentLockReader {
    fn has_connection(&self) -> bool {
        self.idle.is_some() || !self.reading.is_empty()
    }

    /// Returns the cluster's contested locks, or `None` if the segments have not answered in time.
    async fn read(&mut self, connector: &Arc<Connector>) -> Option<Vec<Row>> {
        let is_fresh = self.reading.is_empty();
        if is_fresh {
            self.reading.spawn(read_cluster_locks(self.idle.take(), Arc::clone(connector)));
        }
        let Ok(Some(Ok(Some((connection, rows))))) =
            timeout(SEGMENTS_TIMEOUT, self.reading.join_next()).await
        else {
            return None;
        };
        self.idle = Some(connection);
        // What an earlier poll asked for is out of date.
        if is_fresh { Some(rows) } else { None }
    }

    /// Closes the connection, unless a reading is still using it.
    fn release(&mut self) {
        self.idle = None;
        self.reading.try_join_next();
    }
}

async fn read_cluster_locks(
    idle: Option<Connection>,
    connector: Arc<Connector>,
) -> Option<(Connection, Vec<Row>)> {
    let connection = match idle {
        Some(connection) => connection,
        None => connector.connect(Purpose::default()).await.ok()?,
    };
    match contested_locks(&connection).await {
        Ok(rows) => Some((connection, rows)),
        Err(error) => {
            tracing::warn!("cannot read the segments' locks: {}", describe(&error));
            None
        }
    }
}

/// The sessions of a snapshot, indexed to find the owner of a lock.
struct LockOwners<'a> {
    by_pid: HashMap<i32, &'a Activity>,
    by_session: HashMap<i32, &'a Activity>,
}

impl<'a> LockOwners<'a> {
    fn new(activity: &'a ActivitySnapshot) -> Self {
        Self {
            by_pid: activity.rows.iter().map(|row| (row.login.pid, &**row)).collect(),
            by_session: activity.rows.iter().map(|row| (row.session, &**row)).collect(),
        }
    }
}

fn parse_lock(row: &Row, owners: &LockOwners, names: &RelationNames) -> Result<Lock, Error> {
    let pid = row.try_get::<_, Option<i32>>("pid")?.unwrap_or(0);
    let mut session = row.try_get::<_, Option<i32>>("session")?.filter(|&id| id > 0);
    let is_on_segment = row.try_get::<_, Option<i32>>("segment")?.is_some_and(|index| index >= 0);
    if is_on_segment && pid != 0 {
        // A session in utility mode has no id, and is listed under one that is made of its pid.
        session = session.or(Some(pid | UNNUMBERED));
    }
    let owner = match session {
        // The pid may be a segment's, which means nothing here.
        Some(id) => owners.by_session.get(&id),
        None => owners.by_pid.get(&pid),
    };
    let granted: bool = row.try_get("granted")?;
    let wait_start = row.try_get::<_, Option<SystemTime>>("since")?.map(Timestamp::from);
    // Before PostgreSQL 14 the statement's start is the best guide to the queue's order.
    let waiting_since = if granted { None } else { wait_start.or_else(|| owner?.query_start) };
    let item = match names.get(row) {
        Some(name) => name.clone(),
        None => row.try_get("locktype")?,
    };
    Ok(Lock {
        object: row.try_get("object")?,
        item,
        session: owner.map_or(session.unwrap_or(pid), |owner| owner.leader.unwrap_or(owner.session)),
        mode: row.try_get("mode")?,
        granted,
        waiting_since,
    })
}

/// Works out what each waiting session waits for, by session id.
fn find_waits(
    rows: &[Row],
    activity: &ActivitySnapshot,
    names: &RelationNames,
) -> Result<HashMap<i32, LockWait>, Error> {
    let owners = LockOwners::new(activity);
    let mut locks = Vec::new();
    let mut queued = Vec::new();
    for row in rows {
        let lock = parse_lock(row, &owners, names)?;
        match row.try_get::<_, Option<String>>("queue")? {
            None => locks.push(lock),
            // In a resource queue, no one session that has a place is the blocker.
            Some(_) if lock.granted => {}
            Some(queue) => {
                queued.push((lock.session, LockWait { item: queue, in_queue: true, ..LockWait::default() }));
            }
        }
    }
    let mut waits = blocking::waits(locks);
    waits.extend(queued);
    Ok(waits)
}

/// Reads the locks after each snapshot of the sessions in which someone waits, and forwards the waits.
pub async fn poll(
    server: &PersistentConnection,
    mut snapshots: watch::Receiver<Option<Arc<ActivitySnapshot>>>,
    forward: &Forward,
    waits_on_segments: &WaitsOnSegments,
) {
    let connector = &server.connector;
    let mut names = RelationNames::default();
    let mut segments = SegmentLockReader::default();
    loop {
        tokio::select! {
            changed = snapshots.changed() => if changed.is_err() { return },
            // No snapshot comes during a shutdown, which would wait for that connection.
            () = connector.until_stopping(), if segments.has_connection() => {
                segments = SegmentLockReader::default();
                continue;
            }
        }
        let Some(activity) = snapshots.borrow_and_update().clone() else { continue };
        let taken = Timestamp::now();
        let needs_segments =
            connector.postmaster.product.is_greenplum() && waits_on_segments(activity.postmaster);
        let cluster_locks = if needs_segments {
            segments.read(connector).await
        } else {
            segments.release();
            None
        };
        if cluster_locks.is_none() && !activity.rows.iter().any(|row| row.waits_for_lock()) {
            names.clear();
            continue;
        }
        let lacks_segments = needs_segments && cluster_locks.is_none();
        let names = &mut names;
        let activity = &*activity;
        let waits = server.run(|connection| async move {
            let rows = match cluster_locks {
                Some(rows) => rows,
                None => contested_locks(&connection).await?,
            };
            names.learn(connector, &connection, &rows).await;
            find_waits(&rows, activity, names)
        });
        match waits.await {
            Ok(waits) => {
                let epoch = activity.epoch;
                let waits = waits.into_iter().map(|(id, wait)| (SessionKey { id, epoch }, wait)).collect();
                forward(Report::Locks(LockSnapshot {
                    postmaster: activity.postmaster,
                    taken,
                    lacks_segments,
                    waits,
                }));
            }
            Err(error) => tracing::warn!("cannot read pg_locks: {error}"),
        }
    }
}
