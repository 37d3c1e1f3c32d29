//! Polls `gp_segment_configuration`, which only the coordinator keeps.

use std::{path::PathBuf, time::Duration};

use tokio_postgres::Row;
use yagpcc_model::{Report, SegmentConfig, SegmentKey};
use yagpcc_target::Postmaster;

use crate::{Forward, link::Link};

const EVERY: Duration = Duration::from_secs(5);
/// Until it has been read, every statement is marked as lacking hosts.
const RETRY_EVERY: Duration = Duration::from_millis(500);
const SEGMENTS: &str = "\
    select content::int4, dbid::int4, role = 'p', status = 'u', hostname::text, port::int4, datadir::text \
    from gp_segment_configuration";

fn segment(row: &Row, coordinator: &Postmaster) -> Result<SegmentConfig, tokio_postgres::Error> {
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

pub async fn poll(link: &Link, forward: &Forward) {
    while link.connector.is_greenplum() {
        let read = link.run(|connection| async move {
            let rows = connection.client.query_typed(SEGMENTS, &[]).await?;
            rows.iter().map(|row| segment(row, &link.connector.postmaster)).collect()
        });
        match read.await {
            Ok(segments) => {
                forward(Report::Topology(link.connector.postmaster.pid, segments));
                link.connector.next_beat(EVERY).await;
            }
            // The poll of sessions on the same connection has said why.
            Err(error) => {
                tracing::debug!("cannot read gp_segment_configuration: {error}");
                link.connector.next_beat(RETRY_EVERY).await;
            }
        }
    }
}
