//! Plots, as SVG that needs no script.

use std::{fmt::Write, ops::Range};

use maud::{Markup, html};
use yagpcc_present::moment;

const WIDTH: f64 = 600.0;
const HEIGHT: f64 = 100.0;
/// Of more points, only some have a tooltip.
const MAX_TIPS: usize = 100;

pub struct Chart<'a> {
    pub title: &'a str,
    /// In Unix seconds, as are the points' times.
    pub period: Range<i64>,
    /// How long a point stands for. Nothing is drawn where there is none.
    pub step: i64,
    pub lines: Vec<(&'a str, Vec<(i64, f64)>)>,
    pub format: &'a dyn Fn(f64) -> String,
}

impl Chart<'_> {
    fn x(&self, time: i64) -> f64 {
        ((time - self.period.start) as f64 / (self.period.end - self.period.start).max(1) as f64 * WIDTH)
            .clamp(0.0, WIDTH)
    }

    /// Steps; `is_filled` brings each run of them down to the axis at both ends.
    fn path(&self, points: &[(i64, f64)], top: f64, is_filled: bool) -> String {
        let mut path = String::new();
        for run in points.chunk_by(|a, b| b.0 - a.0 < 2 * self.step) {
            let y = |value: f64| HEIGHT - value / top * (HEIGHT - 2.0);
            let _ =
                write!(path, "M{:.1} {:.1}", self.x(run[0].0), if is_filled { HEIGHT } else { y(run[0].1) });
            for &(time, value) in run {
                let _ = write!(path, "V{:.1}H{:.1}", y(value), self.x(time + self.step));
            }
            if is_filled {
                let _ = write!(path, "V{HEIGHT}Z");
            }
        }
        path
    }

    fn clock(&self, seconds: i64) -> String {
        let full = moment::cell(Some(prost_types::Timestamp { seconds, nanos: 0 })).readable;
        full.get(if self.period.end - self.period.start >= 86_400 { 5..16 } else { 11..19 })
            .unwrap_or_default()
            .into()
    }

    fn tip(&self, place: usize, time: i64) -> String {
        let values = self
            .lines
            .iter()
            .filter_map(|(name, points)| Some(format!("{name} {}", (self.format)(points.get(place)?.1))));
        format!("{}: {}", self.clock(time), values.collect::<Vec<_>>().join(", "))
    }

    pub fn render(&self) -> Markup {
        let top = self.lines.iter().flat_map(|(_, points)| points).map(|point| point.1).fold(0.0, f64::max);
        let (scale, times) =
            (if top > 0.0 { top } else { 1.0 }, self.lines.first().map_or(&[][..], |line| &line.1));
        let every = times.len().div_ceil(MAX_TIPS).max(1);
        let tip_seconds = self.step * i64::try_from(every).unwrap_or(1);
        html! {
            figure.card.chart {
                figcaption {
                    h2 { (self.title) }
                    @for (place, (name, points)) in self.lines.iter().enumerate() {
                        span class={ "key s" (place) } { (name) " " b { (points.last().map(|last| (self.format)(last.1)).unwrap_or_default()) } }
                    }
                }
                span.top { @if times.is_empty() { "no figures yet" } @else { "peak " ((self.format)(top)) } }
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" role="img" aria-label=(self.title) {
                    @for (place, (_, points)) in self.lines.iter().enumerate() {
                        path class={ "area s" (place) } d=(self.path(points, scale, true)) {}
                        path class={ "line s" (place) } d=(self.path(points, scale, false)) {}
                    }
                    @for (place, &(time, _)) in times.iter().enumerate().step_by(every) {
                        rect x=(format!("{:.1}", self.x(time))) width=(format!("{:.1}", self.x(time + tip_seconds) - self.x(time))) height=(HEIGHT) { title { (self.tip(place, time)) } }
                    }
                }
                div.axis { @for time in [self.period.start, self.period.start.midpoint(self.period.end), self.period.end] { span { (self.clock(time)) } } }
            }
        }
    }
}
