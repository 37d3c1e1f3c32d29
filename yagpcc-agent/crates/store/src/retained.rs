//! The newest finished statements that are kept one by one.

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;
use yagpcc_model::{QueryKey, SegmentWork, Statement};

pub struct Retained {
    by_key: HashMap<QueryKey, Arc<Statement>>,
    oldest_first: VecDeque<QueryKey>,
    /// Of texts, and of segments' figures.
    bytes: [usize; 2],
    max_count: usize,
    max_bytes: [usize; 2],
}

fn bytes(statement: &Statement) -> [usize; 2] {
    [statement.text_bytes(), statement.segment_work().map_or(0, SegmentWork::bytes)]
}

impl Retained {
    pub fn new(max_count: usize, max_text_bytes: usize, max_share_bytes: usize) -> Self {
        Self {
            by_key: HashMap::default(),
            oldest_first: VecDeque::new(),
            bytes: [0; 2],
            max_count,
            max_bytes: [max_text_bytes, max_share_bytes],
        }
    }

    pub fn push(&mut self, statement: Arc<Statement>) {
        if self.remove(statement.key).is_none() {
            self.oldest_first.push_back(statement.key);
        }
        self.insert(statement);
    }

    /// `None` if the statement is not here.
    pub fn amend(&mut self, key: QueryKey, change: impl FnOnce(&mut Statement)) -> Option<Arc<Statement>> {
        let mut statement = self.remove(key)?;
        change(Arc::make_mut(&mut statement));
        self.insert(Arc::clone(&statement));
        Some(statement)
    }

    fn insert(&mut self, statement: Arc<Statement>) {
        self.bytes.iter_mut().zip(bytes(&statement)).for_each(|(sum, part)| *sum += part);
        self.by_key.insert(statement.key, statement);
        while self.by_key.len() > self.max_count
            || self.bytes.iter().zip(&self.max_bytes).any(|(sum, max)| sum > max)
        {
            let Some(oldest) = self.oldest_first.pop_front() else { break };
            self.remove(oldest);
        }
    }

    fn remove(&mut self, key: QueryKey) -> Option<Arc<Statement>> {
        let statement = self.by_key.remove(&key)?;
        self.bytes.iter_mut().zip(bytes(&statement)).for_each(|(sum, part)| *sum -= part);
        Some(statement)
    }

    pub fn get(&self, key: QueryKey) -> Option<&Arc<Statement>> {
        self.by_key.get(&key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Statement>> {
        self.by_key.values()
    }
}
