//! Builds the query on `pg_locks` from the columns that the server has.

use tokio_postgres::{Client, Error};

use super::views::columns_of;

/// Greenplum's name for the resource queue that a lock is on, or null for any other lock.
const RESOURCE_QUEUE: &str =
    "(select rsqname::text from pg_resqueue q where locktype = 'resource queue' and q.oid = objid)";

/// The prepared transactions of the server that is asked. Their texts are in the encodings of their databases.
pub const PREPARED_TRANSACTIONS: &str = "\
    select transaction::text::int8, gid, prepared, owner::text, pg_encoding_to_char(encoding)::text \
    from pg_prepared_xacts left join pg_database on datname = database";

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

/// Builds the query for every lock on an object that someone waits for. It reads `pg_locks` once.
///
/// It also returns the locks that tell more of those, which have `is_calm` set:
///
/// - the tuple lock of a process that waits for a transaction, which names the row's table;
/// - if that process has no tuple lock, its locks on the relations that it changes;
/// - a prepared transaction's lock on its own id, since its other locks have only a virtual one.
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
             {segment} as segment, database, relation, objid, virtualtransaction, transactionid::text::int8 as xid, \
             bool_and(granted) over (partition by {object}) as is_calm, \
             bool_or(not granted and locktype in ('transactionid', 'spectoken', 'speculative token')) \
                 over process as waits_for_row, \
             bool_or(locktype = 'tuple') over process as has_tuple \
             from pg_locks where mode <> 'SIReadLock' window process as (partition by {segment}, pid)) locks \
         where not is_calm \
             or waits_for_row and locktype = 'tuple' \
             or waits_for_row and not has_tuple and locktype = 'relation' and mode in ('RowShareLock', 'RowExclusiveLock') \
             or coalesce(pid, 0) = 0 and locktype = 'transactionid'"
    ))
}
