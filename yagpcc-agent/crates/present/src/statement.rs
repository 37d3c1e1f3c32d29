//! What is shown of one statement.

use yagpcc_model::Metric;
use yagpcc_proto::{PlanGenerator, QueryInfo, QueryStat};

use crate::{units, waits};

const SHARED_BLOCKS: &str = "Shared blocks";

/// The metrics that people are shown, in titled groups and with labels. CSV has every metric under its own
/// name.
pub const METRIC_GROUPS: &[(&str, &[(&str, Metric)])] = &[
    ("Time", &[("total", Metric::Elapsed), ("before execution", Metric::StartupTime)]),
    ("CPU", &[("total", Metric::Cpu), ("user", Metric::UserCpu), ("kernel", Metric::KernelCpu)]),
    ("Rows", &[("returned or changed", Metric::Rows)]),
    (
        "Read",
        &[
            ("in all", Metric::Rchar),
            ("from storage", Metric::ReadBytes),
            ("calls", Metric::Syscr),
            ("waiting", Metric::BlockReadTime),
        ],
    ),
    (
        "Written",
        &[
            ("in all", Metric::Wchar),
            ("to storage", Metric::WriteBytes),
            ("calls", Metric::Syscw),
            ("waiting", Metric::BlockWriteTime),
        ],
    ),
    (
        SHARED_BLOCKS,
        &[
            ("hit", Metric::SharedHit),
            ("read", Metric::SharedRead),
            ("dirtied", Metric::SharedDirtied),
            ("written", Metric::SharedWritten),
        ],
    ),
    (
        "Local blocks",
        &[
            ("hit", Metric::LocalHit),
            ("read", Metric::LocalRead),
            ("dirtied", Metric::LocalDirtied),
            ("written", Metric::LocalWritten),
        ],
    ),
    ("WAL", &[("size", Metric::WalBytes), ("records", Metric::WalRecords)]),
    (
        "Spill",
        &[
            ("size", Metric::SpillBytes),
            ("files", Metric::SpillFiles),
            ("blocks read", Metric::TempRead),
            ("blocks written", Metric::TempWritten),
        ],
    ),
    (
        "Memory",
        &[("resident", Metric::Rss), ("private", Metric::PrivateBytes), ("address space", Metric::Vsize)],
    ),
    ("Page faults", &[("minor", Metric::MinorFaults), ("major", Metric::MajorFaults)]),
    ("Nested", &[("statements", Metric::InheritedCalls), ("time", Metric::InheritedTime)]),
];

/// What must be said beside Greenplum's counts of blocks, which are otherwise taken for all that was read.
pub const APPEND_OPTIMIZED_NOTE: &str = "Greenplum's append-optimized tables are read and written without buffers, so counts of blocks leave them out.";

/// The note that belongs below a group of a statement's metrics, if any does.
pub fn note_below(title: &str, stat: &QueryStat) -> Option<&'static str> {
    (title == SHARED_BLOCKS && stat.slices > 1).then_some(APPEND_OPTIMIZED_NOTE)
}

/// Further groups, for a statement that runs on several segments.
pub const INTERCONNECT_GROUPS: [(&str, &[(&str, Metric)]); 2] = [
    ("Motion", &[("sent", Metric::SentTotalBytes), ("received", Metric::ReceivedTotalBytes)]),
    (
        "Packets",
        &[
            ("sent", Metric::SndPkt),
            ("sent again", Metric::Retransmits),
            ("received", Metric::RecvPkt),
            ("out of order", Metric::DisorderedPkt),
        ],
    ),
];

/// The columns of metrics in a table of slices or segments.
pub const SLICE_COSTS: [(&str, Metric); 8] = [
    ("cpu", Metric::Cpu),
    ("read", Metric::Rchar),
    ("written", Metric::Wchar),
    ("spill", Metric::SpillBytes),
    ("memory", Metric::PrivateBytes),
    ("sent", Metric::SentTotalBytes),
    ("received", Metric::ReceivedTotalBytes),
    ("resent", Metric::Retransmits),
];

/// Whether nothing is left to cancel. Segments can still be running under the count of a nested one.
pub const fn is_over(stat: &QueryStat) -> bool {
    stat.completed && stat.query_level == 0
}

