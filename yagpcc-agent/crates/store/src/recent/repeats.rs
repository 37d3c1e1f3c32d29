//! Tells the first few of each kind of error in a minute from the repeats of it.

use std::hash::BuildHasher;

use foldhash::HashMap;
use smallvec::SmallVec;
use yagpcc_model::Statement;

use super::buckets::is_new_minute;

/// This many errors of one kind are examples in each minute. As many again are, if each has a new wording.
const EXAMPLES_PER_KIND: usize = 10;
/// The limits on the examples of all kinds together, for a flood in which no two errors are alike.
const MAX_EXAMPLES_PER_MINUTE: usize = 1000;
const MAX_TEXT_BYTES_PER_MINUTE: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occurrence {
    Example,
    Repeat,
}

/// The examples of this minute. Errors are of one kind if they have the same shape, user, database, resource group,
/// nesting, status and SQLSTATE.
#[derive(Default)]
pub struct ErrorRepeats {
    minute: i64,
    /// By the hash of each kind, the hashes of its examples' wordings.
    kinds: HashMap<u64, SmallVec<[u64; 2]>>,
    examples: usize,
    text_bytes: usize,
}

/// A message without its numbers and without what it quotes.
fn wording(message: &str) -> String {
    let unquoted = message.split('"').step_by(2).flat_map(str::chars);
    unquoted.filter(|character| !character.is_ascii_digit()).collect()
}

impl ErrorRepeats {
    /// Counts a statement that failed or was cancelled, and says whether it is one of the examples.
    pub fn classify(&mut self, statement: &Statement) -> Occurrence {
        let minute = statement.observed.minute();
        if is_new_minute(minute, self.minute) {
            *self = Self { minute, ..Self::default() };
        }
        if self.examples >= MAX_EXAMPLES_PER_MINUTE || self.text_bytes >= MAX_TEXT_BYTES_PER_MINUTE {
            return Occurrence::Repeat;
        }
        let failure = statement.failure.as_deref();
        let hasher = self.kinds.hasher();
        let wording = hasher.hash_one(failure.map(|failure| wording(&failure.message)));
        let kind = hasher.hash_one((
            statement.sql.shape.id,
            statement.owner.fixed_labels(),
            statement.depth > 0,
            statement.status as u8,
            failure.map(|failure| &failure.sqlstate),
        ));
        let wordings = self.kinds.entry(kind).or_default();
        let allowed = if wordings.contains(&wording) { EXAMPLES_PER_KIND } else { 2 * EXAMPLES_PER_KIND };
        if wordings.len() >= allowed {
            return Occurrence::Repeat;
        }
        wordings.push(wording);
        self.examples += 1;
        self.text_bytes += statement.text_bytes();
        Occurrence::Example
    }
}
