//! Polls `gp_segment_configuration`, which only the coordinator keeps.

use std::{path::PathBuf, time::Duration};

use tokio_postgres::Row;
use yagpcc_model::{Report, SegmentConfig, SegmentKey};
use yagpcc_target::Postmaster;

use crate::{callbacks::Forward, persistent::PersistentConnection};

const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// The pause after a failed poll. It is short, since until the list is read every statement lacks hosts.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const SEGMENTS: &str = "\
    select content::int4, dbid::int4, role = 'p', status = 'u', hostname::text, port::int4, datadir::text \
    from gp_segment_configuration";

fn parse_segment(row: &Row, coordinator: &Postmaster) -> Result<SegmentConfig, tokio_postgres::Error> {
    let data_directory = PathBuf::from(row.try_get::<_, &str>(6)?);
    Ok(SegmentConfig {
        key: SegmentKey { index: row.try_get(0)?, dbid: row.try_get(1)? },
        is_primary: row.try_get(2)?,
        is_up: row.try_get(3)?,
        host: row.try_get(4)?,
        port: row.try_get::<_, i32>(5)?.try_into().unwrap_or(0),
        is_stopped_here: coordinator.sees_stopped_server_in(&data_directory),
        data_directory,
    })
}

/// Polls a Greenplum coordinator's list of segments for ever. For any other server it returns at once.
pub async fn poll(server: &PersistentConnection, forward: &Forward) {
    let connector = &server.connector;
    if !connector.postmaster.product.is_greenplum() {
        return;
    }
    loop {
        let segments = server.run(|connection| async move {
            let rows = connection.client.query_typed(SEGMENTS, &[]).await?;
            rows.iter().map(|row| parse_segment(row, &connector.postmaster)).collect()
        });
        match segments.await {
            Ok(segments) => {
                forward(Report::Topology(connector.postmaster.pid, segments));
                connector.next_tick(POLL_INTERVAL).await;
            }
            Err(error) => {
                // The poll of sessions on the same connection has warned of the cause.
                tracing::debug!("cannot read gp_segment_configuration: {error}");
                connector.next_tick(RETRY_INTERVAL).await;
            }
        }
    }
}
