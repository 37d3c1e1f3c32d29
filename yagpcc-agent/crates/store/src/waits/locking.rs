//! Finds the statement of a transaction that took a lock, by the tables that the statements name.

use std::rc::Rc;

use foldhash::HashMap;
use yagpcc_model::{
    BriefSql, LockWait, LockingStatement, LoggedStatement, QueryKey, Reach, SessionCommand, StatementStatus,
    TableUse, Timestamp, sql::statement_ranges,
};

use crate::trail::TransactionStatements;

const MAX_CONDITION_WORDS: usize = 16;

/// One statement. A string of several gives one of these for each.
struct Candidate {
    key: QueryKey,
    sql: BriefSql,
    started: Timestamp,
    ended: Timestamp,
    is_nested: bool,
    /// Whether it stands for several calls, of which it has one's text.
    is_repeated: bool,
    reach: Reach,
}

/// What a lock is on and how it is held, which decides the statements that can have taken it.
#[derive(Clone, PartialEq, Eq, Hash)]
enum LockTarget {
    Table {
        relation: String,
        mode: String,
    },
    /// A row that is there, which an `INSERT` into its table cannot have locked.
    Row {
        relation: String,
    },
    /// A row, or a key that is being inserted.
    RowOrKey {
        relation: String,
    },
    Advisory,
    Other,
}

impl LockTarget {
    fn of(wait: &LockWait, held_mode: &str) -> Self {
        let relation = wait.relation.clone();
        if wait.lock_type == "advisory" {
            Self::Advisory
        } else if relation.is_empty() {
            Self::Other
        } else if !LockWait::is_for_row(&wait.lock_type) {
            Self::Table { relation, mode: held_mode.into() }
        } else if wait.possible_relations.is_empty() {
            Self::Row { relation }
        } else {
            Self::RowOrKey { relation }
        }
    }

    fn is_named_by(&self, text: &str) -> bool {
        let locks_rows = |table_use: &TableUse| matches!(table_use, TableUse::LocksRows | TableUse::Changes);
        match self {
            Self::Table { relation, mode } => {
                TableUse::of(text, relation).is_some_and(|it| it.can_take(mode))
            }
            Self::Row { relation } => TableUse::of(text, relation).is_some_and(|it| locks_rows(&it)),
            Self::RowOrKey { relation } => {
                TableUse::of(text, relation).is_some_and(|it| locks_rows(&it) || it == TableUse::Inserts)
            }
            Self::Advisory => {
                let text = text.to_ascii_lowercase();
                text.contains("_advisory_lock") || text.contains("_advisory_xact_lock")
            }
            Self::Other => false,
        }
    }
}

/// The statements of one blocker, ready to be searched for any number of its waiters.
pub struct LockSearch {
    candidates: Vec<Candidate>,
    is_whole: bool,
    has_undone_part: bool,
    /// The indexes of the candidates that name each target.
    naming: HashMap<LockTarget, Rc<[usize]>>,
}

/// How many bytes two texts end in alike. Statements that want the same row tend to end in the same condition.
fn common_ending(one: &str, other: &str) -> usize {
    let backwards = |text| str::bytes(text).rev().skip_while(|byte| matches!(byte, b';' | b' ' | b'\n'));
    backwards(one).zip(backwards(other)).take_while(|(a, b)| a == b).count()
}

/// The names and constants after a statement's last `WHERE`.
fn condition_words(text: &str) -> Vec<&str> {
    let words = text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty());
    words.rev().take_while(|word| !word.eq_ignore_ascii_case("where")).take(MAX_CONDITION_WORDS).collect()
}

impl LockSearch {
    pub fn new(statements: &TransactionStatements) -> Self {
        let mut candidates = Vec::new();
        // A statement that has failed has let go of its locks.
        let has_failed = |status| matches!(status, StatementStatus::Failed | StatementStatus::Canceled);
        for statement in statements.list.iter().filter(|statement| !has_failed(statement.status)) {
            add_candidates(statement, &mut candidates);
        }
        Self {
            candidates,
            is_whole: statements.is_whole
                && statements.list.iter().all(|it| !it.sql.is_cut && !it.sql.text.is_empty()),
            has_undone_part: statements.has_undone_part,
            naming: HashMap::default(),
        }
    }

    /// Finds the statement that took the lock which `wait` is for. Only those that began by `taken_by` can have.
    pub fn find(
        &mut self,
        wait: &LockWait,
        held_mode: &str,
        waiter_text: &str,
        taken_by: Timestamp,
    ) -> Option<LockingStatement> {
        let target = LockTarget::of(wait, held_mode);
        let naming = Rc::clone(self.naming.entry(target.clone()).or_insert_with(|| {
            let all = self.candidates.iter().enumerate();
            all.filter(|(_, candidate)| target.is_named_by(&candidate.sql.text))
                .map(|(index, _)| index)
                .collect()
        }));
        let is_in_time = |candidate: &&Candidate| candidate.started <= taken_by;
        let named: Vec<_> = naming.iter().map(|&index| &self.candidates[index]).filter(is_in_time).collect();
        let able = self
            .candidates
            .iter()
            .filter(is_in_time)
            .filter(|it| it.reach != Reach::Nothing && !it.is_nested);
        let wanted = condition_words(waiter_text);
        let likeness = |candidate: &&Candidate| {
            let text = &candidate.sql.text;
            let shared = condition_words(text).iter().filter(|word| wanted.contains(word)).count();
            (shared, common_ending(text, waiter_text))
        };

        let (chosen, is_guess) = match (&target, &named[..]) {
            // The lock is on a table behind a view, a partition, or one that a function or a foreign key has reached.
            (_, []) if self.is_whole => {
                let is_for_reading = held_mode == "AccessShareLock";
                let rank =
                    |candidate: &&Candidate| (is_select(candidate) == is_for_reading, likeness(candidate));
                let chosen = able.clone().max_by_key(rank)?;
                (chosen, able.count() > 1)
            }
            (_, []) => return None,
            (LockTarget::Table { relation, .. }, [first, others @ ..]) => {
                let is_vague = TableUse::of(&first.sql.text, relation) == Some(TableUse::Utility);
                (*first, is_vague && !others.is_empty())
            }
            _ => {
                let chosen = named.iter().copied().rev().max_by_key(likeness)?;
                let runs_inside =
                    |outer: &Candidate| outer.started <= chosen.started && chosen.ended <= outer.ended;
                let has_rival = named.len() > 1
                    || chosen.is_repeated
                    || able.clone().any(|other| {
                        other.reach == Reach::Anything
                            && !std::ptr::eq(other, chosen)
                            && !(chosen.is_nested && runs_inside(other))
                    });
                (chosen, has_rival || !self.is_whole || wait.is_relation_guessed())
            }
        };
        Some(LockingStatement {
            key: chosen.key,
            sql: chosen.sql.clone(),
            is_guess: is_guess || self.has_undone_part,
        })
    }
}

