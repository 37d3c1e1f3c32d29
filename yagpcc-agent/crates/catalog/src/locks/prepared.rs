//! Names the prepared transactions that hold locks.

use std::time::SystemTime;

use foldhash::HashMap;
use tokio_postgres::{Error, Row};
use yagpcc_model::{
    Blocker, PreparedTransaction,
    sql::{Encoding, TextEnding, mask_label},
};

use crate::{
    connection::{Connection, RawText},
    sql,
};

/// The segment and the virtual transaction id, which all the locks of one transaction have.
type VirtualId = (i32, String);

/// The prepared transactions that a reading of `pg_locks` has found.
#[derive(Default)]
pub struct PreparedTransactions(HashMap<VirtualId, Blocker>);

/// Returns the id of a lock's transaction, if that has no process.
fn virtual_id(lock: &Row) -> Result<Option<VirtualId>, Error> {
    if lock.try_get::<_, Option<i32>>("pid")?.is_some_and(|pid| pid != 0) {
        return Ok(None);
    }
    let segment = lock.try_get::<_, Option<i32>>("segment")?.unwrap_or(-1);
    Ok(Some((segment, lock.try_get::<_, Option<String>>("virtualtransaction")?.unwrap_or_default())))
}

fn prepared_blocker(user: String, prepared: PreparedTransaction) -> Blocker {
    Blocker { user, state: Blocker::PREPARED.into(), prepared: Some(prepared), ..Blocker::default() }
}

/// Reads `pg_prepared_xacts`, by transaction id.
async fn read_view(connection: &Connection, hides_gids: bool) -> Result<HashMap<u32, Blocker>, Error> {
    let mut by_xid = HashMap::default();
    for row in connection.client.query(sql::PREPARED_TRANSACTIONS, &[]).await? {
        let encoding = row.try_get(4).map(Encoding::named).unwrap_or_default();
        let text = |index: usize| match row.try_get(index) {
            Ok(RawText(bytes)) => encoding.decode(bytes, TextEnding::Whole).into_owned(),
            Err(_) => String::new(),
        };
        let xid = row.try_get::<_, i64>(0)?.try_into().unwrap_or(0);
        let gid = if hides_gids { String::new() } else { mask_label(text(1)) };
        let prepared_at = Some(row.try_get::<_, SystemTime>(2)?.into());
        by_xid.insert(xid, prepared_blocker(text(3), PreparedTransaction { gid, xid, prepared_at }));
    }
    Ok(by_xid)
}

impl PreparedTransactions {
    /// Finds those in the rows of `pg_locks`. It asks the server only if one of them has a lock that is waited for.
    pub async fn read(connection: &Connection, locks: &[Row], hides_gids: bool) -> Result<Self, Error> {
        let mut xids = Vec::new();
        let mut is_any_in_the_way = false;
        for lock in locks {
            let Some(id) = virtual_id(lock)? else { continue };
            is_any_in_the_way |= !lock.try_get::<_, bool>("is_calm")?;
            if let Some(xid) = lock.try_get::<_, Option<i64>>("xid")? {
                xids.push((id, u32::try_from(xid).unwrap_or(0)));
            }
        }
        let mut found = Self::default();
        if !is_any_in_the_way {
            return Ok(found);
        }
        let named = read_view(connection, hides_gids).await?;
        for (id, xid) in xids {
            // The view has only the coordinator's, and a segment gives out the same ids.
            if let Some(blocker) = named.get(&xid).filter(|_| id.0 < 0) {
                found.0.insert(id, blocker.clone());
            } else {
                let unnamed = PreparedTransaction { xid, ..PreparedTransaction::default() };
                found.0.entry(id).or_insert_with(|| prepared_blocker(String::new(), unnamed));
            }
        }
        Ok(found)
    }

    /// The prepared transaction that a row of `pg_locks` belongs to, if it is one's.
    pub fn owner_of(&self, lock: &Row) -> Result<Option<&Blocker>, Error> {
        Ok(virtual_id(lock)?.and_then(|id| self.0.get(&id)))
    }
}
