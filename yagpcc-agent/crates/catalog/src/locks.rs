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
use tokio_postgres::Row;
use yagpcc_model::{ActivitySnapshot, LockSnapshot, LockWait, Report, SessionKey, Timestamp, sql::Encoding};

use crate::{
    Connection, Connector, Forward, Purpose, WaitsOnSegments,
    activity::{Raw, columns_of},
    blocking,
    blocking::Lock,
    describe,
    link::Link,
};

/// Naming a relation may need a new connection, which a locked catalog or a full server can stall.
const NAME_WITHIN: Duration = Duration::from_secs(1);

/// How long a poll waits for the segments before it makes do with the coordinator's locks.
const SEGMENTS_WITHIN: Duration = Duration::from_secs(1);

const QUEUE: &str = "resource queue";

/// Every lock on an object that someone waits for.
async fn contested_locks(connection: &Connection) -> Result<Vec<Row>, tokio_postgres::Error> {
    let present = columns_of(connection, "pg_locks").await?;
    let since = if present.contains("waitstart") { "waitstart" } else { "null::timestamptz" };
    let (session, segment, queue) = if present.contains("mppsessionid") {
        (
            "mppsessionid",
            "gp_segment_id",
            format!("(select rsqname::text from pg_resqueue q where locktype = '{QUEUE}' and q.oid = objid)"),
        )
    } else {
        ("0", "0", "null::text".into())
    };
    let object = format!(
        "concat_ws('/', {segment}, locktype, database, relation, page, tuple, virtualxid, transactionid, classid, objid, objsubid)"
    );
    let sql = format!(
        "select *, {queue} as queue, \
             (select datname::text from pg_database d where d.oid = database and datname <> current_database()) \
         from (select {object} as object, locktype, pid, mode, granted, {since} as since, {session} as session, \
             database, relation, objid, bool_and(granted) over (partition by {object}) as is_calm from pg_locks) locks \
         where not is_calm"
    );
    connection.client.query(&sql, &[]).await
}

/// The reading of the segments' locks, of which there is at most one.
#[derive(Default)]
struct Segments {
    idle: Option<Connection>,
    reading: JoinSet<Option<(Connection, Vec<Row>)>>,
}

impl Segments {
    /// `None` if they have not answered, in time or at all.
    async fn locks(&mut self, connector: &Arc<Connector>) -> Option<Vec<Row>> {
        let is_fresh = self.reading.is_empty();
        if is_fresh {
            let (idle, connector) = (self.idle.take(), Arc::clone(connector));
            self.reading.spawn(async move {
                let connection = match idle {
                    Some(connection) => connection,
                    None => connector.connect(Purpose::default()).await.ok()?,
                };
                let rows = contested_locks(&connection).await;
                rows.inspect_err(|error| {
                    tracing::warn!("cannot read the segments' locks: {}", describe(error));
                })
                .ok()
                .map(|rows| (connection, rows))
            });
        }
        let (connection, rows) = timeout(SEGMENTS_WITHIN, self.reading.join_next()).await.ok()??.ok()??;
        self.idle = Some(connection);
        is_fresh.then_some(rows)
    }
}

const RELATION_NAMES: &str = "\
    select c.oid, case when nspname in ('public', 'pg_catalog') then '' else nspname || '.' end || relname, \
        getdatabaseencoding()::text \
    from pg_class c join pg_namespace n on n.oid = relnamespace where c.oid = any ($1)";

/// A relation's oid, and its database's name unless our connection can see it.
type Relation = (Option<String>, u32);

fn relation(row: &Row) -> Option<Relation> {
    Some((row.try_get("datname").ok()?, row.try_get::<_, Option<u32>>("relation").ok()??))
}

/// Relations' names, kept for as long as anyone waits.
#[derive(Default)]
struct Names(HashMap<Relation, String>);

impl Names {
    async fn learn(&mut self, link: &Link, connection: &Connection, rows: &[Row]) {
        let mut wanted = HashMap::<_, Vec<u32>>::default();
        for (database, oid) in rows.iter().filter_map(relation) {
            // A name that cannot be had is not asked for again.
            self.0.entry((database.clone(), oid)).or_insert_with(|| {
                wanted.entry(database).or_default().push(oid);
                format!("relation {oid}")
            });
        }
        for (database, oids) in wanted {
            let ask = async {
                let other = match &database {
                    Some(name) => Some(
                        link.connector
                            .connect(Purpose {
                                database: Some(name),
                                coordinator_only: true,
                                is_logged: false,
                            })
                            .await
                            .ok()?,
                    ),
                    None => None,
                };
                other.as_ref().unwrap_or(connection).client.query(RELATION_NAMES, &[&oids]).await.ok()
            };
            for row in timeout(NAME_WITHIN, ask).await.ok().flatten().unwrap_or_default() {
                if let (Ok(oid), Ok(Raw(name)), Ok(encoding)) =
                    (row.try_get(0), row.try_get(1), row.try_get(2))
                {
                    self.0.insert(
                        (database.clone(), oid),
                        Encoding::named(encoding).decode(name, false).into_owned(),
                    );
                }
            }
        }
    }
}

