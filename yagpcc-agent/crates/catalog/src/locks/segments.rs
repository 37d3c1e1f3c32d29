//! Reads the locks of a whole Greenplum cluster, which hangs for as long as one segment does.

use std::{sync::Arc, time::Duration};

use tokio::{task::JoinSet, time::timeout};
use tokio_postgres::{Error, Row};
use yagpcc_pgconn::describe;

use crate::{
    connect::Connector,
    connection::{Connection, Purpose},
    sql,
};

/// How long a poll waits for the segments before it makes do with the coordinator's locks.
const SEGMENTS_TIMEOUT: Duration = Duration::from_secs(1);

/// Reads every lock on an object that someone waits for.
pub async fn contested_locks(connection: &Connection) -> Result<Vec<Row>, Error> {
    let query = sql::contested_locks_query(&connection.client).await?;
    connection.client.query(&query, &[]).await
}

/// Reads the locks of a whole Greenplum cluster, in a task that may outlast the poll that began it.
#[derive(Default)]
pub struct SegmentLockReader {
    /// The connection, between two readings.
    idle: Option<Connection>,
    /// The reading that is under way, of which there is at most one.
    reading: JoinSet<Option<(Connection, Vec<Row>)>>,
}

impl SegmentLockReader {
    pub fn has_connection(&self) -> bool {
        self.idle.is_some() || !self.reading.is_empty()
    }

    /// Returns the cluster's contested locks, or `None` if the segments have not answered in time.
    pub async fn read(&mut self, connector: &Arc<Connector>) -> Option<Vec<Row>> {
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
    pub fn release(&mut self) {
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
