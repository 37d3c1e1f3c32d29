//! What `/metrics` says of each server's workload, with the statements that are behind its worst figures.
//!
//! Anyone may scrape, so a statement is named only by its key and its shape's id, and a lock not by its table.

use std::{collections::BTreeMap, time::Duration};

use yagpcc_api::{Api, ShapeCost, ShapeSeries};
use yagpcc_model::{Culprit, Largest, OTHER_LABEL, QueueLoad, ResourceManager, Timestamp, Workload};

use crate::exposition::Exposition;

/// A culprit is named once it is this old. Otherwise every scrape of a busy server would begin new series.
const MIN_CULPRIT_AGE: Duration = Duration::from_secs(5);

/// A figure that has a culprit.
struct Extreme {
    name: &'static str,
    unit: &'static str,
    help: &'static str,
    of: fn(&Workload) -> &Largest,
    /// Whether the culprit is a victim, whose blocker is named too.
    names_blocker: bool,
}

const EXTREMES: [Extreme; 4] = [
    Extreme {
        name: "longest_statement",
        unit: "seconds",
        help: "The age of the longest running statement",
        of: |workload| &workload.longest_statement,
        names_blocker: false,
    },
    Extreme {
        name: "oldest_transaction",
        unit: "seconds",
        help: "The age of the oldest open transaction",
        of: |workload| &workload.oldest_transaction,
        names_blocker: false,
    },
    Extreme {
        name: "longest_lock_wait",
        unit: "seconds",
        help: "The length of the longest wait for a lock that is going on",
        of: |workload| &workload.longest_lock_wait,
        names_blocker: true,
    },
    Extreme {
        name: "largest_spill",
        unit: "bytes",
        help: "The most that one running statement has spilled",
        of: |workload| &workload.largest_spill,
        names_blocker: false,
    },
];

/// A workload with the values of the labels `host`, `server` and `data_directory`.
type LabelledWorkloads<'a> = BTreeMap<[&'a str; 3], &'a Workload>;

/// Adds the figures of the servers' clients. Only a master has any.
pub fn add_clients(out: &mut Exposition, api: &Api) {
    add_workloads(out, &api.store.workloads(Timestamp::now()), &api.identity.hostname);
    add_shapes(out, &api.shapes.scrape());
}

fn add_workloads(out: &mut Exposition, workloads: &[Workload], host: &str) {
    let directories: Vec<_> = workloads.iter().map(|it| it.server.data_directory.to_string_lossy()).collect();
    // For a moment after a restart, a server can be listed under its old pid too.
    let servers: LabelledWorkloads = workloads
        .iter()
        .zip(&directories)
        .map(|(workload, directory)| ([host, &*workload.server.title, &**directory], workload))
        .collect();
    for extreme in &EXTREMES {
        add_extreme(out, &servers, extreme);
    }
    add_active_sessions(out, &servers);
    add_queues(out, &servers);
    add_segment_cpu(out, &servers);
}

/// The values of the labels `key`, `session`, `query_id` and `blocker`. What is not known is empty.
fn identifiers(culprit: &Culprit) -> [String; 4] {
    [
        culprit.statement.map(|key| key.to_string()).unwrap_or_default(),
        culprit.session.id.to_string(),
        if culprit.shape == 0 { String::new() } else { culprit.shape.to_string() },
        culprit.blocker.map(|session| session.to_string()).unwrap_or_default(),
    ]
}

