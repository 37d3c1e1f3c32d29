//! Compares configurations of the agent with a rival and with nothing, on one load of short statements.
//!
//! The load keeps every CPU busy, so a monitor's own CPU time is part of what the load loses. In each round every
//! monitor has a window, and so has no monitor at all: that row shows the bias and the noise of the method.

use std::{collections::HashMap, sync::atomic::AtomicBool, thread::sleep, time::Duration};

use anyhow::Result;
use xtask::task::OverheadOptions;
use yagpcc_tests::Postgres;

use super::{
    allowed_cpus,
    alternation::{Timeline, Turn, shuffled, window},
    contender::{Contender, Outcome},
    ensure_not_interrupted,
    statistics::{Estimate, median},
};

pub const SUPERUSER: &str = "postgres";
/// The time between switching a monitor and the next window.
pub const SETTLE: Duration = Duration::from_millis(10);
/// New connections have this long to fill their caches before the first window.
const LEAD_IN: Duration = Duration::from_secs(1);
/// History's calls may differ from the clients' count by this share, where they are estimates.
const MAX_ESTIMATE_ERROR: f64 = 0.05;
/// An agent whose probes fire less in its turns than this share of their steady rate has had it too easy.
const MIN_RELATIVE_HITS: f64 = 0.8;
/// A stall of the machine can make a window outlast the agent's turn, but not in more than this share of them.
const MAX_CUT_SHARE: f64 = 0.1;

/// Clients that keep a server busy.
pub trait Load {
    /// Runs as `user` for as long as `meanwhile` does.
    fn run(&self, user: &str, meanwhile: &mut dyn FnMut() -> Result<()>) -> Result<Timeline>;

    /// How many statements the clients have sent in a run of that many transactions.
    fn statements(&self, transactions: u64) -> u64;
}

/// A monitor inside the server, which is off at first.
pub trait Rival {
    fn name(&self) -> &'static str;
    fn switch_on(&mut self);
    fn switch_off(&mut self);

