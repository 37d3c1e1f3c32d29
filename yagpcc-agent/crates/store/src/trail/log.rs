//! The statements and transactions that are worth listing, from when they are chosen until well after they are published.

use std::collections::{VecDeque, hash_map::Entry};

use foldhash::{HashMap, HashSet};
use yagpcc_model::{
    Cost, HostProgress, Importance, LoggedStatement, MetricSet, QueryKey, SessionKey, SessionTotals,
    Timestamp, Transaction, WorkSpan,
};

use super::{
    allowance::{Allowance, Rate},
    prepared::PreparedTrails,
    session::LateWork,
};
use crate::{coverage::ClusterCoverage, subscribers::Subscribers};

const MAX_STATEMENTS: usize = 4096;
const MAX_TRANSACTIONS: usize = 1024;

/// How many records of each importance all sessions together may log. A flood of one takes no room from another.
const fn rate_of(importance: Importance) -> Rate {
    let every_millis = if importance.0 < Importance::A_SECOND.0 { 200 } else { 50 };
    Rate { every_millis, burst: 1500, penalty: 0 }
}

struct RecentStatement {
    statement: LoggedStatement,
    importance: Importance,
}

struct RecentTransaction {
    transaction: Transaction,
    is_published: bool,
}

/// A session whose totals are to be published, since something of it has been logged.
pub struct ChangedSession {
    pub importance: Importance,
    /// When that was. The session's totals are reported a moment after its statements.
    pub changed_at: Timestamp,
    /// Its totals, if it has ended.
    pub closed: Option<SessionTotals>,
}

#[derive(Default)]
pub struct RecentLog {
    statements: HashMap<QueryKey, RecentStatement>,
    oldest_first: VecDeque<QueryKey>,
    unpublished: HashSet<QueryKey>,
    /// In the order in which they last changed.
    transactions: VecDeque<RecentTransaction>,
    allowances: [Allowance; Importance::HIGHEST.0 as usize + 1],
    /// The time of the latest record, which is the clock of the allowances.
    latest: Timestamp,
    pub(crate) changed_sessions: HashMap<SessionKey, ChangedSession>,
    pub(crate) prepared: PreparedTrails,
}

/// Marks a cost that lacks some host's part. Returns whether that may yet come.
pub fn mark_missing_hosts(
    cost: &mut Cost,
    began: Timestamp,
    ended: Timestamp,
    coverage: &ClusterCoverage,
) -> bool {
    let span = WorkSpan { began, first_end: ended, last_end: Some(ended) };
    let hosts = coverage.coverage_of(span, "", Timestamp::now());
    if !hosts.missing.is_empty() {
        cost.mark_partial(MetricSet::PER_PROCESS);
    }
    hosts.reported_through.is_some() && WorkSpan::last_work(ended) > coverage.last_settled()
}

impl RecentLog {
    fn admits(&mut self, importance: Importance, time: Timestamp) -> bool {
        self.latest = self.latest.max(time).min(Timestamp::now().max(time));
        self.allowances[usize::from(importance.0)].take(rate_of(importance), self.latest)
    }

    /// Notes that a session's totals are worth publishing.
    pub fn note_session(&mut self, key: SessionKey, importance: Importance) -> &mut ChangedSession {
        let changed_at = Timestamp::now();
        let fresh = ChangedSession { importance, changed_at, closed: None };
        let changed = self.changed_sessions.entry(key).or_insert(fresh);
        changed.importance = changed.importance.max(importance);
        changed.changed_at = changed_at;
        changed
    }

    /// Logs a statement, or raises the importance of one that is logged, unless too many have been.
    pub fn add(&mut self, statement: &LoggedStatement, importance: Importance) {
        let key = statement.key;
        let is_logged = self.statements.get(&key).is_some_and(|recent| recent.importance >= importance);
        if is_logged || !self.admits(importance, statement.ended) {
            return;
        }
        match self.statements.entry(key) {
            Entry::Occupied(mut entry) => entry.get_mut().importance = importance,
            Entry::Vacant(entry) => {
                entry.insert(RecentStatement { statement: statement.clone(), importance });
                self.oldest_first.push_back(key);
            }
        }
        self.unpublished.insert(key);
        self.note_session(key.session, importance);
        if self.oldest_first.len() > MAX_STATEMENTS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.statements.remove(&oldest);
            self.unpublished.remove(&oldest);
        }
    }

    /// Logs a transaction, in place of an earlier record of it. Returns false if too many new ones have been.
    pub fn add_transaction(&mut self, transaction: Transaction, is_new: bool) -> bool {
        if is_new && !self.admits(transaction.importance(), transaction.ended) {
            return false;
        }
        if !is_new {
            let identity = (transaction.session, transaction.began);
            self.transactions
                .retain(|recent| (recent.transaction.session, recent.transaction.began) != identity);
        }
        if self.transactions.len() == MAX_TRANSACTIONS {
            self.transactions.pop_front();
        }
        self.note_session(transaction.session, transaction.importance());
        self.transactions.push_back(RecentTransaction { transaction, is_published: false });
        true
    }

    pub fn add_late_work(&mut self, late: &LateWork) {
        if let Some(recent) = self.statements.get_mut(&late.key) {
            late.add_to(&mut recent.statement.cost);
            self.unpublished.insert(late.key);
        }
        let later =
            self.transactions.iter_mut().rev().take_while(|recent| recent.transaction.ended >= late.began);
        for recent in later.filter(|recent| late.is_part_of(&recent.transaction)) {
            late.add_to(&mut recent.transaction.cost);
            recent.is_published = false;
        }
    }

    /// Publishes the statements and transactions that have changed. One that awaits a host is published again.
    pub fn publish(&mut self, subscribers: &mut Subscribers, coverage: &ClusterCoverage) {
        self.unpublished.retain(|key| {
            let Some(RecentStatement { statement, importance }) = self.statements.get(key) else {
                return false;
            };
            let mut marked = statement.clone();
            let awaits_host = mark_missing_hosts(&mut marked.cost, marked.started, marked.ended, coverage);
            subscribers.notify(|subscriber| subscriber.on_logged(&marked, *importance));
            awaits_host
        });
        for recent in self.transactions.iter_mut().filter(|recent| !recent.is_published) {
            let mut marked = recent.transaction.clone();
            recent.is_published = !mark_missing_hosts(&mut marked.cost, marked.began, marked.ended, coverage);
            subscribers.notify(|subscriber| subscriber.on_transaction(&marked));
        }
    }

    pub fn statements_of(&self, session: SessionKey) -> impl Iterator<Item = &LoggedStatement> {
        let all = self.statements.values().map(|recent| &recent.statement);
        all.filter(move |statement| statement.key.session == session)
    }

    pub fn transactions_of(&self, session: SessionKey) -> impl Iterator<Item = &Transaction> {
        let all = self.transactions.iter().map(|recent| &recent.transaction);
        all.filter(move |transaction| transaction.session == session)
    }
}
