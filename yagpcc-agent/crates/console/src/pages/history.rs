//! A period of history, of everything or of one shape.

use maud::{Markup, html};
use tonic::Status;
use yagpcc_model::Metric;
use yagpcc_present::{
    Cell, MarkedChange, MarkedMetrics, MarkedSums, coverage, local_time, record_calls, units,
};
use yagpcc_proto::{
    QueryStat,
    ext::v1::{self as ext, HistoryFilter, history_server::History},
};

use crate::{
    chart::{Chart, ChartPoint},
    layout::Page,
    page_request::PageRequest,
    widgets::{amount, badge, figure, link_to, sql_link, table},
};

const PERIODS: [&str; 5] = ["15m", "1h", "1d", "7d", "30d"];
const DEFAULT_PERIOD: &str = PERIODS[1];
const MAX_ROWS: u32 = 10;

fn filter(request: &PageRequest) -> Result<HistoryFilter, Status> {
    let parameters = &request.parameters;
    let time = |name, default| {
        local_time::parse(parameters.optional(name).unwrap_or(default))
            .map_err(|why| Status::invalid_argument(format!("{name}: {why}")))
    };
    let shape = parameters
        .optional("query_id")
        .map(str::parse)
        .transpose()
        .map_err(|_| Status::invalid_argument("query_id is a number"))?;
    let since = time("since", DEFAULT_PERIOD)?;
    Ok(HistoryFilter {
        // Short statements are kept by the minute.
        since: Some(prost_types::Timestamp { seconds: since.seconds / 60 * 60, nanos: 0 }),
        until: Some(time("until", "now")?),
        users: parameters.optional("user").map(Into::into).into_iter().collect(),
        databases: parameters.optional("database").map(Into::into).into_iter().collect(),
        query_ids: shape.into_iter().collect(),
        text: parameters.get("text").into(),
        ..HistoryFilter::default()
    })
}

/// Makes a line of a series. `figure` gives a point's value, and the cell that has its marks.
fn line(
    series: &ext::Series,
    figure: impl Fn(&ext::Point, &ext::Totals, MarkedSums) -> (f64, Cell),
) -> Vec<ChartPoint> {
    let points = series.points.iter().filter_map(|point| {
        let totals = point.totals.as_ref()?;
        let (value, cell) = figure(point, totals, MarkedSums::of(totals, 0));
        Some(ChartPoint { time: point.start.unwrap_or_default().seconds, value, marks: cell.marks })
    });
    points.collect()
}

fn charts(series: &ext::Series, filter: &HistoryFilter, (name, metric): (&str, Metric)) -> Markup {
    let step = series.step.unwrap_or_default().seconds;
    let start = filter.since.unwrap_or_default().seconds;
    let end = filter.until.unwrap_or_default().seconds;
    let chart = |title, lines, metric| {
        Chart {
            title,
            period: start..end,
            step,
            lines,
            format: &|value| units::amount(metric, value, 0).readable,
        }
        .render()
    };
    let calls = vec![
        ("all", line(series, |_, totals, sums| (totals.calls as f64, sums.calls(totals.calls)))),
        ("failed", line(series, |_, totals, sums| (totals.failures as f64, sums.failures(totals.failures)))),
    ];
    let latency = |seconds: fn(&ext::Point) -> f64| {
        line(series, |point, totals, sums| (seconds(point), sums.latency(totals.calls, seconds(point))))
    };
    let latencies = vec![
        ("p50", latency(|point| point.p50_seconds)),
        ("p95", latency(|point| point.p95_seconds)),
        ("p99", latency(|point| point.p99_seconds)),
    ];
    let cost = line(series, |_, totals, sums| {
        (totals.figures.get(metric.name()).copied().unwrap_or(0.0), sums.figure(totals, metric))
    });
    html! {
        div.charts.three {
            (chart("Calls", calls, Metric::Rows))
            (chart("Latency", latencies, Metric::Elapsed))
            (chart("Total", vec![(name, cost)], metric))
        }
    }
}

