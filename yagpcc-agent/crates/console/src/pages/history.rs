//! A period of history, of everything or of one shape.

use maud::{Markup, html};
use tonic::Status;
use yagpcc_model::Metric;
use yagpcc_present::{moment, units, units::Figures};
use yagpcc_proto::{
    QueryStat,
    ext::v1::{self as ext, HistoryFilter, history_server::History},
};

use crate::{
    chart::Chart,
    layout::Page,
    parts::{badge, figure, link_to, real, sql_link, table},
    visit::Visit,
};

const PERIODS: [&str; 5] = ["15m", "1h", "1d", "7d", "30d"];
const ROWS: u32 = 10;

fn or<'a>(given: &'a str, usual: &'a str) -> &'a str {
    if given.is_empty() { usual } else { given }
}

fn filter(visit: &Visit) -> Result<HistoryFilter, Status> {
    let given = &visit.parameters;
    let time = |name, usual| {
        moment::parse(or(given.get(name), usual))
            .map_err(|why| Status::invalid_argument(format!("{name}: {why}")))
    };
    let one = |name| Some(given.get(name)).filter(|value| !value.is_empty());
    let shape = one("query_id")
        .map(str::parse)
        .transpose()
        .map_err(|_| Status::invalid_argument("query_id is a number"))?;
    let since = time("since", PERIODS[1])?;
    Ok(HistoryFilter {
        // Short statements are kept by the minute.
        since: Some(prost_types::Timestamp { seconds: since.seconds / 60 * 60, nanos: 0 }),
        until: Some(time("until", "now")?),
        users: one("user").map(Into::into).into_iter().collect(),
        databases: one("database").map(Into::into).into_iter().collect(),
        query_ids: shape.into_iter().collect(),
        text: given.get("text").into(),
        ..HistoryFilter::default()
    })
}

fn total(totals: Option<&ext::Totals>, metric: Metric) -> f64 {
    totals.and_then(|totals| totals.figures.get(metric.name())).copied().unwrap_or(0.0)
}

fn charts(series: &ext::Series, filter: &HistoryFilter, (name, metric): (&str, Metric)) -> Markup {
    let (step, [start, end]) = (
        series.step.unwrap_or_default().seconds,
        [filter.since, filter.until].map(|time| time.unwrap_or_default().seconds),
    );
    let line = |name, value: &dyn Fn(&ext::Point) -> f64| {
        (name, series.points.iter().map(|it| (it.start.unwrap_or_default().seconds, value(it))).collect())
    };
    let count =
        |name, of: fn(&ext::Totals) -> u64| line(name, &|point| point.totals.as_ref().map_or(0, of) as f64);
    let chart = |title, lines, metric| {
        Chart {
            title,
            period: start..end,
            step,
            lines,
            format: &|value| units::real(metric, value, 0).readable,
        }
        .render()
    };
    html! {
        div.charts.three {
            (chart("Calls", vec![count("all", |it| it.calls), count("failed", |it| it.failures)], Metric::Rows))
            (chart("Latency", vec![line("p50", &|it| it.p50_seconds), line("p95", &|it| it.p95_seconds), line("p99", &|it| it.p99_seconds)], Metric::Elapsed))
            (chart("Total", vec![line(name, &|it| total(it.totals.as_ref(), metric))], metric))
        }
    }
}

fn statement_row(stat: &QueryStat) -> Markup {
    let (info, quality) = (stat.query_info.clone().unwrap_or_default(), stat.data_quality.as_ref());
    let figures = Figures::new(stat.total_query_metrics.as_ref(), quality, 0);
    html! {
        tr {
            td { (moment::cell(stat.start_time).readable) } td.name { (info.user_name) } td { (badge(units::status(stat.query_status(), quality))) }
            td.n { (stat.aggregated_metrics.map_or(1, |all| all.calls)) }
            @for (_, metric) in Metric::COMMON { td.n { (figure(&figures.cell(metric))) } }
            td.sql { (sql_link(stat.query_key, &info.query_text)) }
        }
    }
}

