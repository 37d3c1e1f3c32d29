//! One session's trail: follows its transactions, and chooses which of its statements are logged.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use yagpcc_model::{
    Activity, Cost, Importance, Level, LoggedStatement, PackedSlices, Place, QueryKey, SessionCommand,
    SessionKey, Statement, StatementStatus, Timestamp, Transaction, TransactionOutcome,
};

use super::{
    allowance::{Allowance, Rate},
    cursors::Cursors,
    log::RecentLog,
    steps::StepList,
    transaction::{OpenTransaction, Tracking, TransactionStatements},
};

/// A session whose statements come faster than this is a flood, and they are not logged.
const CALM_RATE: Rate = Rate { every_millis: 2000, burst: 300, penalty: 10 };
/// How often a statement of under a second is logged in a flood, if it is slow.
const SLOW_RATE: Rate = Rate { every_millis: 30_000, burst: 30, penalty: 2 };

/// This many statements on each side of a slow one are kept for as long as it is.
const NEIGHBOURS: usize = 16;
const NEIGHBOURS_IN_FLOOD: usize = 4;

/// Where probes see every statement, a poll tells of a transaction only if that is older than their reports can be late.
const MAX_REPORT_DELAY: Duration = Duration::from_millis(500);
/// A running statement is in a block if its transaction began this long before it.
const MIN_BLOCK_LEAD: Duration = Duration::from_millis(100);
/// A statement that starts within this time of its transaction is the one that began it.
const SAME_MESSAGE: Duration = Duration::from_micros(20);

/// What the store knows of a finished statement, and the statement itself does not say.
#[derive(Clone, Copy)]
pub struct FinishedContext {
    /// Whether it is kept by itself, and so has a page that lists its steps.
    pub is_precise: bool,
    /// Whether other hosts may yet report work for it.
    pub awaits_hosts: bool,
}

/// Slices that have ended, and have been reported after their statement.
pub struct LateWork<'a> {
    pub key: QueryKey,
    /// When the statement began.
    pub began: Timestamp,
    pub is_top_level: bool,
    pub slices: &'a PackedSlices,
}

impl LateWork<'_> {
    pub(super) fn add_to(&self, cost: &mut Cost) {
        cost.add_segments(&self.slices.total, self.slices.quality.as_ref());
    }

    pub(super) fn is_part_of(&self, transaction: &Transaction) -> bool {
        self.is_top_level
            && transaction.session == self.key.session
            && (transaction.began..=transaction.ended).contains(&self.began)
    }
}

/// What the commands in one statement's text do to its session's transaction.
#[derive(Default)]
struct TransactionEffect {
    /// How the first of them to end a transaction does.
    end: Option<TransactionOutcome>,
    /// Whether the last of them leaves a new transaction open.
    opens: bool,
    undoes_part: bool,
    /// Whether the statement is one such command and nothing else.
    is_control: bool,
}

#[derive(Debug, Default)]
pub struct SessionTrail {
    /// The last top-level statements, the oldest first.
    latest: VecDeque<LoggedStatement>,
    place: Place,
    /// Whether statements may have gone unseen since the last one.
    has_gap: bool,
    /// Whether the session's level sees every statement.
    sees_all: bool,
    calm: Allowance,
    slow: Allowance,
    /// How many more statements get the importance of the last slow one.
    followers: usize,
    follower_importance: Importance,
    transaction: Option<OpenTransaction>,
    /// An empty list for the next transaction, which so allocates nothing.
    spare: Vec<LoggedStatement>,
    last_transaction_end: Timestamp,
    steps: StepList,
    cursors: Cursors,
    /// The highest importance of what has been logged of the session.
    pub importance: Option<Importance>,
}

impl SessionTrail {
    /// Notes that the session may have run statements before it was watched.
    pub const fn begin_unseen(&mut self, now: Timestamp) {
        self.place = Place::found_at(now);
    }

    /// Notes that some statements may have gone unseen.
    pub const fn mark_gap(&mut self) {
        self.has_gap = true;
        if let Some(open) = &mut self.transaction {
            open.lose_track();
        }
    }

    /// Notes the level at which the session has just been measured.
    #[inline]
    pub fn set_level(&mut self, level: Level) {
        self.sees_all = level >= Level::Lean;
        if !self.sees_all {
            self.mark_gap();
        }
    }

    pub const fn last_place(&self) -> Place {
        if self.has_gap { self.place.after_gap() } else { self.place }
    }

