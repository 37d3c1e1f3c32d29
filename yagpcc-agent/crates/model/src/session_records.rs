//! What one source has of a session's listings, and how two sources are put together.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use crate::{LoggedStatement, RecordedWait, SessionTotals, Timestamp, Transaction};

/// A time as history keeps it.
const fn micros(time: Timestamp) -> i64 {
    time.0.div_euclid(1000)
}

const fn overlap(one: Range<Timestamp>, other: Range<Timestamp>) -> bool {
    micros(one.start) < micros(other.end) && micros(other.start) < micros(one.end)
}

/// Some of the statements, transactions and waits of one session, from memory or from history alike.
#[derive(Clone, Debug, Default)]
pub struct SessionRecords {
    pub totals: Option<SessionTotals>,
    pub statements: Vec<LoggedStatement>,
    pub transactions: Vec<Transaction>,
    pub waits: Vec<RecordedWait>,
}

impl SessionRecords {
    /// Adds newer records, in place of those that they are later versions of. Each list is then in the order of time.
    pub fn update(&mut self, newer: Self) {
        self.totals = newer.totals.or(self.totals.take());

        let all = std::mem::take(&mut self.statements).into_iter().chain(newer.statements);
        let by_key: BTreeMap<_, _> = all.map(|statement| (statement.key, statement)).collect();
        self.statements = by_key.into_values().collect();
        self.sort_statements();

        for transaction in newer.transactions {
            self.update_transaction(transaction);
        }
        self.transactions.sort_by_key(|transaction| transaction.began);
        for wait in newer.waits {
            self.update_wait(wait);
        }
        self.waits.sort_by_key(|wait| wait.began);
    }

    fn update_transaction(&mut self, newer: Transaction) {
        let is_same = |known: &&mut Transaction| overlap(known.began..known.ended, newer.began..newer.ended);
        match self.transactions.iter_mut().find(is_same) {
            // History has what an earlier agent saw of it too.
            Some(known) if known.statements > newer.statements => {
                known.ended = newer.ended;
                known.outcome = newer.outcome;
            }
            Some(known) => *known = newer,
            None => self.transactions.push(newer),
        }
    }

    fn update_wait(&mut self, mut newer: RecordedWait) {
        let is_same = |known: &&mut RecordedWait| {
            overlap(known.began..known.ended, newer.began..newer.ended) && known.lock_type == newer.lock_type
        };
        match self.waits.iter_mut().find(is_same) {
            Some(known) if known.is_over => {}
            Some(known) => {
                newer.prepend(known);
                *known = newer;
            }
            None => self.waits.push(newer),
        }
    }

    /// Adds statements that are kept by themselves, where the log lacks them.
    pub fn add_unlogged(&mut self, statements: Vec<LoggedStatement>) {
        let mut logged: BTreeSet<_> = self.statements.iter().map(|statement| statement.key).collect();
        self.statements.extend(statements.into_iter().filter(|statement| logged.insert(statement.key)));
        self.sort_statements();
    }

    fn sort_statements(&mut self) {
        // A `BEGIN` that was sent with other statements has their start.
        self.statements.sort_by_key(|it| (micros(it.started), it.depth, it.place, it.key));
    }
}
