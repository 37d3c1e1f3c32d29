//! Finds the statements, waits, transactions and blockers in history that may have met a rule.

use std::{ops::Range, sync::Arc};

use foldhash::HashSet;
use yagpcc_history::{
    Filter, HistoryError, Label, Position, Reader, RootBlocker, TransactionOrder, WaitSessions,
};
use yagpcc_model::{Bound, LoggedStatement, Metric, Precision, Timestamp, Transaction};

use super::{
    blocker::case_of_blocker,
    case::{Case, Figure, MIN_SEEN_NANOS, is_one_of},
};
use crate::definition::{Measure, Rule};

type Result<T> = std::result::Result<T, HistoryError>;

/// One test looks at this many cases at most, which its rules share.
pub const MAX_CASES: usize = 50_000;
/// Each wait, transaction or blocker takes further look-ups, so a rule gets no more of those than this.
const MAX_EVENTS: usize = 2000;
const PAGE_ROWS: usize = 500;
const MAX_LOGGED_STATEMENTS: usize = 1000;

/// One rule's search.
struct Search<'a> {
    reader: &'a mut Reader,
    rule: &'a Rule,
    filter: Filter,
    max_cases: usize,
    on_case: &'a mut dyn FnMut(Case),
    is_cut: bool,
}

/// Calls `on_case` for each case of a period that may have met a rule. Returns whether there were more than `max_cases`.
pub fn find(
    reader: &mut Reader,
    rule: &Rule,
    period: &Range<Timestamp>,
    max_cases: usize,
    on_case: &mut dyn FnMut(Case),
) -> Result<bool> {
    let mut filter = Filter { period: period.clone(), without_buckets: true, ..Filter::default() };
    // The filter of blockers chooses those who waited, of whom a rule says nothing.
    if !rule.is_about_blockers() {
        for (label, key) in
            [(Label::User, "user"), (Label::Database, "database"), (Label::Application, "application")]
        {
            filter.labels[label as usize] = rule.matching.exact_values(key);
        }
    }
    let mut search = Search { reader, rule, filter, max_cases, on_case, is_cut: false };
    if rule.is_about_blockers() {
        search.blockers()?;
    } else if let Some(threshold) = rule.threshold(Measure::IdleInTransaction) {
        search.idle_transactions(threshold)?;
    } else if let Some(threshold) = rule.threshold(Measure::Waiting) {
        search.waits(threshold)?;
    } else if let Some(threshold) = rule.threshold(Measure::TransactionAge) {
        search.old_transactions(threshold)?;
    } else {
        search.statements(|_, _| Ok(true))?;
    }
    Ok(search.is_cut)
}

