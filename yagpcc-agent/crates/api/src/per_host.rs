//! Upstream's services of one host: `SetQueryInfo`, `GetQueryInfo` and `AgentControl`.

use std::collections::BTreeSet;

use prost::Message;
use tonic::{Request, Response, Status};
use yagpcc_cluster::{Record, RecordKey};
use yagpcc_collector::extension::OfferError;
use yagpcc_proto::{
    AdditionalQueryStat, ControlResponse, ControlResponseStatusCode, GetInfoReq, GetQueriesInfoReq,
    GetQueriesInfoResponse, InfoRepsonse, MetricResponse, MetricResponseStatusCode, QueryData, QueryInfo,
    QueryKey, ResetStatReq, SetQueryReq, agent_control_server::AgentControl,
    get_query_info_server::GetQueryInfo, set_query_info_server::SetQueryInfo,
};
use yagpcc_wire::{time, to_wire};

use crate::{Api, MAX_REPLY_BYTES, Right, info::Reply, rows, segments};

/// So that a record with all its five texts fits in a reply.
const TEXT_BYTES: usize = 512 << 10;
/// Of a repeated field's tag and length.
const ENTRY_BYTES: usize = 5;

fn message(key: RecordKey, record: &Record) -> QueryData {
    let (tmid, status, info, metrics, failure) = match record {
        Record::Backend(it) => (
            it.key.session.epoch,
            it.status,
            rows::query_info(it, TEXT_BYTES),
            &it.metrics,
            it.failure.as_deref(),
        ),
        Record::Slice(it) => {
            let (start_time, end_time) =
                (Some(time(it.began)), it.status.is_final().then(|| time(it.observed)));
            (
                0,
                it.status,
                QueryInfo { submit_time: start_time, start_time, end_time, ..QueryInfo::default() },
                &it.metrics,
                None,
            )
        }
    };
    let error = failure.map_or("", |it| &it.message[..it.message.floor_char_boundary(TEXT_BYTES)]);
    QueryData {
        query_status: yagpcc_wire::status(status).into(),
        query_start: info.start_time.or(info.end_time),
        query_end: info.end_time,
        query_key: Some(QueryKey { tmid, ssid: key.session, ccnt: key.ccnt }),
        segment_key: Some(segments::key(key.segment)),
        query_info: Some(info),
        query_metrics: Some(to_wire(metrics)),
        additional_stat: Some(AdditionalQueryStat { error_message: error.into() }),
        slice_id: key.slice.into(),
    }
}

/// On the port for upstream's master, a request has no right and needs none.
fn check_may_clear<T>(request: &Request<T>) -> Result<(), Status> {
    if request.extensions().get::<Right>() == Some(&Right::Read) {
        return Err(Status::permission_denied("the read token changes nothing; send the one in admin.token"));
    }
    Ok(())
}

#[tonic::async_trait]
impl SetQueryInfo for Api {
    async fn set_metric_query(&self, request: Request<SetQueryReq>) -> Reply<MetricResponse> {
        let (receipt, stored) = tokio::sync::oneshot::channel();
        self.collector.extension.offer(request.into_inner(), 0, Some(receipt)).map_err(
            |error| match error {
                OfferError::Bad(why) => Status::invalid_argument(why.to_string()),
                OfferError::Full => Status::unavailable(error.to_string()),
            },
        )?;
        // The receipt is given by being dropped.
        let _ = stored.await;
        Ok(Response::new(MetricResponse {
            error_code: MetricResponseStatusCode::Success.into(),
            error_text: "Ok".into(),
        }))
    }
}

#[tonic::async_trait]
impl GetQueryInfo for Api {
    async fn get_metric_queries(&self, request: Request<GetQueriesInfoReq>) -> Reply<GetQueriesInfoResponse> {
        if request.get_ref().clear_sent {
            check_may_clear(&request)?;
        }
        let GetQueriesInfoReq { filter_queries, from_time, to_time, clear_sent } = request.into_inner();
        let wanted: BTreeSet<_> = filter_queries.iter().map(|key| (key.ssid, key.ccnt)).collect();
        let is_in_order = |earlier: Option<prost_types::Timestamp>, later: Option<prost_types::Timestamp>| {
            earlier.zip(later).is_none_or(|(a, b)| (a.seconds, a.nanos) <= (b.seconds, b.nanos))
        };
        let mut records = self.records.lock();
        if records.limit == 0 {
            return Err(Status::failed_precondition(
                "this agent keeps no records to be pulled; start it with --upstream-listen",
            ));
        }
        let (mut keys, mut queries_data, mut bytes) = (Vec::new(), Vec::new(), 0);
        for (key, record) in
            records.list().filter(|(key, _)| wanted.is_empty() || wanted.contains(&(key.session, key.ccnt)))
        {
            let data = message(key, &record);
            if !is_in_order(from_time, data.query_start) || !is_in_order(data.query_end, to_time) {
                continue;
            }
            bytes += data.encoded_len() + ENTRY_BYTES;
            match (bytes > MAX_REPLY_BYTES, wanted.is_empty()) {
                (true, true) => break,
                (true, false) => {
                    return Err(Status::resource_exhausted(
                        "those records are over 4 MiB; ask for fewer queries",
                    ));
                }
                (false, _) => keys.push(key),
            }
            queries_data.push(data);
        }
        if clear_sent {
            records.clear(keys);
        }
        Ok(Response::new(GetQueriesInfoResponse { queries_data }))
    }
}

#[tonic::async_trait]
impl AgentControl for Api {
    async fn reset_stat(&self, request: Request<ResetStatReq>) -> Reply<ControlResponse> {
        check_may_clear(&request)?;
        self.records.lock().reset();
        Ok(Response::new(ControlResponse {
            error_code: ControlResponseStatusCode::Success.into(),
            error_text: "Ok".into(),
        }))
    }

    async fn get_agent_info(&self, _: Request<GetInfoReq>) -> Reply<InfoRepsonse> {
        let resident = procfs::process::Process::myself()
            .and_then(|it| it.statm())
            .map_or(0, |it| it.resident * procfs::page_size());
        let mut records = self.records.lock();
        let queries: BTreeSet<_> = records.list().map(|(key, _)| (key.session, key.ccnt)).collect();
        Ok(Response::new(InfoRepsonse {
            version: env!("CARGO_PKG_VERSION").into(),
            reset_time: Some(time(records.reset_at)),
            queries_count: queries.len() as u64,
            queries_wiped_out: records.cleared + records.evicted,
            num_gc: records.evicted,
            heap_inuse: resident,
            heap_alloc: resident,
            ..InfoRepsonse::default()
        }))
    }
}
