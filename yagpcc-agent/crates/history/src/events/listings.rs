//! Takes the waits, transactions, logged statements and totals that the store publishes, and makes rows of them.
//!
//! The rows are made on the writer's thread, which knows what an earlier agent has left unfinished.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use yagpcc_model::{
    FinishedQuery, Importance, LoggedStatement, QueryKey, QuerySerial, RecordedWait, SessionKey,
    SessionTotals, StoreSubscriber, Timestamp, Transaction,
};

use super::{
    Event, PendingEvents,
    sessions::{LogRow, SESSION_LOG, SESSION_TOTALS, TRANSACTIONS, TotalsRow, TransactionRow},
    waits::wait_events,
};
use crate::{
    backend::Backend,
    error::Result,
    reader::{read_transactions, read_waits},
    sql::Sql,
};

/// While history is stuck, each kind of record is dropped past this many.
const MAX_WAITING: usize = 5000;
/// What an earlier agent last saw longer ago than this is not taken up again.
const RESUMED_WITHIN_NANOS: i64 = 24 * 3_600_000_000_000;

/// The records that the store has published, each in its latest version.
#[derive(Default)]
pub struct Listings {
    waits: HashMap<(SessionKey, Timestamp), RecordedWait>,
    transactions: HashMap<(SessionKey, Timestamp), Transaction>,
    statements: HashMap<QueryKey, (LoggedStatement, Importance)>,
    totals: HashMap<(SessionKey, Timestamp), SessionTotals>,
}

impl Listings {
    pub(super) fn len(&self) -> usize {
        self.waits.len() + self.transactions.len() + self.statements.len() + self.totals.len()
    }
}

/// The waits and the transactions that were stored without their ends when the agent started.
pub struct Unfinished {
    waits: Vec<RecordedWait>,
    transactions: Vec<Transaction>,
}

impl Unfinished {
    fn read(backend: &mut dyn Backend) -> Result<Self> {
        let since = Timestamp(Timestamp::now().0 - RESUMED_WITHIN_NANOS);
        let clauses = |condition: &str| {
            Sql::build(|sql| {
                format!("where ended >= {} and {condition} order by ended desc limit 2000", sql.bind(since))
            })
        };
        Ok(Self {
            waits: read_waits(backend, clauses("is_over = 0"))?,
            transactions: read_transactions(backend, clauses("outcome = 'open'"))?,
        })
    }
}

/// Turns the records that wait into events. One that goes on from an earlier agent's replaces that one's row.
pub fn make_events(pending: &Mutex<PendingEvents>, backend: &mut dyn Backend) -> Result<()> {
    if pending.lock().listings.len() == 0 {
        return Ok(());
    }
    let known = pending.lock().unfinished.clone();
    let unfinished = match known {
        Some(unfinished) => unfinished,
        None => Arc::new(Unfinished::read(backend)?),
    };
    let listings = {
        let mut pending = pending.lock();
        pending.unfinished = Some(Arc::clone(&unfinished));
        std::mem::take(&mut pending.listings)
    };
    // The most valuable go first, since there may not be room for all.
    let push = |event| pending.lock().push(event);
    for mut wait in listings.waits.into_values() {
        if let Some(earlier) = unfinished.waits.iter().find(|earlier| wait.continues(earlier)) {
            wait.prepend(earlier);
        }
        wait_events(&wait).for_each(push);
    }
    for mut transaction in listings.transactions.into_values() {
        if let Some(earlier) = unfinished.transactions.iter().find(|earlier| transaction.continues(earlier)) {
            transaction.prepend(earlier);
        }
        push(Event::new(&TRANSACTIONS, TransactionRow::of(&transaction)));
    }
    for totals in listings.totals.values() {
        push(Event::new(&SESSION_TOTALS, TotalsRow::of(totals)));
    }
    for (statement, importance) in listings.statements.values() {
        push(Event::new(&SESSION_LOG, LogRow::of(statement, *importance)));
    }
    Ok(())
}

/// Puts what the store publishes for the listings among the pending events.
pub struct ListingSubscriber(pub Arc<Mutex<PendingEvents>>);

impl ListingSubscriber {
    fn add<K: Eq + std::hash::Hash, V>(
        &self,
        map: impl FnOnce(&mut Listings) -> &mut HashMap<K, V>,
        key: K,
        record: V,
    ) {
        let mut pending = self.0.lock();
        let map = map(&mut pending.listings);
        if map.len() < MAX_WAITING || map.contains_key(&key) {
            map.insert(key, record);
        } else {
            pending.count_dropped();
        }
    }
}

impl StoreSubscriber for ListingSubscriber {
    fn on_finished(&mut self, _: FinishedQuery, _: QuerySerial) {}

    fn on_wait(&mut self, wait: &RecordedWait) {
        self.add(|all| &mut all.waits, (wait.key.session, wait.began), wait.clone());
    }

    fn on_logged(&mut self, statement: &LoggedStatement, importance: Importance) {
        self.add(|all| &mut all.statements, statement.key, (statement.clone(), importance));
    }

    fn on_transaction(&mut self, transaction: &Transaction) {
        self.add(|all| &mut all.transactions, (transaction.session, transaction.began), transaction.clone());
    }

    fn on_session_totals(&mut self, totals: &SessionTotals) {
        self.add(|all| &mut all.totals, (totals.key, totals.started), totals.clone());
    }
}
