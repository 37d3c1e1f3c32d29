//! Builds the query on `pg_locks` from the columns that the server has.

use tokio_postgres::{Client, Error};

use super::views::columns_of;

/// Greenplum's name for the resource queue that a lock is on, or null for any other lock.
const RESOURCE_QUEUE: &str =
    "(select rsqname::text from pg_resqueue q where locktype = 'resource queue' and q.oid = objid)";

/// The expressions for what only Greenplum's `pg_locks` tells.
struct LockColumns {
    session: &'static str,
    segment: &'static str,
    queue: &'static str,
}

impl LockColumns {
    const GREENPLUM: Self = Self { session: "mppsessionid", segment: "gp_segment_id", queue: RESOURCE_QUEUE };
    const POSTGRES: Self = Self { session: "0", segment: "-1", queue: "null::text" };
}

/// Builds the query for every lock on an object that someone waits for.
pub async fn contested_locks_query(client: &Client) -> Result<String, Error> {
    let present = columns_of(client, "pg_locks").await?;
    let since = if present.contains("waitstart") { "waitstart" } else { "null::timestamptz" };
    let LockColumns { session, segment, queue } =
        if present.contains("mppsessionid") { LockColumns::GREENPLUM } else { LockColumns::POSTGRES };
    let object = format!(
        "concat_ws('/', {segment}, locktype, database, relation, page, tuple, virtualxid, transactionid, classid, objid, objsubid)"
    );
    Ok(format!(
        "select *, {queue} as queue, \
             (select datname::text from pg_database d where d.oid = database and datname <> current_database()) \
         from (select {object} as object, locktype, pid, mode, granted, {since} as since, {session} as session, \
             {segment} as segment, \
             database, relation, objid, bool_and(granted) over (partition by {object}) as is_calm from pg_locks) locks \
         where not is_calm"
    ))
}