    #[inline]
    pub fn on_finished(&mut self, statement: &Statement, context: FinishedContext, log: &mut RecentLog) {
        let mut entry = LoggedStatement::new(statement, Cost::of_finished_work(statement));
        if statement.depth > 0 {
            return self.steps.add(entry, context.awaits_hosts);
        }
        self.set_level(statement.quality.level);
        self.place = self.last_place().next();
        self.has_gap = !self.sees_all;
        entry.place = Some(self.place);

        let effect = self.apply_commands(statement, &mut entry, log);
        self.log_if_worthwhile(&entry, context.is_precise, log);
        if self.transaction.is_some() || effect.opens {
            self.follow_transaction(statement, &entry, &effect, log);
        }
        if !self.steps.as_slice().is_empty() {
            let steps = self.steps.take();
            if let Some(open) = &mut self.transaction {
                open.add_steps(steps);
            }
        }
        if self.latest.len() == NEIGHBOURS {
            self.latest.pop_front();
        }
        self.latest.push_back(entry);
    }

    #[inline]
    fn apply_commands(
        &mut self,
        statement: &Statement,
        entry: &mut LoggedStatement,
        log: &mut RecentLog,
    ) -> TransactionEffect {
        let mut effect = TransactionEffect::default();
        let has_succeeded = entry.status == StatementStatus::Done;
        SessionCommand::find(&statement.sql, |command| {
            self.cursors.apply(&command, &statement.sql, entry);
            effect.is_control = command.controls_transaction() && !statement.sql.several;
            match command {
                SessionCommand::Begin => effect.opens = has_succeeded || statement.sql.several,
                SessionCommand::End { outcome, chains } => {
                    effect.end.get_or_insert(outcome);
                    effect.opens = chains && has_succeeded;
                }
                SessionCommand::RollbackToSavepoint => effect.undoes_part = true,
                SessionCommand::EndPrepared if has_succeeded => log.prepared.on_end(entry),
                _ => {}
            }
        });
        // A string of statements can prepare the very transaction that it has begun.
        if effect.end == Some(TransactionOutcome::Prepared) && has_succeeded {
            self.keep_prepared(statement, entry, log);
        }
        effect
    }

    fn keep_prepared(&self, statement: &Statement, entry: &LoggedStatement, log: &mut RecentLog) {
        let (began, mut statements) = match &self.transaction {
            Some(open) => (open.record.began, open.locking_statements()),
            None => (entry.started, TransactionStatements { is_whole: self.sees_all, ..Default::default() }),
        };
        statements.list.push(entry.clone());
        log.prepared.add(entry, Arc::clone(&statement.owner), began, statements);
    }

    /// Logs a top-level statement, unless it is a short one in a flood. A slow one takes its neighbours with it.
    #[inline]
    fn log_if_worthwhile(&mut self, entry: &LoggedStatement, is_precise: bool, log: &mut RecentLog) {
        let is_calm = self.calm.take(CALM_RATE, entry.ended);
        let own = Importance::of(entry.cost.elapsed_nanos() / entry.calls.max(1));
        let inherited = if self.followers > 0 { self.follower_importance } else { Importance::ORDINARY };
        self.followers = self.followers.saturating_sub(1);
        let is_landmark = own >= Importance::A_SECOND
            || (own == Importance::SLOW && (is_calm || self.slow.take(SLOW_RATE, entry.ended)));
        if is_landmark {
            let neighbours = if is_calm { NEIGHBOURS } else { NEIGHBOURS_IN_FLOOD };
            for earlier in self.latest.iter().rev().take(neighbours) {
                log.add(earlier, own);
            }
            if own >= inherited {
                self.followers = neighbours;
                self.follower_importance = own;
            }
        }
        let has_links = is_precise && (entry.cursor.is_some() || !self.steps.as_slice().is_empty());
        if !(is_calm || is_landmark || has_links || inherited > Importance::ORDINARY) {
            return;
        }
        let least = if has_links { Importance::SLOW } else { Importance::ORDINARY };
        let own = own.max(least);
        log.add(entry, own.max(inherited));
        self.log_steps(own, log);
        if let Some(declaration) = self.cursors.declarations().find(|it| Some(it.key.ccnt) == entry.cursor) {
            log.add(declaration, own.max(inherited));
        }
    }

    /// Logs the steps that have ended inside the session's running statement.
    pub fn log_steps(&self, importance: Importance, log: &mut RecentLog) {
        // The last ones go first, since one that failed is among them.
        for step in self.steps.as_slice().iter().rev() {
            log.add(step, importance);
        }
    }

