//! Chooses the shapes that have series of their own, and keeps their counters.
//!
//! Prometheus sees only the growth between two samples of a series. So the set changes only at a scrape: a shape that
//! enters is served as 0, with what it has just used following in the next scrape, and one that leaves is served a last
//! time. Whatever no shape's series has is in the series of the others, and so their sum is the whole workload.

use std::time::{Duration, Instant};

use foldhash::HashMap;

/// This many shapes have series of their own.
pub const MAX_LISTED: usize = 50;
/// This many further shapes compete for a place. Past that, the cheaper half is forgotten.
pub const MAX_CANDIDATES: usize = 2000;
/// After the first [`MAX_LISTED`], shapes enter no more often than this on average, which bounds the churn of series.
pub const ENTRY_INTERVAL: Duration = Duration::from_mins(5);
/// A shape's score is its CPU time in seconds, of which half is forgotten in this time.
const HALF_LIFE: Duration = Duration::from_mins(30);
const DECAY_EVERY: Duration = Duration::from_mins(1);
/// A shape with a lower score gets no place, even a free one.
const MIN_SCORE: f64 = 0.1;
/// A shape takes another's place only with this many times its score, so that equals do not take turns.
const MIN_LEAD: f64 = 2.0;
/// What was used over a longer time than this is not given to a new series, where it would show as a burst.
const MAX_SCRAPE_INTERVAL: Duration = Duration::from_mins(5);

/// What some top-level statements have cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ShapeCost {
    pub cpu_nanos: u64,
    /// How many have ended.
    pub calls: u64,
    /// The elapsed time of those that have ended.
    pub elapsed_nanos: u128,
}

impl ShapeCost {
    pub(super) const fn add(&mut self, more: Self) {
        self.cpu_nanos = self.cpu_nanos.saturating_add(more.cpu_nanos);
        self.calls = self.calls.saturating_add(more.calls);
        self.elapsed_nanos = self.elapsed_nanos.saturating_add(more.elapsed_nanos);
    }
}

/// The counters of one series.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShapeSeries {
    /// The shape's id, or `None` for all the shapes that have no series.
    pub id: Option<u64>,
    pub cost: ShapeCost,
}

#[derive(Default)]
struct Entry {
    score: f64,
    /// For a listed shape, its counters. For a candidate, what it has used since the last scrape.
    cost: ShapeCost,
}

pub struct ShapeTable {
    listed: HashMap<u64, Entry>,
    candidates: HashMap<u64, Entry>,
    others: ShapeCost,
    /// How many shapes may enter now.
    allowance: f64,
    decayed_at: Instant,
    scraped_at: Option<Instant>,
}

impl ShapeTable {
    pub fn new(now: Instant) -> Self {
        Self {
            listed: HashMap::default(),
            candidates: HashMap::default(),
            others: ShapeCost::default(),
            allowance: MAX_LISTED as f64,
            decayed_at: now,
            scraped_at: None,
        }
    }

    /// Adds to a shape's cost. The id 0 stands for statements whose shape is not known.
    pub fn add(&mut self, id: u64, cost: ShapeCost) {
        if id == 0 {
            self.others.add(cost);
            return;
        }
        if self.candidates.len() >= MAX_CANDIDATES {
            self.forget_cheaper_half();
        }
        let entry = self.listed.get_mut(&id).unwrap_or_else(|| self.candidates.entry(id).or_default());
        entry.score += cost.cpu_nanos as f64 / 1e9;
        entry.cost.add(cost);
    }

    fn forget_cheaper_half(&mut self) {
        let mut scores: Vec<_> = self.candidates.iter().map(|(&id, entry)| (entry.score, id)).collect();
        let half = scores.len() / 2;
        scores.select_nth_unstable_by(half, |a, b| a.0.total_cmp(&b.0));
        for (_, id) in &scores[..half] {
            if let Some(forgotten) = self.candidates.remove(id) {
                self.others.add(forgotten.cost);
            }
        }
    }

    /// Lets the scores fade and the allowance grow, by the time that has passed.
    pub fn advance(&mut self, now: Instant) {
        let passed = now.saturating_duration_since(self.decayed_at);
        if passed < DECAY_EVERY {
            return;
        }
        self.decayed_at = now;
        let kept = 0.5_f64.powf(passed.div_duration_f64(HALF_LIFE));
        for entry in self.listed.values_mut().chain(self.candidates.values_mut()) {
            entry.score *= kept;
        }
        self.allowance = (self.allowance + passed.div_duration_f64(ENTRY_INTERVAL)).min(MAX_LISTED as f64);
    }

    /// Returns the series for a scrape, and changes the set.
    pub fn scrape(&mut self, now: Instant) -> Vec<ShapeSeries> {
        let last_scrape = self.scraped_at.replace(now);
        if last_scrape.is_none_or(|last| now.saturating_duration_since(last) > MAX_SCRAPE_INTERVAL) {
            self.settle_candidates();
        }
        let listed = self.listed.iter().map(|(&id, entry)| ShapeSeries { id: Some(id), cost: entry.cost });
        let mut series: Vec<_> = listed.collect();
        for id in self.admit_costliest() {
            series.push(ShapeSeries { id: Some(id), cost: ShapeCost::default() });
        }
        self.settle_candidates();
        series.push(ShapeSeries { id: None, cost: self.others });
        series.sort_by_key(|series| series.id);
        series
    }

    /// Gives what the candidates have used to the series of the others.
    fn settle_candidates(&mut self) {
        for entry in self.candidates.values_mut() {
            self.others.add(std::mem::take(&mut entry.cost));
        }
    }

    /// Lists the candidates that have earned a place, and returns their ids.
    fn admit_costliest(&mut self) -> Vec<u64> {
        let scores = self.candidates.iter().map(|(&id, entry)| (entry.score, id));
        let mut ranked: Vec<_> = scores.filter(|&(score, _)| score >= MIN_SCORE).collect();
        ranked.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
        let mut admitted = Vec::new();
        for (score, id) in ranked {
            if self.allowance < 1.0 || !self.make_room(score) {
                break;
            }
            self.listed.extend(self.candidates.remove_entry(&id));
            self.allowance -= 1.0;
            admitted.push(id);
        }
        admitted
    }

    /// Returns whether there is a place for a shape with this score, which may have been the cheapest shape's.
    fn make_room(&mut self, score: f64) -> bool {
        if self.listed.len() < MAX_LISTED {
            return true;
        }
        let scores = self.listed.iter().map(|(&id, entry)| (entry.score, id));
        let Some((lowest, id)) = scores.min_by(|a, b| a.0.total_cmp(&b.0)) else { return false };
        if score < MIN_LEAD * lowest {
            return false;
        }
        self.listed.remove(&id);
        self.candidates.insert(id, Entry { score: lowest, cost: ShapeCost::default() });
        true
    }

    #[cfg(test)]
    pub fn shapes_in_memory(&self) -> usize {
        self.listed.len() + self.candidates.len()
    }
}
