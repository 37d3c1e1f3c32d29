//! What the agent needs to know of a server in order to read how far a plan's nodes have got.

use crate::facts::FactGroup;

pub const FACTS: FactGroup = FactGroup {
    headers: &[
        "access/heapam.h",
        "access/relscan.h",
        "catalog/pg_am.h",
        "cdb/cdbaocsam.h",
        "cdb/cdbappendonlyam.h",
        "commands/copy.h",
        "commands/copyfrom_internal.h",
        "commands/progress.h",
        "executor/execHHashagg.h",
        "executor/hashjoin.h",
        "executor/nodeAgg.h",
        "utils/tuplesort.h",
    ],
    fields: FIELDS,
    constants: CONSTANTS,
    others: OTHERS,
};

const FIELDS: &[(&str, &str)] = &[
    ("AOCSFileSegInfo", "total_tupcount state vpinfo.entry"),
    (
        "AOCSScanDescData",
        "total_seg cur_seg seginfo cur_seg_row segrowsprocessed proj_atts num_proj_atts \
         columnScanInfo.proj_atts columnScanInfo.num_proj_atts",
    ),
    (
        "AggState",
        "agg_done table_filled numaggs numtrans peragg pertrans pergroup pergroups perhash num_hashes hash_ever_spilled \
         hash_mem_limit hash_tapeinfo hash_tapeset hhashtable hashaggstatus",
    ),
    ("AggStatePerHashData", "hashtable"),
    ("AggStatePerTransData", "aggref"),
    ("AggStatePerAggData", "aggref"),
    (
        "AppendOnlyScanDescData",
        "aos_total_segfiles aos_segfile_arr aos_done_all_segfiles executorReadBlock.totalRowsScanned \
         executorReadBlock.totalRowsScannned",
    ),
    ("AppendState", "as_whichplan"),
    ("BitmapHeapScanState", "tbm exact_pages stats.exact_pages"),
    ("DynamicSeqScanState", "seqScanState nOids whichPart pidIndex cached_relids"),
    ("FileSegInfo", "total_tupcount eof state"),
    ("FormData_pg_class", "relam"),
    ("HashAggTable", "max_mem num_tuples num_entries num_spill_groups num_batches"),
    ("HashJoinState", "hj_HashTable hj_JoinState"),
    ("HashJoinTableData", "nbatch curbatch totalTuples partialTuples spacePeak spaceAllowed parallel_state"),
    (
        "HeapScanDescData",
        "rs_nblocks rs_startblock rs_inited rs_cblock rs_cindex rs_ntuples rs_ctup.t_self.ip_posid",
    ),
    ("LimitState", "offset count noCount position"),
    ("MaterialState", "eof_underlying tuplestorestate"),
    ("MotionLayerState", "mneCount mnEntries"),
    ("MotionNodeEntry", "motion_node_id num_senders num_stream_ends_recvd stat_total_bytes_recvd"),
    ("MotionState", "mstype numTuplesFromChild numTuplesToParent"),
    ("ParallelBlockTableScanDescData", "phs_nallocated"),
    ("PgBackendStatus", "st_progress_command st_progress_command_target st_progress_param"),
    (
        "PlanState",
        "ExecProcNode ExecProcNodeReal worker_instrument ps_ExprContext ps_ProjInfo ps_ResultTupleSlot",
    ),
    ("RelationData", "pgstat_info"),
    ("ScanState", "ss_currentScanDesc"),
    ("SeqScanState", "ss_currentScanDesc_heap ss_currentScanDesc_ao ss_currentScanDesc_aocs"),
    ("SortState", "bounded sort_Done tuplesortstate"),
    ("TableScanDescData", "rs_rd rs_parallel"),
    ("TupleHashTableData", "hashtab"),
    ("tuplehash_hash", "members"),
];

const CONSTANTS: &[(&str, &str)] = &[
    (
        "",
        "BLCKSZ HEAP_TABLE_AM_OID AO_ROW_TABLE_AM_OID AO_COLUMN_TABLE_AM_OID PROGRESS_COMMAND_COPY T_TIDBitmap",
    ),
    ("HASHAGG_", "BEFORE_FIRST_PASS"),
    ("AOSEG_STATE_", "AWAITING_DROP"),
    ("MOTIONSTATE_", "SEND RECV"),
    ("PROGRESS_COPY_", "BYTES_PROCESSED BYTES_TOTAL TUPLES_PROCESSED COMMAND COMMAND_FROM"),
];

/// A name comes twice where versions spell a field differently.
const OTHERS: &[(&str, &str)] = &[
    ("sizeof(AggStatePerAggData)", "sizeof(AggStatePerAggData)"),
    ("sizeof(AggStatePerGroupData)", "sizeof(AggStatePerGroupData)"),
    ("sizeof(AggStatePerTransData)", "sizeof(AggStatePerTransData)"),
    ("sizeof(AOCSVPInfoEntry)", "sizeof(AOCSVPInfoEntry)"),
    ("sizeof(MotionNodeEntry)", "sizeof(MotionNodeEntry)"),
    (
        "HashJoinTableData.has_real_counts",
        "__builtin_types_compatible_p(__typeof__(((HashJoinTable) 0)->totalTuples), double)",
    ),
    ("TableCounts.numscans", "__builtin_offsetof(PgStat_TableStatus, t_counts.t_numscans)"),
    ("TableCounts.numscans", "__builtin_offsetof(PgStat_TableStatus, counts.numscans)"),
    ("TableCounts.tuples_returned", "__builtin_offsetof(PgStat_TableStatus, t_counts.t_tuples_returned)"),
    ("TableCounts.tuples_returned", "__builtin_offsetof(PgStat_TableStatus, counts.tuples_returned)"),
    ("TableCounts.tuples_fetched", "__builtin_offsetof(PgStat_TableStatus, t_counts.t_tuples_fetched)"),
    ("TableCounts.tuples_fetched", "__builtin_offsetof(PgStat_TableStatus, counts.tuples_fetched)"),
    ("TableCounts.blocks_fetched", "__builtin_offsetof(PgStat_TableStatus, t_counts.t_blocks_fetched)"),
    ("TableCounts.blocks_fetched", "__builtin_offsetof(PgStat_TableStatus, counts.blocks_fetched)"),
    ("CopyStateData.cur_relname", "__builtin_offsetof(CopyStateData, cur_relname)"),
    ("CopyStateData.cur_lineno", "__builtin_offsetof(CopyStateData, cur_lineno)"),
    ("CopyStateData.copycontext", "__builtin_offsetof(CopyStateData, copycontext)"),
    ("sizeof(TuplesortPublic)", "sizeof(TuplesortPublic)"),
];
