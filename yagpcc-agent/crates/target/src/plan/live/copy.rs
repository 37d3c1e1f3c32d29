//! Follows a COPY of a table, which has no plan, as a plan of one node.

use yagpcc_common::Memory;
use yagpcc_model::plan::{Figure, NodeFigures, PlanNode, PlanTree, RelationName, UnmaskedTree};

use super::pace::Pace;
use crate::plan::{PlanReader, contexts, describe::Catalog, relations, snapshot::MemorySnapshot};

/// Where the state of a COPY has the table's name, the number of the line and its memory context on PostgreSQL 12
/// and 13, counted from the first. That struct is in no header there.
const PRIVATE_OFFSETS: [u32; 3] = [0, 8, 32];
const LAST_MAJOR_WITHOUT_PROGRESS: u32 = 13;

/// Where a COPY keeps its counts. It has at least one of these.
#[derive(Clone, Copy)]
struct Counts {
    /// The address of the backend's status entry, which has them for `pg_stat_progress_copy`.
    reported: Option<u64>,
    /// The address of the number of the line that it is reading.
    line: Option<u64>,
}

pub struct CopyWatch {
    /// The address of its memory context.
    pub context: u64,
    title: String,
    table: Option<RelationName>,
    counts: Counts,
    pace: Pace,
    figures: NodeFigures,
}

fn reported(snapshot: &MemorySnapshot, status_entry: u64, parameter: &str) -> Option<u64> {
    if !snapshot.holds(status_entry, "PgBackendStatus.st_progress_command", "PROGRESS_COMMAND_COPY") {
        return None;
    }
    let parameters = snapshot.address(status_entry, "PgBackendStatus.st_progress_param")?;
    snapshot.past::<i64>(parameters, 8 * u64::from(snapshot.layout.get(parameter)?))?.try_into().ok()
}

/// Finds the state of a COPY FROM, and returns its table's name and the address of its line's number.
fn find_line(snapshot: &MemorySnapshot, context: u64) -> Option<(String, u64)> {
    let fields = ["CopyStateData.cur_relname", "CopyStateData.cur_lineno", "CopyStateData.copycontext"];
    let [name, line, own_context] = match fields.map(|field| snapshot.layout.get(field)) {
        [Some(name), Some(line), Some(own_context)] => [name, line, own_context],
        _ => (snapshot.major() <= LAST_MAJOR_WITHOUT_PROGRESS).then_some(PRIVATE_OFFSETS)?,
    };
    let name_in = |state| snapshot.name(snapshot.past(state, name.into())?).filter(|name| !name.is_empty());
    let parent = snapshot.follow(context, "MemoryContextData.parent")?;
    let state = contexts::search(snapshot, parent, own_context, context, |state| name_in(state).is_some())?;
    Some((relations::quoted(&name_in(state)?), state.checked_add(line.into())?))
}

impl CopyWatch {
    /// Begins to follow the COPY with this memory context, in the backend that has this status entry.
    pub fn new(reader: &PlanReader<impl Memory>, context: u64, status_entry: u64) -> Option<Self> {
        let (title, table, counts) = reader.with_snapshot(|snapshot| {
            let Some(direction) = reported(snapshot, status_entry, "PROGRESS_COPY_COMMAND") else {
                let (name, line) = find_line(snapshot, context)?;
                return Some((
                    format!("Copy into {name}"),
                    None,
                    Counts { reported: None, line: Some(line) },
                ));
            };
            let oid = snapshot.get(status_entry, "PgBackendStatus.st_progress_command_target")?;
            let relation = relations::RelationCache::new(snapshot, reader.top_context).with_oid(oid)?;
            let table = Catalog::new(snapshot, reader.top_context).relation(relation)?;
            let is_load = Some(direction) == snapshot.layout.get("PROGRESS_COPY_COMMAND_FROM").map(u64::from);
            let title = format!("Copy {} {table}", if is_load { "into" } else { "out of" });
            // Greenplum's coordinator does not report the rows that it passes on.
            let line = (is_load && snapshot.is_greenplum()).then(|| find_line(snapshot, context)).flatten();
            let counts = Counts { reported: Some(status_entry), line: line.map(|(_, line)| line) };
            Some((title, (!is_load).then_some(table), counts))
        })?;
        Some(Self { context, title, table, counts, pace: Pace::default(), figures: NodeFigures::default() })
    }

    pub fn tree(&self) -> UnmaskedTree {
        let node = PlanNode {
            kind: "Copy".into(),
            title: self.title.clone(),
            table: self.table.clone(),
            ..PlanNode::default()
        };
        UnmaskedTree::new(PlanTree { nodes: vec![node], ..PlanTree::default() }, false)
    }

    /// Reads its counts at the monotonic time `now`, and returns the figures of its node. `None` once it has ended.
    pub fn refresh(&mut self, reader: &PlanReader<impl Memory>, now: u64) -> Option<NodeFigures> {
        let mut figures = NodeFigures::default();
        reader.with_snapshot(|snapshot| {
            if let Some(entry) = self.counts.reported {
                figures.set_rows(reported(snapshot, entry, "PROGRESS_COPY_TUPLES_PROCESSED")?);
                // Only a file has a size.
                let size = reported(snapshot, entry, "PROGRESS_COPY_BYTES_TOTAL")?;
                figures.set_position(reported(snapshot, entry, "PROGRESS_COPY_BYTES_PROCESSED")?, size);
            }
            if let Some(address) = self.counts.line {
                figures.set_rows(snapshot.at::<u64>(address)?.saturating_sub(1));
            }
            Some(())
        })?;
        let is_running = reader.with_snapshot(|later| {
            contexts::active_work(later, reader.top_context).copy == Some(self.context)
        });
        if !is_running || figures[Figure::Rows] < self.figures[Figure::Rows] {
            return None;
        }
        if self.table.is_some() {
            figures.set(Figure::TableRows, figures[Figure::Rows]);
        }
        // Greenplum's coordinator does not count the rows that its segments send out.
        if self.table.is_some() && figures[Figure::Rows] == 0 {
            figures.forget_rows();
        }
        self.pace.measure(&mut figures, now);
        self.figures = figures;
        Some(figures)
    }
}
