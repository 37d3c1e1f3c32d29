//! `GetGPHostRunningQueries`.

use foldhash::HashMap;
use tonic::Status;
use yagpcc_cluster::ProcessDetail;
use yagpcc_proto::{
    GetGpHostRunningQueriesReq, GetGpHostRunningQueriesResponse, GpPidProcInfo, RuntimeMetrics,
};

use super::{
    offset_page::OffsetPage,
    placement::{Placement, SessionOnHost, is_workload},
    rows::{held_by, host_quality, idle_row, running_row, survey},
};
use crate::api::Api;

/// A text is cut to this, so that every row fits in a reply.
const MAX_TEXT_BYTES: usize = 1 << 20;

/// A host's answer by pid. Servers in different containers can each have a process with the same one.
type ProcessesByPid<'a> = HashMap<i64, Vec<&'a GpPidProcInfo>>;

fn held_by_session(on_host: &SessionOnHost, answer: &ProcessesByPid) -> RuntimeMetrics {
    held_by(on_host.processes.iter().filter_map(|asked| {
        let is_of_its_server =
            |process: &&GpPidProcInfo| [0, process.postmaster_pid].contains(&asked.postmaster_pid);
        answer.get(&asked.pid)?.iter().copied().find(is_of_its_server)
    }))
}

pub async fn list_host_queries(
    api: &Api,
    request: GetGpHostRunningQueriesReq,
) -> Result<GetGpHostRunningQueriesResponse, Status> {
    let master = api.master()?;
    let name = request.host_name.trim();
    if name.is_empty() {
        return Err(Status::invalid_argument("host_name is missing; take one from GetGPHostsRunningQueries"));
    }
    let page = OffsetPage::new(request.page_size, &request.page_token)?;
    let mut placement = Placement::of(api, is_workload);
    placement.keep_named(name)?;
    let [placed] = placement.0.values().collect::<Vec<_>>()[..] else {
        return Err(Status::invalid_argument(
            "several agents run on the host of that name; use an agent's name from GetGPHostsRunningQueries",
        ));
    };

    let mut sessions: Vec<_> = placed.sessions.values().collect();
    sessions.sort_by_key(|on_host| on_host.running().is_none());
    let shown = page.of(&sessions);
    let idle = shown.iter().filter(|on_host| on_host.running().is_none());
    let question = (placed, idle.flat_map(|on_host| &on_host.processes).copied().collect());
    let answer = survey(master, vec![question], ProcessDetail::Brief).await.pop().flatten();
    let by_pid = answer.as_ref().map(|processes| {
        let mut by_pid = ProcessesByPid::default();
        for process in processes {
            by_pid.entry(process.pid).or_default().push(process);
        }
        by_pid
    });

    let rows = shown.iter().map(|on_host| match on_host.running() {
        Some(running) => running_row(placed, on_host, running, MAX_TEXT_BYTES),
        None => idle_row(placed, on_host, by_pid.as_ref().map(|answer| held_by_session(on_host, answer))),
    });
    let (queries, next_page_token) = page.fit(rows, sessions.len());
    Ok(GetGpHostRunningQueriesResponse {
        host_name: placed.host.name.clone(),
        segindex: placed.segment_indexes.clone(),
        queries,
        data_quality: Some(host_quality(placed, !placed.is_current)),
        next_page_token,
    })
}
