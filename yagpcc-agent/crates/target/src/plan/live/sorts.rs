//! A sort's phase, rows, memory and spill.
//!
//! Its structs are in no header, so their offsets go by the server's version, and what is found there must be plausible.

use yagpcc_model::plan::{Figure, whole};

use super::state::NodeState;
use crate::plan::snapshot::MemorySnapshot;

/// What is added to a sort's need of memory, for the array of its rows, which grows in steps.
const HEADROOM: f64 = 1.25;
/// The most memory that a node can be allowed.
const MAX_MEMORY: i64 = 1 << 44;

/// The values of `TupSortStatus`.
const LOADING: u32 = 0;
const SORTED_IN_MEMORY: u32 = 3;
const LAST_STATUS: u32 = 5;

/// Where a `Tuplesortstate` has its fields.
struct SortFields {
    status: u64,
    /// The memory that is left, which the memory that is allowed follows.
    available: u64,
    tapes: u64,
    /// The number of rows in memory.
    count: u64,
    runs: u64,
    /// The number of the next row to return from memory.
    next: u64,
}

impl SortFields {
    fn of(snapshot: &MemorySnapshot) -> Option<Self> {
        let major = snapshot.major();
        let status = u64::from(snapshot.layout.get("sizeof(TuplesortPublic)").unwrap_or(0));
        let (available, tapes, count) = match major {
            12 => (24, 64, 112),
            13 | 14 => (24, 88, 136),
            15 => (24, 88, 144),
            16 => (status + 16, status + 56, status + 72),
            17 | 18 => (status + 24, status + 64, status + 80),
            _ => return None,
        };
        let runs = count + if snapshot.is_greenplum() { 72 } else { 56 };
        Some(Self { status, available, tapes, count, runs, next: runs + if major < 15 { 64 } else { 56 } })
    }
}

/// A limit of memory, if it can be one.
pub fn plausible_limit(bytes: i64) -> Option<u64> {
    (1..MAX_MEMORY).contains(&bytes).then_some(bytes.cast_unsigned())
}

/// The size of the temporary file of the `LogicalTapeSet` at that address.
pub fn tape_bytes(snapshot: &MemorySnapshot, tapes: u64) -> Option<u64> {
    let offset = match snapshot.major() {
        ..12 => 8,
        12..15 => 16,
        _ => 32,
    };
    let blocks = u32::try_from(snapshot.past::<u64>(tapes, offset)?).ok()?;
    Some(u64::from(blocks) * u64::from(snapshot.layout.get("BLCKSZ")?))
}

fn tuple_sort(snapshot: &MemorySnapshot, sort: u64, is_bounded: bool, node: &mut NodeState) -> Option<()> {
    let fields = SortFields::of(snapshot)?;
    let status = snapshot.past::<u32>(sort, fields.status).filter(|&status| status <= LAST_STATUS)?;
    let available: i64 = snapshot.past(sort, fields.available)?;
    let limit = plausible_limit(snapshot.past(sort, fields.available + 8)?)?;
    let used = limit.checked_add_signed(available.checked_neg()?)?;
    let count = |offset| u64::try_from(snapshot.past::<i32>(sort, offset)?).ok();
    let figures = &mut node.figures;
    figures.set(Figure::Memory, used.min(2 * limit));
    figures.set(Figure::MemoryLimit, limit);
    if let Some(tapes) = snapshot.past(sort, fields.tapes).filter(|&tapes| tapes != 0) {
        // Each run is as much as the memory holds.
        let runs = count(fields.runs)?;
        figures.set(Figure::SpillBytes, tape_bytes(snapshot, tapes)?);
        figures.set(Figure::Parts, runs);
        figures.set(
            Figure::MemoryWanted,
            whole((runs as f64 * limit as f64 + used.min(limit) as f64) * HEADROOM),
        );
    } else if status == LOADING && !is_bounded {
        node.input_rows = count(fields.count);
    } else if status == SORTED_IN_MEMORY && !is_bounded {
        let (rows, returned) = (count(fields.count)?, count(fields.next)?);
        node.input_rows = Some(rows);
        figures.set_position(returned, rows);
        figures.set_rows(returned.min(rows));
    }
    Some(())
}

/// Reads the multi-key sort that Greenplum 6 uses by default. `width` is that of a row.
fn multi_key_sort(
    snapshot: &MemorySnapshot,
    sort: u64,
    state: u64,
    width: u64,
    node: &mut NodeState,
) -> Option<()> {
    const LIMIT_OFFSET: u64 = 16;
    const TAPES_OFFSET: u64 = 40;
    const OWNER_OFFSET: u64 = 48;
    /// What a row takes on tape beside its columns, and what it takes in memory beside its own chunk.
    const TAPE_OVERHEAD: u64 = 8;
    const MEMORY_OVERHEAD: u64 = 80;
    if snapshot.at::<u8>(sort)? != 1 || snapshot.past(sort, OWNER_OFFSET) != Some(state) {
        return None;
    }
    node.figures.set(Figure::MemoryLimit, plausible_limit(snapshot.past(sort, LIMIT_OFFSET)?)?);
    let spilled = tape_bytes(snapshot, snapshot.past(sort, TAPES_OFFSET)?)?;
    let in_memory = (width + 2 * TAPE_OVERHEAD).next_power_of_two() + MEMORY_OVERHEAD;
    let wanted = (spilled / (width + TAPE_OVERHEAD)).saturating_mul(in_memory);
    node.figures.set(Figure::SpillBytes, spilled);
    node.figures.set(Figure::MemoryWanted, wanted.saturating_add(node.figures[Figure::MemoryLimit]));
    Some(())
}

/// Reads the Sort node whose `PlanState` and `Plan` these are.
pub fn sort(snapshot: &MemorySnapshot, state: u64, plan: u64) -> Option<NodeState> {
    let has_all_input = snapshot.flag(state, "SortState.sort_Done");
    let mut sort = snapshot.follow(state, "SortState.tuplesortstate");
    let is_greenplum_6 = snapshot.is_greenplum() && snapshot.major() < 12;
    if is_greenplum_6 {
        sort = sort.and_then(|union| snapshot.at(union)).filter(|&sort| sort != 0);
    }
    // Greenplum frees a sort as soon as it has returned its last row.
    let Some(sort) = sort else {
        return has_all_input.then(|| NodeState { is_finished: true, ..NodeState::begun() });
    };
    let plain = NodeState { has_all_input, ..NodeState::begun() };
    let mut node = plain;
    let is_read = if is_greenplum_6 {
        multi_key_sort(snapshot, sort, state, snapshot.get::<u32>(plan, "Plan.plan_width")?.into(), &mut node)
    } else {
        tuple_sort(snapshot, sort, snapshot.flag(state, "SortState.bounded"), &mut node)
    };
    Some(if is_read.is_some() { node } else { plain })
}
