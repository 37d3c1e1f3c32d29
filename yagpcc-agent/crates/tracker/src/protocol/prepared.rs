//! The texts of a session's prepared statements, by name.

use std::{fmt::Debug, sync::Arc};

use foldhash::HashMap;
use yagpcc_model::{Timestamp, sql::SqlText};

use crate::{sample::OwnedText, texts::TextReader};

/// The cache starts over past this size. The server itself takes many times as much for the same statements.
const MAX_BYTES: usize = 2 << 20;
const BYTES_PER_ENTRY: usize = 128;

/// Reads the text of a statement that a backend prepared while no probe looked.
pub trait PreparedTextReader: Debug + Send + Sync {
    /// What the backend has under a name that is not empty.
    fn named(&self, name: &[u8]) -> Option<PreparedSource>;
}

/// The text that has prepared a statement: the SQL of a Parse message, or the whole request that held a `PREPARE`.
pub struct PreparedSource {
    pub text: OwnedText,
    pub prepared_at: Timestamp,
    /// The monotonic time just before it was read.
    pub read_at: u64,
}

/// What a session's Parse messages have named, and what has been looked up in its backend.
#[derive(Debug, Default)]
pub struct PreparedTexts {
    reader: Option<Arc<dyn PreparedTextReader>>,
    unnamed: Option<SqlText>,
    /// `None` stands for a name that the reader did not find.
    named: HashMap<Box<[u8]>, Option<SqlText>>,
    bytes: usize,
}

impl PreparedTexts {
    pub fn new(reader: Option<Arc<dyn PreparedTextReader>>) -> Self {
        Self { reader, ..Self::default() }
    }

    pub fn insert(&mut self, name: &[u8], sql: Option<SqlText>) {
        if name.is_empty() {
            self.unnamed = sql;
            return;
        }
        if self.bytes > MAX_BYTES {
            self.forget_named();
        }
        let size = |sql: &Option<SqlText>| BYTES_PER_ENTRY + sql.as_ref().map_or(0, SqlText::bytes);
        self.bytes += size(&sql);
        self.bytes -= self.named.insert(name.into(), sql).as_ref().map_or(0, size);
    }

    pub fn remove(&mut self, name: &[u8]) {
        self.named.remove(name);
    }

    /// Forgets the unnamed statement, which any message that was not seen may have replaced.
    pub fn forget_unnamed(&mut self) {
        self.unnamed = None;
    }

    pub fn forget_named(&mut self) {
        self.named.clear();
        self.bytes = 0;
    }

    /// The text under a name. The backend has moved on by now, so its unnamed statement is never looked up.
    pub fn get(&mut self, name: &[u8], texts: &mut TextReader) -> Option<SqlText> {
        if name.is_empty() {
            return self.unnamed.clone();
        }
        if let Some(known) = self.named.get(name) {
            return known.clone();
        }
        let source = self.reader.as_ref().and_then(|reader| reader.named(name));
        let sql = source.map(|source| texts.read(source.text.as_raw()));
        self.insert(name, sql.clone());
        sql
    }
}
