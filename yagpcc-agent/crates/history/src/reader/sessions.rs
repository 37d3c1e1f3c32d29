//! Lists what one session has done, and the stored transactions.

use std::ops::Range;

use yagpcc_model::{
    Cost, LoggedStatement, Metric, MetricSet, QueryDetails, QueryKey, SessionKey, SessionRecords,
    SessionTotals, Timestamp, Transaction, TransactionOutcome,
};

use super::{
    connection::Reader,
    event_filter::{and_session, overlapping},
    filter::Filter,
    waits::read_waits,
};
use crate::{
    backend::{Backend, collect},
    error::Result,
    events::sessions::{LogRow, SESSION_LOG, SESSION_TOTALS, TRANSACTIONS, TotalsRow, TransactionRow},
    sql::Sql,
};

/// The most rows of each kind that are read for one statement's page.
const MAX_RELATED: usize = 1000;

/// What transactions are listed by, the highest first.
#[derive(Clone, Copy, Debug)]
pub enum TransactionOrder {
    Start,
    Length,
    Idle,
    /// One of [`Cost::METRICS`].
    Cost(Metric),
}

/// Reads the transactions that some clauses choose.
pub fn read_transactions(backend: &mut dyn Backend, clauses: Sql) -> Result<Vec<Transaction>> {
    let select = format!("select {} from transactions {}", TRANSACTIONS.table.column_list(), clauses.text);
    let mut transactions = collect(backend, &clauses.with_text(select), |mut row| {
        row.read::<TransactionRow>().into_transaction()
    })?;
    mark_blockers(backend, &mut transactions)?;
    Ok(transactions)
}

/// Marks those that a stored wait names. A row lacks the mark if its transaction ended, or was prepared, before a poll
/// found the wait to be long enough.
fn mark_blockers(backend: &mut dyn Backend, transactions: &mut [Transaction]) -> Result<()> {
    /// A wait for a prepared transaction is looked for up to this long after that.
    const MAX_PREPARED_NANOS: u64 = 24 * 3600 * 1_000_000_000;
    /// The server's time for a transaction's start and the agent's differ by less.
    const SLACK_NANOS: u64 = 1_000_000;
    let unmarked = || transactions.iter().filter(|it| !it.has_blocked);
    let Some((first, last)) = unmarked().map(|it| it.began).min().zip(unmarked().map(|it| it.ended).max())
    else {
        return Ok(());
    };
    let select = Sql::build(|sql| {
        let session = "coalesce(statement_ssid, blocker_ssid)";
        format!(
            "select distinct tmid, {session}, xact_start from blockers \
             where ended >= {} and ended < {} and xact_start <= {} and {session} in ({})",
            sql.bind(first),
            sql.bind(last.plus_nanos(MAX_PREPARED_NANOS)),
            sql.bind(last),
            sql.bind_all(unmarked().map(|it| it.session.id)),
        )
    });
    backend.query(&select, &mut |mut row| {
        let (session, start) = (SessionKey { epoch: row.read(), id: row.read() }, row.read::<Timestamp>());
        for it in transactions.iter_mut().filter(|it| it.session == session) {
            it.has_blocked |= it.began <= start.plus_nanos(SLACK_NANOS) && start < it.ended;
        }
    })
}

/// The clauses that choose a session's first rows of a period.
fn first_of(session: SessionKey, period: &Range<Timestamp>, condition: &str, limit: usize) -> Sql {
    Sql::build(|sql| {
        let chosen = overlapping(sql, period) + &and_session(sql, "ssid", Some(session));
        format!("where {chosen} and {condition} order by began limit {limit}")
    })
}

impl Reader {
    /// Lists the transactions that overlap the period.
    pub fn transactions(
        &mut self,
        filter: &Filter,
        session: Option<SessionKey>,
        order: TransactionOrder,
        limit: usize,
    ) -> Result<Vec<Transaction>> {
        self.cover_events(&filter.period, &[&TRANSACTIONS])?;
        let filter = self.resolve(filter)?;
        let column = match order {
            TransactionOrder::Start => "began",
            TransactionOrder::Length => "length_ns",
            TransactionOrder::Idle => "idle_ns",
            TransactionOrder::Cost(metric) => metric.column(),
        };
        let clauses = Sql::build(|sql| {
            let chosen = overlapping(sql, &filter.period)
                + &filter.and_listed(sql)
                + &and_session(sql, "ssid", session);
            format!("where {chosen} order by {column} desc, ssid limit {limit}")
        });
        read_transactions(&mut *self.backend, clauses)
    }

    /// The totals of the last session with this key that began before the period's end. Epoch 0 stands for any.
    pub fn session_totals(&mut self, session: SessionKey, until: Timestamp) -> Result<Option<SessionTotals>> {
        let select = Sql::build(|sql| {
            let chosen = format!("began < {}{}", sql.bind(until), and_session(sql, "ssid", Some(session)));
            let columns = SESSION_TOTALS.table.column_list();
            format!("select {columns} from session_totals where {chosen} order by began desc limit 1")
        });
        Ok(self.collect(&select, |mut row| row.read::<TotalsRow>().into_totals())?.pop())
    }

