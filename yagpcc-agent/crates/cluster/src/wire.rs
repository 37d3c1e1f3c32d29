//! Executors' work as messages, and back. What comes from another host may be anything.

use std::sync::Arc;

use yagpcc_model::{
    ExecutorId, HostSlices, Level, Metric, MetricSet, Metrics, NodeCount, Owner, PackedSlices, Quality,
    SegmentKey, SessionExecutors, SessionRef, Timestamp, WatchedSegment, pack_metrics, unpack_metrics,
};
use yagpcc_proto::cluster::v1 as proto;

/// Up to this size, adding up the shares is cheaper than sending their sum.
const FEW_SHARES_BYTES: usize = 512;
/// No plan has more, and each costs its reader a search.
const MAX_SLICES: usize = 4096;

pub fn session(session: &SessionRef) -> proto::Session {
    let SessionRef { id, cluster_start, epoch, seen } = *session;
    proto::Session { id, cluster_start: cluster_start.map(|time| time.0), epoch, seen: seen.0 }
}

pub fn session_work<'a>(
    of: &SessionRef,
    blocks: impl IntoIterator<Item = (&'a i32, &'a PackedSlices)>,
) -> proto::SessionWork {
    let mut before = None;
    let work = |(&ccnt, block): (&i32, &PackedSlices)| {
        let mut work = proto::Work {
            ccnt,
            shares: block.packed.clone(),
            waits_for_lock: block.waits_for_lock,
            nodes: block
                .nodes
                .iter()
                .map(|((_, node), NodeCount { rows, loops })| proto::NodeCount { node, rows, loops })
                .collect(),
            ..proto::Work::default()
        };
        if block.packed.len() > FEW_SHARES_BYTES {
            pack_metrics(&block.total, &mut work.total);
            work.slices = block.slices.to_vec();
        }
        work.quality =
            block.quality.filter(|&quality| before.replace(quality) != Some(quality)).map(|quality| {
                proto::Quality {
                    level: (0..).zip(Level::ALL).find(|it| it.1 == quality.level).map_or(0, |it| it.0),
                    missing: quality.missing.bits(),
                    sampled: quality.sampled.bits(),
                    partial: quality.partial.bits(),
                }
            });
        work
    };
    proto::SessionWork { session: Some(session(of)), works: blocks.into_iter().map(work).collect() }
}

pub fn roster(of: &SessionRef, owner: &Owner, executors: impl Iterator<Item = ExecutorId>) -> proto::Roster {
    proto::Roster {
        session: Some(session(of)),
        user: owner.user.clone(),
        database: owner.database.clone(),
        executors: executors.flat_map(|id| [id.segment.index, id.segment.dbid, id.pid]).collect(),
    }
}

pub fn segment(watched: &WatchedSegment) -> proto::Segment {
    let WatchedSegment { segment: SegmentKey { index, dbid }, port, since } = *watched;
    proto::Segment { index, dbid, port: port.into(), watched_since: since.0 }
}

/// Reads one report, whose times are this many nanoseconds behind ours.
#[derive(Clone, Copy)]
pub struct Reader(pub i64);

impl Reader {
    pub const fn time(self, theirs: i64) -> Timestamp {
        Timestamp(theirs.saturating_add(self.0))
    }

    pub fn session(self, session: Option<proto::Session>) -> SessionRef {
        let proto::Session { id, cluster_start, epoch, seen } = session.unwrap_or_default();
        SessionRef { id, cluster_start: cluster_start.map(Timestamp), epoch, seen: self.time(seen) }
    }

    pub fn works(self, message: proto::SessionWork) -> impl Iterator<Item = HostSlices> {
        let (session, mut quality) = (self.session(message.session), Quality::default());
        message.works.into_iter().map(move |mut work| {
            if let Some(proto::Quality { level, missing, sampled, partial }) = work.quality {
                let [missing, sampled, partial] = [missing, sampled, partial].map(MetricSet::from_bits);
                let level = Level::ALL.get(level as usize).copied().unwrap_or_default();
                quality = Quality { level, missing, sampled, partial, ..Quality::default() };
            }
            let empty = PackedSlices {
                quality: Some(quality),
                waits_for_lock: work.waits_for_lock,
                clock_offset: self.0,
                nodes: work
                    .nodes
                    .iter()
                    .map(|&proto::NodeCount { node, rows, loops }| {
                        ((work.ccnt, node), NodeCount { rows, loops })
                    })
                    .collect(),
                ..PackedSlices::default()
            };
            let mut block = PackedSlices { packed: work.shares, ..empty };
            block.total = unpack_metrics(&work.total, Metric::LAST).unwrap_or_else(|| {
                let mut total = Metrics::default();
                for (_, share) in block.iter() {
                    total.merge(&share.metrics);
                    work.slices.push(share.slice);
                }
                total
            });
            work.slices.sort_unstable();
            work.slices.dedup();
            block.slices.extend(work.slices.into_iter().take(MAX_SLICES));
            HostSlices { session, ccnt: work.ccnt, slices: Arc::new(block) }
        })
    }

    pub fn roster(self, message: proto::Roster) -> (SessionRef, SessionExecutors) {
        let proto::Roster { session, user, database, executors } = message;
        let executors = executors
            .as_chunks()
            .0
            .iter()
            .map(|&[index, dbid, pid]| ExecutorId { segment: SegmentKey { index, dbid }, pid });
        (
            self.session(session),
            SessionExecutors {
                owner: Arc::new(Owner { user, database, ..Owner::default() }),
                executors: executors.collect(),
            },
        )
    }

    pub fn segment(self, message: &proto::Segment) -> WatchedSegment {
        let proto::Segment { index, dbid, port, watched_since } = *message;
        WatchedSegment {
            segment: SegmentKey { index, dbid },
            port: port.try_into().unwrap_or(0),
            since: self.time(watched_since),
        }
    }
}
