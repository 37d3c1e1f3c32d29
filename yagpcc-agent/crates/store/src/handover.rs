//! Statements that one source has let go of while they ran, for the next one to go on with.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use yagpcc_model::{QueryKey, Statement};

/// A statement that no source has reported for this long has ended unseen.
const RESUMED_WITHIN: Duration = Duration::from_secs(5);

struct Interrupted {
    /// How the statement is shown until it is resumed.
    running: Arc<Statement>,
    /// How the statement ends if it never is.
    ended: Arc<Statement>,
    since: Instant,
}

#[derive(Default)]
pub struct Handover {
    is_under_way: bool,
    interrupted: HashMap<QueryKey, Interrupted>,
}

impl Handover {
    pub const fn begin(&mut self) {
        self.is_under_way = true;
    }

    pub const fn end(&mut self) {
        self.is_under_way = false;
    }

    pub const fn is_under_way(&self) -> bool {
        self.is_under_way
    }

    /// Whether a statement is reported as ended only because its source is stopping.
    #[inline]
    pub fn interrupts(&self, statement: &Statement) -> bool {
        self.is_under_way && statement.depth == 0 && statement.quality.outcome_missing
    }

    pub fn hold(&mut self, running: Arc<Statement>, ended: Arc<Statement>) {
        self.interrupted.insert(ended.key, Interrupted { running, ended, since: Instant::now() });
    }

    /// Notes that a source has reported a statement, which so needs holding no longer.
    #[inline]
    pub fn resume(&mut self, key: QueryKey) {
        if !self.interrupted.is_empty() {
            self.interrupted.remove(&key);
        }
    }

    pub fn get(&self, key: QueryKey) -> Option<&Arc<Statement>> {
        self.interrupted.get(&key).map(|interrupted| &interrupted.running)
    }

    /// Removes the statements that no source has resumed in time, and returns how they end.
    pub fn take_abandoned(&mut self) -> Vec<Arc<Statement>> {
        let abandoned = self.interrupted.extract_if(|_, held| held.since.elapsed() >= RESUMED_WITHIN);
        abandoned.map(|(_, held)| held.ended).collect()
    }
}
