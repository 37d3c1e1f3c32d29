//! Tells from a statement's text which locks it takes on a table.

use super::words::{is_name, words};
use crate::sql::{Token, TokenKind};

/// The first words of the statements that read or change rows. Any other is a utility command.
const QUERIES: [&str; 11] = [
    "select", "with", "table", "values", "declare", "explain", "copy", "insert", "update", "delete", "merge",
];

/// The first words of the commands that lock no table.
const HARMLESS: [&str; 15] = [
    "begin",
    "start",
    "commit",
    "end",
    "rollback",
    "abort",
    "savepoint",
    "release",
    "set",
    "reset",
    "show",
    "fetch",
    "move",
    "close",
    "deallocate",
];

/// What a statement does with a table that it names, from the weakest lock to the strongest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TableUse {
    Reads,
    /// `SELECT ... FOR UPDATE` and the like.
    LocksRows,
    Inserts,
    /// It updates or deletes rows.
    Changes,
    /// A utility command, which can take any lock.
    Utility,
    /// `LOCK TABLE`, with the mode as `pg_locks` spells it but in lower case.
    Locks(String),
}

impl TableUse {
    /// Finds the strongest use that a single statement makes of a relation, whose name may have a schema before a dot.
    pub fn of(statement: &str, relation: &str) -> Option<Self> {
        let (schema, table) = relation.split_once('.').unwrap_or(("", relation));
        let tokens: Vec<_> = words(statement).collect();
        let uses = (0..tokens.len()).filter(|&at| is_name(&tokens[at], table)).filter_map(|at| {
            let mut before = &tokens[..at];
            if let [earlier @ .., qualifier, dot] = before
                && dot.text == "."
            {
                let is_default = schema.is_empty() && qualifier.is_any_word(&["public", "pg_catalog"]);
                if !is_default && !is_name(qualifier, schema) {
                    return None;
                }
                before = earlier;
            }
            Self::after(before, &tokens)
        });
        uses.max()
    }

    /// The use of a table whose name comes after the tokens `before`, in the statement `all`.
    fn after(mut before: &[Token], all: &[Token]) -> Option<Self> {
        let first = all.iter().find(|token| token.text != "(")?;
        if first.is_word("lock") {
            return Some(Self::Locks(lock_mode(all)));
        }
        if !first.is_any_word(&QUERIES) {
            return (!first.is_any_word(&HARMLESS) && !first.is_any_word(&["call", "execute"]))
                .then_some(Self::Utility);
        }
        if before.last()?.is_word("only") {
            before = &before[..before.len() - 1];
        }
        let (previous, earlier) = before.split_last()?;
        let follows = |word: &str| earlier.last().is_some_and(|token| token.is_word(word));
        let has_pair = |one: &str, others: &[&str]| {
            all.windows(2).any(|pair| pair[0].is_word(one) && pair[1].is_any_word(others))
        };
        if previous.is_word("update") || follows("delete") || follows("merge") {
            Some(Self::Changes)
        } else if follows("insert") {
            Some(if has_pair("do", &["update"]) { Self::Changes } else { Self::Inserts })
        } else if previous.is_word("copy") {
            Some(if all.iter().any(|token| token.is_word("from")) { Self::Inserts } else { Self::Reads })
        } else if previous.is_any_word(&["from", "join", "using", "table"]) || is_in_from_list(before) {
            Some(if has_pair("for", &["update", "share", "no", "key"]) {
                Self::LocksRows
            } else {
                Self::Reads
            })
        } else {
            None
        }
    }

    /// Whether it can take this mode of lock on the table. Greenplum can take `ExclusiveLock` to change rows.
    pub fn can_take(&self, mode: &str) -> bool {
        match self {
            Self::Reads => mode == "AccessShareLock",
            Self::LocksRows => matches!(mode, "RowShareLock" | "ExclusiveLock"),
            Self::Inserts => mode == "RowExclusiveLock",
            Self::Changes => matches!(mode, "RowExclusiveLock" | "ExclusiveLock"),
            Self::Utility => !matches!(mode, "RowShareLock" | "RowExclusiveLock"),
            Self::Locks(own) => own.eq_ignore_ascii_case(mode),
        }
    }
}

