//! The statements of prepared transactions, which go on holding their locks without a session.

use std::{collections::VecDeque, ops::RangeInclusive, sync::Arc};

use yagpcc_model::{LoggedStatement, Owner, PreparedTransaction, Timestamp, sql::STARS};

use super::transaction::TransactionStatements;

/// Past this many that have not been seen to end, the oldest is forgotten.
const MAX_PREPARED: usize = 64;
/// The agent's times and the server's can differ by this much.
const CLOCK_SLACK_NANOS: u64 = 1_000_000;

pub struct PreparedTrail {
    /// The gid as `PREPARE TRANSACTION` spells it, or `None` if that is masked.
    gid: Option<String>,
    prepared_during: RangeInclusive<Timestamp>,
    pub owner: Arc<Owner>,
    pub began: Timestamp,
    pub statements: TransactionStatements,
}

#[derive(Default)]
pub struct PreparedTrails(VecDeque<PreparedTrail>);

/// The last string in a statement.
fn gid_in(statement: &LoggedStatement) -> Option<&str> {
    statement.sql.text.rsplit('\'').nth(1).filter(|gid| !gid.contains(STARS))
}

impl PreparedTrails {
    pub fn add(
        &mut self,
        prepare: &LoggedStatement,
        owner: Arc<Owner>,
        began: Timestamp,
        statements: TransactionStatements,
    ) {
        self.0.truncate(MAX_PREPARED - 1);
        let gid = gid_in(prepare).map(Into::into);
        let prepared_during = prepare.started..=prepare.ended.plus_nanos(CLOCK_SLACK_NANOS);
        self.0.push_front(PreparedTrail { gid, prepared_during, owner, began, statements });
    }

    /// Forgets the transaction that a `COMMIT PREPARED` or a `ROLLBACK PREPARED` has ended.
    pub fn on_end(&mut self, statement: &LoggedStatement) {
        if let Some(gid) = gid_in(statement) {
            self.0.retain(|trail| trail.gid.as_deref() != Some(gid));
        }
    }

    /// Finds a transaction by the time at which it was prepared, and among several by its gid.
    pub fn find(&self, prepared: &PreparedTransaction) -> Option<&PreparedTrail> {
        let time = prepared.prepared_at?;
        let matches: Vec<_> = self.0.iter().filter(|trail| trail.prepared_during.contains(&time)).collect();
        match matches[..] {
            [only] if only.gid.is_none() || prepared.gid.is_empty() => Some(only),
            _ => matches.into_iter().find(|trail| trail.gid.as_ref() == Some(&prepared.gid)),
        }
    }
}
