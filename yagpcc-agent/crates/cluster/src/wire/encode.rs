//! Makes the messages that a segment agent reports.

use yagpcc_model::{ExecutorId, Owner, PackedSlices, SegmentKey, SessionRef, WatchedSegment, pack_metrics};
use yagpcc_proto::cluster::v1 as proto;

use super::quality;

/// Packed slices up to this size go without their total: adding them up is cheaper than sending it.
const MAX_BYTES_WITHOUT_TOTAL: usize = 512;

pub fn session(session: &SessionRef) -> proto::Session {
    let SessionRef { id, cluster_start, epoch, seen } = *session;
    proto::Session { id, cluster_start: cluster_start.map(|time| time.0), epoch, seen: seen.0 }
}

/// Encodes one session's statements, each given by its command count and its slices.
///
/// A statement's quality is sent only if it differs from the last one sent.
pub fn session_work<'a>(
    session_ref: &SessionRef,
    statements: impl ExactSizeIterator<Item = (i32, &'a PackedSlices)>,
) -> proto::SessionWork {
    let mut works = Vec::with_capacity(statements.len());
    let mut last_quality = None;
    for (ccnt, slices) in statements {
        let mut work = statement_work(ccnt, slices);
        if slices.quality.is_some() && slices.quality != last_quality {
            last_quality = slices.quality;
            work.quality = slices.quality.map(quality::encode);
        }
        works.push(work);
    }
    proto::SessionWork { session: Some(session(session_ref)), works }
}

/// Encodes one statement's slices, without their quality.
fn statement_work(ccnt: i32, slices: &PackedSlices) -> proto::Work {
    let mut work = proto::Work {
        ccnt,
        shares: slices.packed.clone(),
        waits_for_lock: slices.waits_for_lock,
        nodes: slices.nodes.0.clone(),
        ..proto::Work::default()
    };
    if slices.packed.len() > MAX_BYTES_WITHOUT_TOTAL {
        pack_metrics(&slices.total, &mut work.total);
        work.slices = slices.slices.to_vec();
    }
    work
}

/// Encodes the list of a session's executors, as three numbers for each.
pub fn roster(
    session_ref: &SessionRef,
    owner: &Owner,
    executors: impl Iterator<Item = ExecutorId>,
) -> proto::Roster {
    proto::Roster {
        session: Some(session(session_ref)),
        user: owner.user.clone(),
        database: owner.database.clone(),
        executors: executors.flat_map(|id| [id.segment.index, id.segment.dbid, id.pid]).collect(),
    }
}

pub fn segment(watched: &WatchedSegment) -> proto::Segment {
    let WatchedSegment { segment: SegmentKey { index, dbid }, port, since } = *watched;
    proto::Segment { index, dbid, port: port.into(), watched_since: since.0 }
}
