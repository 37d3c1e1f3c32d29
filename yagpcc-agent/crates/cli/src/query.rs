//! `yagpcc query KEY`: one statement in full.

use anyhow::Result;
use clap::Args;
use yagpcc_model::{MetricSet, QueryKey};
use yagpcc_present::{
    Cell, MarkedMetrics, breakdown, plans,
    statement::{INTERCONNECT_GROUPS, METRIC_GROUPS, SLICE_COSTS, facts, note_below, shown_plan},
    text::{lines, one_line},
    units,
};
use yagpcc_proto::{
    GetGpQueryReq, QueryStat, SegmentMetrics, TimeBreakdown,
    ext::v1::{
        GetQuerySlicesRequest, GetStatusRequest, ListedQuery, QueryPlan, QuerySlices, RelatedQueries,
        agent_client::AgentClient,
    },
    get_gp_info_client::GetGpInfoClient,
};

use crate::{
    client::{ClientArgs, rpc_error},
    exit::FailureKind,
    history::interference,
    listed,
    output::{Format, print_json, print_line, print_rows},
    plan, related,
};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  yagpcc query 1772400000-4242-7\n  yagpcc query 0-4242-7 --slices --format csv"
)]
pub struct QueryArgs {
    /// TMID-SSID-CCNT, as `yagpcc sessions` prints it; TMID may be 0
    key: QueryKey,
    /// Print only a row for each slice on each segment, in any format
    #[arg(long)]
    slices: bool,
    /// Print only the rules' hits on it, its waits, its steps, its cursor and its transaction, as a table or as JSON
    #[arg(long, conflicts_with = "slices")]
    related: bool,
    #[command(flatten)]
    client: ClientArgs,
}

fn print_slices(format: Format, slices: &QuerySlices, whole: &MarkedMetrics) -> Result<()> {
    let row = |slice: &yagpcc_proto::ext::v1::SliceMetrics| {
        let figures = MarkedMetrics::new(slice.metrics.as_ref(), whole.quality, whole.page_size);
        let segment = slice.segment_key.unwrap_or_default().segindex;
        let names = [
            Cell::count(slice.slice_id),
            Cell::count(segment),
            Cell::text(&slice.hostname),
            Cell::text(units::status(slice.status(), None)),
        ];
        names.into_iter().chain(SLICE_COSTS.map(|(_, metric)| figures.cell(metric))).collect()
    };
    let header = [&["slice", "segment", "host", "status"][..], &SLICE_COSTS.map(|(name, _)| name)].concat();
    print_rows(format, &header, &slices.slices.iter().map(row).collect::<Vec<_>>())
}

fn print_breakdown(
    whole: &TimeBreakdown,
    segments: &[SegmentMetrics],
    figures: &MarkedMetrics,
) -> Result<()> {
    if segments.len() > 1 {
        let row = |process: &TimeBreakdown| {
            let names = [process.segindex.into(), process.slice_id].map(Cell::count);
            names.into_iter().chain(breakdown::parts(process, figures).map(|part| part.time)).collect()
        };
        print_line("\nWhere the time went, in each segment's busiest process:")?;
        let rows: Vec<_> =
            segments.iter().filter_map(|segment| segment.time_breakdown.as_ref()).map(row).collect();
        print_rows(Format::Table, &[&["segment", "slice"][..], &breakdown::NAMES].concat(), &rows)?;
        print_line(&format!("\nIn the whole statement, most of it in {}:", breakdown::process(whole)))?;
    } else {
        print_line("\nWhere the time went:")?;
    }
    for part in breakdown::parts(whole, figures).iter().filter(|part| part.percent >= 0.5) {
        let line = format!(
            "  {:<18}{:>10} {:>4.0}%  {}",
            part.name,
            part.time.readable,
            part.percent,
            bar(part.percent)
        );
        print_line(line.trim_end())?;
    }
    Ok(())
}

/// A bar of 30 characters for 100%, rounded to the nearest.
fn bar(percent: f64) -> String {
    (0..30).take_while(|&step| (f64::from(step) + 0.5) / 0.3 < percent).map(|_| '█').collect()
}

fn query_text(stat: &QueryStat) -> &str {
    stat.query_info.as_ref().map_or("", |info| &info.query_text)
}

/// Prints one row, with every fact and every metric.
fn print_csv(stat: &QueryStat, figures: &MarkedMetrics) -> Result<()> {
    /// Scripts may count columns, so the later ones go at the end.
    const LATER: [&str; 6] = ["optimizer", "application", "client", "role", "queue", "tags"];
    let (mut later, mut columns): (Vec<_>, Vec<_>) = facts(stat)
        .into_iter()
        .map(|(name, fact)| (name, Cell::text(fact)))
        .partition(|(name, _)| LATER.contains(name));
    later.sort_by_key(|(name, _)| LATER.iter().position(|other| other == name));
    columns.push(("query", Cell::text(query_text(stat))));
    columns.extend(MetricSet::ALL.iter().map(|metric| (metric.name(), figures.cell(metric))));
    columns.extend(later);
    let (header, row): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
    print_rows(Format::Csv, &header, &[row])
}

