//! The store's tally as messages.

use yagpcc_proto::ext::v1::{DurationBucket, Load, LoadPoint, OwnerTotals, RunningTotals};
use yagpcc_store::{DURATION_BOUNDS, TALLIED, Tally};
use yagpcc_wire::{real, time};

fn figures(amount: impl Fn(usize) -> f64) -> std::collections::HashMap<String, f64> {
    TALLIED
        .iter()
        .enumerate()
        .map(|(place, &metric)| (metric.name().into(), real(metric, amount(place))))
        .collect()
}

pub fn totals(tally: &Tally) -> RunningTotals {
    let ([done, failed, canceled], mut statements) = (tally.outcomes, 0);
    let bucket = |(bound, count): (u64, u64)| {
        statements += count;
        DurationBucket { up_to_seconds: bound as f64 / 1e9, statements }
    };
    let owners = tally.owners.iter().map(|((database, user), amounts)| OwnerTotals {
        database: database.clone(),
        user: user.clone(),
        figures: figures(|place| amounts[place] as f64),
    });
    RunningTotals {
        done,
        failed,
        canceled,
        durations: DURATION_BOUNDS.into_iter().zip(tally.durations).map(bucket).collect(),
        elapsed_seconds: tally.elapsed_nanos as f64 / 1e9,
        owners: owners.collect(),
    }
}

pub fn load(tally: &Tally) -> Load {
    let steps =
        tally.load.iter().zip(tally.load.iter().skip(1)).filter(|(before, after)| before.at < after.at);
    let points = steps.map(|(before, after)| {
        let rate =
            |from: u64, to: u64| to.saturating_sub(from) as f64 / after.at.since(before.at).as_secs_f64();
        LoadPoint {
            time: Some(time(after.at)),
            running: after.running,
            waiting: after.waiting,
            statements_per_second: rate(before.statements, after.statements),
            rates: figures(|place| rate(before.used[place], after.used[place])),
        }
    });
    Load { points: points.collect() }
}
