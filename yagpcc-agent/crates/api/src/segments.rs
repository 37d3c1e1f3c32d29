//! Segments, slices and executors as the API's messages.

use std::collections::BTreeMap;

use prost::Message;
use yagpcc_model::{
    BusiestProcesses, ExecutorId, Metric, SegmentKey, SegmentWork, SessionKey, Skew, SliceStats, Statement,
};
use yagpcc_proto::{self as proto, ext::v1 as ext};
use yagpcc_store::QueryRecord;
use yagpcc_wire::{breakdown, time, to_wire};

use crate::{MAX_REPLY_BYTES, rows::View};

/// Room for the rest of a reply.
const LIST_BYTES: usize = MAX_REPLY_BYTES - (256 << 10);

pub const fn key(segment: SegmentKey) -> proto::SegmentKey {
    proto::SegmentKey { dbid: segment.dbid, segindex: segment.index }
}

pub fn skew_message(skew: Skew) -> proto::Skew {
    proto::Skew { skew: skew.ratio, segindex: skew.busiest, slice_id: skew.slice.into() }
}

pub fn skew(statement: &Statement) -> Option<proto::Skew> {
    statement.segment_work()?.skew().map(skew_message)
}

/// As many as fit in a reply, and whether there were more.
pub fn fitting<M: Message>(messages: impl Iterator<Item = M>) -> (Vec<M>, bool) {
    let mut bytes = 0;
    let fits = |message: &M| {
        bytes += message.encoded_len() + prost::length_delimiter_len(message.encoded_len()) + 1;
        bytes < LIST_BYTES
    };
    (messages.take_while(fits).collect(), bytes >= LIST_BYTES)
}

/// The only entry that a server with no segments has.
fn whole_as_segment(whole: &proto::QueryStat) -> proto::SegmentMetrics {
    proto::SegmentMetrics {
        cluster_id: whole.cluster_id.clone(),
        hostname: whole.hostname.clone(),
        collect_time: whole.collect_time,
        segment_key: Some(key(SegmentKey::COORDINATOR)),
        query_status: whole.query_status,
        start_time: whole.start_time,
        end_time: whole.end_time,
        segment_metrics: whole.total_query_metrics,
        query_key: whole.query_key,
        query_info: None,
        time_breakdown: whole.time_breakdown,
    }
}

/// The breakdown of the process that holds a segment's others up, over the time that the segment took part.
fn segment_breakdown(segment: SegmentKey, processes: &[SliceStats]) -> Option<proto::TimeBreakdown> {
    let busiest = processes.iter().max_by_key(|share| share.own_time())?;
    let began = processes.iter().map(|share| share.began).min()?;
    let observed = processes.iter().map(|share| share.observed).max()?;

    // Once it has finished, the segment's time goes on for as long as the others wait.
    let longest_wait = processes.iter().map(|share| share.metrics[Metric::InterconnectWait]).max()?;
    let longer = longest_wait.saturating_sub(busiest.metrics[Metric::InterconnectWait]);
    let mut metrics = busiest.metrics.clone();
    metrics.add(Metric::InterconnectWait, observed.nanos_since(busiest.observed).min(longer));
    breakdown(&metrics, observed.nanos_since(began), (segment.index, busiest.slice))
}

