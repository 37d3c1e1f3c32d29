//! What the agent needs to know of a server in order to read its plans.

use crate::facts::FactGroup;

pub const FACTS: FactGroup = FactGroup {
    headers: &[
        "cdb/cdbpathlocus.h",
        "nodes/extensible.h",
        "nodes/memnodes.h",
        "storage/proc.h",
        "utils/rel.h",
    ],
    fields: FIELDS,
    constants: CONSTANTS,
    others: OTHERS,
};

const FIELDS: &[(&str, &str)] = &[
    ("Agg", "aggstrategy aggsplit streaming"),
    ("Alias", "aliasname"),
    ("AppendState", "appendplans as_nplans"),
    ("BitmapAndState", "bitmapplans nplans"),
    ("BitmapIndexScan", "indexid"),
    ("BitmapIndexScanState", "biss_RelationDesc"),
    ("BitmapOrState", "bitmapplans nplans"),
    ("CustomScan", "methods"),
    ("CustomScanState", "custom_ps"),
    ("DynamicBitmapHeapScan", "partIndexPrintable"),
    ("DynamicIndexScan", "partIndexPrintable"),
    ("DynamicSeqScan", "partIndexPrintable"),
    ("EState", "type es_query_cxt es_plannedstmt es_range_table es_sliceTable"),
    ("ExecSlice", "parentIndex gangType segments"),
    ("Flow", "flotype locustype numsegments"),
    ("ForeignScan", "operation"),
    ("FormData_pg_class", "relname"),
    ("GpPolicy", "numsegments"),
    ("IndexOnlyScan", "indexid indexorderdir"),
    ("IndexOnlyScanState", "ioss_RelationDesc"),
    ("IndexScan", "indexid indexorderdir"),
    ("IndexScanState", "iss_RelationDesc"),
    ("Instrumentation", "running firsttuple tuplecount startup ntuples nloops"),
    ("Join", "jointype"),
    ("List", "length elements head"),
    ("ListCell", "next"),
    ("MemoryContextData", "parent firstchild nextchild name ident"),
    ("MergeAppendState", "mergeplans ms_nplans"),
    ("ModifyTable", "operation"),
    ("ModifyTableState", "mt_plans mt_nplans resultRelInfo rootResultRelInfo"),
    ("Motion", "motionType motionID isBroadcast"),
    ("PartitionSelector", "relid scanId paramid"),
    (
        "Plan",
        "startup_cost total_cost plan_rows plan_width plan_node_id parallel_aware async_capable lefttree flow directDispatch.isDirectDispatch",
    ),
    ("PlanState", "plan state instrument lefttree righttree initPlan subPlan"),
    ("PlannedStmt", "commandType subplan_sliceIds"),
    ("PortalData", "status portalContext heap"),
    ("QueryDesc", "plannedstmt planstate"),
    ("RangeTblEntry", "relid alias eref ctename"),
    ("RelationData", "rd_rel rd_cdbpolicy"),
    ("ResultRelInfo", "ri_RelationDesc"),
    ("Scan", "scanrelid"),
    ("ScanState", "ss_currentRelation"),
    ("SequenceState", "subplans numSubplans"),
    ("SetOp", "cmd strategy"),
    ("ShareInputScan", "share_id"),
    ("Slice", "parentIndex gangType gangSize directDispatch.isDirectDispatch directDispatch.contentIds"),
    ("SliceTable", "slices numSlices"),
    ("SubPlan", "plan_id plan_name qDispSliceId"),
    ("SubPlanState", "subplan xprstate.expr planstate"),
    ("SubqueryScanState", "subplan"),
];

const CONSTANTS: &[(&str, &str)] = &[
    ("AGG_", "PLAIN SORTED HASHED MIXED"),
    ("CMD_", "INSERT UPDATE DELETE MERGE"),
    ("CdbLocusType_", "Entry SingleQE SegmentGeneral Replicated"),
    ("FLOW_", "SINGLETON"),
    ("GANGTYPE_", "UNALLOCATED ENTRYDB_READER"),
    ("JOIN_", "INNER LEFT FULL RIGHT SEMI ANTI RIGHT_SEMI RIGHT_ANTI LASJ_NOTIN"),
    ("MOTIONTYPE_", "HASH EXPLICIT GATHER GATHER_SINGLE BROADCAST BROADCAST_WORKERS"),
    ("PLANGEN_", "OPTIMIZER"),
    ("PORTAL_", "ACTIVE"),
    ("SETOP", "_HASHED CMD_INTERSECT CMD_INTERSECT_ALL CMD_EXCEPT CMD_EXCEPT_ALL"),
    (
        "T_",
        "AllocSetContext EState Agg Append AssertOp BitmapAnd BitmapHeapScan BitmapIndexScan BitmapOr CteScan CustomScan DML \
         DynamicBitmapHeapScan DynamicBitmapIndexScan DynamicForeignScan DynamicIndexOnlyScan DynamicIndexScan \
         DynamicSeqScan ExternalScan ForeignScan \
         FunctionScan Gather GatherMerge Group Hash HashJoin IncrementalSort IndexOnlyScan IndexScan Limit \
         LockRows Material Memoize MergeAppend MergeJoin ModifyTable Motion NamedTuplestoreScan NestLoop \
         PartitionSelector ProjectSet RecursiveUnion Repeat Result RowTrigger SampleScan SeqScan Sequence SetOp \
         ShareInputScan Sort SplitUpdate SubqueryScan TableFuncScan TableFunctionScan TidRangeScan TidScan \
         TupleSplit Unique ValuesScan WindowAgg WorkTableScan",
    ),
];

const OTHERS: &[(&str, &str)] = &[
    ("sizeof(ExecSlice)", "sizeof(ExecSlice)"),
    ("sizeof(MemoryContextData)", "sizeof(MemoryContextData)"),
    (
        "Instrumentation.has_real_counts",
        "__builtin_types_compatible_p(__typeof__(((Instrumentation *) 0)->ntuples), double)",
    ),
];
