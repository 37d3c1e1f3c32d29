//! The rows of each of `top`'s views.

use foldhash::HashMap;
use yagpcc_model::{Metric, Metrics};
use yagpcc_present::{Cell, MarkedMetrics, blocking_tree, plans, statement::SLICE_COSTS, units, waits};
use yagpcc_proto::{QueryKey, SessionState, TotalQueryData};

/// The columns that rows can be sorted by. In the list of statements, all but the first are rates.
pub const SORT_COLUMNS: [(&str, Metric); 6] = [
    ("time", Metric::Elapsed),
    ("cpu", Metric::Cpu),
    ("read/s", Metric::Rchar),
    ("write/s", Metric::Wchar),
    ("spill/s", Metric::SpillBytes),
    ("net/s", Metric::SentTotalBytes),
];

const MAX_INDENT: usize = 8;

pub struct TopRow {
    /// What the selection follows: a session, or a segment.
    pub id: i64,
    pub key: Option<QueryKey>,
    /// Whether the session runs nothing, so that `key` and `text` are of its last statement.
    pub is_idle: bool,
    pub text: String,
    pub cells: Vec<Cell>,
    /// The values to sort by, one for each of [`SORT_COLUMNS`].
    pub figures: [f64; SORT_COLUMNS.len()],
}

#[derive(Default)]
pub struct TopTable {
    pub header: Vec<&'static str>,
    pub rows: Vec<TopRow>,
}

/// Each running statement's metrics at the last update, and its rates then.
#[derive(Default)]
pub struct Rates(HashMap<QueryKey, (Metrics, [f64; SORT_COLUMNS.len()])>);

impl Rates {
    /// The rates since the last update, or at first over the statement's whole life. They go by the
    /// statement's own clock, so that a reply that is late or repeated changes no rate.
    fn compute(&self, key: QueryKey, now: &Metrics) -> [f64; SORT_COLUMNS.len()] {
        let first = (Metrics::default(), [0.0; SORT_COLUMNS.len()]);
        let (before, rates) = self.0.get(&key).unwrap_or(&first);
        let since = |metric: Metric| now[metric].saturating_sub(before[metric]) as f64;
        let seconds = since(Metric::Elapsed) / 1e9;
        let rate = |(_, metric)| {
            if metric == Metric::Elapsed { now[metric] as f64 } else { since(metric) / seconds }
        };
        if seconds > 0.0 { SORT_COLUMNS.map(rate) } else { *rates }
    }
}

fn session_row(session: &SessionState, cells: impl IntoIterator<Item = Cell>) -> TopRow {
    let text = session.running_query_info.as_ref().map(|info| info.query_text.clone()).unwrap_or_default();
    TopRow {
        id: blocking_tree::session_id(session),
        key: session.running_query.filter(|key| key.ccnt != 0),
        is_idle: session.running_queries_stack.is_empty(),
        cells: cells.into_iter().chain([Cell::elastic(&text)]).collect(),
        text,
        figures: Default::default(),
    }
}

/// The rows of running statements. `rates` is brought up to date, and forgets those that have ended.
pub fn queries(sessions: &[SessionState], rates: &mut Rates) -> TopTable {
    let mut latest = Rates::default();
    let to_row = |session: &SessionState| {
        let info = session.session_info.clone().unwrap_or_default();
        let key = session.running_query.unwrap_or_default();
        let marked = MarkedMetrics::session_query(session);
        let figures = rates.compute(key, &marked.metrics);
        let cell = |((_, metric), rate): ((_, Metric), f64)| match (metric, marked.cell(metric)) {
            (Metric::Elapsed, cell) => cell,
            (_, unknown) if unknown.is_missing() => unknown,
            (Metric::Cpu, _) => marked.marked(metric, Cell::figure(format!("{:.0}%", rate / 1e7), rate)),
            _ => marked.marked(metric, units::amount(metric, rate, 0)),
        };
        let names = [
            session.session_key.unwrap_or_default().sess_id.to_string(),
            info.user,
            info.database,
            info.state,
        ]
        .map(Cell::text);
        let rates = SORT_COLUMNS.into_iter().zip(figures).map(cell);
        let cells = names.into_iter().chain(rates).chain(plans::progress_cells(session.progress.as_deref()));
        let row = TopRow { figures, ..session_row(session, cells) };
        latest.0.insert(key, (marked.metrics, figures));
        row
    };
    let rows = sessions.iter().map(to_row).collect();
    *rates = latest;
    TopTable {
        header: [
            &["session", "user", "database", "state"][..],
            &SORT_COLUMNS.map(|(name, _)| name),
            &plans::PROGRESS_COLUMNS,
            &["query"],
        ]
        .concat(),
        rows,
    }
}

pub fn blocking(sessions: &[SessionState]) -> TopTable {
    let mut rows = Vec::new();
    for (session, depth) in blocking_tree::arrange(sessions) {
        let info = session.session_info.clone().unwrap_or_default();
        let branch = if depth == 0 { String::new() } else { " ".repeat(MAX_INDENT.min(depth) - 1) + "└" };
        let time = MarkedMetrics::session_query(session).cell(Metric::Elapsed);
        let names = [
            format!("{branch}{}", blocking_tree::session_id(session)),
            info.user,
            info.application_name,
            // A prepared transaction has no row of its own to be under.
            if depth == 0 { waits::session_state(session) } else { info.state },
            blocking_tree::wanted_lock(session),
        ]
        .map(Cell::text);
        let mut row =
            session_row(session, names.into_iter().chain([blocking_tree::transaction_age(session), time]));
        if let Some(blocker) = blocking_tree::earlier_locking_statement(session, sessions)
            && let Some(query) = row.cells.last_mut()
        {
            *query = Cell::elastic(&format!("took the lock: {}", waits::locking_statement(blocker)));
        }
        rows.push(row);
    }
    TopTable {
        header: vec!["session", "user", "application", "state", "wants", "xact", "time", "query"],
        rows,
    }
}

pub fn segments(query: &TotalQueryData) -> TopTable {
    let stat = query.query_stat.clone().unwrap_or_default();
    let to_row = |segment: &yagpcc_proto::SegmentMetrics| {
        let index = segment.segment_key.unwrap_or_default().segindex;
        let marked = MarkedMetrics::new(segment.segment_metrics.as_ref(), stat.data_quality.as_ref(), 0);
        let names = [
            Cell::count(index),
            Cell::text(&segment.hostname),
            Cell::text(units::status(segment.query_status(), None)),
        ];
        let cells = names.into_iter().chain(SLICE_COSTS.map(|(_, metric)| marked.cell(metric))).collect();
        TopRow {
            id: index.into(),
            key: None,
            is_idle: false,
            text: String::new(),
            cells,
            figures: SORT_COLUMNS.map(|(_, metric)| marked.metrics[metric] as f64),
        }
    };
    let header = [&["segment", "host", "status"][..], &SLICE_COSTS.map(|(name, _)| name)].concat();
    TopTable { header, rows: query.segment_query_metrics.iter().map(to_row).collect() }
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
            metrics[Metric::Elapsed] = elapsed * 1_000_000_000;
            metrics[Metric::Cpu] = cpu * 1_000_000_000;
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
