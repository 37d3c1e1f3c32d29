//! What is shown of one statement.

use yagpcc_model::Metric;
use yagpcc_proto::{QueryInfo, QueryStat};

use crate::units;

/// What people are shown, a line at a time. CSV has every metric under its own name.
pub const LINES: [(&str, &[(&str, Metric)]); 10] = [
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
        "Shared blocks",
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
    ("Nested", &[("statements", Metric::InheritedCalls), ("time", Metric::InheritedTime)]),
];

pub const NETWORK_LINES: [(&str, &[(&str, Metric)]); 2] = [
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

/// Its own plan, with the nodes' counts where there are any, and then those of its nested statements.
///
/// The analysis and the plan's text can come from different sources, so their lines need not correspond.
pub fn shown_plan(info: &QueryInfo) -> String {
    let replaced_by_analysis = |line: &&str| !info.analyze_text.is_empty() && !line.starts_with("Nested:");
    let rest = info.plan_text.lines().skip_while(replaced_by_analysis);
    info.analyze_text.lines().chain(rest).collect::<Vec<_>>().join("\n")
}

/// The facts that are not metrics, by name; empty where they do not apply.
pub fn facts(stat: &QueryStat) -> [(&'static str, String); 16] {
    let (info, quality) =
        (stat.query_info.clone().unwrap_or_default(), stat.data_quality.clone().unwrap_or_default());
    let time = |time: Option<prost_types::Timestamp>| time.map(|time| time.to_string()).unwrap_or_default();
    let when = |condition: bool, text: String| if condition { text } else { String::new() };
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "nanoseconds that began as u64"
    )]
    let calls = stat.aggregated_metrics.map(|all| {
        let [min, mean, max, spread] =
            [all.min_time, all.mean_time, all.max_time, all.stddev_time].map(|n| units::duration(n as u64));
        format!(
            "{} short statements of this shape, added up; min {min}, mean {mean}, max {max}, stddev {spread}",
            all.calls
        )
    });
    let blocked = format!(
        "session {} holds {} on {}; wanted {}",
        stat.blocked_by_sess_id, stat.locked_mode, stat.locked_item, stat.wait_mode
    );
    let notes = [(quality.batch, ", several statements in one record"), (info.query_text_cut, ", text cut")];
    [
        ("key", units::key(stat.query_key)),
        ("status", units::status(stat.query_status(), Some(&quality)).into()),
        ("error", format!("{} {}", stat.sqlstate, stat.message).trim().into()),
        ("blocked", when(!stat.wait_mode.is_empty(), blocked)),
        ("inside", units::key(stat.parent_key)),
        ("user", info.user_name),
        ("database", info.database_name),
        ("group", info.rsgname),
        ("query_id", info.query_id.to_string()),
        ("plan_id", when(info.plan_id != 0, info.plan_id.to_string())),
        ("started", time(stat.start_time)),
        ("ended", time(stat.end_time)),
        (
            "skew",
            stat.skew
                .map(|it| {
                    format!(
                        "{:.2} in slice {}, where segment {} is the busiest",
                        it.skew, it.slice_id, it.segindex
                    )
                })
                .unwrap_or_default(),
        ),
        ("missing", quality.missing_hosts.join(", ")),
        ("calls", calls.unwrap_or_default()),
        (
            "level",
            notes.iter().filter(|note| note.0).fold(quality.collector_level, |level, note| level + note.1),
        ),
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
