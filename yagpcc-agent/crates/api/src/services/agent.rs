//! The `yagpcc.ext.v1.Agent` service.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

use tonic::{Request, Response, Status};
use yagpcc_model::{
    CollectorStatus, ExtensionCounts, Limitation, Metric, QueryDetails, QueryKind, QueryRecord,
    SegmentConfig, SegmentHosts, ServerName, SessionKey, Timestamp, UNNUMBERED,
};
use yagpcc_proto::ext::v1::{self as ext, agent_server::Agent};
use yagpcc_store::{KnownServer, Store};
use yagpcc_wire::{fit_in_reply, query_slices, query_stat, segment_key, session_key};

use crate::{
    api::Api,
    auth::Right,
    requests::{Reply, query_key},
};

const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 10_000;

/// What `GetStatus` copies of one server.
struct ServerSnapshot {
    server: KnownServer,
    level: &'static str,
    /// Whether an agent follows each of its segments.
    followed: Vec<bool>,
}

impl ServerSnapshot {
    fn of(server: &KnownServer, store: &Store) -> Self {
        Self {
            server: server.clone(),
            level: store.servers().level_of(&server.info).name(),
            followed: server
                .segments
                .iter()
                .map(|segment| store.coverage().follower(segment).is_some())
                .collect(),
        }
    }

    fn into_message(self, collector: &CollectorStatus) -> ext::Server {
        let KnownServer { info, connection_error, segments, .. } = self.server;
        let status = collector.servers.iter().find(|status| status.pid == info.pid);
        let audited = status.map(|status| status.audited).unwrap_or_default();
        let gap = |Limitation { what, why, remedy }| ext::Gap { what, why, remedy };
        let segment = |(segment, watched): (&SegmentConfig, bool)| ext::Segment {
            segment_key: Some(segment_key(segment.key)),
            primary: segment.is_primary,
            up: segment.is_up,
            hostname: segment.host.clone(),
            port: segment.port.into(),
            watched,
        };
        ext::Server {
            collector_level: self.level.into(),
            audited_cpu_seconds: Duration::from_nanos(audited.used).as_secs_f64(),
            unattributed_cpu_seconds: Duration::from_nanos(audited.unattributed).as_secs_f64(),
            tm_id: info.epoch.unwrap_or(0).into(),
            pid: info.pid.into(),
            data_directory: info.data_directory.display().to_string(),
            version: info.version,
            gaps: info.limitations.into_iter().map(gap).collect(),
            connection_error: connection_error.unwrap_or_default(),
            segment_key: info.segment.map(segment_key),
            segments: segments.iter().zip(self.followed).map(segment).collect(),
        }
    }
}

fn mirror(name: &ServerName) -> ext::Mirror {
    ext::Mirror {
        server: name.title.clone(),
        data_directory: name.data_directory.display().to_string(),
        segment_key: name.segment.map(segment_key),
    }
}

/// The `limit` statements and buckets with the most CPU time.
fn costliest(store: &Store, request: &ext::ListCostliestQueriesRequest, limit: usize) -> Vec<QueryRecord> {
    let max_depth = if request.nested { u32::MAX } else { 0 };
    let mut ranked = Vec::new();
    for statement in store.precise() {
        let is_of_session = request.sess_id == 0 || request.sess_id == i64::from(statement.key.session.id);
        if is_of_session && statement.depth <= max_depth {
            ranked.push((statement.total()[Metric::Cpu], QueryRecord::Precise(Arc::clone(statement))));
        }
    }
    // A bucket has the statements of many sessions.
    if request.sess_id == 0 {
        for bucket in store.costliest_buckets(limit, max_depth) {
            ranked.push((
                bucket.metrics[Metric::Cpu],
                QueryRecord::Aggregated(bucket.latest_key, Box::new(bucket.shown_under_latest())),
            ));
        }
    }
    ranked.sort_unstable_by_key(|(cpu, record)| (Reverse(*cpu), record.key()));
    ranked.into_iter().take(limit).map(|(_, record)| record).collect()
}

/// What `ListExecutors` copies of one session.
struct ExecutorsSession {
    hosts: SegmentHosts,
    is_orphaned: bool,
}