async fn read(
    link: &Link,
    connection: &Connection,
    activity: &ActivitySnapshot,
    (taken, with_segments): (Timestamp, Option<Vec<Row>>),
    names: &mut Names,
) -> Result<LockSnapshot, tokio_postgres::Error> {
    let rows = match with_segments {
        Some(rows) => rows,
        None => contested_locks(connection).await?,
    };
    names.learn(link, connection, &rows).await;

    let by_pid: HashMap<_, _> = activity.rows.iter().map(|row| (row.login.pid, row)).collect();
    let by_session: HashMap<_, _> = activity.rows.iter().map(|row| (row.session, row)).collect();
    let lock = |row: &Row| {
        let pid = row.try_get::<_, Option<i32>>("pid")?.unwrap_or(0);
        // A segment's pids mean nothing here.
        let session = row.try_get::<_, Option<i32>>("session")?.filter(|&id| id > 0);
        let owner = session.map_or_else(|| by_pid.get(&pid), |id| by_session.get(&id));
        let granted = row.try_get("granted")?;
        let since = row.try_get::<_, Option<SystemTime>>("since")?.map(Timestamp::from);
        Ok(Lock {
            object: row.try_get("object")?,
            item: relation(row)
                .and_then(|relation| names.0.get(&relation).cloned())
                .map_or_else(|| row.try_get("locktype"), Ok)?,
            session: owner.map_or(session.unwrap_or(pid), |owner| owner.leader.unwrap_or(owner.session)),
            mode: row.try_get("mode")?,
            granted,
            // Before PostgreSQL 14 the statement's start is the best guide to the queue's order.
            waiting_since: since.or_else(|| owner?.query_start).filter(|_| !granted),
        })
    };
    let (mut locks, mut queued) = (Vec::new(), Vec::new());
    for row in &rows {
        let lock: Result<_, tokio_postgres::Error> = lock(row);
        match (lock?, row.try_get::<_, Option<String>>("queue")?) {
            (lock, None) => locks.push(lock),
            (lock, Some(_)) if lock.granted => {}
            // Whoever has a place in the queue is no more in the way than any other.
            (lock, Some(item)) => {
                queued.push((lock.session, LockWait { item, in_queue: true, ..LockWait::default() }));
            }
        }
    }
    let mut waits = blocking::waits(locks);
    waits.extend(queued);
    let epoch = activity.epoch;
    Ok(LockSnapshot {
        postmaster: activity.postmaster,
        taken,
        lacks_segments: false,
        waits: waits.into_iter().map(|(id, wait)| (SessionKey { id, epoch }, wait)).collect(),
    })
}

pub async fn poll(
    link: &Link,
    mut activity: watch::Receiver<Option<Arc<ActivitySnapshot>>>,
    forward: &Forward,
    waits_on_segments: &WaitsOnSegments,
) {
    let (mut names, mut segments) = (Names::default(), Segments::default());
    loop {
        let has_connection = segments.idle.is_some() || !segments.reading.is_empty();
        tokio::select! {
            changed = activity.changed() => if changed.is_err() { return },
            // No snapshot comes during a shutdown, which would wait for that connection.
            () = link.connector.until_stopping(), if has_connection => {
                segments = Segments::default();
                continue;
            }
        }
        let Some(snapshot) = activity.borrow_and_update().clone() else { continue };
        let (taken, mut with_segments) = (Timestamp::now(), None);
        let needs_segments = link.connector.is_greenplum() && waits_on_segments(snapshot.postmaster);
        if needs_segments {
            with_segments = segments.locks(&link.connector).await;
        } else {
            segments.idle = None;
            segments.reading.try_join_next();
        }
        if with_segments.is_none() && !snapshot.rows.iter().any(|row| row.waits_for_lock()) {
            names.0.clear();
            continue;
        }
        let (snapshot, names, lacks_segments) =
            (&snapshot, &mut names, needs_segments && with_segments.is_none());
        match link
            .run(|connection| async move {
                read(link, &connection, snapshot, (taken, with_segments), names).await
            })
            .await
        {
            Ok(locks) => forward(Report::Locks(LockSnapshot { lacks_segments, ..locks })),
            Err(error) => tracing::warn!("cannot read pg_locks: {error}"),
        }
    }
}
