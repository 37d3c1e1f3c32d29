//! The tables of `yagpcc history load` and `yagpcc history at`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use yagpcc_present::{Cell, Mark, local_time, text::one_line, units, waits};
use yagpcc_proto::ext::v1::{ActiveSessions, ActiveSessionsPoint, ActiveStatement, Moment};

use super::{groups::GroupColumns, tables::HistoryTables};
use crate::output::{Format, print_line};

/// The name of the groups past the limit, together.
const REST: &str = "(the rest)";
const BAR_WIDTH: u8 = 20;
/// A step names this many of its busiest groups.
const GROUPS_PER_STEP: usize = 3;
/// Less than this many sessions is shown as none.
const LEAST_SHOWN: f64 = 0.0005;

fn sessions(average: f64) -> Cell {
    let decimals = if average > 0.0 && average < 0.01 { 3 } else { 2 };
    Cell::figure(format!("{average:.decimals$}"), average)
}

fn bar(value: f64, highest: f64) -> Cell {
    let filled =
        (0..BAR_WIDTH).filter(|&step| (f64::from(step) + 0.5) * highest < value * f64::from(BAR_WIDTH));
    Cell::text(filled.map(|_| '█').collect::<String>())
}

/// The groups of one step that were active, with their places among the load's groups. `None` stands for the rest.
fn active_groups(point: &ActiveSessionsPoint) -> Vec<(Option<usize>, f64)> {
    let mut groups: Vec<_> =
        point.by_group.iter().enumerate().map(|(index, &average)| (Some(index), average)).collect();
    groups.push((None, point.active_sessions - point.by_group.iter().sum::<f64>()));
    groups.retain(|&(index, average)| if index.is_some() { average > 0.0 } else { average > 1e-9 });
    groups
}

/// Makes a row of each step, and one of each run of steps between them that was not sampled.
fn rows_with_gaps(load: &ActiveSessions, row: impl Fn(&ActiveSessionsPoint) -> Vec<Cell>) -> Vec<Vec<Cell>> {
    let step = load.step.unwrap_or_default().seconds.max(1);
    let mut rows = Vec::new();
    let mut expected: Option<i64> = None;
    for point in &load.points {
        let start = point.start.unwrap_or_default().seconds;
        if let Some(seconds) = expected.filter(|&expected| expected < start) {
            let from = local_time::cell(Some(prost_types::Timestamp { seconds, nanos: 0 }));
            let length = units::duration(start.abs_diff(seconds).saturating_mul(1_000_000_000));
            let why = Cell::text(format!("(not sampled for {length})"));
            rows.push(vec![from, Cell::missing(), Cell::default(), why]);
        }
        rows.push(row(point));
        expected = Some(start + step);
    }
    rows
}

impl HistoryTables {
    pub fn load(&self, load: &ActiveSessions, by: GroupColumns) -> Result<()> {
        if self.format == Format::Csv {
            return self.load_as_csv(load, by);
        }
        if load.points.is_empty() {
            return print_line("The agent took no samples in that period.");
        }
        let watched = units::amount(yagpcc_model::Metric::Elapsed, load.watched_seconds, 0).readable;
        let step = load.step.unwrap_or_default().seconds.unsigned_abs().saturating_mul(1_000_000_000);
        print_line(&format!(
            "{} sessions were active on average, in the {watched} that were sampled. A step is {}.\n",
            sessions(load.active_sessions).readable,
            units::duration(step),
        ))?;
        if !load.groups.is_empty() {
            self.load_groups(load, by)?;
            print_line("")?;
        }
        self.load_steps(load, by)
    }

    fn load_groups(&self, load: &ActiveSessions, by: GroupColumns) -> Result<()> {
        let share =
            |average: f64| Cell::figure(format!("{:.0}%", 100.0 * average / load.active_sessions), "");
        let mut rows = Vec::new();
        for (number, group) in (1..).zip(&load.groups) {
            let figures = [
                Cell::count(number),
                sessions(group.active_sessions).marked_if(group.is_partial, Mark::Partial),
                share(group.active_sessions),
            ];
            rows.push([figures.into(), by.cells(group.query_id, &group.values)].concat());
        }
        let names = by.header();
        let rest = load.active_sessions - load.groups.iter().map(|group| group.active_sessions).sum::<f64>();
        if rest > LEAST_SHOWN {
            let mut row = vec![Cell::default(), sessions(rest), share(rest)];
            row.resize(row.len() + names.len() - 1, Cell::default());
            rows.push([row, vec![Cell::text(REST)]].concat());
        }
        let header: Vec<_> =
            ["#", "active", "share"].into_iter().chain(names.iter().map(String::as_str)).collect();
        self.print_marked(&header, rows.into_iter())
    }

