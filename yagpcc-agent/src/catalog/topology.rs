//! Polls `gp_segment_configuration`, which only the coordinator keeps.

use std::time::Duration;

use tokio_postgres::Row;

use super::{Forward, link::Link};
use crate::model::{Report, Segment, SegmentKey};

const EVERY: Duration = Duration::from_secs(5);
/// Until it has been read, every statement is marked as lacking hosts.
const RETRY_EVERY: Duration = Duration::from_millis(500);
const SEGMENTS: &str = "\
    select content::int4, dbid::int4, role = 'p', status = 'u', hostname::text, port::int4 from gp_segment_configuration";

fn segment(row: &Row) -> Result<Segment, tokio_postgres::Error> {
    Ok(Segment {
        key: SegmentKey { index: row.try_get(0)?, dbid: row.try_get(1)? },
        is_primary: row.try_get(2)?,
        is_up: row.try_get(3)?,
        host: row.try_get(4)?,
        port: row.try_get::<_, i32>(5)?.try_into().unwrap_or(0),
    })
}

pub async fn poll(link: &Link, forward: &Forward) {
    while link.connector.is_greenplum() {
        let read = link.run(|connection| async move {
            connection.client.query_typed(SEGMENTS, &[]).await?.iter().map(segment).collect()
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