    /// How many statements it has recorded.
    fn seen(&mut self) -> u64;
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Monitor {
    /// The agent with the configuration at this index.
    Agent(usize),
    Rival,
    Nothing,
}

pub fn print_heading() {
    println!(
        "\n| Workload | Unmonitored | Monitor | Loses | Of that, CPU outside windows | It reports | Level | Agent's CPU \
         | Error of its calls | Hits against steady state |\n|---|---|---|---|---|---|---|---|---|---|"
    );
}

/// Gives each monitor its windows, with an unmonitored one between any two.
fn take_turns(
    contenders: &mut [Contender],
    rival: &mut Option<&mut dyn Rival>,
    options: &OverheadOptions,
    stop: &AtomicBool,
) -> Result<HashMap<Monitor, Vec<Turn>>> {
    let length = Duration::from_millis(options.window);
    // The first configuration has the tightest target, so it has two windows in a round.
    let mut round = vec![Monitor::Agent(0), Monitor::Nothing];
    round.extend((0..contenders.len()).map(Monitor::Agent));
    round.extend(rival.is_some().then_some(Monitor::Rival));

    let mut turns = HashMap::<_, Vec<_>>::new();
    sleep(LEAD_IN);
    let mut before = window(length);
    for number in 1..=options.rounds {
        ensure_not_interrupted(stop)?;
        for monitor in shuffled(&round) {
            let during = match (monitor, &mut *rival) {
                (Monitor::Agent(index), _) => {
                    contenders[index].take_turn(length, number == options.rounds)?
                }
                (Monitor::Rival, Some(rival)) => {
                    rival.switch_on();
                    sleep(SETTLE);
                    let span = window(length);
                    rival.switch_off();
                    span
                }
                _ => {
                    sleep(SETTLE);
                    window(length)
                }
            };
            sleep(SETTLE);
            let after = window(length);
            turns.entry(monitor).or_default().push(Turn { before, during, after: after.clone() });
            before = after;
        }
    }
    Ok(turns)
}

/// The cells of an agent's row from its loss on.
fn agent_cells(outcome: &Outcome, loss_in_windows: Estimate, cpus: usize) -> String {
    let steady = &outcome.steady;
    let outside = outcome.cpu_outside_windows / cpus as f64;
    let error = if outcome.stored_calls == steady.statements {
        "none".to_owned()
    } else {
        format!("{:+.3}%", (outcome.stored_calls as f64 / steady.statements as f64 - 1.0) * 100.0)
    };
    format!(
        "{} | {:+.2}% | {:.2}% | {} | {:.1}% of a core | {error} | {:.0}%",
        loss_in_windows.plus(outside),
        outside * 100.0,
        steady.reported * 100.0,
        steady.levels.join(", then "),
        steady.cpu * 100.0,
        outcome.relative_hits * 100.0
    )
}

/// The reasons for which an agent's row cannot be trusted.
fn faults(outcome: &Outcome) -> Vec<String> {
    let Outcome { steady, stored_calls, .. } = outcome;
    let mut faults = Vec::new();
    let is_estimated = steady.levels.iter().any(|level| level == "sampled");
    let allowed = if is_estimated { MAX_ESTIMATE_ERROR * steady.statements as f64 } else { 0.0 };
    if stored_calls.abs_diff(steady.statements) as f64 > allowed {
        faults.push(format!("history has {stored_calls} calls, and the clients made {}", steady.statements));
    }
    if outcome.dropped_records > 0 {
        faults.push(format!("it dropped {} records in its windows", outcome.dropped_records));
    }
    if outcome.level_changes > 0 {
        faults.push(format!("it changed its level {} times in its windows", outcome.level_changes));
    }
    if outcome.cut_share > MAX_CUT_SHARE {
        faults.push(format!("it stopped before the end of {:.0}% of its windows", outcome.cut_share * 100.0));
    }
    if outcome.relative_hits < MIN_RELATIVE_HITS {
        faults.push(
            "its probes fired less in its windows than when left to run, so its loss is too low".into(),
        );
    }
    faults
}

/// Prints a row for each monitor, and returns the checks that failed.
pub fn run(
    workload: &str,
    server: &Postgres,
    load: &dyn Load,
    mut rival: Option<&mut dyn Rival>,
    options: &OverheadOptions,
    stop: &AtomicBool,
) -> Result<Vec<String>> {
    let mut names = Vec::new();
    let mut contenders = Vec::new();
    for config in &options.configs {
        ensure_not_interrupted(stop)?;
        let arguments = format!("{} {}", if config == "default" { "" } else { config }, options.agent);
        contenders.push(Contender::start(server, &arguments, load)?);
        names.push(match arguments.trim() {
            "" => "yagpcc".to_owned(),
            arguments => format!("yagpcc `{arguments}`"),
        });
    }
    let mut turns = HashMap::new();
    let timeline = load.run(SUPERUSER, &mut || {
        turns = take_turns(&mut contenders, &mut rival, options, stop)?;
        Ok(())
    })?;

    let rate =
        median(&turns.values().flatten().map(|turn| timeline.unmonitored_rate(turn)).collect::<Vec<_>>());
    let print_row =
        |monitor: &str, cells: &str| println!("| {workload} | {rate:.0} TPS | {monitor} | {cells} |");
    let loss = |monitor| timeline.loss(&turns[&monitor]);
    let loss_alone = |monitor| format!("{} | | | | | |", loss(monitor));
    let cpus = allowed_cpus()?.len();
    let mut failures = Vec::new();
    for (index, (contender, name)) in contenders.into_iter().zip(names).enumerate() {
        let outcome = contender.finish()?;
        print_row(&name, &agent_cells(&outcome, loss(Monitor::Agent(index)), cpus));
        failures.extend(faults(&outcome).iter().map(|fault| format!("{workload}, {name}: {fault}")));
    }
    if let Some(rival) = rival {
        print_row(rival.name(), &loss_alone(Monitor::Rival));
        let done: u64 = turns[&Monitor::Rival].iter().map(|turn| timeline.count(&turn.during)).sum();
        let seen = rival.seen();
        if seen < done {
            failures.push(format!("{workload}, {}: it recorded {seen} of {done} transactions", rival.name()));
        }
    }
    print_row("Nothing", &loss_alone(Monitor::Nothing));
    Ok(failures)
}
