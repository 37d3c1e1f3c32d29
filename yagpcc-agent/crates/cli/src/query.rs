//! `yagpcc query KEY`.

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use yagpcc_model::{MetricSet, QueryKey};
use yagpcc_present::{
    breakdown,
    statement::{LINES, NETWORK_LINES, SLICE_COSTS, facts, shown_plan},
    units,
    units::Figures,
};
use yagpcc_proto::{
    GetGpQueryReq, SegmentMetrics, TimeBreakdown,
    ext::v1::{GetQuerySlicesRequest, GetStatusRequest, QuerySlices, agent_client::AgentClient},
    get_gp_info_client::GetGpInfoClient,
};

use crate::{
    client::{ClientOptions, failed},
    output::{Cell, Format, lines, one_line, print_json, print_line, print_rows},
};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  yagpcc query 1772400000-4242-7\n  yagpcc query 0-4242-7 --slices --format csv"
)]
pub struct Options {
    /// TMID-SSID-CCNT, as `yagpcc sessions` prints it; TMID may be 0
    key: QueryKey,
    /// Print only a row for each slice on each segment, in any format
    #[arg(long)]
    slices: bool,
    #[command(flatten)]
    client: ClientOptions,
}

fn print_slices(format: Format, slices: &QuerySlices, whole: &Figures) -> Result<()> {
    let row = |slice: &yagpcc_proto::ext::v1::SliceMetrics| {
        let figures = Figures::new(slice.metrics.as_ref(), whole.quality, whole.page_size);
        let number = |number: i64| Cell { is_figure: true, ..Cell::text(number.to_string()) };
        let segment = slice.segment_key.unwrap_or_default().segindex;
        let place = [
            number(slice.slice_id),
            number(segment.into()),
            Cell::text(&slice.hostname),
            Cell::text(units::status(slice.status(), None)),
        ];
        place.into_iter().chain(SLICE_COSTS.map(|(_, metric)| figures.cell(metric))).collect()
    };
    let header = [&["slice", "segment", "host", "status"][..], &SLICE_COSTS.map(|(name, _)| name)].concat();
    print_rows(format, &header, &slices.slices.iter().map(row).collect::<Vec<_>>())
}

fn print_breakdown(whole: &TimeBreakdown, segments: &[SegmentMetrics], figures: &Figures) -> Result<()> {
    if let [_, _, ..] = segments {
        let row = |it: &TimeBreakdown| {
            let place = [it.segindex.into(), it.slice_id].map(Cell::count);
            place.into_iter().chain(breakdown::parts(it, figures).map(|part| part.time)).collect()
        };
        print_line("\nWhere the time went, in each segment's busiest process:")?;
        let rows: Vec<_> = segments.iter().filter_map(|it| it.time_breakdown.as_ref()).map(row).collect();
        print_rows(Format::Table, &[&["segment", "slice"][..], &breakdown::NAMES].concat(), &rows)?;
        print_line(&format!("\nIn the whole statement, most of it in {}:", breakdown::process(whole)))?;
    } else {
        print_line("\nWhere the time went:")?;
    }
    breakdown::parts(whole, figures).iter().filter(|part| part.percent >= 0.5).try_for_each(|part| {
        let bar: String =
            (0..30).take_while(|&step| (f64::from(step) + 0.5) / 0.3 < part.percent).map(|_| '█').collect();
        print_line(
            format!("  {:<18}{:>10} {:>4.0}%  {bar}", part.name, part.time.readable, part.percent).trim_end(),
        )
    })
}

pub async fn run(options: Options) -> Result<()> {
    let connection = options.client.connect().await?;
    let request = GetGpQueryReq { query_key: Some(yagpcc_wire::key(options.key)) };
    let reply =
        GetGpInfoClient::new(connection.clone()).get_gp_query(request).await.map_err(failed)?.into_inner();
    if options.client.format == Format::Json && !options.slices {
        return print_json("yagpcc.GetGPQueryResponse", &reply);
    }
    let mut agent = AgentClient::new(connection);
    let status = agent.get_status(GetStatusRequest {}).await.map_err(failed)?;
    let data = reply.queries_data.unwrap_or_default();
    let stat = data.query_stat.unwrap_or_default();
    let figures = Figures::new(
        stat.total_query_metrics.as_ref(),
        stat.data_quality.as_ref(),
        status.get_ref().page_size_bytes,
    );
    let text = stat.query_info.as_ref().map_or("", |info| &info.query_text);
    let is_distributed = stat.slices > 1;
    let mut slices = None;
    if options.slices || (is_distributed && stat.aggregated_metrics.is_none()) {
        let request = GetQuerySlicesRequest { query_key: stat.query_key, slice_ids: Vec::new() };
        slices = Some(agent.get_query_slices(request).await.map_err(failed)?.into_inner());
    }
    match (slices.as_ref().filter(|_| options.slices), options.client.format) {
        (Some(slices), Format::Json) => return print_json("yagpcc.ext.v1.QuerySlices", slices),
        (Some(slices), format) => return print_slices(format, slices, &figures),
        (None, _) => {}
    }

    if options.client.format == Format::Csv {
        let facts = facts(&stat)
            .into_iter()
            .chain([("query", text.into())])
            .map(|(name, fact)| (name, Cell::text(fact)));
        let metrics = MetricSet::ALL.iter().map(|metric| (metric.name(), figures.cell(metric)));
        let (header, row): (Vec<_>, Vec<_>) = facts.chain(metrics).unzip();
        return print_rows(Format::Csv, &header, &[row]);
    }
    let mut out = io::stdout().lock();
    writeln!(out, "{}\n", lines(text))?;
    for (name, fact) in facts(&stat).iter().filter(|(_, fact)| !fact.is_empty()) {
        writeln!(out, "{:<14} {}", name[..1].to_uppercase() + &name[1..], one_line(fact))?;
    }
    writeln!(out)?;
    for (name, parts) in LINES.iter().chain(NETWORK_LINES.iter().filter(|_| is_distributed)) {
        let parts: Vec<_> = parts
            .iter()
            .map(|(label, metric)| format!("{label} {}", figures.cell(*metric).readable))
            .collect();
        writeln!(out, "{name:<14} {}", parts.join(", "))?;
    }
    if let Some(slices) = &slices {
        writeln!(out)?;
        print_slices(Format::Table, slices, &figures)?;
    }
    if let Some(whole) = &stat.time_breakdown {
        print_breakdown(whole, &data.segment_query_metrics, &figures)?;
    }
    if let Some(info) = stat.query_info.as_ref().filter(|info| !info.plan_text.is_empty()) {
        writeln!(out, "\n{}", lines(&shown_plan(info)))?;
    }
    Ok(writeln!(out, "\n? not measured, ~ sampled, + partial; `yagpcc doctor` says why")?)
}
