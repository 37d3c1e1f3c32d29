//! The figures that Greenplum itself logs, under the names that the agent gives them.

use std::{collections::BTreeMap, fs};

use csv::StringRecord;
use procfs::process::Process;

use crate::{Postgres, eventually};

/// What makes a session's processes log them.
pub const LOG_FIGURES: &str =
    "set gp_interconnect_log_stats = on; set gp_log_interconnect = verbose; set log_temp_files = 0";

/// The log's words in `Interconnect State`, and our names for the numbers after them.
const COUNTERS: [(&str, &str); 9] = [
    ("snd_pkt_count", "interconnect.snd_pkt_num"),
    ("retransmits", "interconnect.retransmits"),
    ("crc_errors", "interconnect.crc_errors"),
    ("recv_pkt_count", "interconnect.recv_pkt_num"),
    ("recv_ack_num", "interconnect.recv_ack_num"),
    ("mismatch_pkt_num", "interconnect.mismatch_num"),
    ("disordered_pkt_num", "interconnect.disordered_pkt_num"),
    ("duplicated_pkt_num", "interconnect.duplicated_pkt_num"),
    ("status_query_msg_num", "interconnect.status_query_msg_num"),
];

/// A segment's index and a slice; both are -1 for the client's own backend.
pub type Cell = (i32, i64);

/// The places of the columns in the logging collector's CSV files.
mod column {
    pub const SESSION: usize = 9;
    pub const COMMAND: usize = 10;
    pub const SEGMENT: usize = 11;
    pub const SLICE: usize = 12;
    pub const SEVERITY: usize = 16;
    pub const MESSAGE: usize = 18;
}

/// All that the server's logging collector has written, once it has caught up.
pub fn collected(server: &Postgres) -> Vec<u8> {
    let entries = ["pg_log", "log"].iter().find_map(|name| fs::read_dir(server.data().join(name)).ok());
    let Some(entries) = entries else { return Vec::new() };
    let children = if server.is_running() { server.children() } else { Vec::new() };
    for (pid, _) in children.iter().filter(|(_, title)| title.contains("logger process")) {
        // A line in its pipe makes it runnable at once, and it sleeps again only when that is written.
        let is_at_work =
            || Process::new(*pid).and_then(|it| it.stat()).is_ok_and(|it| "RD".contains(it.state));
        eventually("the logging collector to catch up", || (!is_at_work()).then_some(()));
    }
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths.iter().flat_map(|path| fs::read(path).unwrap_or_default()).collect()
}

/// One line that a process of a session wrote.
pub struct Line {
    pub session: i32,
    pub ccnt: i32,
    pub cell: Cell,
    pub message: String,
}

impl Line {
    fn parse(record: &StringRecord) -> Option<Self> {
        let number = |column, prefix| record.get(column)?.strip_prefix(prefix)?.parse::<i32>().ok();
        if record.get(column::SEVERITY)? != "LOG" {
            return None;
        }
        // The client's backend and an entry-db process both have segment -1, and only the latter a slice.
        let cell = match (number(column::SEGMENT, "seg")?, number(column::SLICE, "slice")) {
            (-1, None) => (-1, -1),
            (index, slice) => (index, slice.unwrap_or(0).into()),
        };
        Some(Self {
            session: number(column::SESSION, "con")?,
            ccnt: number(column::COMMAND, "cmd").unwrap_or(0),
            cell,
            message: record.get(column::MESSAGE)?.lines().next()?.into(),
        })
    }

    /// The number that follows a word.
    pub fn after(&self, word: &str) -> Option<f64> {
        self.message.split(' ').skip_while(|it| *it != word).nth(1)?.parse().ok()
    }

    fn figures(&self) -> Vec<(String, u64)> {
        let words: Vec<_> = self.message.split(' ').collect();
        match words[..] {
            ["Interconnect", "State:", ..] => {
                let after = |word| words.iter().skip_while(|it| **it != word).nth(1)?.parse().ok();
                COUNTERS.iter().filter_map(|&(word, name)| Some((name.into(), after(word)?))).collect()
            }
            [
                "Interconnect",
                _,
                _,
                way @ ("sent" | "received"),
                ..,
                total,
                "total",
                _,
                tuple,
                "tuple",
                _,
                chunks,
                _,
            ] => {
                let named = [("total_bytes", total), ("tuple_bytes", tuple), ("chunks", chunks)];
                named
                    .iter()
                    .filter_map(|(name, number)| Some((format!("{way}.{name}"), number.parse().ok()?)))
                    .collect()
            }
            ["temporary", "file:", .., "size", size] => {
                vec![("spill.fileCount".into(), 1), ("spill.totalBytes".into(), size.parse().unwrap_or(0))]
            }
            _ => Vec::new(),
        }
    }
}

/// Reads a cluster's logs, each time from where it left off.
#[derive(Default)]
pub struct Logs(BTreeMap<u16, usize>);

impl Logs {
    pub fn new_lines(&mut self, cluster: &Postgres) -> Vec<Line> {
        let mut lines = Vec::new();
        for node in cluster.cluster() {
            let log = collected(node);
            let from = self.0.insert(node.port, log.len()).unwrap_or(0);
            let reader =
                csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(&log[from..]);
            lines.extend(reader.into_records().flatten().filter_map(|record| Line::parse(&record)));
        }
        lines
    }
}

pub fn sums<'a>(lines: impl IntoIterator<Item = &'a Line>) -> BTreeMap<(Cell, String), u64> {
    let mut sums = BTreeMap::new();
    for line in lines {
        line.figures()
            .into_iter()
            .for_each(|(name, number)| *sums.entry((line.cell, name)).or_default() += number);
    }
    sums
}

/// How far a figure may be from the logged one. Packets still come and go during a teardown.
pub fn tolerance(name: &str, logged: u64) -> u64 {
    if name.starts_with("interconnect.") { logged / 100 + 5 } else { 0 }
}
