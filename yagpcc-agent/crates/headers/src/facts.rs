//! What a layout holds, and the headers that tell it. A server that lacks a header or a fact goes without it.

use crate::{expression_facts, plan_facts, progress_facts};

/// The facts that one part of the agent needs.
pub struct FactGroup {
    pub headers: &'static [&'static str],
    /// Each struct, with the fields whose offsets are wanted.
    pub fields: &'static [(&'static str, &'static str)],
    /// Each prefix, with the rest of the names of the constants that have it.
    pub constants: &'static [(&'static str, &'static str)],
    /// Each further fact's name, with its C expression.
    pub others: &'static [(&'static str, &'static str)],
}

const GROUPS: [&FactGroup; 3] = [&plan_facts::FACTS, &expression_facts::FACTS, &progress_facts::FACTS];

const HEADERS: [&str; 17] = [
    "postgres.h",
    "commands/prepare.h",
    "executor/execdesc.h",
    "executor/instrument.h",
    "libpq/libpq-be.h",
    "libpq/libpq.h",
    "nodes/execnodes.h",
    "pgstat.h",
    "tcop/utility.h",
    "utils/portal.h",
    "storage/aio.h",
    "cdb/cdbdtxcontextinfo.h",
    "cdb/cdbinterconnect.h",
    "cdb/cdbvars.h",
    "cdb/ic_udpifc.h",
    "cdb/ml_ipc.h",
    "utils/resource_manager.h",
];

const FIELDS: &[(&str, &str)] = &[
    (
        "BufferUsage",
        "shared_blks_hit shared_blks_read shared_blks_dirtied shared_blks_written local_blks_hit \
         local_blks_read local_blks_dirtied local_blks_written temp_blks_read temp_blks_written \
         blk_read_time blk_write_time shared_blk_read_time shared_blk_write_time local_blk_read_time \
         local_blk_write_time",
    ),
    ("CachedPlanSource", "query_string"),
    ("EState", "es_processed es_total_processed"),
    ("ErrorData", "elevel sqlerrcode message"),
    ("PGPROC", "wait_event_info"),
    ("PQcommMethods", "is_send_pending"),
    (
        "PgBackendStatus",
        "st_procpid st_proc_start_timestamp st_activity_start_timestamp st_state st_appname \
         st_activity_raw st_activity st_query_id st_userid st_clientaddr",
    ),
    ("Port", "remote_host remote_port database_name user_name"),
    ("PortalData", "sourceText queryDesc"),
    ("PreparedStatement", "plansource prepare_time"),
    ("QueryCompletion", "nprocessed"),
    ("QueryDesc", "sourceText estate"),
    ("WalUsage", "wal_records wal_bytes"),
    ("instr_time", "tv_nsec tv_usec"),
];

/// Asked only of the Greenplum family.
const GREENPLUM_FIELDS: &[(&str, &str)] = &[
    ("ChunkTransportState", "sliceTable estate"),
    ("DtxContextInfo", "distributedSnapshot.distribTransactionTimeStamp"),
    ("EState", "interconnect_context motionlayer_context"),
    ("MotionIPCLayer", "ic_type GetMaxTupleChunkSize TeardownInterconnect GetActiveMotionConns"),
    ("MotionLayerState", "stat_total_chunks_sent stat_total_bytes_sent stat_tuple_bytes_recvd"),
    ("PgBackendStatus", "st_rsgid"),
    ("PlannedStmt", "planGen"),
    ("QueryDesc", "es_processed"),
    ("SliceTable", "ic_instance_id"),
    ("icpkthdr", "icId dstContentId flags seq"),
];

const SIZES: [&str; 5] = ["BufferUsage", "ErrorData", "ICStatistics", "WalUsage", "icpkthdr"];

const CONSTANTS: &[&str] = &[
    "CACHEDPLANSOURCE_MAGIC",
    "ERROR",
    "GP_ROLE_DISPATCH",
    "GP_ROLE_EXECUTE",
    "INTERCONNECT_TYPE_UDPIFC",
    "IOMETHOD_WORKER",
    "PROCESS_UTILITY_SUBCOMMAND",
    "RESOURCE_MANAGER_POLICY_GROUP",
    "RESOURCE_MANAGER_POLICY_GROUP_V2",
    "RESOURCE_MANAGER_POLICY_QUEUE",
    "STATE_IDLE",
    "STATE_IDLEINTRANSACTION",
    "STATE_IDLEINTRANSACTION_ABORTED",
    "STATE_RUNNING",
    "WAIT_EVENT_DISP_FINISH",
    "WAIT_EVENT_DISP_RESULT",
    "WAIT_EVENT_INTERCONNECT",
];

/// One number in a layout.
pub struct Fact {
    /// Its name in the file.
    pub name: String,
    /// The C expression that gives it.
    pub expression: String,
}

impl Fact {
    fn new(name: impl Into<String>, expression: impl Into<String>) -> Self {
        Self { name: name.into(), expression: expression.into() }
    }
}

/// The headers to include, in order.
pub fn headers() -> impl Iterator<Item = &'static str> {
    HEADERS.into_iter().chain(GROUPS.into_iter().flat_map(|group| group.headers).copied())
}

/// Every fact that a server of this family may have.
pub fn all(is_greenplum: bool) -> Vec<Fact> {
    let family_fields = if is_greenplum { GREENPLUM_FIELDS } else { &[] };
    let mut facts = Vec::new();
    for (owner, fields) in
        FIELDS.iter().chain(family_fields).chain(GROUPS.into_iter().flat_map(|group| group.fields))
    {
        for field in fields.split_whitespace() {
            facts
                .push(Fact::new(format!("{owner}.{field}"), format!("__builtin_offsetof({owner}, {field})")));
        }
    }
    facts.extend(SIZES.map(|owner| Fact::new(format!("sizeof({owner})"), format!("sizeof({owner})"))));
    facts.extend(CONSTANTS.iter().map(|&name| Fact::new(name, name)));
    facts.push(Fact::new("ProcessUtility.context", "PG_VERSION_NUM >= 140000 ? 3 : 2"));
    for (prefix, names) in GROUPS.into_iter().flat_map(|group| group.constants) {
        for name in names.split_whitespace().map(|name| [*prefix, name].concat()) {
            facts.push(Fact::new(&name, &name));
        }
    }
    let others = GROUPS.into_iter().flat_map(|group| group.others);
    facts.extend(others.map(|&(name, expression)| Fact::new(name, expression)));
    facts
}
