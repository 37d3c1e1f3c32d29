//! Where a statement's time went.

use maud::{Markup, html};
use yagpcc_present::{MarkedMetrics, breakdown};
use yagpcc_proto::{SegmentMetrics, TimeBreakdown};

use crate::widgets::figure;

const MAX_SEGMENTS: usize = 16;

/// A stacked bar of one process's time. It is SVG, since the page's policy allows no style attributes.
fn bar(process: &TimeBreakdown, figures: &MarkedMetrics) -> Markup {
    let parts = breakdown::parts(process, figures);
    let starts = parts.iter().scan(0.0, |sum, part| Some(std::mem::replace(sum, *sum + part.percent)));
    html! {
        svg.bar viewBox="0 0 100 1" preserveAspectRatio="none" role="img" aria-label="Shares of the elapsed time" {
            @for (index, (part, start)) in parts.iter().zip(starts).enumerate() {
                rect data-part=(index) x={ (format!("{start:.2}")) } width={ (format!("{:.2}", part.percent)) } height="1" { title { (part.name) ": " (part.time.readable) } }
            }
        }
    }
}

/// The card with the statement's breakdown, and those of its busiest segments.
pub fn render(whole: &TimeBreakdown, segments: &[SegmentMetrics], figures: &MarkedMetrics) -> Markup {
    let mut segments: Vec<_> =
        segments.iter().filter_map(|segment| segment.time_breakdown.as_ref()).collect();
    // Time in the interconnect is spent waiting for other processes.
    let own_time = |process: &TimeBreakdown| process.elapsed - process.interconnect;
    segments.sort_by(|left, right| own_time(right).total_cmp(&own_time(left)));
    html! {
        section.card #breakdown {
            h2 { "Where the time went" @if segments.len() > 1 { ", most of it in " (breakdown::process(whole)) } }
            (bar(whole, figures))
            dl.parts {
                @for (index, part) in breakdown::parts(whole, figures).iter().enumerate() {
                    div { dt data-part=(index) { (part.name) } dd { (figure(&part.time)) } }
                }
            }
            @if segments.len() > 1 {
                div.bars { @for process in segments.iter().take(MAX_SEGMENTS) { span { (breakdown::process(process)) } (bar(process, figures)) } }
            }
        }
    }
}