/// Whether these tokens end with a comma between the tables after a `FROM`.
fn is_in_from_list(before: &[Token]) -> bool {
    let clause = before.iter().rfind(|token| token.is_any_word(&["from", "select", "where", "by", "set"]));
    before.last().is_some_and(|last| last.text == ",") && clause.is_some_and(|clause| clause.is_word("from"))
}

/// The mode that a `LOCK TABLE` asks for.
fn lock_mode(tokens: &[Token]) -> String {
    let named = tokens.iter().skip_while(|token| !token.is_word("in")).skip(1);
    let mode: String = named.take_while(|token| !token.is_word("mode")).map(|token| token.text).collect();
    if mode.is_empty() { "accessexclusivelock".into() } else { mode.to_ascii_lowercase() + "lock" }
}

/// Which locks a statement can take, whatever tables it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// None, as with `SET` or `SELECT 42`.
    Nothing,
    /// Those of the tables and views that it names, and of what lies behind them.
    Tables,
    /// Any, since it calls code that the text does not show.
    Anything,
}

impl Reach {
    /// Reads a single statement.
    pub fn of(statement: &str) -> Self {
        let tokens: Vec<_> = words(statement).collect();
        let Some(first) = tokens.first().filter(|first| !first.is_any_word(&HARMLESS)) else {
            return Self::Nothing;
        };
        if first.is_any_word(&["call", "do", "execute"]) {
            return Self::Anything;
        }
        if !first.is_word("select") || tokens.iter().any(|token| token.is_word("where")) {
            return Self::Tables;
        }
        let is_call = |pair: &[Token]| {
            matches!(pair[0].kind, TokenKind::Word | TokenKind::QuotedName)
                && pair[1].text == "("
                && !pair[0].is_any_word(&["pg_sleep", "now", "count", "sum", "min", "max", "select", "from"])
        };
        if tokens.windows(2).any(is_call) {
            Self::Anything
        } else if tokens.iter().any(|token| token.is_word("from")) {
            Self::Tables
        } else {
            Self::Nothing
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{TableUse::*, *};

    #[test]
    fn a_table_is_known_by_the_words_before_it() {
        for (statement, relation, expected) in [
            ("UPDATE ONLY Orders set n = 1", "orders", Some(Changes)),
            ("update s.\"Orders\" set n = 1", "s.Orders", Some(Changes)),
            ("update other.orders set n = 1", "orders", None),
            ("update t set orders = 1 where s = 'from orders'", "orders", None),
            ("update t set n = 1 from orders", "orders", Some(Reads)),
            ("with gone as (delete from public.orders returning *) select 1", "orders", Some(Changes)),
            ("insert into orders select * from orders", "orders", Some(Inserts)),
            ("insert into orders values (1) on conflict (n) do update set n = 2", "orders", Some(Changes)),
            ("select * from t, orders for no key update", "orders", Some(LocksRows)),
            ("select n, orders from t", "orders", None),
            ("copy orders from stdin", "orders", Some(Inserts)),
            ("alter table orders add m int", "orders", Some(Utility)),
            ("savepoint orders", "orders", None),
            (
                "lock orders in share row exclusive mode",
                "orders",
                Some(Locks("sharerowexclusivelock".into())),
            ),
        ] {
            assert_eq!(TableUse::of(statement, relation), expected, "{statement}");
        }
        assert!(TableUse::of("lock table t", "t").unwrap().can_take("AccessExclusiveLock"));
    }

    #[test]
    fn only_a_call_can_lock_what_it_does_not_name() {
        for (statement, expected) in [
            ("select 42", Reach::Nothing),
            ("select pg_sleep(5)", Reach::Nothing),
            ("set local work_mem = '1GB'", Reach::Nothing),
            ("insert into t(n) values (1)", Reach::Tables),
            ("select count(*) from t", Reach::Tables),
            ("select * from bill(7)", Reach::Anything),
            ("call bill(7)", Reach::Anything),
        ] {
            assert_eq!(Reach::of(statement), expected, "{statement}");
        }
    }
}
