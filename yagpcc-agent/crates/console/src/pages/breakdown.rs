//! Where a statement's time went.

use maud::{Markup, html};
use yagpcc_present::{breakdown, units::Figures};
use yagpcc_proto::{SegmentMetrics, TimeBreakdown};

use crate::parts::figure;

const MAX_SEGMENTS: usize = 16;

/// As SVG, since the page's policy allows no style attributes.
fn bar(it: &TimeBreakdown, figures: &Figures) -> Markup {
    let parts = breakdown::parts(it, figures);
    let starts = parts.iter().scan(0.0, |sum, part| Some(std::mem::replace(sum, *sum + part.percent)));
    html! {
        svg.bar viewBox="0 0 100 1" preserveAspectRatio="none" role="img" aria-label="Shares of the elapsed time" {
            @for (place, (part, start)) in parts.iter().zip(starts).enumerate() {
                rect data-part=(place) x={ (format!("{start:.2}")) } width={ (format!("{:.2}", part.percent)) } height="1" { title { (part.name) ": " (part.time.readable) } }
            }
        }
    }
}

pub fn render(whole: &TimeBreakdown, segments: &[SegmentMetrics], figures: &Figures) -> Markup {
    let mut segments: Vec<_> = segments.iter().filter_map(|it| it.time_breakdown.as_ref()).collect();
    segments.sort_by(|a, b| (b.elapsed - b.interconnect).total_cmp(&(a.elapsed - a.interconnect)));
    html! {
        section.card #breakdown {
            h2 { "Where the time went" @if segments.len() > 1 { ", most of it in " (breakdown::process(whole)) } }
            (bar(whole, figures))
            dl.parts {
                @for (place, part) in breakdown::parts(whole, figures).iter().enumerate() {
                    div { dt data-part=(place) { (part.name) } dd { (figure(&part.time)) } }
                }
            }
            @if segments.len() > 1 {
                div.bars { @for it in segments.iter().take(MAX_SEGMENTS) { span { (breakdown::process(it)) } (bar(it, figures)) } }
            }
        }
    }
}
