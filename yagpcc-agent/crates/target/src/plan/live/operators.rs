//! What the nodes above the scans keep: hash tables, aggregates, stored rows, limits and motions.

use yagpcc_model::plan::{Figure, NodeMark, whole};

use super::{
    sorts::{plausible_limit, tape_bytes},
    state::NodeState,
};
use crate::plan::snapshot::MemorySnapshot;

/// The value of `hj_JoinState` while the hash table is being built.
const BUILDING: i32 = 1;
/// The OID of `count(*)`.
const COUNT_ALL: u32 = 2803;
/// The bit of `Aggref.aggsplit` for an aggregate that combines partial results.
const SPLIT_COMBINES: u32 = 1;
/// The most aggregates of one node that are searched for a `count(*)`.
const MAX_AGGREGATES: u32 = 32;
/// The least that a spilled row takes beside its columns.
const SPILLED_ROW_OVERHEAD: u64 = 12;
/// About what a group takes beside its columns in a hash table.
const GROUP_OVERHEAD: u64 = 128;

/// A hash join's table.
struct HashTable {
    address: u64,
    batches: u64,
    is_built: bool,
    is_shared: bool,
}

impl HashTable {
    /// Reads the table of the hash join whose `PlanState` this is.
    fn of(snapshot: &MemorySnapshot, join: u64) -> Option<Self> {
        let address = snapshot.follow(join, "HashJoinState.hj_HashTable")?;
        Some(Self {
            address,
            batches: snapshot
                .get::<u32>(address, "HashJoinTableData.nbatch")
                .filter(|count| count.is_power_of_two())?
                .into(),
            is_built: snapshot.get::<i32>(join, "HashJoinState.hj_JoinState")? != BUILDING,
            is_shared: snapshot.follow(address, "HashJoinTableData.parallel_state").is_some(),
        })
    }
}

/// Reads a Hash node by its join, whose pointer to the table is the one that is cleared when that is freed.
pub fn hash(snapshot: &MemorySnapshot, join: u64, is_worker: bool) -> Option<NodeState> {
    let table = HashTable::of(snapshot, join)?;
    let field =
        if table.is_shared { "HashJoinTableData.partialTuples" } else { "HashJoinTableData.totalTuples" };
    let rows = match snapshot.layout.get("HashJoinTableData.has_real_counts")? {
        0 => snapshot.get(table.address, field)?,
        _ => whole(snapshot.get(table.address, field)?),
    };
    let limit = plausible_limit(snapshot.get(table.address, "HashJoinTableData.spaceAllowed")?)?;
    // Greenplum counts anew for each later batch.
    let is_whole =
        !snapshot.is_greenplum() || snapshot.get(table.address, "HashJoinTableData.curbatch") == Some(0_i32);
    let input_rows = is_whole.then_some(rows);
    let mut node = NodeState { is_finished: table.is_built, input_rows, ..NodeState::begun() };
    let figures = &mut node.figures;
    if is_whole {
        figures.set_rows(rows);
    }
    figures.set(Figure::Parts, table.batches);
    figures.set(Figure::MemoryLimit, limit);
    if !(table.is_shared && is_worker) {
        figures.set(Figure::Memory, snapshot.get(table.address, "HashJoinTableData.spacePeak")?);
    }
    if table.batches > 1 {
        figures.set(Figure::MemoryWanted, limit.saturating_mul(table.batches));
    }
    Some(node)
}

pub fn hash_join(snapshot: &MemorySnapshot, state: u64) -> Option<NodeState> {
    let table = HashTable::of(snapshot, state)?;
    let mut node = NodeState::begun();
    // The processes of a parallel join take its batches in no order.
    let batch = snapshot.get::<u32>(table.address, "HashJoinTableData.curbatch").map(u64::from);
    if let Some(batch) = batch.filter(|&batch| table.is_built && !table.is_shared && batch < table.batches) {
        node.figures.set(Figure::Parts, table.batches);
        node.figures.set(Figure::PartsDone, batch);
        if batch > 0 {
            node.figures.set_position(batch, table.batches);
            node.has_all_input = true;
        }
    }
    Some(node)
}

