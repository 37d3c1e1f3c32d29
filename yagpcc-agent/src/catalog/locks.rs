//! Polls `pg_locks`, but only while someone waits: reading it briefly stops the lock manager.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use foldhash::HashMap;
use tokio::{sync::watch, time::timeout};
use tokio_postgres::Row;

use super::{
    Forward,
    activity::{Raw, columns_of},
    blocking::{self, Lock},
    connect::Connection,
    link::Link,
};
use crate::model::{ActivitySnapshot, LockSnapshot, Report, SessionKey, Timestamp, sql::Encoding};

/// Naming a relation may need a new connection, which a locked catalog or a full server can stall.
const NAME_WITHIN: Duration = Duration::from_secs(1);

/// Every lock on an object that someone waits for.
fn contested_locks(has_wait_start: bool) -> String {
    let since = if has_wait_start { "waitstart" } else { "null::timestamptz" };
    format!(
        "with locks as (select concat_ws('/', locktype, database, relation, page, tuple, virtualxid, \
             transactionid, classid, objid, objsubid) as object, locktype, pid, mode, granted, {since} as since, \
             database, relation from pg_locks) \
         select *, (select datname::text from pg_database d where d.oid = database and datname <> current_database()) \
         from locks where object in (select object from locks where not granted)"
    )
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
                    Some(name) => Some(link.connector.connect(Some(name)).await.ok()?),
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
    names: &mut Names,
) -> Result<LockSnapshot, tokio_postgres::Error> {
    let has_wait_start = columns_of(connection, "pg_locks").await?.contains("waitstart");
    let taken = Timestamp::now();
    let rows = connection.client.query(&contested_locks(has_wait_start), &[]).await?;
    names.learn(link, connection, &rows).await;

    let by_pid: HashMap<_, _> = activity.rows.iter().map(|row| (row.login.pid, row)).collect();
    let lock = |row: &Row| {
        let pid = row.try_get::<_, Option<i32>>("pid")?.unwrap_or(0);
        let (owner, granted) = (by_pid.get(&pid), row.try_get("granted")?);
        let since = row.try_get::<_, Option<SystemTime>>("since")?.map(Timestamp::from);
        Ok(Lock {
            object: row.try_get("object")?,
            item: relation(row)
                .and_then(|relation| names.0.get(&relation).cloned())
                .map_or_else(|| row.try_get("locktype"), Ok)?,
            session: owner.map_or(pid, |owner| owner.leader.unwrap_or(owner.session)),
            mode: row.try_get("mode")?,
            granted,
            // Before PostgreSQL 14 the statement's start is the best guide to the queue's order.
            waiting_since: since.or_else(|| owner?.query_start).filter(|_| !granted),
        })
    };
    let waits = blocking::waits(rows.iter().map(lock).collect::<Result<_, tokio_postgres::Error>>()?);
    let epoch = activity.epoch;
    Ok(LockSnapshot {
        postmaster: activity.postmaster,
        taken,
        waits: waits.into_iter().map(|(id, wait)| (SessionKey { id, epoch }, wait)).collect(),
    })
}

pub async fn poll(
    link: &Link,
    mut activity: watch::Receiver<Option<Arc<ActivitySnapshot>>>,
    forward: &Forward,
) {
    let mut names = Names::default();
    while activity.changed().await.is_ok() {
        let Some(snapshot) = activity.borrow_and_update().clone() else { continue };
        if !snapshot.rows.iter().any(|row| row.waits_for_lock()) {
            names.0.clear();
            continue;
        }
        let (snapshot, names) = (&snapshot, &mut names);
        match link.run(|connection| async move { read(link, &connection, snapshot, names).await }).await {
            Ok(locks) => forward(Report::Locks(locks)),
            Err(error) => tracing::warn!("cannot read pg_locks: {error}"),
        }
    }
}