#[tonic::async_trait]
impl Agent for Api {
    async fn get_status(&self, _: Request<ext::GetStatusRequest>) -> Reply<ext::AgentStatus> {
        let problems = self.node.status().problems;
        let store = self.store.read();
        let collector = store.servers().collector().clone();
        let level = store.servers().level();
        let level_reason = store.servers().level_reason();
        let servers: Vec<_> =
            store.servers().iter().map(|server| ServerSnapshot::of(server, &store)).collect();
        drop(store);

        let ExtensionCounts { messages, dropped, skipped, refused } = (self.extension_counts)();
        let probes = collector.probes.iter().map(|probe| ext::Probe {
            name: probe.name.into(),
            attached: probe.attached,
            hits: probe.hits,
        });
        Ok(Response::new(ext::AgentStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            problems,
            collector_level: level.name().into(),
            nested_statements: collector.nested,
            level_reason,
            level_changes: collector.level_changes,
            overhead_budget: collector.budget,
            overhead: collector.overhead,
            statements: self.counters.statements(),
            dropped_records: collector.dropped,
            skipped_hits: collector.skipped_hits,
            untracked_processes: collector.untracked,
            probes: probes.collect(),
            servers: servers.into_iter().map(|server| server.into_message(&collector)).collect(),
            mirrors: collector.mirrors.iter().map(mirror).collect(),
            page_size_bytes: procfs::page_size(),
            extension: Some(ext::ExtensionCounts { messages, dropped, skipped, refused }),
        }))
    }

    async fn list_costliest_queries(
        &self,
        request: Request<ext::ListCostliestQueriesRequest>,
    ) -> Reply<ext::ListCostliestQueriesResponse> {
        let limit = match usize::try_from(request.get_ref().limit) {
            Ok(0) => DEFAULT_LIMIT,
            Ok(limit @ ..=MAX_LIMIT) => limit,
            _ => return Err(Status::invalid_argument(format!("limit must be between 0 and {MAX_LIMIT}"))),
        };
        let store = self.store.read();
        let now = Timestamp::now();
        let mut copies = Vec::new();
        for record in costliest(&store, request.get_ref(), limit) {
            let coverage = store.coverage_of(record.work_span(), &self.identity.hostname, now);
            let context = store.query_context(record.key().session, now);
            copies.push((record, coverage, context));
        }
        drop(store);

        let stats = copies.into_iter().map(|(record, coverage, context)| {
            query_stat(&QueryDetails::of(&record, coverage), &context, &self.identity, now)
        });
        Ok(Response::new(ext::ListCostliestQueriesResponse { queries: fit_in_reply(stats).messages }))
    }

    async fn get_query_slices(
        &self,
        request: Request<ext::GetQuerySlicesRequest>,
    ) -> Reply<ext::QuerySlices> {
        let request = request.into_inner();
        let key = query_key(request.query_key)?;
        let (query, context) = self.find_query(key).await?;
        let QueryKind::Precise(execution) = &query.kind else {
            return Err(Status::failed_precondition(format!(
                "query {key} was short, and only its bucket's total is kept; lower --min-precise-duration"
            )));
        };
        Ok(Response::new(query_slices(
            query.key,
            execution,
            &request.slice_ids,
            &context.hosts,
            &self.identity,
        )))
    }

    async fn get_query_plan(&self, request: Request<ext::GetQueryPlanRequest>) -> Reply<ext::QueryPlan> {
        super::agent_plan::plan(self, request.into_inner()).await.map(Response::new)
    }

    async fn get_totals(&self, _: Request<ext::GetTotalsRequest>) -> Reply<ext::RunningTotals> {
        Ok(Response::new(self.counters.totals()))
    }

    async fn get_load(&self, _: Request<ext::GetLoadRequest>) -> Reply<ext::Load> {
        Ok(Response::new(self.counters.load()))
    }

    async fn create_console_link(
        &self,
        request: Request<ext::CreateConsoleLinkRequest>,
    ) -> Reply<ext::ConsoleLink> {
        let right = match request.extensions().get::<Right>() {
            Some(&own) if !request.get_ref().read_only => own,
            _ => Right::Read,
        };
        Ok(Response::new(ext::ConsoleLink { url: self.access.make_link(right)? }))
    }

    async fn list_executors(
        &self,
        request: Request<ext::ListExecutorsRequest>,
    ) -> Reply<ext::ListExecutorsResponse> {
        let request = request.into_inner();
        let store = self.store.read();
        let is_orphaned = |key| store.session(key).is_some_and(|session| session.is_orphaned);
        let executors = store.executors(|key: SessionKey| {
            (request.sess_id == 0 || request.sess_id == i64::from(key.id))
                && (!request.only_orphans || is_orphaned(key))
        });
        let mut sessions = BTreeMap::new();
        for key in executors.iter().map(|executor| executor.session) {
            let copy = || ExecutorsSession { hosts: store.segment_hosts(key), is_orphaned: is_orphaned(key) };
            sessions.entry(key).or_insert_with(copy);
        }
        drop(store);

        let list = fit_in_reply(executors.into_iter().map(|executor| {
            let session = &sessions[&executor.session];
            ext::Executor {
                session_key: Some(session_key(executor.session)),
                segment_key: Some(segment_key(executor.id.segment)),
                hostname: session.hosts.name(executor.id.segment).unwrap_or(&self.identity.hostname).into(),
                // An executor that only an extension has told of has a made-up pid.
                pid: if executor.id.pid < UNNUMBERED { executor.id.pid.into() } else { 0 },
                ccnt: executor.ccnt,
                orphan: session.is_orphaned,
            }
        }));
        Ok(Response::new(ext::ListExecutorsResponse {
            executors: list.messages,
            truncated: list.is_truncated,
        }))
    }
}
