//! The newest finished statements that are kept one by one.

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;
use yagpcc_model::{QueryKey, Statement, WorkSpan};

use crate::coverage::ClusterCoverage;

/// How much a list of statements holds, or may hold.
#[derive(Clone, Copy, Default)]
pub struct ListSize {
    pub count: usize,
    pub text_bytes: usize,
    pub slice_bytes: usize,
}

/// How far a list may pass its limit while the oldest statement still awaits some host's work. That work
/// reaches the subscribers only through the copy that is kept here.
const GRACE: ListSize = ListSize { count: 25_000, text_bytes: 16 << 20, slice_bytes: 32 << 20 };

pub struct RetainedStatements {
    by_key: HashMap<QueryKey, Arc<Statement>>,
    oldest_first: VecDeque<QueryKey>,
    size: ListSize,
    limit: ListSize,
}

impl RetainedStatements {
    pub fn new(limit: ListSize) -> Self {
        Self { by_key: HashMap::default(), oldest_first: VecDeque::new(), size: ListSize::default(), limit }
    }

    pub fn push(&mut self, statement: Arc<Statement>, coverage: &mut ClusterCoverage) {
        if self.remove(statement.key).is_none() {
            self.oldest_first.push_back(statement.key);
        }
        self.insert(statement);
        self.evict(coverage);
    }

    /// Changes a statement, and returns it. `None` if it is not here.
    pub fn revise(
        &mut self,
        key: QueryKey,
        change: impl FnOnce(&mut Statement),
        coverage: &mut ClusterCoverage,
    ) -> Option<Arc<Statement>> {
        let mut statement = self.remove(key)?;
        change(Arc::make_mut(&mut statement));
        self.insert(Arc::clone(&statement));
        self.evict(coverage);
        Some(statement)
    }

    fn insert(&mut self, statement: Arc<Statement>) {
        self.size.count += 1;
        self.size.text_bytes += statement.text_bytes();
        self.size.slice_bytes += statement.slice_bytes();
        self.by_key.insert(statement.key, statement);
    }

    fn remove(&mut self, key: QueryKey) -> Option<Arc<Statement>> {
        let statement = self.by_key.remove(&key)?;
        self.size.count -= 1;
        self.size.text_bytes -= statement.text_bytes();
        self.size.slice_bytes -= statement.slice_bytes();
        Some(statement)
    }

    const fn passes_limit_by(&self, margin: ListSize) -> bool {
        self.size.count > self.limit.count + margin.count
            || self.size.text_bytes > self.limit.text_bytes + margin.text_bytes
            || self.size.slice_bytes > self.limit.slice_bytes + margin.slice_bytes
    }

    /// Drops the oldest statements that are past the limit. A host whose work one of them still awaited
    /// stays marked as missing.
    pub fn evict(&mut self, coverage: &mut ClusterCoverage) {
        while self.passes_limit_by(ListSize::default())
            && let Some(&key) = self.oldest_first.front()
        {
            if let Some(oldest) = self.by_key.get(&key)
                && oldest.distribution.is_some()
                && WorkSpan::last_work(oldest.observed) > coverage.last_settled()
            {
                if !self.passes_limit_by(GRACE) {
                    return;
                }
                coverage.forget(oldest.observed);
            }
            self.oldest_first.pop_front();
            self.remove(key);
        }
    }

    pub fn get(&self, key: QueryKey) -> Option<&Arc<Statement>> {
        self.by_key.get(&key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Statement>> {
        self.by_key.values()
    }
}
