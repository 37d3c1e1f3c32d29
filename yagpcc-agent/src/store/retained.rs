//! The newest finished statements that are kept one by one.

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;

use crate::model::{QueryKey, Statement};

pub struct Retained {
    by_key: HashMap<QueryKey, Arc<Statement>>,
    oldest_first: VecDeque<QueryKey>,
    text_bytes: usize,
    max_count: usize,
    max_text_bytes: usize,
}

fn text_bytes(statement: &Statement) -> usize {
    statement.sql.bytes() + statement.failure.as_ref().map_or(0, |failure| failure.message.len())
}

impl Retained {
    pub fn new(max_count: usize, max_text_bytes: usize) -> Self {
        Self {
            by_key: HashMap::default(),
            oldest_first: VecDeque::new(),
            text_bytes: 0,
            max_count,
            max_text_bytes,
        }
    }

    pub fn push(&mut self, statement: Arc<Statement>) {
        self.text_bytes += text_bytes(&statement);
        let key = statement.key;
        match self.by_key.insert(key, statement) {
            Some(replaced) => self.text_bytes -= text_bytes(&replaced),
            None => self.oldest_first.push_back(key),
        }
        while self.by_key.len() > self.max_count || self.text_bytes > self.max_text_bytes {
            let Some(oldest) = self.oldest_first.pop_front().and_then(|key| self.by_key.remove(&key)) else {
                break;
            };
            self.text_bytes -= text_bytes(&oldest);
        }
    }

    pub fn get(&self, key: QueryKey) -> Option<&Arc<Statement>> {
        self.by_key.get(&key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Statement>> {
        self.by_key.values()
    }
}
