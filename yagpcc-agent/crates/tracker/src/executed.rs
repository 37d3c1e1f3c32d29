//! Finds the SQL that an `EXECUTE` runs.
//!
//! A `PREPARE` that has been seen tells it. Otherwise it is read from the backend, which has moved on by then. So what is
//! read counts only if it was prepared before the `EXECUTE` began, and an `EXECUTE` whose SQL cannot be known keeps its
//! own text.

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;
use yagpcc_model::sql::{Encoding, SqlText, TextEnding};

use crate::{output::Reporter, protocol::PreparedTextReader};

/// The texts that one session keeps of either kind take no more than this.
const MAX_BYTES: usize = 256 << 10;
const BYTES_PER_ENTRY: usize = 128;
/// Of the texts with a `PREPARE`, this many of the latest are kept.
const MAX_SEEN: usize = 64;
/// A function or a Parse message can give a name to other SQL unseen, so the backend is asked again this often.
const CHECK_EVERY_NANOS: u64 = 1_000_000_000;

/// What a name has stood for.
#[derive(Debug)]
struct Source {
    /// The text that has prepared it. `None` if the backend has been asked, and had none.
    sql: Option<SqlText>,
    /// The monotonic time up to which that is known to hold.
    checked_at: u64,
    /// How many texts with a `PREPARE` had been seen by then.
    seen: u64,
}

/// The SQL behind the names that one session executes.
#[derive(Debug)]
pub struct ExecutedTexts {
    reader: Option<Arc<dyn PreparedTextReader>>,
    encoding: Encoding,
    /// Whether each of the session's top-level statements is being seen.
    sees_all: bool,
    /// The latest texts with a `PREPARE`, oldest first, and how many there have been in all.
    latest_seen: VecDeque<SqlText>,
    seen: u64,
    by_name: HashMap<String, Source>,
    bytes_by_name: usize,
}

impl ExecutedTexts {
    pub fn new(reader: Option<Arc<dyn PreparedTextReader>>, encoding: Encoding) -> Self {
        Self {
            reader,
            encoding,
            sees_all: true,
            latest_seen: VecDeque::new(),
            seen: 0,
            by_name: HashMap::default(),
            bytes_by_name: 0,
        }
    }

    /// Starts over, since any name may have been given to other SQL.
    pub fn forget(&mut self) {
        *self = Self { sees_all: self.sees_all, ..Self::new(self.reader.take(), self.encoding) };
    }

    pub fn set_sees_all(&mut self, sees_all: bool) {
        self.forget();
        self.sees_all = sees_all;
    }

    /// Notes a top-level statement that has ended.
    #[inline]
    pub fn on_statement(&mut self, sql: &SqlText, has_succeeded: bool) {
        let template = &*sql.shape.template;
        if template.starts_with("prepare ") || (sql.several && template.contains("prepare ")) {
            self.on_prepare(sql, has_succeeded);
        }
    }

    fn on_prepare(&mut self, sql: &SqlText, has_succeeded: bool) {
        // A string that has failed may or may not have got as far as its `PREPARE`.
        if sql.several && (sql.cut || !has_succeeded) {
            return self.forget();
        }
        if !has_succeeded || !self.sees_all {
            return;
        }
        self.seen += 1;
        self.latest_seen.push_back(sql.clone());
        let mut bytes: usize = self.latest_seen.iter().map(SqlText::bytes).sum();
        while self.latest_seen.len() > MAX_SEEN || bytes > MAX_BYTES {
            bytes -= self.latest_seen.pop_front().map_or(bytes, |oldest| oldest.bytes());
        }
    }

    /// `sql` with the SQL that it runs, if it is an `EXECUTE` and that is known. It began at the monotonic time `began`.
    #[inline]
    pub fn resolve(&mut self, sql: &SqlText, began: u64, out: &mut Reporter) -> Option<SqlText> {
        let name = sql.executed_name()?;
        self.resolve_name(name, sql, began, out)
    }

    fn resolve_name(
        &mut self,
        name: String,
        sql: &SqlText,
        began: u64,
        out: &mut Reporter,
    ) -> Option<SqlText> {
        let known = self.by_name.remove(&name);
        self.bytes_by_name -= known.as_ref().map_or(0, Source::bytes);
        let source = self.find_source(known, &name, sql, began, out);
        let resolved = source.sql.as_ref().map(|source| out.analyzer.executing(sql, source));
        if self.bytes_by_name > MAX_BYTES {
            self.by_name.clear();
            self.bytes_by_name = 0;
        }
        self.bytes_by_name += source.bytes();
        self.by_name.insert(name, source);
        resolved
    }

    fn find_source(
        &self,
        known: Option<Source>,
        name: &str,
        sql: &SqlText,
        began: u64,
        out: &mut Reporter,
    ) -> Source {
        let seen = self.seen;
        let newer =
            usize::try_from(seen - known.as_ref().map_or(0, |known| known.seen)).unwrap_or(usize::MAX);
        let prepares_it = |text: &&SqlText| out.analyzer.executing(sql, text).shape.id != sql.shape.id;
        let prepare = self.latest_seen.iter().rev().take(newer).find(prepares_it);
        if let Some(prepare) = prepare {
            return Source { sql: Some(prepare.clone()), checked_at: began, seen };
        }
        // A `PREPARE` that is no longer kept may have taken the name.
        let known = known.filter(|_| newer <= self.latest_seen.len());
        let trusted_for = if self.sees_all { CHECK_EVERY_NANOS } else { 0 };
        match known {
            Some(known) if began <= known.checked_at.saturating_add(trusted_for) => Source { seen, ..known },
            known => self.read(name, began, out).unwrap_or_else(|| {
                // The session has ended or has replaced the statement since.
                let sql = known.filter(|_| self.sees_all).and_then(|known| known.sql);
                Source { sql, checked_at: began, seen }
            }),
        }
    }

    /// What the backend has under the name, if it had that already at the monotonic time `began`.
    fn read(&self, name: &str, began: u64, out: &mut Reporter) -> Option<Source> {
        let found = self.reader.as_ref()?.named(&self.encoding.encode(name))?;
        if found.prepared_at > out.clock.wall(began) {
            return None;
        }
        let sql = out.analyzer.analyze_bytes(
            &found.text.bytes,
            self.encoding,
            TextEnding::from_cut(found.text.cut),
        );
        Some(Source { sql: Some(sql), checked_at: found.read_at, seen: self.seen })
    }
}

impl Source {
    fn bytes(&self) -> usize {
        BYTES_PER_ENTRY + self.sql.as_ref().map_or(0, SqlText::bytes)
    }
}