fn statement_row(stat: &QueryStat) -> Markup {
    let info = stat.query_info.clone().unwrap_or_default();
    let quality = stat.data_quality.as_ref();
    let figures = MarkedMetrics::new(stat.total_query_metrics.as_ref(), quality, 0);
    html! {
        tr {
            td { (local_time::cell(stat.start_time).readable) } td.name { (info.user_name) } td { (badge(units::status(stat.query_status(), quality))) }
            td.n { (figure(&record_calls(stat))) }
            @for (_, metric) in Metric::COMMON { td.n { (figure(&figures.cell(metric))) } }
            td.sql { (sql_link(stat.query_key, &info.query_text)) }
        }
    }
}

fn plan_changes(plans: &[ext::PlanUse]) -> Markup {
    let row = |plan: &ext::PlanUse| {
        let sums = MarkedSums { quality: plan.data_quality.as_ref(), page_size: 0 };
        html! {
            tr {
                td { (local_time::cell(plan.first_seen).readable) } td { (local_time::cell(plan.last_seen).readable) }
                td.n { (plan.calls) } td.n { (figure(&sums.latency(plan.calls, plan.mean_seconds))) }
                td.sql { (sql_link(plan.query_key, &plan.template_query_text)) pre.plan { (plan.template_plan_text) } }
            }
        }
    };
    table(
        "Changes of plan",
        &["First", "Last", "#Calls", "#Mean", "Plan"],
        plans.iter().map(row),
        "No slow statement had a change of plan.",
    )
}

/// The heading, and the links and the form that choose what is shown.
fn controls(request: &PageRequest, sort: &str) -> Markup {
    let parameters = &request.parameters;
    let since = parameters.optional("since").unwrap_or(DEFAULT_PERIOD);
    let choice = |name, value: &str, chosen: &str| html! { a href=(parameters.link_with(name, value)) aria-current=[(value == chosen).then_some("true")] { (value) } };
    html! {
        div.heading {
            h1 { "History" @if parameters.has("query_id") { " of one shape " a.act href=(parameters.link_with("query_id", "")) { "Show all" } } }
            nav.choices aria-label="Period" { @for period in PERIODS { (choice("since", period, since)) } }
            nav.choices aria-label="Rank by" { @for (name, _) in Metric::COMMON { (choice("sort", name, sort)) } }
        }
        form.filters {
            @for name in ["sort", "query_id"] { input type="hidden" name=(name) value=(parameters.get(name)); }
            label.wide { "Text" input type="search" name="text" value=(parameters.get("text")); }
            @for (name, label) in [("user", "User"), ("database", "Database")] { label { (label) input type="search" name=(name) value=(parameters.get(name)); } }
            label { "Since" input name="since" value=(since) placeholder="yesterday 20:00"; }
            label { "Until" input name="until" value=(parameters.get("until")) placeholder="now"; }
            button { "Show" }
        }
    }
}

/// A cell with a shape's template, which leads to the history of that shape.
fn shape_cell(request: &PageRequest, query_id: u64, template: &str) -> Markup {
    let link = request.parameters.link_with("query_id", &query_id.to_string());
    html! { td.sql { (link_to(&link, template)) } }
}

/// A table that has the common metrics between the columns `first` and `last`.
fn cost_table(title: &str, first: &[&str], last: &str, rows: impl Iterator<Item = Markup>) -> Markup {
    let costs = Metric::COMMON.map(|(name, _)| format!("#{name}"));
    let mut headings = first.to_vec();
    headings.extend(costs.iter().map(String::as_str));
    headings.push(last);
    table(title, &headings, rows, "Nothing matches.")
}

