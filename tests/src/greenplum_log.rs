//! The figures that Greenplum itself logs, under the names that the agent gives them.

use std::collections::BTreeMap;

use crate::Postgres;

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

/// One line that a process of a session wrote.
pub struct Line {
    pub session: i32,
    pub ccnt: i32,
    pub cell: Cell,
    pub message: String,
}

impl Line {
    fn parse(line: &str) -> Option<Self> {
        let (prefix, message) = line.split_once(":-LOG:  ")?;
        let token = |name: &str| {
            prefix.split([' ', '|']).find_map(|token| token.strip_prefix(name)?.parse::<i32>().ok())
        };
        let cell = token("seg").map_or((-1, -1), |index| (index, token("slice").unwrap_or(0).into()));
        Some(Self { session: token("con")?, ccnt: token("cmd").unwrap_or(0), cell, message: message.into() })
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
            let log = node.log();
            let from = self.0.insert(node.port, log.len()).unwrap_or(0);
            lines.extend(log[from..].lines().filter_map(Line::parse));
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
