//! Finished statements and buckets that history has yet to store, or to store again.

use foldhash::HashMap;

use super::{Coverage, Found, Span, Store, coverage::Completeness};
use crate::model::{QueryKey, Shares, Timestamp};

/// While history is stuck, what passes either of these is dropped.
const MOST_ENTRIES: usize = 30_000;
const MOST_BYTES: usize = 64 << 20;

struct Entry {
    found: Found,
    /// It has been handed out without some host's part, and will be again when that is in.
    is_handed_out: bool,
}

#[derive(Default)]
pub struct Journal {
    /// A bucket is under the key of its first statement.
    entries: HashMap<QueryKey, Entry>,
    bytes: usize,
    handed_out: usize,
    pub dropped: u64,
}

/// Which hosts its figures lacked when it was stored.
#[derive(Clone, Debug, Default)]
pub struct Attendance {
    pub expected: usize,
    pub missing: Vec<String>,
}

fn bytes(found: &Found) -> usize {
    match found {
        Found::Precise(statement) => statement.text_bytes() + statement.shares().map_or(0, Shares::bytes),
        Found::Aggregated(_, bucket) => bucket.sql.bytes(),
    }
}

impl Found {
    pub fn key(&self) -> QueryKey {
        match self {
            Self::Precise(statement) => statement.key,
            Self::Aggregated(key, _) => *key,
        }
    }

    /// When segments worked for it, if it has any.
    fn span(&self) -> Option<Span> {
        match self {
            Self::Precise(it) => Span::of(it).map(|span| Span { last_end: Some(it.observed), ..span }),
            Self::Aggregated(_, it) => Span::of_bucket(it),
        }
    }
}

impl Journal {
    pub fn waiting(&self) -> usize {
        self.entries.len() - self.handed_out
    }

    pub(super) fn remove(&mut self, key: QueryKey) -> Option<Found> {
        let old = self.entries.remove(&key)?;
        self.bytes -= bytes(&old.found);
        self.handed_out -= usize::from(old.is_handed_out);
        Some(old.found)
    }

    pub(super) fn add(&mut self, found: Found) {
        let is_new = !self.entries.contains_key(&found.key());
        let is_full = |journal: &Self| journal.entries.len() >= MOST_ENTRIES || journal.bytes >= MOST_BYTES;
        if is_full(self) && std::mem::take(&mut self.handed_out) != 0 {
            // These are stored, and only stay marked as incomplete.
            self.bytes -= self
                .entries
                .extract_if(|_, it| it.is_handed_out)
                .map(|(_, it)| bytes(&it.found))
                .sum::<usize>();
        }
        if is_new && is_full(self) {
            self.dropped += 1;
        } else {
            self.put(found);
        }
    }

    /// However full it is.
    pub(super) fn put(&mut self, found: Found) {
        self.remove(found.key());
        self.bytes += bytes(&found);
        self.entries.insert(found.key(), Entry { found, is_handed_out: false });
    }

    fn take(&mut self, coverage: &Coverage, own_name: &str, now: Timestamp) -> Vec<(Found, Attendance)> {
        let (settled, mut taken) = (coverage.settled(now), Vec::with_capacity(self.waiting()));
        self.entries.retain(|_, entry| {
            let span = entry.found.span();
            let is_settled =
                span.and_then(|span| span.last_end).is_none_or(|ended| Coverage::last_work(ended) <= settled);
            let mut is_awaited = !is_settled;
            if is_settled || !entry.is_handed_out {
                let hosts = span.map(|span| coverage.completeness_of(span, now));
                is_awaited &= hosts.as_ref().is_some_and(|hosts| hosts.oldest.is_some());
                let attendance = |Completeness { hosts, missing, .. }| Attendance {
                    expected: hosts,
                    missing: missing.into_iter().map(|host| host.unwrap_or(own_name).into()).collect(),
                };
                taken.push((
                    entry.found.clone(),
                    hosts.map_or(Attendance { expected: 1, missing: Vec::new() }, attendance),
                ));
            }
            entry.is_handed_out = true;
            is_awaited
        });
        (self.handed_out, self.bytes) =
            (self.entries.len(), self.entries.values().map(|it| bytes(&it.found)).sum());
        taken
    }
}

impl Store {
    pub(super) fn journal_buckets(&mut self, add: fn(&mut Journal, Found)) {
        if let Some(journal) = &mut self.journal {
            self.buckets
                .take_changed(|bucket| add(journal, Found::Aggregated(bucket.earliest.0, Box::new(bucket))));
        }
    }

    /// What has finished or changed since the last call.
    pub fn take_journal(&mut self, own_name: &str) -> Vec<(Found, Attendance)> {
        self.journal_buckets(Journal::put);
        self.journal
            .as_mut()
            .map(|journal| journal.take(&self.coverage, own_name, Timestamp::now()))
            .unwrap_or_default()
    }
}
