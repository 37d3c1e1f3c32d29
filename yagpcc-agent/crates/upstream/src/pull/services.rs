//! `SetQueryInfo`, `GetQueryInfo` and `AgentControl`.

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::Mutex;
use prost::Message;
use tonic::{Request, Response, Status};
use yagpcc_api::{GuardedRoutes, MAX_REQUEST_BYTES, Reply, Right};
use yagpcc_host::{LocalHost, ProcessScope};
use yagpcc_proto::{
    AdditionalQueryStat, ControlResponse, ControlResponseStatusCode, GetHostStatReq, GetHostStatResponse,
    GetInfoReq, GetPidProcInfoReq, GetPidProcInfoResponse, GetQueriesInfoReq, GetQueriesInfoResponse,
    InfoRepsonse, MetricResponse, MetricResponseStatusCode, QueryData, QueryInfo, QueryKey, ResetStatReq,
    SetQueryReq,
    agent_control_server::{AgentControl, AgentControlServer},
    get_query_info_server::{GetQueryInfo, GetQueryInfoServer},
    set_query_info_server::{SetQueryInfo, SetQueryInfoServer},
};
use yagpcc_wire::{MAX_REPLY_BYTES, query_info, segment_key, status, time, to_wire};

use super::records::{PullRecord, PullRecords, RecordKey};
use crate::extension::{Inbox, OfferError};

/// Each text is cut to this, so that a record with all its five texts fits in a reply.
const MAX_TEXT_BYTES: usize = 512 << 10;
/// The size of the tag and the length before each entry of a repeated field.
const ENTRY_BYTES: usize = 5;

/// What the three services answer from.
pub struct HostServices {
    /// Where the messages of a server's extension go.
    pub inbox: Arc<Inbox>,
    pub records: Arc<Mutex<PullRecords>>,
    pub local_host: Arc<LocalHost>,
    /// The largest message accepted from a server's extension, in bytes.
    pub max_message_bytes: usize,
}

impl HostServices {
    /// Adds the services to the API's own.
    pub fn add_to(self: &Arc<Self>, routes: &mut GuardedRoutes) {
        routes.add(Right::Read, self.get_query_info());
        routes.add(Right::Read, self.agent_control());
        let set_query_info = SetQueryInfoServer::from_arc(Arc::clone(self));
        routes.add(Right::Admin, set_query_info.max_decoding_message_size(self.max_message_bytes));
    }

    pub(super) fn get_query_info(self: &Arc<Self>) -> GetQueryInfoServer<Self> {
        GetQueryInfoServer::from_arc(Arc::clone(self)).max_decoding_message_size(MAX_REQUEST_BYTES)
    }

    pub(super) fn agent_control(self: &Arc<Self>) -> AgentControlServer<Self> {
        AgentControlServer::from_arc(Arc::clone(self)).max_decoding_message_size(MAX_REQUEST_BYTES)
    }
}

fn query_data(key: RecordKey, record: &PullRecord) -> QueryData {
    let mut data = QueryData {
        segment_key: Some(segment_key(key.segment)),
        slice_id: key.slice.into(),
        ..QueryData::default()
    };
    let mut query_key = QueryKey { tmid: 0, ssid: key.session, ccnt: key.ccnt };
    let mut error = "";
    let info = match record {
        PullRecord::Backend(statement) => {
            query_key.tmid = statement.key.session.epoch;
            data.query_status = status(statement.status).into();
            data.query_metrics = Some(to_wire(&statement.metrics));
            if let Some(failure) = &statement.failure {
                error = &failure.message[..failure.message.floor_char_boundary(MAX_TEXT_BYTES)];
            }
            query_info(statement, MAX_TEXT_BYTES)
        }
        PullRecord::Slice(stats) => {
            data.query_status = status(stats.status).into();
            data.query_metrics = Some(to_wire(&stats.metrics));
            let start_time = Some(time(stats.began));
            let end_time = stats.status.is_final().then(|| time(stats.observed));
            QueryInfo { submit_time: start_time, start_time, end_time, ..QueryInfo::default() }
        }
    };
    QueryData {
        query_start: info.start_time.or(info.end_time),
        query_end: info.end_time,
        query_key: Some(query_key),
        query_info: Some(info),
        additional_stat: Some(AdditionalQueryStat { error_message: error.into() }),
        ..data
    }
}

/// Refuses the read token. On the port for upstream's master, a request has no right and needs none.
fn check_may_clear<T>(request: &Request<T>) -> Result<(), Status> {
    if request.extensions().get::<Right>() == Some(&Right::Read) {
        return Err(Status::permission_denied("the read token changes nothing; send the one in admin.token"));
    }
    Ok(())
}

