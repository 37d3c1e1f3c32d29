//! How far a scan has got in its table.

use yagpcc_model::plan::{Figure, NodeMark, whole};

use super::state::NodeState;
use crate::plan::snapshot::MemorySnapshot;

/// The most rows that a page can have.
const MAX_PAGE_ROWS: u32 = 2048;
/// The most files that an append-optimized table has on a segment, and the most columns.
const MAX_SEGMENT_FILES: i32 = 128;
const MAX_COLUMNS: i32 = 1600;
/// The parts that each partition's share of a position is divided into.
const STEPS_PER_PARTITION: u64 = 1 << 20;
/// Where the header of one of Greenplum 6's hash tables has its number of entries.
const HASH_ENTRIES_OFFSET: u64 = 8;
/// Where a `TIDBitmap` has its number of exact pages, which that of its lossy chunks follows. It is in no header.
const BITMAP_PAGES_OFFSET: u64 = 40;
/// With fewer exact pages than this, those of a lossy bitmap do not tell its position.
const MIN_EXACT_PAGES: u32 = 100;

/// Where a sequential scan is in one table or partition.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScanPosition {
    /// The bytes that it has read, of the `size` that it has to.
    pub done: u64,
    pub size: u64,
    /// The rows that it has read, where it counts those.
    pub rows: Option<u64>,
    /// The rows in a byte: of the whole table if that is known, and else of the page that it is at.
    pub density: Option<f64>,
    pub has_begun: bool,
    pub is_finished: bool,
    /// Several processes share it, and `done` is of them all.
    pub is_shared: bool,
}

fn heap(snapshot: &MemorySnapshot, scan: u64) -> Option<ScanPosition> {
    let number = |field| snapshot.get::<u32>(scan, field);
    let block_bytes = u64::from(snapshot.layout.get("BLCKSZ")?);
    let blocks = u64::from(number("HeapScanDescData.rs_nblocks")?);
    let is_under_way = snapshot.flag(scan, "HeapScanDescData.rs_inited");
    // Only the row that it last returned tells a scan that has ended from one that has not begun.
    let has_returned_row = snapshot.get::<u16>(scan, "HeapScanDescData.rs_ctup.t_self.ip_posid")? != 0;
    let mut position = ScanPosition {
        size: blocks * block_bytes,
        has_begun: is_under_way || has_returned_row,
        is_finished: !is_under_way && has_returned_row,
        ..ScanPosition::default()
    };
    let block = u64::from(number("HeapScanDescData.rs_cblock")?);
    if let Some(shared) = snapshot.follow(scan, "TableScanDescData.rs_parallel") {
        let handed_out: u64 = snapshot.get(shared, "ParallelBlockTableScanDescData.phs_nallocated")?;
        position.done = handed_out.min(blocks) * block_bytes;
        position.has_begun |= handed_out != 0;
        position.is_shared = true;
    } else if position.is_finished {
        position.done = position.size;
    } else if is_under_way && block < blocks {
        // A scan that has joined another one starts in the middle, and wraps around.
        let start = u64::from(number("HeapScanDescData.rs_startblock")?) % blocks;
        let rows = number("HeapScanDescData.rs_ntuples").filter(|&rows| rows <= MAX_PAGE_ROWS)?;
        let row = number("HeapScanDescData.rs_cindex").filter(|&row| row < rows).unwrap_or(0);
        let within = block_bytes * u64::from(row) / u64::from(rows.max(1));
        position.done = (block + blocks - start) % blocks * block_bytes + within;
        position.density = Some(f64::from(rows) / block_bytes as f64);
    }
    Some(position)
}

/// The position of a scan that has read that many of a table's rows.
fn by_rows(rows: u64, all_rows: u64, size: u64, is_finished: bool) -> Option<ScanPosition> {
    let share = if is_finished { 1.0 } else { rows as f64 / all_rows.max(1) as f64 };
    (rows <= all_rows).then(|| ScanPosition {
        done: whole(share * size as f64),
        size,
        rows: Some(rows),
        density: Some(all_rows as f64 / size.max(1) as f64),
        has_begun: rows != 0 || is_finished,
        is_finished,
        is_shared: false,
    })
}

/// The addresses of the descriptions of an append-optimized table's files.
fn segment_files(snapshot: &MemorySnapshot, scan: u64, array: &str, count: &str) -> Option<Vec<u64>> {
    let count = snapshot.get(scan, count).filter(|&count| count <= MAX_SEGMENT_FILES)?;
    snapshot.array(snapshot.get(scan, array)?, count)
}

/// A figure of a file, or 0 if a vacuum has emptied the file, so that scans pass over it.
fn live_figure(snapshot: &MemorySnapshot, file: u64, state: &str, figure: Option<u64>) -> Option<u64> {
    if snapshot.holds(file, state, "AOSEG_STATE_AWAITING_DROP") { Some(0) } else { figure }
}