/// The rows that an aggregate without groups has taken in, if it has a `count(*)` of them.
fn counted_input(snapshot: &MemorySnapshot, state: u64) -> Option<u64> {
    let (aggregates, count, kind, values) = match snapshot.follow(state, "AggState.pergroups") {
        Some(sets) => ("AggState.pertrans", "AggState.numtrans", "AggStatePerTransData", snapshot.at(sets)?),
        None => (
            "AggState.peragg",
            "AggState.numaggs",
            "AggStatePerAggData",
            snapshot.follow(state, "AggState.pergroup")?,
        ),
    };
    let first = snapshot.follow(state, aggregates)?;
    let size = u64::from(snapshot.layout.get(&format!("sizeof({kind})"))?);
    let counts_all = |&place: &u64| {
        snapshot.follow(first.wrapping_add(place * size), &format!("{kind}.aggref")).is_some_and(|call| {
            snapshot.get(call, "Aggref.aggfnoid") == Some(COUNT_ALL)
                && snapshot
                    .follow(call, "Aggref.args")
                    .or(snapshot.follow(call, "Aggref.aggfilter"))
                    .is_none()
                && snapshot.get::<u32>(call, "Aggref.aggsplit").unwrap_or(0) & SPLIT_COMBINES == 0
        })
    };
    let place = (0..snapshot.get::<u32>(state, count)?.min(MAX_AGGREGATES).into()).find(counts_all)?;
    let rows: i64 =
        snapshot.past(values, place * u64::from(snapshot.layout.get("sizeof(AggStatePerGroupData)")?))?;
    rows.try_into().ok()
}

fn width_of(snapshot: &MemorySnapshot, plan: u64) -> Option<u64> {
    snapshot.get::<u32>(plan, "Plan.plan_width").map(u64::from)
}

/// Reads the table of a hash aggregate, and returns how many groups it has if those are all that there are so far.
fn hashed_groups(snapshot: &MemorySnapshot, state: u64, plan: u64, node: &mut NodeState) -> Option<u64> {
    snapshot.get::<i32>(state, "AggState.num_hashes").filter(|&count| count == 1)?;
    let table =
        snapshot.follow(snapshot.follow(state, "AggState.perhash")?, "AggStatePerHashData.hashtable")?;
    let groups: u32 =
        snapshot.get(snapshot.follow(table, "TupleHashTableData.hashtab")?, "tuplehash_hash.members")?;
    node.has_all_input = snapshot.flag(state, "AggState.table_filled");
    if !snapshot.flag(state, "AggState.hash_ever_spilled") {
        return Some(groups.into());
    }
    let limit = plausible_limit(snapshot.get(state, "AggState.hash_mem_limit")?)?;
    let tapes = snapshot
        .follow(state, "AggState.hash_tapeset")
        .or_else(|| snapshot.at(snapshot.follow(state, "AggState.hash_tapeinfo")?));
    let spilled = tape_bytes(snapshot, tapes?)?;
    node.figures.set(Figure::Memory, limit);
    node.figures.set(Figure::MemoryLimit, limit);
    node.figures.set(Figure::SpillBytes, spilled);
    // Only in the first pass is the table full, which gives the size of a group.
    let group_bytes = if node.has_all_input {
        width_of(snapshot, plan)? + GROUP_OVERHEAD
    } else {
        limit / u64::from(groups.max(1))
    };
    // Any row that has been spilled may be of a group of its own.
    let rows =
        spilled / (width_of(snapshot, snapshot.follow(plan, "Plan.lefttree")?)? + SPILLED_ROW_OVERHEAD);
    node.figures.set(Figure::MemoryWanted, rows.saturating_mul(group_bytes).saturating_add(limit));
    node.group_bytes = Some(group_bytes);
    None
}

/// Like [`hashed_groups`], on Greenplum 6.
fn hybrid_groups(snapshot: &MemorySnapshot, state: u64, plan: u64, node: &mut NodeState) -> Option<u64> {
    let table = snapshot.follow(state, "AggState.hhashtable")?;
    let limit = plausible_limit(whole(snapshot.get(table, "HashAggTable.max_mem")?).try_into().ok()?)?;
    node.has_all_input = !snapshot.holds(state, "AggState.hashaggstatus", "HASHAGG_BEFORE_FIRST_PASS");
    if !snapshot.flag(plan, "Agg.streaming") {
        node.input_rows = snapshot.get(table, "HashAggTable.num_tuples");
    }
    let groups: u64 = snapshot.get(table, "HashAggTable.num_entries")?;
    let spilled: u64 = snapshot.get(table, "HashAggTable.num_spill_groups")?;
    if spilled == 0 {
        return Some(groups);
    }
    let wanted = spilled.saturating_mul(width_of(snapshot, plan)? + GROUP_OVERHEAD);
    node.figures.set(Figure::MemoryLimit, limit);
    node.figures.set(Figure::MemoryWanted, wanted.saturating_add(limit));
    node.figures.set(Figure::Parts, snapshot.get::<u32>(table, "HashAggTable.num_batches")?.into());
    None
}