fn plan_changes(plans: &[ext::PlanUse]) -> Markup {
    let row = |it: &ext::PlanUse| {
        html! {
            tr {
                td { (moment::cell(it.first_seen).readable) } td { (moment::cell(it.last_seen).readable) }
                td.n { (it.calls) } td.n { (real(Metric::Elapsed, it.mean_seconds)) }
                td.sql { (sql_link(it.query_key, &it.template_query_text)) pre.plan { (it.template_plan_text) } }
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

fn controls(visit: &Visit, sort: &str) -> Markup {
    let (given, since) = (&visit.parameters, or(visit.parameters.get("since"), PERIODS[1]));
    let choice = |name, value: &str, chosen: &str| html! { a href=(given.with(name, value)) aria-current=[(value == chosen).then_some("true")] { (value) } };
    html! {
        div.heading {
            h1 { "History" @if !given.get("query_id").is_empty() { " of one shape " a.act href=(given.with("query_id", "")) { "Show all" } } }
            nav.choices aria-label="Period" { @for period in PERIODS { (choice("since", period, since)) } }
            nav.choices aria-label="Rank by" { @for (name, _) in Metric::COMMON { (choice("sort", name, sort)) } }
        }
        form.filters {
            @for name in ["sort", "query_id"] { input type="hidden" name=(name) value=(given.get(name)); }
            label.wide { "Text" input type="search" name="text" value=(given.get("text")); }
            @for (name, label) in [("user", "User"), ("database", "Database")] { label { (label) input type="search" name=(name) value=(given.get(name)); } }
            label { "Since" input name="since" value=(since) placeholder="yesterday 20:00"; }
            label { "Until" input name="until" value=(given.get("until")) placeholder="now"; }
            button { "Show" }
        }
    }
}

pub async fn history(visit: &Visit<'_>) -> Result<Page, Status> {
    let (api, filter) = (visit.api, filter(visit)?);
    let (sort, metric) = Metric::COMMON
        .into_iter()
        .find(|(name, _)| *name == visit.parameters.get("sort"))
        .unwrap_or(Metric::COMMON[0]);
    let (asked, order_by) = (|| Some(filter.clone()), || sort.to_owned());
    let (series, shapes, statements, worse, plans) = tokio::try_join!(
        api.get_series(visit.request(ext::GetSeriesRequest { filter: asked(), step: None })),
        api.group_queries(visit.request(ext::GroupQueriesRequest {
            filter: asked(),
            order_by: order_by(),
            limit: ROWS,
            ..Default::default()
        })),
        api.list_queries(visit.request(ext::ListQueriesRequest {
            filter: asked(),
            order_by: order_by(),
            limit: ROWS,
            ..Default::default()
        })),
        api.compare_periods(visit.request(ext::ComparePeriodsRequest {
            filter: asked(),
            metric: order_by(),
            limit: ROWS,
            ..Default::default()
        })),
        api.list_plans(visit.request(ext::ListPlansRequest {
            filter: asked(),
            only_changed: filter.query_ids.is_empty(),
            limit: ROWS
        })),
    )?;
    let shape = |id: u64, template: &str| html! { td.sql { (link_to(&visit.parameters.with("query_id", &id.to_string()), template)) } };
    let shapes = shapes.get_ref().groups.iter().map(|group| {
        let (totals, calls) = (group.totals.as_ref(), group.totals.as_ref().map_or(0, |it| it.calls));
        html! {
            tr {
                td.n { (calls) } td.n { (real(Metric::Rows, totals.map_or(0, |it| it.failures) as f64)) }
                td.n { (real(Metric::Elapsed, total(totals, Metric::Elapsed) / calls.max(1) as f64)) }
                @for (_, metric) in Metric::COMMON { td.n { (real(metric, total(totals, metric))) } }
                (shape(group.query_id, &group.name))
            }
        }
    });
    let worse = worse.get_ref().regressions.iter().map(|it| {
        html! { tr { @for value in [it.extra, it.before, it.after] { td.n { (real(metric, value)) } } td.n { (it.calls_after) } (shape(it.query_id, &it.name)) } }
    });
    let costs = Metric::COMMON.map(|(name, _)| format!("#{name}"));
    let headings = |first: &[&'static str], last| {
        first.iter().copied().chain(costs.iter().map(String::as_str)).chain([last]).collect::<Vec<_>>()
    };
    let status = api.get_history_status(visit.request(ext::GetHistoryStatusRequest {})).await?.into_inner();
    // The comparison reaches as far back again as the period is long.
    let [since, until] = [filter.since, filter.until].map(|time| time.unwrap_or_default().seconds);
    let gap = yagpcc_present::history_gap::warning(&status, since - (until - since));
    let body = html! {
        (controls(visit, sort))
        @if let Some(gap) = gap { p.alert { "This is incomplete: " (gap) "." } }
        (charts(series.get_ref(), &filter, (sort, metric)))
        (table(&format!("Top shapes, by {sort}"), &headings(&["#Calls", "#Failed", "#Mean"], "Template"), shapes, "Nothing matches."))
        (table(&format!("Top statements, by {sort}"), &headings(&["Started", "User", "Status", "#Calls"], "Statement"), statements.get_ref().queries.iter().map(statement_row), "Nothing matches."))
        (table(&format!("More {sort} per call than in the period before"), &["#Extra", "#Before", "#Now", "#Calls", "Template"], worse, "Nothing that ran in both periods got worse."))
        (plan_changes(&plans.get_ref().plans))
    };
    // Each of these is a scan, which a forgotten tab must not repeat all night.
    Ok(Page { title: "History".into(), tab: "/history", refresh: 0, body })
}
