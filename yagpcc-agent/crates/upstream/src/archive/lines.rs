//! The objects in each of the three files.

use jiff::tz::TimeZone;
use serde_json::{Value, json};
use yagpcc_proto::{QueryInfo, QueryStat, SegmentMetrics};

use super::{
    json::{JsonStyle, object, time},
    source::ArchivedSession,
};

const WHOLE_SECONDS: &str = "%Y-%m-%dT%H:%M:%S%:z";
const FRACTIONS: &str = "%Y-%m-%dT%H:%M:%S%.f%:z";
const NINE_DECIMALS: &str = "%Y-%m-%dT%H:%M:%S%.9f%:z";

fn with_times(
    name: &str,
    message: &impl prost::Message,
    times: [Option<prost_types::Timestamp>; 3],
    zone: &TimeZone,
) -> Value {
    let mut object = object(name, message, JsonStyle::Protobuf);
    // Upstream's API has these, and its files do not.
    object.retain(|name, _| !["skew", "dataQuality"].contains(&&**name));
    // A line has the plans as texts, and the same plans in JSON would double its size.
    if let Some(Value::Object(info)) = object.get_mut("queryInfo") {
        info.retain(|name, _| !["planJson", "analyzeJson"].contains(&&**name));
    }
    for (name, value) in ["collectTime", "startTime", "endTime"].into_iter().zip(times) {
        object.insert(name.into(), time(value.or(times[0]), zone, WHOLE_SECONDS));
    }
    object.into()
}

pub fn query(stat: &QueryStat, zone: &TimeZone) -> Value {
    with_times("QueryStat", stat, [stat.end_time, stat.start_time, stat.end_time], zone)
}

pub fn segment(whole: &QueryStat, segment: SegmentMetrics, zone: &TimeZone) -> Value {
    let query_info = whole.query_info.as_ref().map(|info| QueryInfo {
        generator: info.generator,
        query_id: info.query_id,
        plan_id: info.plan_id,
        user_name: info.user_name.clone(),
        database_name: info.database_name.clone(),
        ..QueryInfo::default()
    });
    let times = [whole.end_time, segment.start_time, segment.end_time];
    with_times("SegmentMetrics", &SegmentMetrics { query_info, ..segment }, times, zone)
}

pub fn session(session: ArchivedSession, zone: &TimeZone) -> Value {
    let ArchivedSession { state, database_oid, user_oid } = session;
    let info = state.session_info.unwrap_or_default();
    let key = state.session_key.unwrap_or_default();
    let query = state.running_query_info.unwrap_or_default();
    let running = state.running_query.unwrap_or_default();
    let text = |text: &str| if text.is_empty() { Value::Null } else { text.into() };
    let number = |number: i64| if number == 0 { Value::Null } else { number.into() };
    let at = |at| time(at, zone, FRACTIONS);
    let always = [
        ("DatID", database_oid.into()),
        ("Datname", info.database.into()),
        ("Pid", info.pid.into()),
        ("SessID", key.sess_id.into()),
        ("TmID", key.tm_id.into()),
        ("UsesysID", user_oid.into()),
        ("Usename", info.user.into()),
        ("ApplicationName", info.application_name.into()),
        ("Waiting", info.waiting.into()),
    ];
    let if_known = [
        ("ClientAddr", text(&info.client_addr)),
        ("ClientHostname", text(&info.client_hostname)),
        ("ClientPort", number(info.client_port)),
        ("BackendStart", at(info.backend_start)),
        ("XactStart", at(info.xact_start)),
        ("QueryStart", at(info.query_start)),
        ("StateChange", at(info.state_change)),
        ("State", text(&info.state)),
        ("BackendXid", text(&info.backend_xid)),
        ("BackendXmin", text(&info.backend_xmin)),
        ("Query", text(&query.query_text)),
        ("WaitingReason", text(&info.waiting_reason)),
        ("Rsgid", number(info.rsgid)),
        ("Rsgname", text(&info.rsgname)),
        ("Rsgqueueduration", text(&info.rsgqueueduration)),
        ("BlockedBySessID", number(info.blocked_by_sess_id)),
        ("WaitMode", text(&info.wait_mode)),
        ("LockedItem", text(&info.locked_item)),
        ("LockedMode", text(&info.locked_mode)),
        ("WaitEvent", text(&info.wait_event)),
        ("WaitEventType", text(&info.wait_event_type)),
    ];
    let activity: Value = always.into_iter().chain(if_known).filter(|(_, value)| !value.is_null()).collect();
    let [total, last, shown] = [state.total_metrics, state.last_metrics, state.query_metrics]
        .map(|metrics| object("GPMetrics", &metrics.unwrap_or_default(), JsonStyle::Go));
    json!({
        "CollectTime": time(state.time, &TimeZone::UTC, NINE_DECIMALS),
        "ClusterID": state.cluster_id,
        "Hostname": state.hostname,
        "RunningQueryStatus": state.running_query_status,
        "GpStatInfo": activity,
        "RunningQuery": {"Tmid": key.tm_id, "Ssid": running.ssid, "Ccnt": running.ccnt},
        "RunningQueryInfo": {"QueryID": query.query_id, "PlanID": query.plan_id, "QueryText": query.query_text, "PlanText": query.plan_text},
        "TotalGPMetrics": total,
        "LongRunningGPMetrics": last,
        "QueryGPMetrics": shown,
        "RunningQueryLevel": state.running_query_level,
        "RunningQuerySlices": state.running_query_slices,
        "AggregatedMetrics": object("AggregatedMetrics", &state.aggregated_metrics.unwrap_or_default(), JsonStyle::Go),
    })
}
