//! Polls `pg_locks`, but only while someone waits: reading it briefly stops the lock manager.
//!
//! On Greenplum it also asks every segment, and hangs for as long as one of them does. So the
//! coordinator's own locks are read in utility mode, and the segments' only while an executor waits,
//! by one connection at a time that nothing else depends on.

use std::sync::Arc;

use foldhash::HashMap;
use tokio::sync::watch;
use tokio_postgres::Row;
use yagpcc_model::{ActivitySnapshot, LockSnapshot, Report, SessionKey, Timestamp};

use super::{
    blocking::{self, ObjectWait},
    groups,
    prepared::PreparedTransactions,
    relation_names::RelationNames,
    rows::parse_locks,
    segments::{SegmentLockReader, contested_locks},
    starts::WaitStarts,
};
use crate::{
    callbacks::{Forward, WaitsOnSegments},
    persistent::{PersistentConnection, QueryError},
};

pub struct LockPollSettings {
    pub waits_on_segments: WaitsOnSegments,
    /// Whether the names of prepared transactions are left out.
    pub hides_gids: bool,
}

/// Works out what each session waits for in `pg_locks`, by session id. Without `cluster_locks` it reads that view.
async fn read_waits(
    server: &PersistentConnection,
    cluster_locks: Option<Vec<Row>>,
    activity: &ActivitySnapshot,
    names: &mut RelationNames,
    hides_gids: bool,
) -> Result<HashMap<i32, ObjectWait>, QueryError> {
    let read = server.run(|connection| async move {
        let rows = match cluster_locks {
            Some(rows) => rows,
            None => contested_locks(&connection).await?,
        };
        let prepared = PreparedTransactions::read(&connection, &rows, hides_gids).await?;
        names.learn(&server.connector, &connection, &rows).await;
        Ok(blocking::waits(parse_locks(&rows, activity, names, &prepared)?))
    });
    read.await
}

/// Reads the locks after each snapshot of the sessions in which someone waits, and forwards the waits. The first
/// snapshot in which nobody does is forwarded too.
pub async fn poll(
    server: &PersistentConnection,
    mut snapshots: watch::Receiver<Option<Arc<ActivitySnapshot>>>,
    forward: &Forward,
    settings: &LockPollSettings,
) {
    let connector = &server.connector;
    let mut names = RelationNames::default();
    let mut segments = SegmentLockReader::default();
    let mut starts = WaitStarts::default();
    // The polls before these may have left waits in the store.
    let mut had_waits = true;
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
            connector.postmaster.product.is_greenplum() && (settings.waits_on_segments)(activity.postmaster);
        let cluster_locks = if needs_segments {
            segments.read(connector).await
        } else {
            segments.release();
            None
        };
        let lacks_segments = needs_segments && cluster_locks.is_none();
        let mut waits = HashMap::default();
        if cluster_locks.is_some() || activity.rows.iter().any(|row| row.waits_for_lock()) {
            match read_waits(server, cluster_locks, &activity, &mut names, settings.hides_gids).await {
                Ok(found) => waits = found,
                Err(error) => {
                    tracing::warn!("cannot read pg_locks: {error}");
                    continue;
                }
            }
        } else {
            names.clear();
        }
        groups::add_waits(&activity, &mut waits);
        starts.date(&mut waits, taken, lacks_segments);
        let has_waits = !waits.is_empty() || lacks_segments;
        if std::mem::replace(&mut had_waits, has_waits) || has_waits {
            let epoch = activity.epoch;
            let waits = waits.into_iter().map(|(id, found)| (SessionKey { id, epoch }, found.wait)).collect();
            forward(Report::Locks(LockSnapshot {
                postmaster: activity.postmaster,
                taken,
                waits,
                lacks_segments,
            }));
        }
    }
}