impl View<'_> {
    /// As `gp_segment_configuration` names it.
    fn host(&self, session: SessionKey, segment: SegmentKey) -> &str {
        if let Some(host) = self.stored.and_then(|stored| stored.hosts.get(&segment)) {
            return host;
        }
        let named = self.store.coordinator(session).and_then(|coordinator| coordinator.host_of(segment));
        named.or_else(|| self.store.coverage.host_of(segment)).unwrap_or(&self.place.hostname)
    }

    /// This one, and those of the session's executors, by the cluster's names and by their agents'.
    pub fn hosts_of(&self, session: SessionKey) -> impl Iterator<Item = &str> {
        let names = move |ExecutorId { segment, .. }| {
            [Some(self.host(session, segment)), self.store.coverage.host_of(segment)]
        };
        [&*self.place.hostname].into_iter().chain(self.store.places_of(session).flat_map(names).flatten())
    }

    pub fn with_segments(&self, found: &QueryRecord, mut stat: proto::QueryStat) -> proto::TotalQueryData {
        let segment_query_metrics = match found {
            QueryRecord::Precise(statement) => self.segments(statement, &mut stat),
            // A bucket keeps only its total.
            QueryRecord::Aggregated(_, bucket) => {
                Vec::from_iter((!bucket.is_distributed).then(|| whole_as_segment(&stat)))
            }
        };
        proto::TotalQueryData { query_stat: Some(stat), segment_query_metrics }
    }

    /// Each segment's part of `whole`, which gets the breakdown that only those can give.
    fn segments(&self, statement: &Statement, whole: &mut proto::QueryStat) -> Vec<proto::SegmentMetrics> {
        let elapsed = statement.metrics[Metric::Elapsed];
        let backend = (statement.coordinator().index, -1);
        let mut busiest = BusiestProcesses::default();
        let mut parts = Vec::with_capacity(self.store.coverage.segments() + 1);
        statement.for_each_segment(|segment, processes| {
            for executor in processes.iter().filter(|share| share.slice >= 0) {
                busiest.add(segment, executor);
            }
            let time_breakdown = if segment == statement.coordinator() {
                breakdown(&statement.metrics, elapsed, backend)
            } else {
                segment_breakdown(segment, processes)
            };
            let Some((share, others)) = processes.split_first_mut() else { return };
            for other in others {
                share.merge(other);
            }
            parts.push(proto::SegmentMetrics {
                cluster_id: whole.cluster_id.clone(),
                hostname: self.host(statement.key.session, segment).into(),
                collect_time: Some(time(share.observed)),
                segment_key: Some(key(segment)),
                query_status: yagpcc_wire::status(share.status).into(),
                start_time: Some(time(share.began)),
                end_time: share.status.is_final().then(|| time(share.observed)),
                segment_metrics: Some(to_wire(&share.metrics)),
                query_key: whole.query_key,
                query_info: None,
                time_breakdown,
            });
        });
        let time = busiest.divide(&statement.metrics);
        let place = time.slowest.map_or(backend, |(segment, slice)| (segment.index, slice));
        whole.time_breakdown = breakdown(&time.times, elapsed, place);
        parts
    }

    /// With no `wanted` ones, every slice.
    pub fn slices(&self, statement: &Statement, wanted: &[i64]) -> ext::QuerySlices {
        let session = statement.key.session;
        let wanted: foldhash::HashSet<_> = wanted.iter().collect();
        let cells = statement.slices_by(|segment, slice| (i64::from(slice), segment)).into_iter();
        let cells = cells.filter(|((slice, _), _)| wanted.is_empty() || wanted.contains(slice));
        let (slices, truncated) = fitting(cells.map(|((slice_id, segment), share)| ext::SliceMetrics {
            slice_id,
            segment_key: Some(key(segment)),
            hostname: self.host(session, segment).into(),
            status: yagpcc_wire::status(share.status).into(),
            start_time: Some(time(share.began)),
            end_time: share.status.is_final().then(|| time(share.observed)),
            metrics: Some(to_wire(&share.metrics)),
        }));

        let mut hosts = BTreeMap::<_, u64>::new();
        let own = (statement.coordinator(), statement.metrics[Metric::PrivateBytes]);
        let peaks = statement.segment_work().into_iter().flat_map(SegmentWork::private_bytes);
        for (segment, bytes) in peaks.map(|(executor, bytes)| (executor.segment, bytes)).chain([own]) {
            let sum = hosts.entry(self.host(session, segment)).or_default();
            *sum = sum.saturating_add(bytes);
        }
        let hosts = hosts
            .into_iter()
            .map(|(host, private_bytes)| ext::HostMemory { hostname: host.into(), private_bytes });
        ext::QuerySlices {
            query_key: Some(yagpcc_wire::key(statement.key)),
            slices,
            truncated,
            skew: skew(statement),
            hosts: hosts.collect(),
        }
    }

    pub fn executors(&self, request: ext::ListExecutorsRequest) -> ext::ListExecutorsResponse {
        let is_orphan = |session| self.store.session(session).is_some_and(|session| session.is_orphaned);
        let is_wanted = |session: SessionKey| {
            [0, session.id.into()].contains(&request.sess_id) && (!request.only_orphans || is_orphan(session))
        };
        let (executors, truncated) =
            fitting(self.store.executors(is_wanted).into_iter().map(|(session, id, ccnt)| ext::Executor {
                session_key: Some(proto::SessionKey {
                    sess_id: session.id.into(),
                    tm_id: session.epoch.into(),
                }),
                segment_key: Some(key(id.segment)),
                hostname: self.host(session, id.segment).into(),
                pid: if id.pid < yagpcc_model::UNNUMBERED { id.pid.into() } else { 0 },
                ccnt,
                orphan: is_orphan(session),
            }));
        ext::ListExecutorsResponse { executors, truncated }
    }
}