/// The plan to show: the statement's own, with any counts of its nodes, and then its nested statements'.
///
/// The analysis and the plan's text can come from different sources, so their lines need not correspond.
pub fn shown_plan(info: &QueryInfo) -> String {
    let replaced_by_analysis = |line: &&str| !info.analyze_text.is_empty() && !line.starts_with("Nested:");
    let rest = info.plan_text.lines().skip_while(replaced_by_analysis);
    info.analyze_text.lines().chain(rest).collect::<Vec<_>>().join("\n")
}

/// Describes the statements that a record adds up; empty for a single statement.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "nanoseconds that began as u64")]
fn describe_calls(stat: &QueryStat) -> String {
    let Some(calls) = stat.aggregated_metrics else {
        return if stat.calls > 1 { format!("{} in one batch, added up", stat.calls) } else { String::new() };
    };
    let time = |nanos: f64| units::duration(nanos as u64);
    format!(
        "{} short {} of this shape, added up; min {}, mean {}, max {}, stddev {}",
        crate::record_calls(stat).readable,
        if calls.calls == 1 { "statement" } else { "statements" },
        time(calls.min_time),
        time(calls.mean_time),
        time(calls.max_time),
        time(calls.stddev_time)
    )
}

fn describe_skew(stat: &QueryStat) -> String {
    let Some(skew) = stat.skew else { return String::new() };
    format!("{:.2} in slice {}, where segment {} is the busiest", skew.skew, skew.slice_id, skew.segindex)
}

/// Names what made the plan. PostgreSQL has no choice, and nothing is said there.
fn describe_optimizer(stat: &QueryStat, info: &QueryInfo) -> &'static str {
    match info.generator() {
        PlanGenerator::Optimizer => "GPORCA",
        PlanGenerator::Planner if info.optimizer_fell_back => "Postgres planner, after GPORCA fell back",
        PlanGenerator::Planner if stat.slices > 1 => "Postgres planner",
        PlanGenerator::Planner | PlanGenerator::Unspecified => "",
    }
}

/// The facts about a statement that are not metrics, by name; empty where they do not apply.
pub fn facts(stat: &QueryStat) -> [(&'static str, String); 22] {
    let info = stat.query_info.clone().unwrap_or_default();
    let quality = stat.data_quality.clone().unwrap_or_default();
    let time = |time: Option<prost_types::Timestamp>| time.map(|time| time.to_string()).unwrap_or_default();
    let mut level = quality.collector_level.clone();
    if quality.batch {
        level += ", several statements in one record";
    }
    if info.query_text_cut {
        level += ", text cut";
    }
    let optimizer = describe_optimizer(stat, &info);
    let role = if info.role_name == info.user_name { String::new() } else { info.role_name };
    let mut tags: Vec<_> = info.tags.iter().map(|(key, value)| format!("{key}={value}")).collect();
    tags.sort();
    [
        ("key", units::key(stat.query_key)),
        ("status", waits::query_status(stat).into()),
        ("error", format!("{} {}", stat.sqlstate, stat.message).trim().into()),
        ("blocked", waits::describe_live_wait(stat)),
        ("inside", units::key(stat.parent_key)),
        ("user", info.user_name),
        ("role", role),
        ("database", info.database_name),
        ("application", info.application_name),
        ("client", info.client_addr),
        ("group", info.rsgname),
        ("queue", info.resource_queue),
        ("tags", tags.join(", ")),
        ("query_id", info.query_id.to_string()),
        ("plan_id", if info.plan_id == 0 { String::new() } else { info.plan_id.to_string() }),
        ("started", time(stat.start_time)),
        ("ended", time(stat.end_time)),
        ("skew", describe_skew(stat)),
        ("missing", quality.missing_hosts.join(", ")),
        ("calls", describe_calls(stat)),
        ("level", level),
        ("optimizer", optimizer.into()),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shown_plan_is_never_pieced_together_from_two() {
        let shown = |plan: &str, analysis: &str| {
            shown_plan(&QueryInfo {
                plan_text: plan.into(),
                analyze_text: analysis.into(),
                ..QueryInfo::default()
            })
        };
        let verbose = "Limit\n  Output: n\n  ->  Seq Scan on public.t\n        Output: n";
        let counted = "Limit (no rows yet)\n  ->  Seq Scan on t (no rows yet)";
        assert_eq!(shown(verbose, ""), verbose);
        assert_eq!(shown(verbose, counted), counted);
        assert_eq!(
            shown("Result\nNested: select 1\n  Result\n", "Result (no rows yet)\n"),
            "Result (no rows yet)\nNested: select 1\n  Result"
        );
    }
}
