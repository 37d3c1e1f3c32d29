//! `yagpcc query KEY`.

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use yagpcc_proto::{
    GetGpQueryReq, QueryStat,
    ext::v1::{GetStatusRequest, agent_client::AgentClient},
    get_gp_info_client::GetGpInfoClient,
};

use super::{
    client::{ClientOptions, failed},
    output::{Cell, Format, lines, one_line, print_json, print_rows},
    units::{self, Figures},
};
use crate::model::{Metric, MetricSet, QueryKey};

/// What people are shown, a line at a time. CSV has every metric under its own name.
const LINES: [(&str, &[(&str, Metric)]); 10] = [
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
    ("Memory", &[("resident", Metric::Rss), ("address space", Metric::Vsize)]),
    ("Nested", &[("statements", Metric::InheritedCalls), ("time", Metric::InheritedTime)]),
];

#[derive(Args)]
pub struct Options {
    /// TMID-SSID-CCNT, as `yagpcc sessions` prints it; TMID may be 0
    key: QueryKey,
    #[command(flatten)]
    client: ClientOptions,
}

/// The facts that are not metrics, by name; empty where they do not apply.
fn facts(stat: &QueryStat) -> [(&'static str, String); 12] {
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
        ("query_id", info.query_id.to_string()),
        ("started", time(stat.start_time)),
        ("ended", time(stat.end_time)),
        ("calls", calls.unwrap_or_default()),
        (
            "level",
            notes.iter().filter(|note| note.0).fold(quality.collector_level, |level, note| level + note.1),
        ),
    ]
}

pub async fn run(options: Options) -> Result<()> {
    let (connection, QueryKey { session, ccnt }) = (options.client.connect().await?, options.key);
    let request = GetGpQueryReq {
        query_key: Some(yagpcc_proto::QueryKey { tmid: session.epoch, ssid: session.id, ccnt }),
    };
    let reply =
        GetGpInfoClient::new(connection.clone()).get_gp_query(request).await.map_err(failed)?.into_inner();
    if options.client.format == Format::Json {
        return print_json("yagpcc.GetGPQueryResponse", &reply);
    }
    let status = AgentClient::new(connection).get_status(GetStatusRequest {}).await.map_err(failed)?;
    let stat = reply.queries_data.and_then(|data| data.query_stat).unwrap_or_default();
    let figures = Figures::new(
        stat.total_query_metrics.as_ref(),
        stat.data_quality.as_ref(),
        status.get_ref().page_size_bytes,
    );
    let text = stat.query_info.as_ref().map_or("", |info| &info.query_text);

    if options.client.format == Format::Csv {
        let facts = facts(&stat)
            .into_iter()
            .chain([("query", text.into())])
            .map(|(name, fact)| (name, Cell::text(fact)));
        let metrics = MetricSet::ALL
            .without(MetricSet::NETWORK)
            .iter()
            .map(|metric| (metric.name(), figures.cell(metric)));
        let (header, row): (Vec<_>, Vec<_>) = facts.chain(metrics).unzip();
        return print_rows(Format::Csv, &header, &[row]);
    }
    let mut out = io::stdout().lock();
    writeln!(out, "{}\n", lines(text))?;
    for (name, fact) in facts(&stat).iter().filter(|(_, fact)| !fact.is_empty()) {
        writeln!(out, "{:<14} {}", name[..1].to_uppercase() + &name[1..], one_line(fact))?;
    }
    writeln!(out)?;
    for (name, parts) in LINES {
        let parts: Vec<_> = parts
            .iter()
            .map(|(label, metric)| format!("{label} {}", figures.cell(*metric).readable))
            .collect();
        writeln!(out, "{name:<14} {}", parts.join(", "))?;
    }
    Ok(writeln!(out, "\n? not measured, ~ sampled, + partial; `yagpcc doctor` says why")?)
}
