//! The rows of each of `top`'s views.

use foldhash::HashMap;
use yagpcc_model::{Metric, Metrics};
use yagpcc_present::{statement::SLICE_COSTS, tree, units, units::Figures};
use yagpcc_proto::{QueryKey, SessionState, TotalQueryData};

use crate::output::Cell;

/// Each can be sorted by. All but the first are rates.
pub const FIGURES: [(&str, Metric); 6] = [
    ("time", Metric::Elapsed),
    ("cpu", Metric::Cpu),
    ("read/s", Metric::Rchar),
    ("write/s", Metric::Wchar),
    ("spill/s", Metric::SpillBytes),
    ("net/s", Metric::SentTotalBytes),
];

const DEEPEST_INDENT: usize = 8;

pub struct Row {
    /// What the selection follows: a session, or a segment.
    pub id: i64,
    pub key: Option<QueryKey>,
    /// Its statement is the last that it ran.
    pub is_idle: bool,
    pub text: String,
    pub cells: Vec<Cell>,
    pub figures: [f64; FIGURES.len()],
}

#[derive(Default)]
pub struct Table {
    pub header: Vec<&'static str>,
    pub rows: Vec<Row>,
}

/// Each running statement's last figures, and its rates then.
#[derive(Default)]
pub struct Rates(HashMap<QueryKey, (Metrics, [f64; FIGURES.len()])>);

impl Rates {
    /// By the statement's own clock, so that a reply that is late or repeated changes no rate. The
    /// first is over the statement's whole life.
    fn of(&self, key: QueryKey, now: &Metrics) -> [f64; FIGURES.len()] {
        let first = (Metrics::default(), [0.0; FIGURES.len()]);
        let (before, rates) = self.0.get(&key).unwrap_or(&first);
        let since = |metric: Metric| now[metric].saturating_sub(before[metric]) as f64;
        let seconds = since(Metric::Elapsed) / 1e9;
        let rate = |(_, metric)| {
            if metric == Metric::Elapsed { now[metric] as f64 } else { since(metric) / seconds }
        };
        if seconds > 0.0 { FIGURES.map(rate) } else { *rates }
    }
}

fn row(session: &SessionState, cells: impl IntoIterator<Item = Cell>) -> Row {
    let text = session.running_query_info.as_ref().map(|info| info.query_text.clone()).unwrap_or_default();
    let (id, key) =
        (session.session_key.unwrap_or_default().sess_id, session.running_query.filter(|key| key.ccnt != 0));
    Row {
        id,
        key,
        is_idle: session.running_queries_stack.is_empty(),
        cells: cells.into_iter().chain([Cell::elastic(&text)]).collect(),
        text,
        figures: Default::default(),
    }
}

pub fn queries(sessions: &[SessionState], rates: &mut Rates) -> Table {
    let mut latest = Rates::default();
    let one = |session: &SessionState| {
        let (info, key) =
            (session.session_info.clone().unwrap_or_default(), session.running_query.unwrap_or_default());
        let known = Figures::new(session.query_metrics.as_ref(), session.data_quality.as_ref(), 0);
        let figures = rates.of(key, &known.metrics);
        let cell = |((_, metric), rate): ((_, Metric), f64)| match (metric, known.cell(metric)) {
            (Metric::Elapsed, cell) => cell,
            (_, unknown) if unknown.exact.is_empty() => unknown,
            (Metric::Cpu, _) => known.marked(metric, Cell::figure(format!("{:.0}%", rate / 1e7), rate)),
            _ => known.marked(metric, units::real(metric, rate, 0)),
        };
        let names = [
            session.session_key.unwrap_or_default().sess_id.to_string(),
            info.user,
            info.database,
            info.state,
        ]
        .map(Cell::text);
        let row = Row {
            figures,
            ..row(session, names.into_iter().chain(FIGURES.into_iter().zip(figures).map(cell)))
        };
        latest.0.insert(key, (known.metrics, figures));
        row
    };
    let rows = sessions.iter().map(one).collect();
    *rates = latest;
    Table {
        header: [&["session", "user", "database", "state"][..], &FIGURES.map(|it| it.0), &["query"]].concat(),
        rows,
    }
}

pub fn blocking(sessions: &[SessionState]) -> Table {
    let mut rows = Vec::new();
    for (session, depth) in tree::arrange(sessions) {
        let info = session.session_info.clone().unwrap_or_default();
        let branch =
            if depth == 0 { String::new() } else { " ".repeat(DEEPEST_INDENT.min(depth) - 1) + "└" };
        let time = Figures::new(session.query_metrics.as_ref(), session.data_quality.as_ref(), 0)
            .cell(Metric::Elapsed);
        let names = [format!("{branch}{}", tree::id(session)), info.user, info.state, tree::wants(session)]
            .map(Cell::text);
        rows.push(row(session, names.into_iter().chain([time])));
    }
    Table { header: vec!["session", "user", "state", "wants", "time", "query"], rows }
}

pub fn segments(query: &TotalQueryData) -> Table {
    let stat = query.query_stat.clone().unwrap_or_default();
    let one = |segment: &yagpcc_proto::SegmentMetrics| {
        let (index, known) = (
            segment.segment_key.unwrap_or_default().segindex,
            Figures::new(segment.segment_metrics.as_ref(), stat.data_quality.as_ref(), 0),
        );
        let names = [
            Cell::count(index),
            Cell::text(&segment.hostname),
            Cell::text(units::status(segment.query_status(), None)),
        ];
        let cells = names.into_iter().chain(SLICE_COSTS.map(|(_, metric)| known.cell(metric))).collect();
        Row {
            id: index.into(),
            key: None,
            is_idle: false,
            text: String::new(),
            cells,
            figures: FIGURES.map(|(_, metric)| known.metrics[metric] as f64),
        }
    };
    let header = [&["segment", "host", "status"][..], &SLICE_COSTS.map(|it| it.0)].concat();
    Table { header, rows: query.segment_query_metrics.iter().map(one).collect() }
}

#[cfg(test)]
mod tests {
    use yagpcc_proto::{SessionInfo, SessionKey};
    use yagpcc_wire::to_wire;

    use super::*;

    #[test]
    fn a_rate_is_over_the_last_interval_and_stands_while_nothing_is_new() {
        let mut rates = Rates::default();
        let mut cpu_after = |elapsed: u64, cpu: u64| {
            let mut metrics = Metrics::default();
            (metrics[Metric::Elapsed], metrics[Metric::Cpu]) = (elapsed * 1_000_000_000, cpu * 1_000_000_000);
            let session = SessionState { query_metrics: Some(to_wire(&metrics)), ..SessionState::default() };
            queries(&[session], &mut rates).rows[0].cells[5].readable.clone()
        };
        assert_eq!(
            [cpu_after(10, 1), cpu_after(12, 5), cpu_after(12, 5), cpu_after(13, 5)],
            ["10%", "200%", "200%", "0%"]
        );
    }

    #[test]
    fn the_tree_has_each_session_once_even_in_a_deadlock() {
        let session = |(sess_id, blocked_by_sess_id)| SessionState {
            session_key: Some(SessionKey { sess_id, tm_id: 0 }),
            session_info: Some(SessionInfo { blocked_by_sess_id, ..SessionInfo::default() }),
            ..SessionState::default()
        };
        let tree = blocking(&[(1, 2), (2, 5), (3, 5), (5, 0), (7, 8), (8, 7)].map(session));
        assert_eq!(
            tree.rows.iter().map(|row| &*row.cells[0].readable).collect::<Vec<_>>(),
            ["5", "└2", " └1", "└3", "7", "└8"]
        );
    }
}
