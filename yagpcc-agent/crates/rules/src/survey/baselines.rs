//! The first readings of the statements whose figures can include earlier work.
//!
//! The store has each statement's first reading too. These outlast a restart, after which the store's would be a late one,
//! and all that the statement had done until then would not count.

use std::{collections::BTreeMap, time::Duration};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use yagpcc_model::{Metric, Metrics, QueryKey, Statement, Timestamp};

/// A baseline that has not been asked for in this long is of a statement that has ended.
const UNUSED_FOR: Duration = Duration::from_secs(30);

struct Baseline {
    query_start: Option<Timestamp>,
    metrics: Box<Metrics>,
    used_at: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub struct SavedBaseline {
    key: String,
    query_start: Option<i64>,
    /// The figures that are not 0, by their metrics' columns.
    metrics: BTreeMap<String, u64>,
}

#[derive(Default)]
pub struct Baselines(HashMap<QueryKey, Baseline>);

impl Baselines {
    /// The figures of a statement's earliest reading. `first_reading` is the earliest that the store has.
    pub fn of(&mut self, first_reading: &Statement, now: Timestamp) -> &Metrics {
        let query_start = first_reading.activity_start;
        let new =
            || Baseline { query_start, metrics: Box::new(first_reading.total().into_owned()), used_at: now };
        let baseline = self.0.entry(first_reading.key).or_insert_with(new);
        if baseline.query_start != query_start {
            *baseline = new();
        }
        baseline.used_at = now;
        &baseline.metrics
    }

    pub fn drop_unused(&mut self, now: Timestamp) {
        self.0.retain(|_, baseline| now.since(baseline.used_at) < UNUSED_FOR);
    }

    /// Whether some statement has been running for longer than this, and so would lose much without its baseline.
    pub fn has_older_than(&self, age: Duration, now: Timestamp) -> bool {
        self.0
            .values()
            .any(|it| it.used_at == now && it.query_start.is_some_and(|start| now.since(start) > age))
    }

    pub fn save(&self) -> Vec<SavedBaseline> {
        let saved = self.0.iter().map(|(key, baseline)| {
            let figures = Metric::ALL.iter().map(|&metric| (metric.column(), baseline.metrics[metric]));
            SavedBaseline {
                key: key.to_string(),
                query_start: baseline.query_start.map(|start| start.0),
                metrics: figures
                    .filter(|(_, value)| *value != 0)
                    .map(|(column, value)| (column.into(), value))
                    .collect(),
            }
        });
        saved.collect()
    }

    pub fn restore(saved: Vec<SavedBaseline>, now: Timestamp) -> Self {
        let restored = saved.into_iter().filter_map(|saved| {
            let mut metrics = Box::<Metrics>::default();
            for (column, value) in saved.metrics {
                metrics[Metric::named(&column)?] = value;
            }
            Some((
                saved.key.parse().ok()?,
                Baseline { query_start: saved.query_start.map(Timestamp), metrics, used_at: now },
            ))
        });
        Self(restored.collect())
    }
}