fn top_shapes(request: &PageRequest, groups: &[ext::Group], sort: &str) -> Markup {
    let rows = groups.iter().map(|group| {
        let totals = group.totals.clone().unwrap_or_default();
        let sums = MarkedSums::of(&totals, 0);
        html! {
            tr {
                td.n { (figure(&sums.calls(totals.calls))) }
                td.n { (amount(Metric::Rows, totals.failures as f64)) }
                td.n { (figure(&sums.mean(&totals))) }
                @for (_, metric) in Metric::COMMON { td.n { (figure(&sums.figure(&totals, metric))) } }
                (shape_cell(request, group.query_id, &group.name))
            }
        }
    });
    cost_table(&format!("Top shapes, by {sort}"), &["#Calls", "#Failed", "#Mean"], "Template", rows)
}

fn top_statements(statements: &[QueryStat], sort: &str) -> Markup {
    let rows = statements.iter().map(statement_row);
    cost_table(
        &format!("Top statements, by {sort}"),
        &["Started", "User", "Status", "#Calls"],
        "Statement",
        rows,
    )
}

fn regressions(
    request: &PageRequest,
    comparison: &ext::ComparePeriodsResponse,
    sort: &str,
    metric: Metric,
) -> Markup {
    let rows = comparison.regressions.iter().map(|shape| {
        let change = MarkedChange::of(shape, metric, 0);
        html! {
            tr {
                @for cell in [change.extra, change.before, change.after, change.calls_after] { td.n { (figure(&cell)) } }
                (shape_cell(request, shape.query_id, &shape.name))
            }
        }
    });
    table(
        &format!("More {sort} per call than in the period before"),
        &["#Extra", "#Before", "#Now", "#Calls", "Template"],
        rows,
        coverage::without_regressions(comparison),
    )
}

pub async fn history(request: &PageRequest<'_>) -> Result<Page, Status> {
    let api = request.api;
    let filter = filter(request)?;
    let (sort, metric) = Metric::COMMON
        .into_iter()
        .find(|(name, _)| *name == request.parameters.get("sort"))
        .unwrap_or(Metric::COMMON[0]);
    let (series, shapes, statements, worse, plans) = tokio::try_join!(
        api.get_series(request.rpc(ext::GetSeriesRequest { filter: Some(filter.clone()), step: None })),
        api.group_queries(request.rpc(ext::GroupQueriesRequest {
            filter: Some(filter.clone()),
            order_by: sort.to_owned(),
            limit: MAX_ROWS,
            ..Default::default()
        })),
        api.list_queries(request.rpc(ext::ListQueriesRequest {
            filter: Some(filter.clone()),
            order_by: sort.to_owned(),
            limit: MAX_ROWS,
            ..Default::default()
        })),
        api.compare_periods(request.rpc(ext::ComparePeriodsRequest {
            filter: Some(filter.clone()),
            metric: sort.to_owned(),
            limit: MAX_ROWS,
            ..Default::default()
        })),
        api.list_plans(request.rpc(ext::ListPlansRequest {
            filter: Some(filter.clone()),
            only_changed: filter.query_ids.is_empty(),
            limit: MAX_ROWS
        })),
    )?;
    let mut gaps = coverage::notes(statements.get_ref().coverage.as_ref());
    for note in coverage::notes(shapes.get_ref().coverage.as_ref()) {
        if !gaps.contains(&note) {
            gaps.push(note);
        }
    }
    let body = html! {
        (controls(request, sort))
        @if !gaps.is_empty() { p.alert { (gaps.join(" ")) } }
        (charts(series.get_ref(), &filter, (sort, metric)))
        (top_shapes(request, &shapes.get_ref().groups, sort))
        (top_statements(&statements.get_ref().queries, sort))
        (regressions(request, worse.get_ref(), sort, metric))
        (plan_changes(&plans.get_ref().plans))
    };
    // Each of these is a scan, which a forgotten tab must not repeat all night.
    Ok(Page { title: "History".into(), tab: "/history", refresh_seconds: 0, body })
}
