//! The tables of `yagpcc cluster`. CSV has only the first, that of the hosts.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use yagpcc_proto::ext::v1::{ClusterStatus, Host, SubscriberStatus, TopicStatus};

use crate::output::{Cell, Format, one_line, print_json, print_line, print_rows};

const HOSTS: [&str; 11] = [
    "host",
    "state",
    "group",
    "primaries",
    "level",
    "lag",
    "drops",
    "overflow",
    "buffered",
    "clock",
    "version",
];

fn seconds(millis: impl Into<i128>) -> Cell {
    let seconds = millis.into() as f64 / 1000.0;
    Cell::figure(format!("{seconds:.1} s"), seconds)
}

fn host(host: Host) -> Vec<Cell> {
    let unknown = || Cell::figure("?", "");
    let level = host
        .health
        .as_ref()
        .map_or_else(|| Cell { is_figure: false, ..unknown() }, |it| Cell::text(&it.collector_level));
    let figures = host.health.map_or_else(
        || std::array::from_fn(|_| unknown()),
        |it| {
            [
                Cell::count(it.dropped_records),
                Cell::count(it.overflowed),
                Cell::bytes(it.buffered_bytes),
                seconds(-i128::from(it.clock_offset_ms)),
            ]
        },
    );
    let mut row = Vec::from([host.name, host.state, host.group].map(Cell::text));
    row.extend([Cell::count(host.segments.len()), level, host.lag_ms.map_or_else(unknown, seconds)]);
    row.extend(figures.into_iter().chain([Cell::text(host.version)]));
    row
}

fn topic(it: TopicStatus) -> Vec<Cell> {
    vec![
        Cell::text(it.name),
        Cell::count(it.version),
        Cell::count(it.oldest_version),
        Cell::count(it.entries),
        Cell::bytes(it.bytes),
    ]
}

fn subscriber(it: SubscriberStatus) -> Vec<Cell> {
    let texts = [it.host, it.address, format!("{:016x}", it.registration)].map(Cell::text);
    let counts = [it.protocol.into(), it.missed_heartbeats.into(), it.skipped_updates, it.transient_entries]
        .map(Cell::count);
    texts.into_iter().chain(counts).collect()
}

pub fn settings(format: Format, settings: HashMap<String, String>) -> Result<()> {
    if settings.is_empty() && format == Format::Table {
        return print_line("Each host has its own settings.");
    }
    let sorted: BTreeMap<_, _> = settings.into_iter().collect();
    let rows: Vec<_> =
        sorted.into_iter().map(|(name, value)| vec![Cell::text(name), Cell::text(value)]).collect();
    print_rows(format, &["setting", "value"], &rows)
}

pub fn cluster(format: Format, status: ClusterStatus) -> Result<()> {
    if format == Format::Json {
        return print_json("yagpcc.ext.v1.ClusterStatus", &status);
    }
    let is_lone = status.role == "master" && status.hosts.len() == 1;
    let hosts: Vec<_> = status.hosts.into_iter().map(host).collect();
    if format == Format::Csv {
        return print_rows(format, &HOSTS, &hosts);
    }
    let role = match &*status.role {
        "segment" if status.master.is_empty() => {
            format!("A segment's agent with no master ({})", status.master_error)
        }
        "segment" => format!("A segment's agent, reporting to {}", status.master),
        "standby" => "A master beside a standby coordinator, waiting for its promotion".into(),
        _ => "The master".into(),
    };
    let recovering =
        if status.recovering && !is_lone { ", with hosts still finding their new master" } else { "" };
    print_line(&format!(
        "{}; membership version {}{recovering}\n",
        one_line(&role),
        status.membership_version
    ))?;
    print_rows(format, &HOSTS, &hosts)?;
    if !status.problems.is_empty() {
        print_line("")?;
    }
    for problem in &status.problems {
        print_line(&one_line(&format!("{}: {}", problem.host, problem.message)))?;
    }
    if !status.topics.is_empty() {
        print_line("")?;
        print_rows(
            format,
            &["topic", "version", "oldest", "entries", "size"],
            &status.topics.into_iter().map(topic).collect::<Vec<_>>(),
        )?;
    }
    if !status.subscribers.is_empty() {
        print_line("")?;
        let header = ["subscriber", "address", "registration", "protocol", "missed", "skipped", "transient"];
        print_rows(format, &header, &status.subscribers.into_iter().map(subscriber).collect::<Vec<_>>())?;
    }
    print_line("")?;
    settings(format, status.settings)
}
