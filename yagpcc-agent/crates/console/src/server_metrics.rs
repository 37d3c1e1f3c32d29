//! What `/metrics` says of each server: whether it is up, its level, and what the audit has found.

use std::collections::BTreeMap;

use yagpcc_model::{Level, ProblemKind, SegmentKey, describe_server};
use yagpcc_proto::ext::v1 as ext;

use crate::exposition::Exposition;

/// Names a server by its product, version and segment.
pub fn title(server: &ext::Server) -> String {
    describe_server(
        &server.version,
        server.segment_key.map(|key| SegmentKey { index: key.segindex, dbid: key.dbid }),
    )
}

/// The values of [`SERVER_LABELS`].
type ServerLabels<'a> = [&'a str; 3];
type LabelledServers<'a> = BTreeMap<ServerLabels<'a>, &'a ext::Server>;

const SERVER_LABELS: [&str; 3] = ["host", "server", "data_directory"];

pub fn add_servers(out: &mut Exposition, agent: &ext::AgentStatus, host: &str) {
    let titles: Vec<_> = agent.servers.iter().map(title).collect();
    // For a moment after a restart, a server can be listed under its old pid too.
    let servers: LabelledServers = agent
        .servers
        .iter()
        .zip(&titles)
        .map(|(server, title)| ([host, &**title, &*server.data_directory], server))
        .collect();
    add_health(out, &servers, agent, host);
    add_levels(out, &servers);
    add_audit(out, &servers);
}

/// Adds whether each server is up, and its problems. Those that it does not have are there as zeros.
fn add_health(out: &mut Exposition, servers: &LabelledServers, agent: &ext::AgentStatus, host: &str) {
    let mirrors = agent.mirrors.iter().map(|mirror| [host, &*mirror.server, &*mirror.data_directory]);
    let mut up: BTreeMap<_, _> = servers.keys().copied().chain(mirrors).map(|labels| (labels, 1.0)).collect();
    let mut problems = BTreeMap::new();
    for &[host, server, directory] in up.keys() {
        problems.extend(ProblemKind::ALL.map(|kind| ([host, server, directory, kind.name()], 0.0)));
    }
    for problem in &agent.problems {
        let [host, server, directory] =
            [&problem.host, &problem.server, &problem.data_directory].map(String::as_str);
        problems.insert([host, server, directory, &problem.kind], 1.0);
        if problem.kind == ProblemKind::Down.name() {
            up.insert([host, server, directory], 0.0);
        }
    }
    out.labelled(
        "server_up",
        "1 for a server that runs on this host, and 0 for one that is down on any",
        SERVER_LABELS,
        up,
    );
    out.labelled(
        "server_problem",
        "1 while the server has that problem",
        ["host", "server", "data_directory", "kind"],
        problems,
    );
}

fn add_levels(out: &mut Exposition, servers: &LabelledServers) {
    let levels = servers.iter().flat_map(|(&[host, title, directory], server)| {
        Level::ALL.map(|level| {
            ([host, title, directory, level.name()], f64::from(level.name() == server.collector_level))
        })
    });
    out.labelled(
        "server_level",
        "1 for the level that the server has",
        ["host", "server", "data_directory", "level"],
        levels,
    );
}

fn add_audit(out: &mut Exposition, servers: &LabelledServers) {
    out.labelled(
        "audited_cpu_seconds_total",
        "CPU of client and executor processes that the audit has checked",
        SERVER_LABELS,
        servers.iter().map(|(labels, server)| (*labels, server.audited_cpu_seconds)),
    );
    out.labelled(
        "unattributed_cpu_seconds_total",
        "The part of it that was in no statement",
        SERVER_LABELS,
        servers.iter().map(|(labels, server)| (*labels, server.unattributed_cpu_seconds)),
    );
}
