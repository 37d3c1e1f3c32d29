//! The `yagpcc.ext.v1.Agent` service.

use std::cmp::Reverse;

use prost::Message;
use tonic::{Request, Status};
use yagpcc_proto::ext::v1::{
    AgentStatus, Gap, GetStatusRequest, ListCostliestQueriesRequest, ListCostliestQueriesResponse, Probe,
    Server, agent_server::Agent,
};

use super::{Api, MAX_REPLY_BYTES, info::Reply};
use crate::{model::Metric, store};

const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 10_000;

fn server(server: &store::Server) -> Server {
    let info = &server.info;
    Server {
        tm_id: info.epoch.unwrap_or(0).into(),
        pid: info.pid.into(),
        data_directory: info.data_directory.display().to_string(),
        version: info.version.clone(),
        gaps: info
            .gaps
            .iter()
            .cloned()
            .map(|gap| Gap { what: gap.what, why: gap.why, remedy: gap.remedy })
            .collect(),
        connection_error: server.connection_error.clone().unwrap_or_default(),
    }
}

#[tonic::async_trait]
impl Agent for Api {
    async fn get_status(&self, _: Request<GetStatusRequest>) -> Reply<AgentStatus> {
        self.answer(false, |view| {
            let collector = &view.store.collector;
            let probes = collector.probes.iter().map(|probe| Probe {
                name: probe.name.into(),
                attached: probe.attached,
                hits: probe.hits,
            });
            Ok(AgentStatus {
                version: env!("CARGO_PKG_VERSION").into(),
                collector_level: collector.level.name().into(),
                nested_statements: collector.nested,
                level_reason: collector.reason.clone(),
                level_changes: collector.level_changes,
                overhead_budget: collector.budget,
                overhead: collector.overhead,
                statements: view.store.statements,
                dropped_records: collector.dropped,
                untracked_processes: collector.untracked,
                probes: probes.collect(),
                servers: view.store.servers.iter().map(server).collect(),
                page_size_bytes: procfs::page_size(),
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

            let mut bytes = 0;
            let stats = ranked.into_iter().take(limit).map(|(_, key, found)| {
                found.map_or_else(|bucket| view.aggregated(key, bucket), |one| view.precise(one))
            });
            let fitting = stats.take_while(|stat| {
                bytes += stat.encoded_len() + prost::length_delimiter_len(stat.encoded_len()) + 1;
                bytes < MAX_REPLY_BYTES
            });
            Ok(ListCostliestQueriesResponse { queries: fitting.collect() })
        })
    }
}