fn add_extreme(out: &mut Exposition, servers: &LabelledWorkloads, extreme: &Extreme) {
    let Extreme { name, unit, help, of, names_blocker } = extreme;
    let values = servers.iter().filter_map(|(labels, workload)| Some((*labels, of(workload).value?)));
    out.labelled(&format!("{name}_{unit}"), help, ["host", "server", "data_directory"], values);

    let mut culprits = Vec::new();
    for (labels, workload) in servers {
        if let Some(culprit) = of(workload).culprit.as_ref().filter(|culprit| culprit.age >= MIN_CULPRIT_AGE)
        {
            culprits.push((*labels, &culprit.owner, identifiers(culprit)));
        }
    }
    let info = format!("{name}_info");
    let help = format!("Always 1, with labels that say who is behind yagpcc_{name}_{unit}");
    if *names_blocker {
        let labels =
            ["host", "server", "data_directory", "database", "user", "key", "session", "query_id", "blocker"];
        let samples =
            culprits.iter().map(|([host, server, directory], owner, [key, session, shape, blocker])| {
                ([*host, server, directory, &owner.database, &owner.user, key, session, shape, blocker], 1.0)
            });
        out.labelled(&info, &help, labels, samples);
    } else {
        let labels = ["host", "server", "data_directory", "database", "user", "key", "session", "query_id"];
        let samples = culprits.iter().map(|([host, server, directory], owner, [key, session, shape, _])| {
            ([*host, server, directory, &owner.database, &owner.user, key, session, shape], 1.0)
        });
        out.labelled(&info, &help, labels, samples);
    }
}

fn add_active_sessions(out: &mut Exposition, servers: &LabelledWorkloads) {
    let samples = servers.iter().flat_map(|(&[host, server, directory], workload)| {
        let counts = workload.active_sessions.iter();
        counts.map(move |(wait, &count)| ([host, server, directory, wait], f64::from(count)))
    });
    out.labelled(
        "active_sessions",
        "Clients' sessions that are in a statement, by the type of their wait",
        ["host", "server", "data_directory", "wait"],
        samples,
    );
}

fn add_queues(out: &mut Exposition, servers: &LabelledWorkloads) {
    let mut add = |name, help, figure: fn(&QueueLoad) -> f64| {
        let samples = servers.iter().flat_map(|(&[host, server, directory], workload)| {
            let kind = if workload.resource_manager == ResourceManager::Groups { "group" } else { "queue" };
            let queues = workload.queues.iter();
            queues.map(move |(queue, load)| ([host, server, directory, kind, queue], figure(load)))
        });
        out.labelled(name, help, ["host", "server", "data_directory", "kind", "queue"], samples);
    };
    add("queue_length", "Sessions that wait for a place in a resource queue or group", |load| {
        load.sessions.into()
    });
    add("queue_longest_wait_seconds", "The longest of their waits", |load| load.longest_wait.as_secs_f64());
}

fn add_segment_cpu(out: &mut Exposition, servers: &LabelledWorkloads) {
    let mut segments = Vec::new();
    for (labels, workload) in servers {
        segments.extend(workload.segment_cpu.iter().map(|cpu| (*labels, cpu.index.to_string(), cpu)));
    }
    let samples = segments.iter().map(|([host, server, directory], index, cpu)| {
        ([*host, server, directory, index, cpu.host.as_deref().unwrap_or(host)], cpu.nanos as f64 / 1e9)
    });
    out.labelled(
        "segment_cpu_seconds_total",
        "CPU time that sessions have used on a segment, where -1 is a coordinator or PostgreSQL",
        ["host", "server", "data_directory", "segment", "segment_host"],
        samples,
    );
}

fn add_shapes(out: &mut Exposition, shapes: &[ShapeSeries]) {
    let ids: Vec<_> = shapes.iter().map(|it| it.id.map_or(OTHER_LABEL.into(), |id| id.to_string())).collect();
    let mut add = |name, help, figure: fn(&ShapeCost) -> f64| {
        let samples = ids.iter().zip(shapes).map(|(id, series)| (&**id, figure(&series.cost)));
        out.by_label(name, help, "query_id", samples);
    };
    add("shape_cpu_seconds_total", "CPU time of the costliest shapes", |cost| cost.cpu_nanos as f64 / 1e9);
    add("shape_calls_total", "Their top-level statements that have ended", |cost| cost.calls as f64);
    add("shape_elapsed_seconds_total", "The elapsed time of those statements", |cost| {
        cost.elapsed_nanos as f64 / 1e9
    });
}
