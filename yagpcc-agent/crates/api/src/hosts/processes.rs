//! `GetGpPidProcInfo`.

use std::cmp::Ordering;

use tonic::Status;
use yagpcc_cluster::ProcessDetail;
use yagpcc_model::QueryKey;
use yagpcc_proto::{
    DataQuality, GetGpPidProcInfoReq, GpPidProcInfo, GpPidProcInfoResponse, ProcInfoFieldEnum as Field,
    ProcInfoFieldWrapper, SegmentProcess, SortOrder,
};
use yagpcc_wire::count;

use super::{
    offset_page::OffsetPage,
    placement::{PlacedHost, Placement},
    rows::survey,
};
use crate::{
    api::Api,
    requests::{enum_value, query_key},
};

struct SortKey {
    field: Field,
    is_ascending: bool,
}

/// Reads the order of a request, and adds the keys that break ties.
fn sort_keys(entries: &[ProcInfoFieldWrapper]) -> Result<Vec<SortKey>, Status> {
    let mut keys: Vec<SortKey> = Vec::new();
    for entry in entries {
        let field = enum_value(entry.field, "ProcInfoFieldEnum")?;
        if field == Field::ProcInfoFieldUnspecified {
            return Err(Status::invalid_argument("a field entry has no field"));
        }
        let order: SortOrder = enum_value(entry.order, "SortOrder")?;
        if keys.iter().all(|key| key.field != field) {
            keys.push(SortKey { field, is_ascending: order == SortOrder::SortAsc });
        }
    }
    if keys.is_empty() {
        keys.push(SortKey { field: Field::ProcInfoFieldCpu, is_ascending: false });
    }
    let ties = [Field::ProcInfoFieldSegindex, Field::ProcInfoFieldSliceId, Field::ProcInfoFieldPid];
    keys.extend(ties.map(|field| SortKey { field, is_ascending: true }));
    Ok(keys)
}

/// The value that a field sorts by, which is a number or else a text. What is absent sorts as zero.
fn sort_value(process: &GpPidProcInfo, field: Field) -> (i64, &str) {
    let number = match field {
        Field::ProcInfoFieldState => return (0, &process.state),
        Field::ProcInfoFieldUnspecified => None,
        Field::ProcInfoFieldCpu => {
            process.proc_stat.as_ref().map(|stat| stat.utime.saturating_add(stat.stime))
        }
        Field::ProcInfoFieldMemoryRss => process.proc_status.as_ref().map(|status| status.vm_rss),
        Field::ProcInfoFieldReadBytes => process.proc_io.map(|io| io.read_bytes),
        Field::ProcInfoFieldWriteBytes => process.proc_io.map(|io| io.write_bytes),
        Field::ProcInfoFieldSpillBytes => process.proc_spill.map(|spill| spill.size),
        Field::ProcInfoFieldSegindex => Some(process.gp_segment_id),
        Field::ProcInfoFieldSliceId => Some(process.slice_id),
        Field::ProcInfoFieldPid => Some(process.pid),
    };
    (number.unwrap_or(0), "")
}

fn compare(keys: &[SortKey], a: &GpPidProcInfo, b: &GpPidProcInfo) -> Ordering {
    let mut orders = keys.iter().map(|key| {
        let order = sort_value(a, key.field).cmp(&sort_value(b, key.field));
        if key.is_ascending { order } else { order.reverse() }
    });
    orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

/// Whether a process passes the filters that only its title can decide.
fn is_selected(process: &GpPidProcInfo, request: &GetGpPidProcInfoReq, key: QueryKey) -> bool {
    // An idle executor's title has no count. Nor has any title on PostgreSQL, where every process is at work.
    let is_at_work = process.ccnt >= 0 || !process.state.starts_with("idle");
    // Slice 0 is a command without a plan, and an executor's title leaves that number out.
    let is_in_slice_0 = process.slice_id < 0 && process.ccnt >= 0 && process.gp_segment_id >= 0;
    let is_in_slice = |slice| slice == process.slice_id || (slice == 0 && is_in_slice_0);
    (key.ccnt <= 0 || is_at_work) && request.slice_id.is_none_or(is_in_slice)
}

/// The sessions' processes on a host, or on one of its segments.
fn wanted_on(placed: &PlacedHost, segindex: Option<i32>) -> Vec<SegmentProcess> {
    let all = placed.sessions.values().flat_map(|on_host| &on_host.processes).copied();
    all.filter(|process| segindex.is_none_or(|index| process.gp_segment_id == i64::from(index))).collect()
}

pub async fn list_processes(
    api: &Api,
    request: GetGpPidProcInfoReq,
) -> Result<GpPidProcInfoResponse, Status> {
    let master = api.master()?;
    let key = query_key(request.query_key)?;
    if key.session.id == 0 {
        return Err(Status::invalid_argument("query_key has no ssid; take one from GetGPHostRunningQueries"));
    }
    let hostname = request.hostname.trim();
    if hostname.is_empty() && request.segindex.is_none() {
        return Err(Status::invalid_argument("give a hostname or a segindex, which is -1 on PostgreSQL"));
    }
    let page = OffsetPage::new(request.page_size, &request.page_token)?;
    let keys = sort_keys(&request.field)?;

    let session = {
        let store = api.store.read();
        let is_wanted = key.ccnt <= 0 || store.is_running(key);
        store.session(key.session).map(|session| session.key).filter(|_| is_wanted)
    };
    let mut placement = Placement::of(api, |live| Some(live.key) == session);
    if !hostname.is_empty() {
        placement.keep_named(hostname)?;
    }
    let has_segment = |placed: &&PlacedHost| {
        request.segindex.is_none_or(|index| placed.segment_indexes.contains(&index))
            || !wanted_on(placed, request.segindex).is_empty()
    };
    let hosts: Vec<_> = placement.0.values().filter(has_segment).collect();
    let questions = hosts.iter().map(|&placed| (placed, wanted_on(placed, request.segindex)));
    let answers = survey(master, questions.collect(), ProcessDetail::Whole).await;

    let mut quality = DataQuality { segments_expected: count(hosts.len()), ..DataQuality::default() };
    let mut processes = Vec::new();
    for (placed, answer) in hosts.into_iter().zip(answers) {
        if answer.is_none() || placed.sessions.values().any(|on_host| on_host.has_unknown_process) {
            quality.missing_hosts.push(placed.host.name.clone());
        } else {
            quality.segments_received += 1;
        }
        processes.extend(answer.into_iter().flatten().filter(|process| is_selected(process, &request, key)));
    }
    if !quality.missing_hosts.is_empty() {
        quality.partial.push("segments".into());
        quality.is_partial = true;
    }
    processes.sort_by(|a, b| compare(&keys, a, b));
    let (pid_proc_data, next_page_token) = page.fit(page.of(&processes).iter().cloned(), processes.len());
    Ok(GpPidProcInfoResponse { pid_proc_data, next_page_token, data_quality: Some(quality) })
}