impl Search<'_> {
    fn max_events(&self) -> usize {
        self.max_cases.min(MAX_EVENTS)
    }

    /// Goes through the stored statements from the highest figure down, for as long as that meets the rule. `complete` may
    /// add to a case, and says whether it is wanted.
    fn statements(&mut self, mut complete: impl FnMut(&mut Reader, &mut Case) -> Result<bool>) -> Result<()> {
        let metrics = self.rule.conditions.iter().filter_map(|condition| match condition.measure {
            Measure::Metric(metric) => Some((metric, condition.threshold)),
            Measure::TransactionAge if !self.rule.is_about_statements() => {
                Some((Metric::Elapsed, condition.threshold))
            }
            _ => None,
        });
        // Another metric usually leaves fewer rows than the time does.
        let chosen = metrics.min_by_key(|(metric, _)| *metric == Metric::Elapsed);
        let (order, least) = chosen.unwrap_or((Metric::Elapsed, MIN_SEEN_NANOS));
        let mut after = None;
        let mut looked_at = 0;
        let mut page_rows = PAGE_ROWS / 10;
        loop {
            let page = self.reader.list(&self.filter, Some(order), after, page_rows)?;
            let is_last_page = page.len() < page_rows;
            after = page.last().map(|last| Position::of(last, Some(order)));
            for query in page {
                if Measure::scale(order, query.total[order]) < least {
                    return Ok(());
                }
                if looked_at == self.max_cases {
                    self.is_cut = true;
                    return Ok(());
                }
                looked_at += 1;
                let mut case = Case::of_query(query);
                if complete(self.reader, &mut case)? {
                    (self.on_case)(case);
                }
            }
            if is_last_page {
                return Ok(());
            }
            page_rows = PAGE_ROWS;
        }
    }

    fn waits(&mut self, threshold: u64) -> Result<()> {
        let waits = self.reader.waits(&self.filter, WaitSessions::default(), true, self.max_events())?;
        let long: Vec<_> =
            waits.into_iter().filter(|wait| wait.ended.nanos_since(wait.began) >= threshold).collect();
        self.is_cut = long.len() == self.max_events();
        let mut seen = HashSet::default();
        for wait in long.into_iter().filter(|wait| wait.key.ccnt == 0 || seen.insert(wait.key)) {
            let bound = match wait.precision {
                Precision::Exact => Bound::Exact,
                Precision::Estimated => Bound::Sampled,
                Precision::AtLeast => Bound::AtLeast,
            };
            let figures = vec![(
                Measure::Waiting,
                Figure::known(wait.ended.nanos_since(wait.began), bound),
                Some(wait.began),
            )];
            let case = Case {
                key: wait.key,
                owner: wait.owner,
                sql: wait.sql,
                query: None,
                ended: wait.ended,
                figures,
            };
            let mut case = case.look_up(self.reader)?;
            if self.rule.has(Measure::TransactionAge) {
                add_transaction_age(self.reader, &mut case)?;
            }
            (self.on_case)(case);
        }
        Ok(())
    }

    /// The stored transactions whose figure is at least `least`.
    fn transactions(
        &mut self,
        order: TransactionOrder,
        least: u64,
        figure: fn(&Transaction) -> u64,
    ) -> Result<Vec<Transaction>> {
        let mut found = self.reader.transactions(&self.filter, None, order, self.max_events())?;
        found.retain(|transaction| figure(transaction) >= least);
        self.is_cut |= found.len() == self.max_events();
        Ok(found)
    }

    fn idle_transactions(&mut self, threshold: u64) -> Result<()> {
        for transaction in self.transactions(TransactionOrder::Idle, threshold, |it| it.idle_nanos)? {
            let during = transaction.began..transaction.ended.plus_nanos(1000);
            let mut statements =
                self.reader.session_log(transaction.session, &during, MAX_LOGGED_STATEMENTS)?.statements;
            statements.retain(|it| it.ended > transaction.began && it.started <= transaction.ended);
            let mut case = case_of_transaction(&transaction);
            let is_whole = transaction.is_complete && statements.len() as u64 >= transaction.statements;
            match longest_pause(&statements, transaction.ended).filter(|_| is_whole) {
                Some((last, length)) => {
                    case.key = last.key;
                    case.sql = last.sql.clone();
                    case.figures.push((
                        Measure::IdleInTransaction,
                        Figure::known(length, Bound::Exact),
                        Some(last.ended),
                    ));
                }
                // All its pauses together are known, and no single one.
                None => case.figures.push((
                    Measure::IdleInTransaction,
                    Figure::at_most(transaction.idle_nanos),
                    None,
                )),
            }
            (self.on_case)(case.look_up(self.reader)?);
        }
        Ok(())
    }

    fn old_transactions(&mut self, threshold: u64) -> Result<()> {
        if self.rule.is_about_statements() {
            return self.statements(|reader, case| add_transaction_age(reader, case).map(|_| true));
        }
        for transaction in
            self.transactions(TransactionOrder::Length, threshold, |it| it.ended.nanos_since(it.began))?
        {
            (self.on_case)(case_of_transaction(&transaction).look_up(self.reader)?);
        }
        // A statement outside a block is a transaction too.
        self.statements(|reader, case| Ok(!add_transaction_age(reader, case)?))
    }

    fn blockers(&mut self) -> Result<()> {
        let roots = self.reader.root_blockers(&self.filter, WaitSessions::default(), self.max_events())?;
        self.is_cut = roots.len() == self.max_events();
        let least_sessions = self.rule.threshold(Measure::Blocks).unwrap_or(0);
        let least_nanos = self.rule.threshold(Measure::BlockingTime).unwrap_or(0);
        let may_meet = |root: &RootBlocker| {
            root.blocker.prepared.is_none()
                && root.sessions >= least_sessions
                && root.during.end.nanos_since(root.during.start) >= least_nanos
        };
        for root in roots.into_iter().filter(may_meet) {
            (self.on_case)(case_of_blocker(self.reader, self.rule, &root)?);
        }
        Ok(())
    }
}

fn case_of_transaction(transaction: &Transaction) -> Case {
    let age = Figure::known(transaction.ended.nanos_since(transaction.began), Bound::Exact);
    Case {
        key: transaction.session.query(transaction.first_ccnt),
        owner: Arc::clone(&transaction.owner),
        sql: transaction.sql.clone(),
        query: None,
        ended: transaction.ended,
        figures: vec![(Measure::TransactionAge, age, Some(transaction.began))],
    }
}

/// Adds the age that its transaction had reached when a case ended. Returns whether that was a stored block.
fn add_transaction_age(reader: &mut Reader, case: &mut Case) -> Result<bool> {
    const PLAIN_VERBS: [&str; 7] = ["select", "with", "insert", "update", "delete", "merge", "copy"];
    let Some(query) = &case.query else { return Ok(false) };
    let submitted = query.submitted;
    // A procedure, a `DO` block and some utility commands commit as they go.
    let is_one_transaction = is_one_of(query, &PLAIN_VERBS) && !query.quality.batch;
    let middle = Timestamp(submitted.0.midpoint(case.ended.0));
    let filter = Filter { period: middle..middle.plus_nanos(1000), ..Filter::default() };
    let block = reader.transactions(&filter, Some(case.key.session), TransactionOrder::Start, 1)?.pop();
    let began = block.as_ref().map_or(submitted, |block| block.began);
    let age = case.ended.nanos_since(began);
    let figure = if block.is_some() || is_one_transaction {
        Figure::known(age, Bound::Exact)
    } else {
        Figure::at_most(age)
    };
    case.figures.push((Measure::TransactionAge, figure, Some(began)));
    Ok(block.is_some())
}

/// The longest time between a transaction's statements, or after the last, with the statement before it.
fn longest_pause(statements: &[LoggedStatement], ended: Timestamp) -> Option<(&LoggedStatement, u64)> {
    let next_starts = statements.iter().skip(1).map(|next| next.started).chain([ended]);
    let pauses = statements.iter().zip(next_starts).map(|(last, next)| (last, next.nanos_since(last.ended)));
    pauses.max_by_key(|(_, length)| *length)
}