    /// A session's first top-level statements and transactions of a period, up to `limit` of each kind.
    pub fn session_log(
        &mut self,
        session: SessionKey,
        period: &Range<Timestamp>,
        limit: usize,
    ) -> Result<SessionRecords> {
        self.cover_events(period, &[&SESSION_LOG])?;
        let mut records = SessionRecords {
            statements: self.read_log(first_of(session, period, "depth = 0", limit))?,
            transactions: read_transactions(&mut *self.backend, first_of(session, period, "true", limit))?,
            ..SessionRecords::default()
        };
        records.add_unlogged(self.stored_by_themselves(session, period, "depth = 0", limit)?);
        Ok(records)
    }

    fn read_log(&mut self, clauses: Sql) -> Result<Vec<LoggedStatement>> {
        let select = format!("select {} from session_log {}", SESSION_LOG.table.column_list(), clauses.text);
        self.collect(&clauses.with_text(select), |mut row| row.read::<LogRow>().into_statement())
    }

    /// Reads a session's rows of `statements` as if they were from the log.
    fn stored_by_themselves(
        &mut self,
        session: SessionKey,
        period: &Range<Timestamp>,
        condition: &str,
        limit: usize,
    ) -> Result<Vec<LoggedStatement>> {
        let ended = self.backend.unindexed("ended");
        let select = Sql::build(|sql| {
            let (start, end) = (sql.bind(period.start), sql.bind(period.end));
            let of_session = and_session(sql, "ssid", Some(session));
            format!(
                "select submitted, ended, tmid, ssid, ccnt, cast(null as bigint), depth, parent_ccnt, cast(null as bigint), \
                 calls, status, is_outcome_missing, collector_level, \
                 elapsed_ns, cpu_ns, rchar_bytes, wchar_bytes, spill_bytes, rows_count, missing, sampled, partial, \
                 query_id, substr(texts.text, 1, 1000), cast(case when length(texts.text) > 1000 then 1 else is_text_cut end as bigint), \
                 cast(0 as bigint), missing_hosts \
                 from (select * from statements where {ended} >= {start} and submitted < {end}{of_session} \
                     and histogram is null and {condition} order by submitted limit {limit}) chosen \
                 left join texts on texts.id = chosen.text_id"
            )
        });
        self.collect(&select, |mut row| {
            let mut statement = row.read::<LogRow>().into_statement();
            if !row.read::<String>().is_empty() {
                statement.cost.mark_partial(MetricSet::PER_PROCESS.within(Cost::ALL));
            }
            statement
        })
    }

    fn logged(&mut self, key: QueryKey) -> Result<Option<LoggedStatement>> {
        let clauses = Sql::build(|sql| {
            format!("where ccnt = {}{}", sql.bind(key.ccnt), and_session(sql, "ssid", Some(key.session)))
        });
        Ok(self.read_log(clauses)?.pop())
    }

    /// Looks up a statement in the log, which has some that are not stored by themselves.
    pub fn find_logged(&mut self, key: QueryKey) -> Result<Option<QueryDetails>> {
        let Some(statement) = self.logged(key)? else { return Ok(None) };
        let totals = self.session_totals(key.session, statement.ended.plus_nanos(1000))?;
        Ok(Some(statement.details(totals.map(|totals| totals.owner).unwrap_or_default())))
    }

    /// What belongs with one statement: its waits, its steps, its cursor or fetches, and its transaction with that one's
    /// statements. `known` is the statement, if the caller has it.
    pub fn related(&mut self, key: QueryKey, known: Option<LoggedStatement>) -> Result<SessionRecords> {
        let session = key.session;
        let logged = self.logged(key)?;
        let mut records =
            SessionRecords { statements: logged.iter().cloned().collect(), ..SessionRecords::default() };
        let Some(own) = logged.or(known) else { return Ok(records) };
        let end = if own.status.is_final() { own.ended.plus_nanos(1000) } else { Timestamp(i64::MAX) };
        let span = own.started..end;

        records.waits = read_waits(&mut *self.backend, first_of(session, &span, "true", MAX_RELATED))?;
        let mut steps = self.read_log(first_of(session, &span, "depth > 0", MAX_RELATED))?;
        if steps.is_empty() && own.cost.elapsed_nanos() >= yagpcc_model::SLOW_NANOS {
            steps = self.stored_by_themselves(session, &span, "depth > 0", MAX_RELATED)?;
        }
        records.statements.extend(steps);

        let always = Timestamp(0)..Timestamp(i64::MAX);
        let uses_cursor =
            format!("(cursor_ccnt = {} or ccnt = {})", key.ccnt, own.cursor.unwrap_or(key.ccnt));
        records.statements.extend(self.read_log(first_of(session, &always, &uses_cursor, MAX_RELATED))?);

        records.transactions = read_transactions(&mut *self.backend, first_of(session, &span, "true", 2))?;
        for transaction in records.transactions.clone() {
            let is_open = transaction.outcome == TransactionOutcome::Open;
            let during = transaction.began..if is_open {
                end.max(transaction.ended)
            } else {
                transaction.ended.plus_nanos(1000)
            };
            records.statements.extend(self.read_log(first_of(session, &during, "depth = 0", MAX_RELATED))?);
        }
        Ok(records)
    }
}