    #[inline]
    fn follow_transaction(
        &mut self,
        statement: &Statement,
        entry: &LoggedStatement,
        effect: &TransactionEffect,
        log: &mut RecentLog,
    ) {
        // Nothing tells how far a string of statements got before it failed.
        let is_unclear = statement.sql.several && entry.status != StatementStatus::Done;
        let mut is_counted = false;
        if let Some(open) = &mut self.transaction {
            if entry.ended < open.record.began {
                return;
            }
            if open.tracking == Tracking::Followed || entry.started <= open.record.ended {
                is_counted = true;
                open.is_aborted &= !effect.undoes_part;
                open.has_undone_part |= effect.undoes_part;
                open.add(entry, effect.is_control);
                match effect.end {
                    Some(_) if is_unclear => open.lose_track(),
                    Some(outcome) => self.end_transaction(outcome, entry.ended, Some(entry), log),
                    None => {}
                }
            } else if effect.opens && self.sees_all {
                self.end_transaction(TransactionOutcome::Unknown, Timestamp(0), None, log);
            }
        }
        if !effect.opens || !self.sees_all || self.transaction.is_some() {
            return;
        }
        let began = if is_counted { entry.ended } else { entry.started };
        let spare = std::mem::take(&mut self.spare);
        let owner = Arc::clone(&statement.owner);
        let open = self.transaction.insert(OpenTransaction::new(
            entry.key.session,
            owner,
            began,
            entry.ended,
            spare,
        ));
        if !is_counted {
            open.add(entry, effect.is_control);
        } else if !effect.is_control {
            // Its cost is in the transaction that it has ended, and some of its locks are this one's.
            open.list(entry);
            open.record.is_complete = false;
        }
        if is_unclear {
            open.lose_track();
        }
    }

    /// Ends the open transaction at that time, or when it was last seen if that is later.
    fn end_transaction(
        &mut self,
        outcome: TransactionOutcome,
        ended: Timestamp,
        last: Option<&LoggedStatement>,
        log: &mut RecentLog,
    ) {
        let Some(mut open) = self.transaction.take() else { return };
        let ended = ended.max(open.record.ended);
        self.last_transaction_end = ended;
        if open.record.has_blocked
            || Importance::of(ended.nanos_since(open.record.began)) > Importance::ORDINARY
        {
            let outcome = if open.is_aborted { TransactionOutcome::RolledBack } else { outcome };
            let record = Transaction { outcome, ended, ..open.as_of(ended, None) };
            open.publish(record, self.latest.iter().chain(last), log);
        }
        if open.statements.capacity() <= NEIGHBOURS {
            open.statements.clear();
            self.spare = open.statements;
        }
    }

    /// Compares the open transaction with the session's row of `pg_stat_activity`.
    pub fn on_poll(&mut self, key: SessionKey, row: &Activity, taken: Timestamp, log: &mut RecentLog) {
        let is_idle_in_block = row.state.starts_with("idle in transaction");
        if let Some(open) = &mut self.transaction {
            let is_gone = row.transaction_start.map_or(row.state == "idle", |start| open.is_before(start));
            if !is_gone || taken <= open.record.ended {
                // A role that may not see other sessions is told nothing of their transactions.
                if !is_gone && (row.transaction_start.is_some() || is_idle_in_block) {
                    self.confirm_transaction(row, taken);
                }
                return;
            }
            if open.tracking == Tracking::Followed && !std::mem::replace(&mut open.is_found_gone, true) {
                return;
            }
            open.lose_track();
            let ended_by = row.transaction_start.or(row.state_change).unwrap_or_default();
            self.end_transaction(TransactionOutcome::Unknown, ended_by, None, log);
            self.cursors.on_transaction_end();
        }
        let Some(began) = row.transaction_start else { return };
        let is_block =
            is_idle_in_block || row.query_start.is_some_and(|start| start.since(began) >= MIN_BLOCK_LEAD);
        let may_be_unreported = self.sees_all && taken.since(began) < MAX_REPORT_DELAY;
        if is_block && !may_be_unreported && began >= self.last_transaction_end {
            let mut open = OpenTransaction::new(key, Arc::clone(&row.login.owner), began, began, Vec::new());
            open.lose_track();
            self.transaction = Some(open);
            self.confirm_transaction(row, taken);
        }
    }

    /// Notes that the transaction was open at a poll, and so that the statements before then are its own.
    fn confirm_transaction(&mut self, row: &Activity, taken: Timestamp) {
        let Some(open) = &mut self.transaction else { return };
        let mut has_later = false;
        if open.tracking == Tracking::Polled {
            for statement in &self.latest {
                has_later |= statement.started > taken;
                if open.lacks(statement) && statement.started <= taken {
                    let command = SessionCommand::of(&statement.sql.text)
                        .filter(|_| !statement.sql.text.contains("; "));
                    open.add(statement, command.is_some_and(|command| command.controls_transaction()));
                }
            }
            open.is_aborted = row.state.ends_with("(aborted)");
        }
        open.confirm(taken, row.state_change.filter(|_| row.state.starts_with("idle")));
        if self.sees_all && !has_later {
            open.tracking = Tracking::Followed;
        }
    }