/// Whether two times are in order, as they are if either is missing.
fn is_in_order(earlier: Option<prost_types::Timestamp>, later: Option<prost_types::Timestamp>) -> bool {
    earlier.zip(later).is_none_or(|(a, b)| (a.seconds, a.nanos) <= (b.seconds, b.nanos))
}

#[tonic::async_trait]
impl SetQueryInfo for HostServices {
    async fn set_metric_query(&self, request: Request<SetQueryReq>) -> Reply<MetricResponse> {
        let (receipt, stored) = tokio::sync::oneshot::channel();
        self.inbox.offer(request.into_inner(), 0, Some(receipt)).map_err(|error| match error {
            OfferError::Bad(why) => Status::invalid_argument(why.to_string()),
            OfferError::Full => Status::unavailable(error.to_string()),
        })?;
        // The receipt is given by being dropped.
        let _ = stored.await;
        Ok(Response::new(MetricResponse {
            error_code: MetricResponseStatusCode::Success.into(),
            error_text: "Ok".into(),
        }))
    }
}

#[tonic::async_trait]
impl GetQueryInfo for HostServices {
    async fn get_metric_queries(&self, request: Request<GetQueriesInfoReq>) -> Reply<GetQueriesInfoResponse> {
        if request.get_ref().clear_sent {
            check_may_clear(&request)?;
        }
        let GetQueriesInfoReq { filter_queries, from_time, to_time, clear_sent } = request.into_inner();
        let wanted: BTreeSet<_> = filter_queries.iter().map(|key| (key.ssid, key.ccnt)).collect();
        // The lock is kept until they are cleared, since news of a record in between would never be sent.
        let mut records = self.records.lock();
        if !records.is_enabled() {
            return Err(Status::failed_precondition(
                "this agent keeps no records to be pulled; start it with --upstream-listen",
            ));
        }
        let mut sent = Vec::new();
        let mut queries_data = Vec::new();
        let mut bytes = 0;
        for (key, record) in records.list() {
            if !wanted.is_empty() && !wanted.contains(&(key.session, key.ccnt)) {
                continue;
            }
            let data = query_data(key, &record);
            if !is_in_order(from_time, data.query_start) || !is_in_order(data.query_end, to_time) {
                continue;
            }
            bytes += data.encoded_len() + ENTRY_BYTES;
            if bytes > MAX_REPLY_BYTES {
                if wanted.is_empty() {
                    break;
                }
                return Err(Status::resource_exhausted(
                    "those records are over 4 MiB; ask for fewer queries",
                ));
            }
            sent.push(key);
            queries_data.push(data);
        }
        if clear_sent {
            records.clear(sent);
        }
        Ok(Response::new(GetQueriesInfoResponse { queries_data }))
    }

    async fn get_pid_proc_stat(&self, request: Request<GetPidProcInfoReq>) -> Reply<GetPidProcInfoResponse> {
        let read = self.local_host.read_processes(request.into_inner().segment_process, ProcessScope::Named);
        let pid_proc_data = read.await.map_err(|error| Status::unavailable(error.to_string()))?;
        let reply = GetPidProcInfoResponse { pid_proc_data };
        if reply.encoded_len() > MAX_REPLY_BYTES {
            return Err(Status::resource_exhausted("those processes are over 4 MiB; ask for fewer"));
        }
        Ok(Response::new(reply))
    }

    async fn get_host_stat(&self, _: Request<GetHostStatReq>) -> Reply<GetHostStatResponse> {
        let stat = yagpcc_host::host_stat()
            .map_err(|error| Status::unavailable(format!("cannot read /proc: {error}")))?;
        Ok(Response::new(GetHostStatResponse { resources: self.local_host.resources(), ..stat }))
    }
}

#[tonic::async_trait]
impl AgentControl for HostServices {
    async fn reset_stat(&self, request: Request<ResetStatReq>) -> Reply<ControlResponse> {
        check_may_clear(&request)?;
        self.records.lock().reset();
        Ok(Response::new(ControlResponse {
            error_code: ControlResponseStatusCode::Success.into(),
            error_text: "Ok".into(),
        }))
    }

    async fn get_agent_info(&self, _: Request<GetInfoReq>) -> Reply<InfoRepsonse> {
        let memory = procfs::process::Process::myself().and_then(|process| process.statm());
        let resident = memory.map_or(0, |memory| memory.resident * procfs::page_size());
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
