//! A Greenplum statement's slices and segments.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use yagpcc_model::Metric;
use yagpcc_present::{MarkedMetrics, statement::SLICE_COSTS, units};
use yagpcc_proto::ext::v1::{QuerySlices, SliceMetrics};

use crate::{
    page_request::PageRequest,
    widgets::{badge, figure, table},
};

/// With more segments than this, a cell has only its colour and its tooltip.
const MAX_LABELLED: usize = 12;
const MAX_ROWS: usize = 50;
/// The least skew at which the busiest cell is pointed out.
const MIN_MARKED_SKEW: f64 = 0.2;
/// The number of colours in the heat map, besides that of zero.
const SHADES: u128 = 8;

fn segment(cell: &SliceMetrics) -> i32 {
    cell.segment_key.unwrap_or_default().segindex
}

fn segment_name(index: i32) -> String {
    if index < 0 { "coordinator".into() } else { format!("segment {index}") }
}

fn slice_name(slice: i64) -> String {
    if slice < 0 { "backend".into() } else { format!("slice {slice}") }
}

/// A grid with a row for each slice and a column for each segment, shaded by one metric.
fn heat_map(
    request: &PageRequest,
    reply: &QuerySlices,
    cells: &[(&SliceMetrics, MarkedMetrics)],
    (chosen, metric): (&str, Metric),
) -> Markup {
    let highest = cells.iter().map(|(_, figures)| figures.metrics[metric]).max().unwrap_or(0);
    let segments: BTreeSet<_> = cells.iter().map(|(cell, _)| segment(cell)).collect();
    let mut slices = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (cell, figures) in cells {
        slices.entry(cell.slice_id).or_default().insert(segment(cell), (cell, figures));
    }
    let is_labelled = segments.len() <= MAX_LABELLED;
    html! {
        section.card {
            div.heading {
                h2 { "Slices by segment" }
                nav.choices { @for (name, _) in SLICE_COSTS { a href=(request.parameters.link_with("heat", name)) aria-current=[(name == chosen).then_some("true")] { (name) } } }
            }
            div.heat.labelled[is_labelled] {
                @if is_labelled { div.strip { span.name {} div.cells { @for &index in &segments { span.head { (segment_name(index)) } } } } }
                @for (&slice, row) in &slices {
                    div.strip {
                        span.name { (slice_name(slice)) }
                        div.cells {
                            @for index in &segments {
                                @if let Some((cell, figures)) = row.get(index) {
                                    @let shown = figures.cell(metric);
                                    @let shade = (u128::from(figures.metrics[metric]) * SHADES).div_ceil(highest.max(1).into());
                                    @let is_skewed = reply.skew.is_some_and(|skew| (skew.slice_id, skew.segindex) == (slice, *index) && skew.skew >= MIN_MARKED_SKEW);
                                    span.skewed[is_skewed] data-shade=(shade) title={ (segment_name(*index)) " on " (cell.hostname) ": " (shown.readable) @if is_skewed { "; the most skewed" } } {
                                        @if is_labelled { (figure(&shown)) }
                                    }
                                } @else { span.none {} }
                            }
                        }
                    }
                }
            }
            @if reply.truncated { p.empty { "There are more slices than fit here." } }
        }
    }
}

/// The heat map, and a table of the processes with the most of its metric.
pub fn render(request: &PageRequest, reply: &QuerySlices, whole: &MarkedMetrics) -> Markup {
    let (name, metric) = SLICE_COSTS
        .into_iter()
        .find(|(name, _)| *name == request.parameters.get("heat"))
        .unwrap_or(SLICE_COSTS[0]);
    let mut cells: Vec<_> = reply
        .slices
        .iter()
        .map(|cell| (cell, MarkedMetrics::new(cell.metrics.as_ref(), whole.quality, whole.page_size)))
        .collect();
    let map = heat_map(request, reply, &cells, (name, metric));
    cells.sort_by_key(|(_, figures)| std::cmp::Reverse(figures.metrics[metric]));
    let rows = cells.iter().take(MAX_ROWS).map(|(cell, figures)| {
        html! {
            tr {
                td { (slice_name(cell.slice_id)) } td { (segment_name(segment(cell))) } td.name { (cell.hostname) } td { (badge(units::status(cell.status(), None))) }
                @for (_, metric) in SLICE_COSTS { td.n { (figure(&figures.cell(metric))) } }
            }
        }
    });
    let figures = SLICE_COSTS.map(|(name, _)| format!("#{name}"));
    let headings: Vec<_> = ["Slice", "Segment", "Host", "Status"]
        .into_iter()
        .chain(figures.iter().map(String::as_str))
        .collect();
    html! { (map) (table(&format!("The highest {name}"), &headings, rows, "")) }
}