    fn load_steps(&self, load: &ActiveSessions, by: GroupColumns) -> Result<()> {
        let name = |index: Option<usize>| match index.and_then(|index| Some((index, load.groups.get(index)?)))
        {
            None => REST.into(),
            Some((index, _)) if by.has_shape() => format!("#{}", index + 1),
            Some((_, group)) => by
                .cells(0, &group.values)
                .into_iter()
                .map(|cell| cell.readable)
                .collect::<Vec<_>>()
                .join(" | "),
        };
        let highest = load.points.iter().map(|point| point.active_sessions).fold(1.0, f64::max);
        let row = |point: &ActiveSessionsPoint| {
            let mut groups = active_groups(point);
            groups.retain(|&(_, average)| average >= 10.0 * LEAST_SHOWN);
            groups.sort_by(|one, other| other.1.total_cmp(&one.1));
            let mut busiest: Vec<_> =
                groups.iter().map(|&(index, average)| format!("{} {average:.2}", name(index))).collect();
            if busiest.len() > GROUPS_PER_STEP {
                busiest.splice(GROUPS_PER_STEP.., ["…".into()]);
            }
            vec![
                local_time::cell(point.start),
                sessions(point.active_sessions).marked_if(point.is_partial, Mark::Partial),
                bar(point.active_sessions, highest),
                Cell::elastic(&busiest.join(", ")),
            ]
        };
        self.print_marked(&["from", "active", "", "busiest"], rows_with_gaps(load, row).into_iter())
    }

    /// Prints a row for each step and group. A step in which nothing was active has one row, with no group.
    fn load_as_csv(&self, load: &ActiveSessions, by: GroupColumns) -> Result<()> {
        let names = by.header();
        let mut rows = Vec::new();
        for point in &load.points {
            let mut add = |average: f64, is_partial: bool, group: Vec<Cell>| {
                let average = sessions(average).marked_if(is_partial || point.is_partial, Mark::Partial);
                rows.push(
                    [vec![local_time::cell(point.start), Cell::count(point.watched_seconds), average], group]
                        .concat(),
                );
            };
            let groups = active_groups(point);
            if groups.is_empty() {
                add(0.0, false, vec![Cell::default(); names.len()]);
            }
            for (index, average) in groups {
                match index.and_then(|index| load.groups.get(index)) {
                    Some(group) => add(average, group.is_partial, by.cells(group.query_id, &group.values)),
                    None => add(average, false, vec![Cell::text(REST); names.len()]),
                }
            }
        }
        let first = ["from", "watched_seconds", "active_sessions"];
        self.print_marked(
            &first.into_iter().chain(names.iter().map(String::as_str)).collect::<Vec<_>>(),
            rows.into_iter(),
        )
    }