fn sum(mut figures: impl Iterator<Item = Option<u64>>) -> Option<u64> {
    figures.try_fold(0_u64, |sum, figure| sum.checked_add(figure?))
}

fn row_oriented(snapshot: &MemorySnapshot, scan: u64) -> Option<ScanPosition> {
    let files = segment_files(
        snapshot,
        scan,
        "AppendOnlyScanDescData.aos_segfile_arr",
        "AppendOnlyScanDescData.aos_total_segfiles",
    )?;
    let total = |field| {
        sum(files
            .iter()
            .map(|&file| live_figure(snapshot, file, "FileSegInfo.state", snapshot.get(file, field))))
    };
    let rows = snapshot
        .get(scan, "AppendOnlyScanDescData.executorReadBlock.totalRowsScanned")
        .or_else(|| snapshot.get(scan, "AppendOnlyScanDescData.executorReadBlock.totalRowsScannned"))?;
    let is_finished = snapshot.flag(scan, "AppendOnlyScanDescData.aos_done_all_segfiles");
    by_rows(rows, total("FileSegInfo.total_tupcount")?, total("FileSegInfo.eof")?, is_finished)
}

/// The numbers, from 0, of the columns that a scan of a column-oriented table reads.
fn read_columns(snapshot: &MemorySnapshot, scan: u64) -> Option<Vec<i32>> {
    if let Some(count) = snapshot.get::<i32>(scan, "AOCSScanDescData.num_proj_atts") {
        return snapshot.values(snapshot.get(scan, "AOCSScanDescData.proj_atts")?, count.min(MAX_COLUMNS));
    }
    let count = i32::from(snapshot.get::<i16>(scan, "AOCSScanDescData.columnScanInfo.num_proj_atts")?);
    let columns = snapshot.values::<i16>(
        snapshot.get(scan, "AOCSScanDescData.columnScanInfo.proj_atts")?,
        count.min(MAX_COLUMNS),
    )?;
    Some(columns.into_iter().map(i32::from).collect())
}

fn column_oriented(snapshot: &MemorySnapshot, scan: u64) -> Option<ScanPosition> {
    const STATE: &str = "AOCSFileSegInfo.state";
    let files = segment_files(snapshot, scan, "AOCSScanDescData.seginfo", "AOCSScanDescData.total_seg")?;
    let rows_of = |files: &[u64]| {
        sum(files.iter().map(|&file| {
            live_figure(snapshot, file, STATE, snapshot.get(file, "AOCSFileSegInfo.total_tupcount"))
        }))
    };
    let columns = read_columns(snapshot, scan)?;
    let entry_bytes = u64::from(snapshot.layout.get("sizeof(AOCSVPInfoEntry)")?);
    let size_of_file = |&file: &u64| {
        let entries = snapshot.address(file, "AOCSFileSegInfo.vpinfo.entry")?;
        let sizes =
            columns.iter().map(|&column| snapshot.past(entries, u64::try_from(column).ok()? * entry_bytes));
        live_figure(snapshot, file, STATE, sum(sizes))
    };
    let in_file: u64 = snapshot
        .get(scan, "AOCSScanDescData.segrowsprocessed")
        .or_else(|| snapshot.get(scan, "AOCSScanDescData.cur_seg_row"))?;
    let all_rows = rows_of(&files)?;
    // It is at no file both before its start and after its end.
    let (rows, is_finished) = match usize::try_from(snapshot.get::<i32>(scan, "AOCSScanDescData.cur_seg")?) {
        Ok(file) => (rows_of(files.get(..file)?)?.checked_add(in_file)?, false),
        Err(_) if in_file == 0 => (0, false),
        Err(_) => (all_rows, true),
    };
    by_rows(rows, all_rows, sum(files.iter().map(size_of_file))?, is_finished)
}

/// The position of the sequential scan whose `PlanState` this is. `None` before it has opened its table, and for
/// another kind of storage.
pub fn position(snapshot: &MemorySnapshot, state: u64) -> Option<ScanPosition> {
    type Read = fn(&MemorySnapshot, u64) -> Option<ScanPosition>;
    const STORAGES: [(&str, &str, Read); 3] = [
        ("HEAP_TABLE_AM_OID", "SeqScanState.ss_currentScanDesc_heap", heap),
        ("AO_ROW_TABLE_AM_OID", "SeqScanState.ss_currentScanDesc_ao", row_oriented),
        ("AO_COLUMN_TABLE_AM_OID", "SeqScanState.ss_currentScanDesc_aocs", column_oriented),
    ];
    // Greenplum 6 has a field for each kind of storage, where the others have a table's access method.
    let Some(scan) = snapshot.follow(state, "ScanState.ss_currentScanDesc") else {
        return STORAGES.iter().find_map(|(_, field, read)| read(snapshot, snapshot.follow(state, field)?));
    };
    let table = snapshot.follow(scan, "TableScanDescData.rs_rd");
    let class = snapshot.follow(
        table.filter(|_| table == snapshot.follow(state, "ScanState.ss_currentRelation"))?,
        "RelationData.rd_rel",
    )?;
    let (_, _, read) =
        STORAGES.iter().find(|(method, ..)| snapshot.holds(class, "FormData_pg_class.relam", method))?;
    read(snapshot, scan)
}

