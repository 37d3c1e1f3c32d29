//! Plots, as SVG that needs no script.

use std::{fmt::Write, ops::Range};

use maud::{Markup, html};
use yagpcc_present::{Mark, local_time};

const WIDTH: f64 = 600.0;
const HEIGHT: f64 = 100.0;
/// The most tooltips in a chart. With more points, each tooltip covers several.
const MAX_TIPS: usize = 100;

/// A value at one time.
#[derive(Clone)]
pub struct ChartPoint {
    /// In Unix seconds.
    pub time: i64,
    pub value: f64,
    /// A missing value leaves a gap, and a sampled or a partial one is drawn dashed.
    pub marks: Vec<Mark>,
}

impl ChartPoint {
    fn is_missing(&self) -> bool {
        self.marks.contains(&Mark::Missing)
    }

    fn is_dashed(&self) -> bool {
        self.marks.iter().any(|mark| matches!(mark, Mark::Sampled | Mark::Partial))
    }
}

/// A plot of values over time.
pub struct Chart<'a> {
    pub title: &'a str,
    /// The time axis, in Unix seconds as the points' times are.
    pub period: Range<i64>,
    /// The seconds that each point covers. Nothing is drawn where there is no point.
    pub step: i64,
    /// The name of each line, and its points.
    pub lines: Vec<(&'a str, Vec<ChartPoint>)>,
    /// Formats a value for the legend and the tooltips.
    pub format: &'a dyn Fn(f64) -> String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PathKind {
    /// Has the exact points.
    Line,
    /// Has the points that are sampled or partial.
    DashedLine,
    /// Comes down to the axis at both ends of each run of points, so that it can be filled.
    Area,
}

impl Chart<'_> {
    fn x(&self, time: i64) -> f64 {
        ((time - self.period.start) as f64 / (self.period.end - self.period.start).max(1) as f64 * WIDTH)
            .clamp(0.0, WIDTH)
    }

    /// The SVG path of a line, as steps, with the value `top` at the top of the plot.
    fn path(&self, points: &[ChartPoint], top: f64, kind: PathKind) -> String {
        let is_drawn = |point: &&ChartPoint| {
            !point.is_missing()
                && (kind == PathKind::Area || point.is_dashed() == (kind == PathKind::DashedLine))
        };
        let points: Vec<_> = points.iter().filter(is_drawn).map(|point| (point.time, point.value)).collect();
        let mut path = String::new();
        for run in points.chunk_by(|(earlier, _), (later, _)| later - earlier < 2 * self.step) {
            let y = |value: f64| HEIGHT - value / top * (HEIGHT - 2.0);
            let _ = write!(
                path,
                "M{:.1} {:.1}",
                self.x(run[0].0),
                if kind == PathKind::Area { HEIGHT } else { y(run[0].1) }
            );
            for &(time, value) in run {
                let _ = write!(path, "V{:.1}H{:.1}", y(value), self.x(time + self.step));
            }
            if kind == PathKind::Area {
                let _ = write!(path, "V{HEIGHT}Z");
            }
        }
        path
    }

    /// Formats a time: with its date in a plot of a day or more, and otherwise with its seconds.
    fn time_label(&self, seconds: i64) -> String {
        // YYYY-MM-DD HH:MM:SS
        let full = local_time::cell(Some(prost_types::Timestamp { seconds, nanos: 0 })).readable;
        let shown = if self.period.end - self.period.start >= 86_400 { 5..16 } else { 11..19 };
        full.get(shown).unwrap_or_default().into()
    }

    /// Formats a point's value with the signs of its marks.
    fn label(&self, point: &ChartPoint) -> String {
        if point.is_missing() {
            return "n/a".into();
        }
        point.marks.iter().fold((self.format)(point.value), |label, mark| mark.sign(&label))
    }

    fn tip(&self, index: usize, time: i64) -> String {
        let values = self
            .lines
            .iter()
            .filter_map(|(name, points)| Some(format!("{name} {}", self.label(points.get(index)?))));
        format!("{}: {}", self.time_label(time), values.collect::<Vec<_>>().join(", "))
    }

    pub fn render(&self) -> Markup {
        let measured =
            || self.lines.iter().flat_map(|(_, points)| points).filter(|point| !point.is_missing());
        let peak = measured().max_by(|one, other| one.value.total_cmp(&other.value));
        let scale = peak.map(|peak| peak.value).filter(|&top| top > 0.0).unwrap_or(1.0);
        let has_dashes = measured().any(ChartPoint::is_dashed);
        let times = self.lines.first().map_or(&[][..], |(_, points)| points);
        let points_per_tip = times.len().div_ceil(MAX_TIPS).max(1);
        let tip_seconds = self.step * i64::try_from(points_per_tip).unwrap_or(1);
        html! {
            figure.card.chart {
                figcaption {
                    h2 { (self.title) }
                    @for (index, (name, points)) in self.lines.iter().enumerate() {
                        span class={ "key s" (index) } { (name) " " b { (points.last().map(|last| self.label(last)).unwrap_or_default()) } }
                    }
                }
                span.top {
                    @if let Some(peak) = peak { "peak " (self.label(peak)) } @else if times.is_empty() { "no figures yet" } @else { "not measured" }
                    @if has_dashes { " · dashed where sampled or partial" }
                }
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" role="img" aria-label=(self.title) {
                    @for (index, (_, points)) in self.lines.iter().enumerate() {
                        path class={ "area s" (index) } d=(self.path(points, scale, PathKind::Area)) {}
                        path class={ "line s" (index) } d=(self.path(points, scale, PathKind::Line)) {}
                        @if has_dashes { path class={ "line dashed s" (index) } d=(self.path(points, scale, PathKind::DashedLine)) {} }
                    }
                    @for (index, &ChartPoint { time, .. }) in times.iter().enumerate().step_by(points_per_tip) {
                        rect x=(format!("{:.1}", self.x(time))) width=(format!("{:.1}", self.x(time + tip_seconds) - self.x(time))) height=(HEIGHT) { title { (self.tip(index, time)) } }
                    }
                }
                div.axis { @for time in [self.period.start, self.period.start.midpoint(self.period.end), self.period.end] { span { (self.time_label(time)) } } }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marked_point_is_dashed_and_signed_and_a_missing_one_leaves_a_gap() {
        let marks = [vec![], vec![Mark::Missing], vec![Mark::Sampled]];
        let points = (0..).zip(marks).map(|(time, marks)| ChartPoint { time, value: 7.0, marks }).collect();
        let lines = vec![("cpu", points)];
        let chart = Chart { title: "", period: 0..3, step: 1, lines, format: &|value| value.to_string() };
        let svg = chart.render().into_string();
        for part in [
            r#"class="line s0" d="M0.0 2.0V2.0H200.0""#,
            r#"class="line dashed s0" d="M400.0 2.0V2.0H600.0""#,
            "cpu n/a<",
            "cpu ~7<",
        ] {
            assert!(svg.contains(part), "{part} in {svg}");
        }
    }
}
