//! Recognises the statements that begin and end transactions, and those that open and use cursors.

use super::words::{name_of, words};
use crate::{
    TransactionOutcome,
    sql::{SqlText, Token, TokenKind, statement_ranges},
};

/// Whether all of a string's statements but one only change settings, or begin or end a transaction. The string's cost
/// is then that one's.
pub fn has_one_working_statement(sql: &SqlText) -> bool {
    const FIRST_WORDS: [&str; 6] = ["set", "reset", "begin", "start", "commit", "end"];
    if !sql.several {
        return true;
    }
    let is_working = |range: &std::ops::Range<usize>| {
        words(&sql.text[range.clone()]).next().is_some_and(|first| !first.is_any_word(&FIRST_WORDS))
    };
    !sql.cut && statement_ranges(&sql.text).into_iter().filter(is_working).count() <= 1
}

/// A statement that changes what its session has open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SessionCommand {
    Begin,
    /// The end of a transaction. With `AND CHAIN` the next one begins at once.
    End {
        outcome: TransactionOutcome,
        chains: bool,
    },
    /// `ROLLBACK TO SAVEPOINT`, which mends a failed transaction and lets go of some of its locks.
    RollbackToSavepoint,
    /// `COMMIT PREPARED` or `ROLLBACK PREPARED`.
    EndPrepared,
    Declare {
        cursor: String,
        outlives_transaction: bool,
    },
    /// `FETCH` or `MOVE`.
    Fetch {
        cursor: String,
    },
    Close {
        cursor: String,
    },
}

impl SessionCommand {
    /// Calls `each` for those of a text's statements that are such commands, in order.
    #[inline]
    pub fn find(sql: &SqlText, mut each: impl FnMut(Self)) {
        if sql.several {
            let ranges = statement_ranges(&sql.text);
            ranges.into_iter().filter_map(|range| Self::of(&sql.text[range])).for_each(each);
        } else if may_be_command(&sql.shape.template)
            && let Some(command) = Self::of(&sql.text)
        {
            each(command);
        }
    }

    /// Reads a single statement.
    pub fn of(statement: &str) -> Option<Self> {
        let mut rest = words(statement).filter(|word| word.text != ";");
        let first = rest.next()?;
        let has = |word: &str| rest.clone().take(3).any(|token| token.is_word(word));
        if first.is_any_word(&["begin", "start"]) {
            Some(Self::Begin)
        } else if first.is_any_word(&["commit", "end", "rollback", "abort"]) {
            let commits = first.is_any_word(&["commit", "end"]);
            let outcome =
                if commits { TransactionOutcome::Committed } else { TransactionOutcome::RolledBack };
            Some(match () {
                () if has("to") => Self::RollbackToSavepoint,
                () if has("prepared") => Self::EndPrepared,
                () => Self::End { outcome, chains: has("chain") && !has("no") },
            })
        } else if first.is_word("prepare") {
            // A prepared statement can have the name `transaction`, but no constant after it.
            let is_gid = |token: Token| token.is_string() || token.kind == TokenKind::Parameter;
            let is_transaction = rest.next()?.is_word("transaction") && is_gid(rest.next()?);
            is_transaction.then_some(Self::End { outcome: TransactionOutcome::Prepared, chains: false })
        } else if first.is_word("declare") {
            let cursor = name_of(&rest.next()?)?;
            let options: Vec<_> = rest.take_while(|word| !word.is_word("for")).take(8).collect();
            let holds = options.windows(2).any(|pair| pair[0].is_word("with") && pair[1].is_word("hold"));
            Some(Self::Declare { cursor, outlives_transaction: holds })
        } else if first.is_any_word(&["fetch", "move"]) {
            Some(Self::Fetch { cursor: name_of(&rest.last()?)? })
        } else if first.is_word("close") {
            Some(Self::Close { cursor: name_of(&rest.last()?)? })
        } else {
            None
        }
    }

    /// Whether it only begins or ends a transaction, or a part of one.
    pub const fn controls_transaction(&self) -> bool {
        matches!(self, Self::Begin | Self::End { .. } | Self::RollbackToSavepoint | Self::EndPrepared)
    }
}

/// Rules out nearly every statement by the first letters of its template, since this runs for each of them.
#[inline]
fn may_be_command(template: &str) -> bool {
    matches!(
        template.as_bytes().first_chunk(),
        Some(
            b"beg" | b"sta" | b"com" | b"end" | b"rol" | b"abo" | b"pre" | b"dec" | b"fet" | b"mov" | b"clo"
        )
    )
}

#[cfg(test)]
mod tests {
    use super::{SessionCommand::*, *};
    use crate::{
        TransactionOutcome::{Committed, Prepared, RolledBack},
        sql::{Analyzer, TextEnding},
    };

    #[test]
    fn commands_are_found_by_their_first_words() {
        let end = |outcome, chains| End { outcome, chains };
        let declare =
            |name: &str, outlives_transaction| Declare { cursor: name.into(), outlives_transaction };
        for (text, expected) in [
            ("/* app */ START TRANSACTION READ ONLY", vec![Begin]),
            ("begin; update t set s = 'x; commit'; select 42;", vec![Begin]),
            ("END; begin", vec![end(Committed, false), Begin]),
            ("commit work and chain", vec![end(Committed, true)]),
            ("abort and no chain", vec![end(RolledBack, false)]),
            ("rollback work to savepoint prepared", vec![RollbackToSavepoint]),
            ("commit prepared 'a'", vec![EndPrepared]),
            ("prepare transaction 'a'", vec![end(Prepared, false)]),
            ("prepare transaction as select 1", vec![]),
            ("comment on table t is 'a'", vec![]),
            ("do $$ begin commit; end $$", vec![]),
            ("DECLARE C no scroll cursor with hold for select 1", vec![declare("c", true)]),
            ("declare \"C\" cursor for with hold as (select) select", vec![declare("C", false)]),
            ("fetch forward 10 from C;", vec![Fetch { cursor: "c".into() }]),
            ("close \"a\"\"b\"", vec![Close { cursor: "a\"b".into() }]),
        ] {
            let mut found = Vec::new();
            let sql = Analyzer::default().analyze(text, TextEnding::Whole);
            SessionCommand::find(&sql, |command| found.push(command));
            assert_eq!(found, expected, "{text}");
        }
    }
}
