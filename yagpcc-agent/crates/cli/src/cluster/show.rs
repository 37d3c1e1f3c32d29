//! The tables of `yagpcc cluster`. CSV has only the first, that of the hosts.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use yagpcc_present::{Cell, text::one_line};
use yagpcc_proto::ext::v1::{ClusterStatus, Host, SubscriberStatus, TopicStatus};

use crate::output::{Format, print_json, print_line, print_rows};

const HOST_HEADER: [&str; 11] = [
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

fn host_row(host: Host) -> Vec<Cell> {
    let health = host.health.as_ref();
    vec![
        Cell::text(host.name),
        Cell::text(host.state),
        Cell::text(host.group),
        Cell::count(host.segments.len()),
        health.map_or_else(
            || Cell { is_figure: false, ..Cell::missing() },
            |health| Cell::text(&health.collector_level),
        ),
        host.lag_ms.map_or_else(Cell::missing, seconds),
        health.map_or_else(Cell::missing, |health| Cell::count(health.dropped_records)),
        health.map_or_else(Cell::missing, |health| Cell::count(health.overflowed)),
        health.map_or_else(Cell::missing, |health| Cell::bytes(health.buffered_bytes)),
        health.map_or_else(Cell::missing, |health| seconds(-i128::from(health.clock_offset_ms))),
        Cell::text(host.version),
    ]
}

fn topic_row(topic: TopicStatus) -> Vec<Cell> {
    vec![
        Cell::text(topic.name),
        Cell::count(topic.version),
        Cell::count(topic.oldest_version),
        Cell::count(topic.entries),
        Cell::bytes(topic.bytes),
    ]
}

fn subscriber_row(subscriber: SubscriberStatus) -> Vec<Cell> {
    let texts =
        [subscriber.host, subscriber.address, format!("{:016x}", subscriber.registration)].map(Cell::text);
    let counts = [
        subscriber.protocol.into(),
        subscriber.missed_heartbeats.into(),
        subscriber.skipped_updates,
        subscriber.transient_entries,
    ]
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
    let hosts: Vec<_> = status.hosts.into_iter().map(host_row).collect();
    if format == Format::Csv {
        return print_rows(format, &HOST_HEADER, &hosts);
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
    print_rows(format, &HOST_HEADER, &hosts)?;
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
            &status.topics.into_iter().map(topic_row).collect::<Vec<_>>(),
        )?;
    }
    if !status.subscribers.is_empty() {
        print_line("")?;
        let header = ["subscriber", "address", "registration", "protocol", "missed", "skipped", "transient"];
        print_rows(format, &header, &status.subscribers.into_iter().map(subscriber_row).collect::<Vec<_>>())?;
    }
    print_line("")?;
    settings(format, status.settings)
}