pub fn aggregate(snapshot: &MemorySnapshot, state: u64, plan: u64) -> NodeState {
    let mut node =
        NodeState { is_finished: snapshot.flag(state, "AggState.agg_done"), ..NodeState::default() };
    if snapshot.follow(plan, "Agg.groupingSets").is_some() {
        return node;
    }
    if snapshot.holds(plan, "Agg.aggstrategy", "AGG_PLAIN") {
        node.input_rows = counted_input(snapshot, state);
    } else if snapshot.holds(plan, "Agg.aggstrategy", "AGG_HASHED") {
        let groups = hashed_groups(snapshot, state, plan, &mut node)
            .or_else(|| hybrid_groups(snapshot, state, plan, &mut node));
        // One that streams empties its table whenever that is full, and one with a filter returns only some groups.
        let is_streaming = snapshot.flag(plan, "Agg.streaming");
        node.has_all_input &= !is_streaming;
        if let Some(groups) = groups
            .filter(|&groups| groups != 0 && !is_streaming && snapshot.follow(plan, "Plan.qual").is_none())
        {
            node.figures.set_rows(groups);
        }
    }
    node.has_begun = !node.figures.is_empty() || node.has_all_input;
    node
}

pub fn material(snapshot: &MemorySnapshot, state: u64) -> NodeState {
    // `Tuplestorestate` is in no header. It has the memory that it is allowed, and then the number of its rows.
    let offset = if snapshot.major() < 18 { 24 } else { 32 };
    let store = snapshot.follow(state, "MaterialState.tuplestorestate");
    let rows = store.and_then(|store| {
        plausible_limit(snapshot.past(store, offset)?)?;
        snapshot.past::<i64>(store, offset + 8)?.try_into().ok()
    });
    let has_all_input = snapshot.flag(state, "MaterialState.eof_underlying");
    NodeState { has_begun: store.is_some(), input_rows: rows, has_all_input, ..NodeState::default() }
}

pub fn limit(snapshot: &MemorySnapshot, state: u64) -> Option<NodeState> {
    let number = |field| u64::try_from(snapshot.get::<i64>(state, field)?).ok();
    let (taken, offset) =
        (number("LimitState.position").filter(|&taken| taken != 0)?, number("LimitState.offset")?);
    let mut node = NodeState { input_rows: Some(taken), ..NodeState::begun() };
    node.figures.set_rows(taken.saturating_sub(offset));
    if !snapshot.flag(state, "LimitState.noCount") {
        node.figures.set_position(taken, offset.checked_add(number("LimitState.count")?)?);
    }
    Some(node)
}

/// Reads a motion, in a process that sends or receives its rows.
pub fn motion(snapshot: &MemorySnapshot, state: u64, plan: u64, estate: u64) -> Option<NodeState> {
    let count = |field| snapshot.get::<u32>(state, field).map(u64::from);
    let mut node = NodeState::begun();
    if snapshot.holds(state, "MotionState.mstype", "MOTIONSTATE_SEND") {
        node.figures.mark(NodeMark::Sends);
        node.input_rows = count("MotionState.numTuplesFromChild");
        return Some(node);
    }
    if !snapshot.holds(state, "MotionState.mstype", "MOTIONSTATE_RECV") {
        return None;
    }
    node.figures.set_rows(count("MotionState.numTuplesToParent")?);
    let entry = || {
        let layer = snapshot.follow(estate, "EState.motionlayer_context")?;
        let id = snapshot.get::<u16>(plan, "Motion.motionID")?;
        let offset =
            u64::from(id.checked_sub(1)?) * u64::from(snapshot.layout.get("sizeof(MotionNodeEntry)")?);
        let entry = snapshot.follow(layer, "MotionLayerState.mnEntries")?.checked_add(offset)?;
        let is_there = i32::from(id) <= snapshot.get(layer, "MotionLayerState.mneCount")?;
        (is_there && snapshot.get(entry, "MotionNodeEntry.motion_node_id") == Some(id)).then_some(entry)
    };
    if let Some(entry) = entry() {
        let senders: u32 = snapshot.get(entry, "MotionNodeEntry.num_senders")?;
        node.is_finished =
            senders != 0 && snapshot.get(entry, "MotionNodeEntry.num_stream_ends_recvd") == Some(senders);
        node.figures.set(Figure::MotionBytes, snapshot.get(entry, "MotionNodeEntry.stat_total_bytes_recvd")?);
    }
    Some(node)
}

/// The `PlanState`s of the children that an Append has left behind.
pub fn finished_members(snapshot: &MemorySnapshot, state: u64, plan: u64) -> Option<Vec<u64>> {
    let current = snapshot.get::<i32>(state, "AppendState.as_whichplan")?;
    let is_in_order = !snapshot.flag(plan, "Plan.parallel_aware")
        && current <= snapshot.get(state, "AppendState.as_nplans")?;
    let members =
        snapshot.array(snapshot.get(state, "AppendState.appendplans").filter(|_| is_in_order)?, current)?;
    // An asynchronous child is passed over and runs meanwhile.
    let is_synchronous = |&member: &u64| {
        snapshot
            .follow(member, "PlanState.plan")
            .is_some_and(|plan| !snapshot.flag(plan, "Plan.async_capable"))
    };
    Some(members.into_iter().filter(is_synchronous).collect())
}