    /// Ends the open transaction with its session.
    pub fn on_closed(&mut self, ended: Timestamp, log: &mut RecentLog) {
        let outcome = match self.transaction.as_ref().map(|open| open.tracking) {
            Some(Tracking::Followed) => TransactionOutcome::RolledBack,
            _ => TransactionOutcome::Unknown,
        };
        self.end_transaction(outcome, ended, None, log);
    }

    /// Gives the open transaction to the log as it stands, if that is due or `is_urgent`.
    pub fn publish_transaction(
        &mut self,
        now: Timestamp,
        busy_since: Option<Timestamp>,
        is_urgent: bool,
        log: &mut RecentLog,
    ) {
        if let Some(open) = self.transaction.as_mut().filter(|open| is_urgent || open.is_due(now)) {
            open.publish(open.as_of(now, busy_since), self.latest.iter(), log);
        }
    }

    pub fn add_late_work(&mut self, late: &LateWork) {
        let mut listed: &mut [LoggedStatement] = &mut [];
        if let Some(open) = &mut self.transaction {
            if late.is_part_of(&open.record) {
                late.add_to(&mut open.record.cost);
            }
            listed = &mut open.statements;
        }
        let copies = self.latest.iter_mut().chain(listed).chain(self.steps.as_mut_slice());
        for copy in copies.chain(self.cursors.declarations_mut()).filter(|copy| copy.key == late.key) {
            late.add_to(&mut copy.cost);
        }
    }

    pub const fn has_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    pub fn transaction(&self, now: Timestamp, busy_since: Option<Timestamp>) -> Option<Transaction> {
        self.transaction.as_ref().map(|open| open.as_of(now, busy_since))
    }

    /// Notes that someone has waited for the transaction that has this `xact_start`.
    pub fn note_blocking(&mut self, transaction_start: Option<Timestamp>) {
        if let Some(open) = &mut self.transaction
            && transaction_start
                .is_some_and(|start| start >= self.last_transaction_end && !open.is_before(start))
        {
            open.record.has_blocked = true;
        }
    }

    /// Every finished statement that it holds. Some come more than once.
    pub fn statements(&self) -> impl Iterator<Item = &LoggedStatement> {
        let listed = self.transaction.iter().flat_map(|open| &open.statements);
        self.latest.iter().chain(listed).chain(self.steps.as_slice()).chain(self.cursors.declarations())
    }

    /// Describes a statement that the session is running.
    pub fn describe_running(&self, statement: &Statement) -> LoggedStatement {
        let mut entry = LoggedStatement::of(statement);
        if statement.depth == 0 {
            entry.place = Some(self.last_place().next());
            SessionCommand::find(&statement.sql, |command| {
                entry.cursor = entry.cursor.or(self.cursors.used_by(&command));
            });
        }
        entry
    }

    /// The statements of the transaction that has this `xact_start`, be that a block or a single statement's.
    pub fn statements_since(&self, start: Timestamp, running: &[Arc<Statement>]) -> TransactionStatements {
        let open = self.transaction.as_ref().filter(|open| !open.is_before(start));
        // The transaction has ended since the poll, unless one string of statements has ended another and begun it.
        if start < self.last_transaction_end && open.is_none_or(|open| open.record.is_complete) {
            return TransactionStatements::default();
        }
        let mut found = open.map(OpenTransaction::locking_statements).unwrap_or_default();
        let others =
            self.latest.iter().chain(self.steps.as_slice()).filter(|statement| statement.ended > start);
        found.list.extend(others.cloned());
        found.list.extend(running.iter().map(|statement| LoggedStatement::new(statement, Cost::default())));
        found.list.sort_by_key(|statement| (statement.started, statement.depth, statement.key));
        found.list.dedup_by_key(|statement| statement.key);
        let lead = found.list.first().map_or(Duration::MAX, |first| first.started.since(start));
        let top_level = found.list.iter().filter(|statement| statement.depth == 0).count();
        // Whatever the level, nothing lies between a transaction's first statement and its last if they are one.
        found.is_whole |= top_level == 1 && lead < SAME_MESSAGE;
        found.is_whole |= open.is_none() && self.sees_all && lead < MIN_BLOCK_LEAD && top_level < NEIGHBOURS;
        found
    }

    /// The session's last statements, which can have taken a lock that outlasts transactions.
    pub fn latest(&self) -> impl Iterator<Item = &LoggedStatement> {
        self.latest.iter()
    }

    /// The `DECLARE` that a fetch reads from, unless statements go unseen, of which one may have declared its name anew.
    pub fn declaration_of(&self, fetch: &SessionCommand) -> Option<&yagpcc_model::sql::SqlText> {
        self.cursors.sql_of(fetch).filter(|_| self.sees_all)
    }

    /// The `DECLARE` of each of its open cursors, the oldest first.
    pub fn open_cursors(&self) -> impl Iterator<Item = &LoggedStatement> {
        self.cursors.declarations()
    }
}