/// A running mean of what a scan has been seen to read.
#[derive(Clone, Copy, Debug, Default)]
pub struct SeenMean {
    sum: f64,
    count: u32,
}

impl SeenMean {
    pub fn add(&mut self, value: Option<f64>) {
        if let Some(value) = value {
            self.sum += value;
            self.count += 1;
        }
    }

    pub fn get(self) -> Option<f64> {
        (self.count != 0).then(|| self.sum / f64::from(self.count))
    }
}

/// What readings of one scan have seen, from which they work out what they have not.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScanHistory {
    pub density: SeenMean,
    /// The size of a dynamic scan's partitions, with the number of the last one that was seen.
    partition_size: SeenMean,
    last_partition: Option<u64>,
}

/// How many partitions a dynamic scan has opened, and how many it has to read.
fn partitions(snapshot: &MemorySnapshot, state: u64) -> Option<(u64, u64)> {
    if let Some(all) = snapshot.get::<u32>(state, "DynamicSeqScanState.nOids") {
        let opened =
            u64::try_from(snapshot.get::<i32>(state, "DynamicSeqScanState.whichPart")?.checked_add(1)?)
                .ok()?;
        return Some((opened.min(all.into()), all.into()));
    }
    let header = snapshot.at(snapshot.follow(state, "DynamicSeqScanState.pidIndex")?)?;
    let opened = u64::try_from(snapshot.list_length(state, "DynamicSeqScanState.cached_relids")?).ok()?;
    Some((opened, snapshot.past::<u32>(header, HASH_ENTRIES_OFFSET)?.into()))
        .filter(|(opened, all)| opened <= all)
}

/// Reads GPORCA's scan of a partitioned table. It takes the partitions that it has not seen to be like those that it has.
pub fn dynamic_scan(snapshot: &MemorySnapshot, state: u64, history: &mut ScanHistory) -> Option<NodeState> {
    let (opened, all) = partitions(snapshot, state).filter(|&(opened, _)| opened != 0)?;
    let inner = snapshot.follow(state, "DynamicSeqScanState.seqScanState");
    let position = inner.and_then(|inner| position(snapshot, inner));
    let mut within = f64::from(u8::from(inner.is_none()));
    if let Some(position) = position.filter(|position| position.has_begun) {
        within = position.done as f64 / position.size.max(1) as f64;
        history.density.add(position.density);
        if history.last_partition.replace(opened) != Some(opened) {
            history.partition_size.add(Some(position.size as f64));
        }
    }
    let done = (opened - 1) as f64 + within;
    let mut node = NodeState { is_finished: opened == all && inner.is_none(), ..NodeState::begun() };
    let figures = &mut node.figures;
    figures.set_position(whole(done * STEPS_PER_PARTITION as f64), all * STEPS_PER_PARTITION);
    figures.set(Figure::Parts, all);
    figures.set(Figure::PartsDone, whole(done));
    if let Some((size, density)) = history.partition_size.get().zip(history.density.get()) {
        figures.set(Figure::TableBytes, whole(done * size));
        figures.set(Figure::TableRows, whole(done * size * density));
        figures.set(Figure::RowsRead, figures[Figure::TableRows]);
        figures.mark(NodeMark::RowsEstimated);
    }
    Some(node)
}

/// Reads a bitmap heap scan. In a parallel one, each process has its own pages and one of them has the bitmap.
pub fn bitmap_scan(snapshot: &MemorySnapshot, state: u64) -> Option<NodeState> {
    let pages: u64 = snapshot
        .get(state, "BitmapHeapScanState.exact_pages")
        .or_else(|| snapshot.get(state, "BitmapHeapScanState.stats.exact_pages"))?;
    let bitmap = snapshot.follow(state, "BitmapHeapScanState.tbm");
    if bitmap.is_none() && pages == 0 {
        return None;
    }
    let mut node = NodeState { has_all_input: true, ..NodeState::begun() };
    // Greenplum has one more count before those.
    let offset = BITMAP_PAGES_OFFSET + if snapshot.is_greenplum() { 4 } else { 0 };
    let counts: Option<[u32; 2]> = bitmap
        .filter(|&bitmap| snapshot.is(bitmap, "T_TIDBitmap"))
        .and_then(|bitmap| snapshot.past(bitmap, offset));
    match counts {
        // The pages that have been made lossy lie among the exact ones.
        Some([exact, lossy_chunks])
            if (lossy_chunks == 0 || exact >= MIN_EXACT_PAGES) && pages <= exact.into() =>
        {
            node.figures.set_position(pages, exact.into());
        }
        _ if bitmap.is_none() => node.figures.set(Figure::Done, pages),
        _ => {}
    }
    Some(node)
}
