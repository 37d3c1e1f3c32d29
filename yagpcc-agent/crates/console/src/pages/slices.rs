//! A Greenplum statement's slices and segments.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use yagpcc_model::Metric;
use yagpcc_present::{statement::SLICE_COSTS, units, units::Figures};
use yagpcc_proto::ext::v1::{QuerySlices, SliceMetrics};

use crate::{
    parts::{badge, figure, table},
    visit::Visit,
};

/// With more segments than this, a cell has only its colour and its tooltip.
const MAX_LABELLED: usize = 12;
const MAX_ROWS: usize = 50;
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

fn heat_map(
    visit: &Visit,
    parts: &QuerySlices,
    cells: &[(&SliceMetrics, Figures)],
    (chosen, metric): (&str, Metric),
) -> Markup {
    let (most, segments) = (
        cells.iter().map(|(_, it)| it.metrics[metric]).max().unwrap_or(0),
        cells.iter().map(|(it, _)| segment(it)).collect::<BTreeSet<_>>(),
    );
    let mut slices = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (cell, figures) in cells {
        slices.entry(cell.slice_id).or_default().insert(segment(cell), (cell, figures));
    }
    let is_labelled = segments.len() <= MAX_LABELLED;
    html! {
        section.card {
            div.heading {
                h2 { "Slices by segment" }
                nav.choices { @for (name, _) in SLICE_COSTS { a href=(visit.parameters.with("heat", name)) aria-current=[(name == chosen).then_some("true")] { (name) } } }
            }
            div.heat.labelled[is_labelled] {
                @if is_labelled { div.strip { span.name {} div.cells { @for &index in &segments { span.head { (segment_name(index)) } } } } }
                @for (&slice, row) in &slices {
                    div.strip {
                        span.name { (slice_name(slice)) }
                        div.cells {
                            @for index in &segments {
                                @if let Some((cell, figures)) = row.get(index) {
                                    @let (shown, shade) = (figures.cell(metric), (u128::from(figures.metrics[metric]) * SHADES).div_ceil(most.max(1).into()));
                                    @let is_skewed = parts.skew.is_some_and(|it| (it.slice_id, it.segindex) == (slice, *index) && it.skew >= 0.2);
                                    span.skewed[is_skewed] data-shade=(shade) title={ (segment_name(*index)) " on " (cell.hostname) ": " (shown.readable) @if is_skewed { "; the most skewed" } } {
                                        @if is_labelled { (figure(&shown)) }
                                    }
                                } @else { span.none {} }
                            }
                        }
                    }
                }
            }
            @if parts.truncated { p.empty { "There are more slices than fit here." } }
        }
    }
}

pub fn render(visit: &Visit, parts: &QuerySlices, whole: &Figures) -> Markup {
    let chosen = SLICE_COSTS
        .into_iter()
        .find(|(name, _)| *name == visit.parameters.get("heat"))
        .unwrap_or(SLICE_COSTS[0]);
    let mut cells: Vec<_> = parts
        .slices
        .iter()
        .map(|cell| (cell, Figures::new(cell.metrics.as_ref(), whole.quality, whole.page_size)))
        .collect();
    let map = heat_map(visit, parts, &cells, chosen);
    cells.sort_by_key(|(_, figures)| std::cmp::Reverse(figures.metrics[chosen.1]));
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
    html! { (map) (table(&format!("The highest {}", chosen.0), &headings, rows, "")) }
}
