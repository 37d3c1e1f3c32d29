//! Writes a report down as the line that a table expects.
//!
//! A line has the `ccnt`, the status, the text, and the milliseconds elapsed and of CPU. Then come, where
//! they apply: the rows, the parent, the nested calls, Greenplum's counts, the SQLSTATE, the marks, and the
//! user, application and role unless the application is unknown. A
//! figure that is marked missing is `?`, one that is marked partial ends in `+`, and one that the level `sampled`
//! has only estimated opens with `~`. The line of a shape's estimate opens with that too, and has its calls.

use std::fmt::Write;

use yagpcc_model::{Level, Metric, Metrics, Owner, Quality, Report, Statement, UNKNOWN_LABEL, UNNUMBERED};

use super::harness::MILLISECOND;

fn figure(metrics: &Metrics, quality: &Quality, metric: Metric, unit: u64) -> String {
    if quality.missing.contains(metric) {
        return "?".into();
    }
    let sign = if quality.level == Level::Sampled && quality.sampled.contains(metric) { "~" } else { "" };
    format!("{sign}{}{}", metrics[metric] / unit, if quality.partial.contains(metric) { "+" } else { "" })
}

fn labels(owner: &Owner) -> String {
    let Owner { user, application, role, .. } = owner;
    if application == UNKNOWN_LABEL { String::new() } else { format!(" by={user}/{application}/{role}") }
}

pub fn line(report: &Report) -> Option<String> {
    match report {
        Report::Statement(statement) => Some(statement_line(statement)),
        Report::Estimate(estimate) => {
            let shown = |metric, unit| figure(&estimate.metrics, &estimate.quality, metric, unit);
            let [time, cpu] = [Metric::Elapsed, Metric::Cpu].map(|metric| shown(metric, MILLISECOND));
            let [read, rows] = [Metric::Rchar, Metric::Rows].map(|metric| shown(metric, 1));
            let (text, calls) = (&estimate.sql.text, estimate.timing.calls);
            Some(format!(
                "~ '{text}' x{calls} time={time} cpu={cpu} read={read} rows={rows}{}",
                labels(&estimate.owner)
            ))
        }
        Report::SessionRenamed(_, id) => Some(format!("session is now {id}")),
        Report::Slice(report) => {
            let stats = &report.stats;
            let cpu = figure(&stats.metrics, &report.quality, Metric::Cpu, MILLISECOND);
            Some(format!("{} {:?} slice={} cpu={cpu}", report.ccnt, stats.status, stats.slice))
        }
        _ => None,
    }
}

fn statement_line(statement: &Statement) -> String {
    let Statement { key, status, sql, metrics, quality, .. } = statement;
    let shown = |metric, unit| figure(metrics, quality, metric, unit);
    let ccnt =
        if key.ccnt < UNNUMBERED { key.ccnt.to_string() } else { format!("u{}", key.ccnt - UNNUMBERED) };
    let time = shown(Metric::Elapsed, MILLISECOND);
    let cpu = shown(Metric::Cpu, MILLISECOND);
    let mut line =
        format!("{ccnt} {status:?} '{}' time={time} cpu={cpu} rows={}", sql.text, shown(Metric::Rows, 1));
    if statement.calls != 1 {
        write!(line, " x{}", statement.calls).unwrap();
    }
    if metrics[Metric::StartupTime] != 0 {
        write!(line, " startup={}", shown(Metric::StartupTime, MILLISECOND)).unwrap();
    }
    if let Some(parent) = statement.parent {
        write!(line, " in={parent} depth={}", statement.depth).unwrap();
    }
    if metrics[Metric::InheritedCalls] != 0 {
        write!(line, " calls={}", shown(Metric::InheritedCalls, 1)).unwrap();
    }
    if let Some(distribution) = &statement.distribution {
        write!(line, " counts={}..={}", distribution.commands.first, distribution.commands.last).unwrap();
    }
    if let Some(failure) = &statement.failure {
        write!(line, " ({}{})", failure.sqlstate, failure.message).unwrap();
    }
    for (applies, mark) in [
        (quality.level == Level::Lean, " lean"),
        (quality.level == Level::Sampled, " sampled"),
        (sql.cut, " cut"),
        (quality.batch, " batch"),
        (quality.outcome_missing, " no-outcome"),
    ] {
        if applies {
            line.push_str(mark);
        }
    }
    line + &labels(&statement.owner)
}
