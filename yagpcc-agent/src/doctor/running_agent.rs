//! Checks the agent that is running on this host, if there is one, by asking for its status.

use std::{path::Path, time::Duration};

use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};
use yagpcc_model::ProblemKind;
use yagpcc_proto::ext::v1::{
    AgentStatus, ExtensionCounts, GetHistoryStatusRequest, GetStatusRequest, agent_client::AgentClient,
    history_client::HistoryClient,
};

use super::checklist::Checklist;

const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// Reports on the agent at this socket. Adds nothing if none listens there.
pub async fn check(list: &mut Checklist, socket: &Path) {
    let Ok(endpoint) = Endpoint::from_shared(format!("unix:{}", socket.display())) else { return };
    let Ok(channel) = endpoint.timeout(REPLY_TIMEOUT).connect().await else { return };
    let status = match AgentClient::new(channel.clone()).get_status(GetStatusRequest {}).await {
        Ok(reply) => reply.into_inner(),
        Err(error) => return report_no_status(list, &error),
    };
    list.heading(format!("The running agent, version {}", status.version));
    list.ok(format!("collecting at {}: {}", status.collector_level, status.level_reason));
    report_audit(list, &status);
    report_load(list, &status);
    report_extension(list, status.extension.unwrap_or_default());
    check_history(list, channel).await;
    report_unwatched_segments(list, &status);
    if status.untracked_processes != 0 {
        list.off(format!(
            "{} processes found the table full, and are polled; raise --max-processes",
            status.untracked_processes
        ));
    }
}

fn report_no_status(list: &mut Checklist, error: &Status) {
    list.heading("The running agent");
    let why = error.message();
    if matches!(error.code(), Code::Unauthenticated | Code::PermissionDenied) {
        list.off(format!("not checked: {why}"));
    } else {
        list.fail(format!("it does not answer ({why}); see its log, and restart it"));
    }
}

fn report_audit(list: &mut Checklist, status: &AgentStatus) {
    for problem in &status.problems {
        list.fail(format!("on {}: {}", problem.host, problem.message));
    }
    let audited: f64 = status.servers.iter().map(|server| server.audited_cpu_seconds).sum();
    if audited > 0.0 && status.problems.is_empty() {
        let lost: f64 = status.servers.iter().map(|server| server.unattributed_cpu_seconds).sum();
        list.ok(format!(
            "the audit has no findings; of {audited:.1} s of CPU, {lost:.1} s was in no statement"
        ));
    }
}

fn report_load(list: &mut Checklist, status: &AgentStatus) {
    let spent = status.overhead * 100.0;
    let budget = status.overhead_budget * 100.0;
    let load = format!(
        "{} statements so far; now using {spent:.2}% of the host's CPU, with a budget of {budget}%",
        status.statements
    );
    if spent <= budget {
        list.ok(load);
    } else {
        list.off(load);
    }
    match status.dropped_records {
        0 => list.ok("no records dropped"),
        dropped => list.off(format!(
            "{dropped} records were dropped, so some statements are missing; give the agent more CPU"
        )),
    }
}

fn report_extension(list: &mut Checklist, counts: ExtensionCounts) {
    if counts == ExtensionCounts::default() {
        return;
    }
    let ExtensionCounts { messages, dropped, skipped, refused } = counts;
    let text = format!(
        "the extension has sent {messages} events, of which {dropped} were dropped; {skipped} frames were skipped and {refused} refused"
    );
    if dropped == 0 && refused == 0 {
        list.ok(text);
    } else {
        list.off(text);
    }
}

async fn check_history(list: &mut Checklist, channel: Channel) {
    let Ok(reply) = HistoryClient::new(channel).get_history_status(GetHistoryStatusRequest {}).await else {
        return;
    };
    let history = reply.into_inner();
    if history.location == "off" {
        return;
    }
    if history.error.is_empty() {
        list.ok(format!("history is kept in {}", history.location));
    } else {
        list.off(format!("history: {}", history.error));
    }
}

/// Names the primary segments that no agent watches. One that is down has been reported as a problem.
fn report_unwatched_segments(list: &mut Checklist, status: &AgentStatus) {
    for segment in status.servers.iter().flat_map(|server| &server.segments) {
        let is_down = status.problems.iter().any(|problem| {
            problem.kind == ProblemKind::Down.name() && problem.segment_key == segment.segment_key
        });
        if segment.primary && !segment.watched && !is_down {
            let index = segment.segment_key.unwrap_or_default().segindex;
            list.off(format!(
                "segment {index} on {} is not watched, so queries' figures lack its part; start an agent there, as `yagpcc cluster init` says",
                segment.hostname
            ));
        }
    }
}