    pub fn moment(&self, moment: &Moment) -> Result<()> {
        if moment.statements.is_empty() && self.format == Format::Table {
            return print_line(if moment.sampled.is_some() {
                "Nothing that matches was running then."
            } else {
                "History has no sample of that moment: the agent or the server was down, or it is too recent. \
                 No stored statement that matches was running then. For the present, use `yagpcc queries`."
            });
        }
        let row = |statement: &ActiveStatement| {
            let info = statement.query_info.clone().unwrap_or_default();
            let mut row = vec![
                local_time::cell(info.submit_time),
                local_time::cell_after(info.end_time, info.submit_time),
            ];
            let session = statement.query_key.unwrap_or_default().ssid.to_string();
            row.extend(
                [
                    session,
                    units::key(statement.query_key),
                    info.user_name,
                    info.database_name,
                    info.application_name,
                ]
                .map(Cell::text),
            );
            row.push(Cell::text(activity(statement, self.is_greenplum)));
            let holder = Some(statement.blocked_by_sess_id).filter(|&id| id != 0).map(|id| id.to_string());
            let root = statement.root_blocker.as_ref().map(waits::blocker_name);
            let blockers =
                [holder.unwrap_or_default(), statement.blocker_application.clone(), root.unwrap_or_default()];
            row.extend(blockers.map(Cell::text));
            row.push(Cell::elastic(&info.query_text));
            row
        };
        let header = [
            "started",
            "ended",
            "session",
            "key",
            "user",
            "database",
            "application",
            "doing",
            "blocked_by",
            "blocker_app",
            "root",
            "query",
        ];
        self.print(&header, moment.statements.iter().map(row))?;
        if self.format == Format::Table {
            print_roots(moment)?;
        }
        if moment.total > moment.statements.len() as u64 {
            eprintln!(
                "yagpcc: these are the oldest {} of {} statements",
                moment.statements.len(),
                moment.total
            );
        }
        if moment.sampled.is_none() {
            eprintln!(
                "yagpcc: history has no sample of that moment, so only statements that are stored by themselves are listed"
            );
        } else if moment.is_partial {
            eprintln!("yagpcc: the server or a host did not answer then, so some statements may be missing");
        }
        Ok(())
    }
}

/// Says who the root blockers were. One that is idle has no row of its own.
fn print_roots(moment: &Moment) -> Result<()> {
    let mut roots: Vec<_> = moment.statements.iter().filter_map(|it| it.root_blocker.as_ref()).collect();
    roots.sort_by_key(|root| waits::blocker_name(root));
    roots.dedup_by_key(|root| waits::blocker_name(root));
    for root in roots {
        print_line(&one_line(&format!("Root: {}", waits::describe_blocker(root, moment.sampled))))?;
        if let Some(statement) = &root.statement {
            let text = Cell::elastic(&waits::locking_statement(root)).readable;
            print_line(&format!("      {} {}", units::key(statement.query_key), one_line(&text)))?;
        }
    }
    Ok(())
}

/// What a statement's processes were doing, as in `CPU 2.0 on sdw1 sdw2, IO 0.5 on sdw2`.
fn activity(statement: &ActiveStatement, names_hosts: bool) -> String {
    const MAX_NAMED_HOSTS: usize = 3;
    let mut by_wait = BTreeMap::<&str, (f64, BTreeSet<&str>)>::new();
    for wait in &statement.waits {
        let (processes, hosts) = by_wait.entry(&wait.wait).or_default();
        *processes += wait.processes;
        hosts.extend(Some(&*wait.host).filter(|host| !host.is_empty()));
    }
    let mut waits: Vec<_> = by_wait.into_iter().filter(|(_, (processes, _))| *processes >= 0.05).collect();
    waits.sort_by(|one, other| other.1.0.total_cmp(&one.1.0));
    let is_alone = matches!(waits[..], [(_, (processes, _))] if (processes - 1.0).abs() < 0.1);
    let describe = |(wait, (processes, hosts)): &(&str, (f64, BTreeSet<&str>))| {
        let amount = if is_alone { String::new() } else { format!(" {processes:.1}") };
        let place = match hosts.len() {
            count if count == 0 || !names_hosts => String::new(),
            ..=MAX_NAMED_HOSTS => format!(" on {}", hosts.iter().copied().collect::<Vec<_>>().join(" ")),
            count => format!(" on {count} hosts"),
        };
        format!("{wait}{amount}{place}")
    };
    waits.iter().map(describe).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_that_were_not_sampled_have_one_row() {
        let at = |seconds| Some(prost_types::Timestamp { seconds, nanos: 0 });
        let point = |seconds| ActiveSessionsPoint { start: at(seconds), ..Default::default() };
        let load = ActiveSessions {
            step: Some(prost_types::Duration { seconds: 5, nanos: 0 }),
            points: [0, 5, 25, 30].map(point).into(),
            ..Default::default()
        };
        let rows = rows_with_gaps(&load, |_| vec![Cell::text("sampled")]);
        let last_cells: Vec<_> = rows.iter().map(|row| &*row.last().unwrap().readable).collect();
        assert_eq!(last_cells, ["sampled", "sampled", "(not sampled for 15.00 s)", "sampled", "sampled"]);
        assert_eq!(rows[2][0].readable, local_time::cell(at(10)).readable);
    }
}