fn is_select(candidate: &Candidate) -> bool {
    let start = candidate.sql.text.trim_start().get(..6);
    candidate.reach != Reach::Anything && start.is_some_and(|start| start.eq_ignore_ascii_case("select"))
}

/// Adds each of the statements in a record's text. What comes before a `COMMIT` that has run is another transaction's.
fn add_candidates(statement: &LoggedStatement, candidates: &mut Vec<Candidate>) {
    let whole = &statement.sql;
    let ranges = statement_ranges(&whole.text);
    let first = candidates.len();
    for range in &ranges {
        let text = &whole.text[range.clone()];
        match SessionCommand::of(text) {
            Some(SessionCommand::Begin) if statement.status.is_final() && ranges.len() > 1 => {
                let has_ended = |range: &std::ops::Range<usize>| {
                    matches!(SessionCommand::of(&whole.text[range.clone()]), Some(SessionCommand::End { .. }))
                };
                if ranges.iter().take_while(|earlier| earlier.start < range.start).any(has_ended) {
                    candidates.truncate(first);
                }
            }
            Some(command) if command.controls_transaction() => {}
            _ => candidates.push(Candidate {
                key: statement.key,
                sql: if ranges.len() == 1 {
                    whole.clone()
                } else {
                    BriefSql { text: text.into(), ..whole.clone() }
                },
                started: statement.started,
                ended: if statement.status.is_final() { statement.ended } else { Timestamp(i64::MAX) },
                is_nested: statement.depth > 0,
                is_repeated: statement.calls > 1,
                reach: Reach::of(text),
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use yagpcc_model::{SessionKey, Statement};

    use super::*;

    /// The statement that is found for a lock of this type and mode on `t`, with a `?` if it is a guess.
    fn found(texts: &[&str], is_whole: bool, lock_type: &str, mode: &str) -> String {
        let key = SessionKey { id: 1, epoch: 1 }.query(1);
        let list =
            texts.iter().map(|text| LoggedStatement::of(&Statement::example(key, text, Timestamp(0), 1)));
        let statements = TransactionStatements { list: list.collect(), is_whole, has_undone_part: false };
        let wait = LockWait { lock_type: lock_type.into(), relation: "t".into(), ..LockWait::default() };
        match LockSearch::new(&statements).find(&wait, mode, "delete from t where id = 2;", Timestamp(1)) {
            Some(statement) => format!("{}{}", statement.sql.text, if statement.is_guess { "?" } else { "" }),
            None => String::new(),
        }
    }

    #[test]
    fn a_table_lock_goes_to_the_first_statement_that_takes_its_mode() {
        let texts = [
            "begin",
            "select * from t",
            "update u set n = 1",
            "update t set n = 1",
            "delete from t",
            "lock t",
        ];
        for (mode, expected) in [
            ("AccessShareLock", "select * from t"),
            ("RowExclusiveLock", "update t set n = 1"),
            ("AccessExclusiveLock", "lock t"),
        ] {
            assert_eq!(found(&texts, false, "relation", mode), expected);
        }
    }

    #[test]
    fn a_lock_behind_a_view_goes_to_a_statement_that_takes_its_mode() {
        let texts = ["select * from t_view", "insert into u values (1)"];
        assert_eq!(found(&texts, true, "relation", "AccessShareLock"), "select * from t_view?");
        assert_eq!(found(&texts, true, "relation", "RowExclusiveLock"), "insert into u values (1)?");
    }

    #[test]
    fn a_row_lock_is_certain_only_without_a_rival() {
        let one = "update t set n = 1 where id = 1";
        let two = "update t set n = 1 where id = 2";
        let string = format!("begin; {two}; commit; begin; {one}; select 42;");
        for (texts, is_whole, expected) in [
            (&["begin", "insert into t values (5)", one, "select 42"][..], true, one.to_owned()),
            (&[&*string], true, one.to_owned()),
            (&[one, two, one], true, format!("{two}?")),
            (&[one, "update t set n = 1 where id = 2 and n > 0", one], true, format!("{two} and n > 0?")),
            (&["select bill(1)", one], true, format!("{one}?")),
            (&[one], false, format!("{one}?")),
            (&["begin", "update t_view set n = 1", "select 42"], true, "update t_view set n = 1".into()),
            (&["update t_view set n = 1", "select * from u"], true, "update t_view set n = 1?".into()),
            (&["select 42"], false, String::new()),
            (&["update u set n = 1"], false, String::new()),
        ] {
            assert_eq!(found(texts, is_whole, "transactionid", "ExclusiveLock"), expected, "{texts:?}");
        }
    }
}
