//! The `yagpcc.ext.v1.Agent` service.

use std::{cmp::Reverse, time::Duration};

use tonic::{Request, Status};
use yagpcc_model::{ExtensionCounts, Metric, ServerName};
use yagpcc_proto::ext::v1::{
    AgentStatus, ConsoleLink, CreateConsoleLinkRequest, Gap, GetLoadRequest, GetQuerySlicesRequest,
    GetStatusRequest, GetTotalsRequest, ListCostliestQueriesRequest, ListCostliestQueriesResponse,
    ListExecutorsRequest, ListExecutorsResponse, Load, Mirror, Probe, QuerySlices, RunningTotals, Segment,
    Server, agent_server::Agent,
};
use yagpcc_store as store;
use yagpcc_store::{QueryRecord, Store};

use crate::{Api, Right, errors::query_key, info::Reply, rows::View, segments, totals};

const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 10_000;

fn server(server: &store::Server, store: &Store) -> Server {
    let info = &server.info;
    let status = store.collector.servers.iter().find(|status| status.pid == info.pid);
    let audited = status.map(|status| status.audited).unwrap_or_default();
    Server {
        collector_level: store.level_of(info).name().into(),
        audited_cpu_seconds: Duration::from_nanos(audited.used).as_secs_f64(),
        unattributed_cpu_seconds: Duration::from_nanos(audited.unattributed).as_secs_f64(),
        tm_id: info.epoch.unwrap_or(0).into(),
        pid: info.pid.into(),
        data_directory: info.data_directory.display().to_string(),
        version: info.version.clone(),
        gaps: info
            .limitations
            .iter()
            .cloned()
            .map(|gap| Gap { what: gap.what, why: gap.why, remedy: gap.remedy })
            .collect(),
        connection_error: server.connection_error.clone().unwrap_or_default(),
        segment_key: info.segment.map(segments::key),
        segments: server
            .segments
            .iter()
            .map(|segment| Segment {
                segment_key: Some(segments::key(segment.key)),
                primary: segment.is_primary,
                up: segment.is_up,
                hostname: segment.host.clone(),
                port: segment.port.into(),
                watched: store.coverage.follower(segment).is_some(),
            })
            .collect(),
    }
}

fn mirror(name: &ServerName) -> Mirror {
    Mirror {
        server: name.title.clone(),
        data_directory: name.data_directory.display().to_string(),
        segment_key: name.segment.map(segments::key),
    }
}

#[tonic::async_trait]
impl Agent for Api {
    async fn get_status(&self, _: Request<GetStatusRequest>) -> Reply<AgentStatus> {
        let problems = self.node.status().problems;
        self.answer(false, |view| {
            let collector = &view.store.collector;
            let ExtensionCounts { messages, dropped, skipped, refused } = self.collector.extension.counts();
            let probes = collector.probes.iter().map(|probe| Probe {
                name: probe.name.into(),
                attached: probe.attached,
                hits: probe.hits,
            });
            Ok(AgentStatus {
                version: env!("CARGO_PKG_VERSION").into(),
                problems,
                collector_level: view.store.level().name().into(),
                nested_statements: collector.nested,
                level_reason: view.store.level_reason(),
                level_changes: collector.level_changes,
                overhead_budget: collector.budget,
                overhead: collector.overhead,
                statements: view.store.statements,
                dropped_records: collector.dropped,
                skipped_hits: collector.skipped_hits,
                untracked_processes: collector.untracked,
                probes: probes.collect(),
                servers: view.store.servers.iter().map(|it| server(it, view.store)).collect(),
                mirrors: collector.mirrors.iter().map(mirror).collect(),
                page_size_bytes: procfs::page_size(),
                extension: Some(yagpcc_proto::ext::v1::ExtensionCounts {
                    messages,
                    dropped,
                    skipped,
                    refused,
                }),
            })
        })
    }

    async fn list_costliest_queries(
        &self,
        request: Request<ListCostliestQueriesRequest>,
    ) -> Reply<ListCostliestQueriesResponse> {
        let ListCostliestQueriesRequest { limit, nested, sess_id } = request.into_inner();
        let limit = match usize::try_from(limit) {
            Ok(0) => DEFAULT_LIMIT,
            Ok(limit @ ..=MAX_LIMIT) => limit,
            _ => return Err(Status::invalid_argument(format!("limit must be between 0 and {MAX_LIMIT}"))),
        };
        self.answer(false, |view| {
            let buckets = if sess_id == 0 { view.store.costliest_buckets(limit, nested) } else { Vec::new() };
            let precise = view.store.precise().filter(|s| {
                (nested || s.depth == 0) && (sess_id == 0 || sess_id == i64::from(s.key.session.id))
            });
            let precise =
                precise.map(|statement| (statement.total()[Metric::Cpu], statement.key, Ok(statement)));
            let mut ranked: Vec<_> = precise
                .chain(buckets.iter().map(|bucket| (bucket.metrics[Metric::Cpu], bucket.latest, Err(bucket))))
                .collect();
            ranked.sort_unstable_by_key(|&(cpu, key, _)| (Reverse(cpu), key));

            let stats = ranked.into_iter().take(limit).map(|(_, key, found)| {
                found.map_or_else(|bucket| view.aggregated(key, bucket), |one| view.precise(one))
            });
            Ok(ListCostliestQueriesResponse { queries: segments::fitting(stats).0 })
        })
    }

    async fn get_query_slices(&self, request: Request<GetQuerySlicesRequest>) -> Reply<QuerySlices> {
        let key = query_key(request.get_ref().query_key)?;
        let live = self.store.read().query(key);
        let (found, stored) = if let Some(found) = live {
            (found, None)
        } else {
            let stored = self.recall(key).await?;
            (stored.in_parts(), Some(stored))
        };
        self.answer(false, |view| match found {
            QueryRecord::Precise(statement) => {
                Ok(View { stored: stored.as_ref(), ..*view }.slices(&statement, &request.get_ref().slice_ids))
            }
            QueryRecord::Aggregated(..) => Err(Status::failed_precondition(format!(
                "query {key} was short, and only its bucket's total is kept; lower --min-precise-duration"
            ))),
        })
    }

    async fn get_totals(&self, _: Request<GetTotalsRequest>) -> Reply<RunningTotals> {
        self.answer(false, |view| Ok(totals::totals(&view.store.tally)))
    }

    async fn get_load(&self, _: Request<GetLoadRequest>) -> Reply<Load> {
        self.answer(false, |view| Ok(totals::load(&view.store.tally)))
    }

    async fn create_console_link(&self, request: Request<CreateConsoleLinkRequest>) -> Reply<ConsoleLink> {
        let right = request.extensions().get::<Right>().filter(|_| !request.get_ref().read_only);
        Ok(tonic::Response::new(ConsoleLink { url: self.links.make(right.copied().unwrap_or(Right::Read))? }))
    }

    async fn list_executors(&self, request: Request<ListExecutorsRequest>) -> Reply<ListExecutorsResponse> {
        self.answer(false, |view| Ok(view.executors(request.into_inner())))
    }
}
