//! The columns of upstream's CSV files, in its order. A column's name is the path to a field, in snake case.

const QUERY_KEY: &str = "tmid ssid ccnt";
const QUERY_INFO: &str = "generator query_id plan_id query_text user_name database_name rsgname";
const SESSION_INFO: &str = "\
    pid database user application_name client_addr client_hostname client_port backend_start xact_start \
    query_start state_change waiting_reason waiting state backend_xid backend_xmin rsgid rsgname rsgqueueduration \
    blocked_by_sess_id wait_mode locked_item locked_mode wait_event wait_event_type";
const SYSTEM_STAT: &str = "\
    running_time_seconds user_time_seconds kernel_time_seconds vsize rss vm_peak_kb rchar wchar syscr syscw \
    read_bytes write_bytes cancelled_write_bytes";
const INSTRUMENTATION: &str = "\
    ntuples nloops tuplecount firsttuple startup total shared_blks_hit shared_blks_read shared_blks_dirtied \
    shared_blks_written local_blks_hit local_blks_read local_blks_dirtied local_blks_written temp_blks_read \
    temp_blks_written blk_read_time blk_write_time startup_time inherited_calls inherited_time";
const NETWORK_STAT: &str = "total_bytes tuple_bytes chunks";
const AGGREGATED_METRICS: &str = "calls min_time max_time mean_time stddev_time total_time";
/// Upstream's files lack these, so they come last, and only if they are asked for.
const DATA_QUALITY: &str = "collector_level missing sampled partial missing_hosts";

pub const EXTENSION: [&str; 7] =
    ["database_name", "ext_name", "ext_owner", "ext_namespace", "ext_relocatable", "ext_version", "error"];

#[derive(Default)]
struct Columns(Vec<String>);

impl Columns {
    /// Adds a column for each word of `names`.
    fn add(&mut self, prefix: &str, names: &str) {
        self.0.extend(names.split(' ').map(|name| [prefix, name].concat()));
    }

    fn add_metrics(&mut self, field: &str) {
        self.add(&format!("{field}.system_stat."), SYSTEM_STAT);
        self.add(&format!("{field}.instrumentation."), INSTRUMENTATION);
        self.add(&format!("{field}.instrumentation.sent."), NETWORK_STAT);
        self.add(&format!("{field}.instrumentation.received."), NETWORK_STAT);
        self.add(&format!("{field}.spill."), "file_count total_bytes");
    }
}

/// The columns of a `SessionState`.
pub fn session(with_quality: bool) -> Vec<String> {
    let mut columns = Columns::default();
    columns.add("", "time cluster_id hostname");
    columns.add("session_key.", "sess_id tm_id");
    columns.add("session_info.", SESSION_INFO);
    columns.add("running_query.", QUERY_KEY);
    columns.add("running_query_info.", QUERY_INFO);
    columns.add("", "running_query_status");
    for field in ["total_metrics", "last_metrics", "query_metrics"] {
        columns.add_metrics(field);
    }
    columns.add("", "running_query_level running_query_slices");
    columns.add("aggregated_metrics.", AGGREGATED_METRICS);
    if with_quality {
        columns.add("data_quality.", DATA_QUALITY);
    }
    columns.0
}

/// The columns of a `TotalQueryData`.
pub fn query(with_quality: bool) -> Vec<String> {
    let mut columns = Columns::default();
    columns.add("query_stat.", "cluster_id hostname collect_time");
    columns.add("query_stat.query_key.", QUERY_KEY);
    columns.add("query_stat.query_info.", QUERY_INFO);
    columns.add("query_stat.", "stat_kind query_status start_time end_time completed");
    columns.add(
        "query_stat.",
        "blocked_by_sess_id wait_mode locked_item locked_mode session_state message slices",
    );
    columns.add_metrics("query_stat.total_query_metrics");
    columns.add("query_stat.aggregated_metrics.", AGGREGATED_METRICS);
    if with_quality {
        columns.add("query_stat.data_quality.", DATA_QUALITY);
    }
    columns.0
}