/// Prints the text. For a bucket it prints what is known of the statement itself, and then the template of the sum.
fn print_text(stat: &QueryStat, own: Option<&ListedQuery>) -> Result<()> {
    if stat.aggregated_metrics.is_none() {
        return print_line(&format!("{}\n", lines(query_text(stat))));
    }
    if let Some(own) = own {
        print_line(&format!("{}\n", lines(own.query.as_ref().map_or("", |query| &query.query_text))))?;
        print_rows(Format::Table, &listed::header(), &[listed::row(own, "")])?;
        print_line("")?;
    }
    let template =
        stat.query_info.as_ref().map(|info| &*info.template_query_text).filter(|it| !it.is_empty());
    print_line(
        "It was short, so the figures below are the sum of a minute's statements of this shape and owner:",
    )?;
    print_line(&format!("{}\n", lines(template.unwrap_or_else(|| query_text(stat)))))
}

/// Prints the facts and the metrics, for people.
fn print_summary(stat: &QueryStat, figures: &MarkedMetrics) -> Result<()> {
    for (name, fact) in facts(stat).iter().filter(|(_, fact)| !fact.is_empty()) {
        let label = name[..1].to_uppercase() + &name[1..];
        print_line(&format!("{label:<14} {}", one_line(fact)))?;
    }
    print_line("")?;
    let interconnect = if stat.slices > 1 { &INTERCONNECT_GROUPS[..] } else { &[] };
    for (title, metrics) in METRIC_GROUPS.iter().chain(interconnect) {
        let values: Vec<_> = metrics
            .iter()
            .map(|(label, metric)| format!("{label} {}", figures.cell(*metric).readable))
            .collect();
        print_line(&format!("{title:<14} {}", values.join(", ")))?;
        if let Some(note) = note_below(title, stat) {
            print_line(&format!("{:<14} {note}", ""))?;
        }
    }
    Ok(())
}

/// Prints what the plan's nodes say of the statement as a whole.
fn print_outlook(found: &QueryPlan) -> Result<()> {
    if found.nodes.is_empty() {
        let has_text = !found.other_plans_text.is_empty();
        return if has_text {
            Ok(())
        } else {
            print_line(&format!("\nNo plan. {}", one_line(&found.why_missing)))
        };
    }
    if let Some(progress) = &found.progress {
        print_line(&format!("\nProgress: {}", one_line(&plans::describe_progress(progress))))?;
    }
    plan::print_findings(found)?;
    print_line(&format!(
        "\n`yagpcc plan {}` has each node's progress, rows and time.",
        units::key(found.query_key)
    ))
}

pub async fn run(options: QueryArgs) -> Result<()> {
    let connection = options.client.connect().await?;
    let request = GetGpQueryReq { query_key: Some(yagpcc_wire::key(options.key)) };
    let reply =
        GetGpInfoClient::new(connection.clone()).get_gp_query(request).await.map_err(rpc_error)?.into_inner();
    if options.related {
        let stat = reply.queries_data.and_then(|data| data.query_stat).unwrap_or_default();
        let found = related::fetch(connection, &stat).await.map_err(rpc_error)?;
        return match options.client.format {
            Format::Table => related::print(&stat, &found),
            Format::Json => print_json("yagpcc.ext.v1.RelatedQueries", &found),
            Format::Csv => Err(FailureKind::BadUsage
                .error("--related prints several tables, and so no CSV; use --format json")),
        };
    }
    if options.client.format == Format::Json && !options.slices {
        return print_json("yagpcc.GetGPQueryResponse", &reply);
    }
    let mut agent = AgentClient::new(connection.clone());
    let status = agent.get_status(GetStatusRequest {}).await.map_err(rpc_error)?;
    let data = reply.queries_data.unwrap_or_default();
    let stat = data.query_stat.unwrap_or_default();
    let figures = MarkedMetrics::new(
        stat.total_query_metrics.as_ref(),
        stat.data_quality.as_ref(),
        status.get_ref().page_size_bytes,
    );
    let is_distributed = stat.slices > 1;
    let mut slices = None;
    if options.slices || (is_distributed && stat.aggregated_metrics.is_none()) {
        let request = GetQuerySlicesRequest { query_key: stat.query_key, slice_ids: Vec::new() };
        slices = Some(agent.get_query_slices(request).await.map_err(rpc_error)?.into_inner());
    }
    if options.slices
        && let Some(slices) = &slices
    {
        return match options.client.format {
            Format::Json => print_json("yagpcc.ext.v1.QuerySlices", slices),
            format => print_slices(format, slices, &figures),
        };
    }
    if options.client.format == Format::Csv {
        return print_csv(&stat, &figures);
    }

    let related = related::fetch(connection.clone(), &stat).await.unwrap_or_else(|status| {
        eprintln!("yagpcc: its waits, steps and transaction are not known: {}", one_line(status.message()));
        RelatedQueries::default()
    });
    print_text(&stat, related.own.as_ref())?;
    print_summary(&stat, &figures)?;
    if let Some(slices) = &slices {
        print_line("")?;
        print_slices(Format::Table, slices, &figures)?;
    }
    if let Some(whole) = &stat.time_breakdown {
        print_breakdown(whole, &data.segment_query_metrics, &figures)?;
    }
    interference::print_briefly(connection.clone(), &stat).await?;
    related::print(&stat, &related)?;
    if let Some(info) = stat.query_info.as_ref().filter(|info| !info.plan_text.is_empty()) {
        print_line(&format!("\n{}", lines(&shown_plan(info))))?;
    }
    if stat.aggregated_metrics.is_none() {
        print_outlook(&plan::fetch(connection, stat.query_key, false).await?)?;
    }
    print_line("\n? not measured, ~ sampled, + partial; `yagpcc doctor` says why")
}
