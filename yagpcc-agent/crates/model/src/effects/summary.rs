//! Names a statement by its commands and their tables, as in `INSERT totals SELECT orders`.

use super::words::words;
use crate::sql::{Token, TokenKind};

/// A summary ends with the last word that fits in this.
const MAX_SUMMARY_BYTES: usize = 255;

const QUERY_COMMANDS: [&str; 5] = ["select", "insert", "update", "delete", "merge"];
/// The words after which one of those begins no query, as in `for update`.
const BEFORE_NO_QUERY: [&str; 5] = ["for", "key", "do", "then", "."];
/// The words that end the list of tables after a `FROM`.
const AFTER_TABLES: [&str; 9] =
    ["where", "group", "having", "window", "order", "limit", "for", "returning", "conflict"];

/// The utility commands whose next word is the name of what they act on.
const DIRECT_COMMANDS: [&str; 7] = ["analyze", "call", "copy", "execute", "lock", "truncate", "vacuum"];
/// The utility commands that say what kind of object they act on.
const DEFINING_COMMANDS: [&str; 5] = ["alter", "create", "drop", "refresh", "reindex"];
const OBJECT_KINDS: [&str; 8] =
    ["database", "function", "index", "procedure", "schema", "sequence", "table", "view"];
/// The words that can stand between a command or a clause and the name that it takes.
const BEFORE_NAME: [&str; 13] = [
    "analyze",
    "concurrently",
    "exists",
    "freeze",
    "full",
    "if",
    "into",
    "lateral",
    "not",
    "on",
    "only",
    "table",
    "verbose",
];

/// Summarizes the template of a single statement. The summary is empty if that begins with no word.
pub fn summarize(template: &str) -> String {
    let tokens: Vec<_> = words(template).collect();
    let first = tokens.iter().position(|token| token.text != "(");
    let parts = match first.map(|first| &tokens[first..]) {
        Some([command, ..]) if command.is_word("with") || command.is_any_word(&QUERY_COMMANDS) => {
            query_parts(&tokens)
        }
        Some([command, rest @ ..]) if command.kind == TokenKind::Word => utility_parts(command, rest),
        _ => Vec::new(),
    };
    let mut summary = String::new();
    for part in parts {
        if summary.len() + part.len() > MAX_SUMMARY_BYTES {
            break;
        }
        summary.push_str(&part);
        summary.push(' ');
    }
    summary.pop();
    summary
}

/// Where a token stands in the innermost parentheses around it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Clause {
    /// They hold no query, as in `extract(day from t)`.
    Expression,
    Query,
    /// After a query's `FROM`, where a comma comes before a table.
    Tables,
}

/// The commands and the tables of a query, in their order.
fn query_parts(tokens: &[Token]) -> Vec<String> {
    let mut parts = Vec::new();
    let mut clause = Clause::Expression;
    let mut outer_clauses = Vec::new();
    for (at, token) in tokens.iter().enumerate() {
        let previous = tokens[..at].last().map_or("", |previous| previous.text);
        let rest = &tokens[at + 1..];
        if matches!(token.text, "(" | "[") {
            outer_clauses.push(clause);
            clause = Clause::Expression;
        } else if matches!(token.text, ")" | "]") {
            clause = outer_clauses.pop().unwrap_or(Clause::Expression);
        } else if token.is_any_word(&QUERY_COMMANDS) && !BEFORE_NO_QUERY.contains(&previous) {
            clause = Clause::Query;
            parts.push(token.text.to_ascii_uppercase());
            if !token.is_any_word(&["select", "delete"]) {
                parts.extend(name_at(rest));
            }
        } else if token.is_word("from") && clause == Clause::Query && previous != "distinct" {
            clause = Clause::Tables;
            parts.extend(name_at(rest));
        } else if token.is_word("join") || (token.text == "," && clause == Clause::Tables) {
            parts.extend(name_at(rest));
        } else if token.is_any_word(&AFTER_TABLES) && clause == Clause::Tables {
            clause = Clause::Query;
        }
    }
    parts
}

/// A utility command, and the first object that it acts on if that is plain to see.
fn utility_parts(command: &Token, rest: &[Token]) -> Vec<String> {
    let mut parts = vec![command.text.to_ascii_uppercase()];
    if command.is_any_word(&DIRECT_COMMANDS) {
        parts.extend(name_at(rest));
    } else if command.is_any_word(&DEFINING_COMMANDS) {
        // At most three words come before the kind, as in `create or replace temp view`.
        if let Some(kind) = rest.iter().take(4).position(|token| token.is_any_word(&OBJECT_KINDS)) {
            parts.push(rest[kind].text.to_ascii_uppercase());
            parts.extend(name_at(&rest[kind + 1..]));
        }
    }
    parts
}

/// The name that these tokens begin with, with its schema if it has one.
fn name_at(tokens: &[Token]) -> Option<String> {
    let start = tokens.iter().position(|token| !token.is_any_word(&BEFORE_NAME))?;
    match &tokens[start..] {
        [schema, dot, name, ..] if schema.is_name() && dot.text == "." && name.is_name() => {
            Some(format!("{}.{}", schema.text, name.text))
        }
        [name, ..] if name.is_name() => Some(name.text.into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::{Analyzer, TextEnding};

    fn summary_of(sql: &str) -> String {
        summarize(&Analyzer::default().analyze(sql, TextEnding::Whole).shape.template)
    }

    #[test]
    fn a_summary_has_the_commands_and_their_tables() {
        for (sql, expected) in [
            ("select 1", "SELECT"),
            ("SELECT a, b FROM s.t x, \"U v\" JOIN w ON a = b ORDER BY a, b", "SELECT s.t \"U v\" w"),
            ("select extract(day from d), a is distinct from b from t for update", "SELECT t"),
            ("(select * from (select 1 from a) x, b) union select 2", "SELECT SELECT a b SELECT"),
            (
                "insert into t (a) select a from u on conflict (a) do update set a = 1, b = 2",
                "INSERT t SELECT u",
            ),
            ("with gone as (delete from only t returning a, b) update u set a = 1", "DELETE t UPDATE u"),
            ("create temp table if not exists stage_8f31c207aa90 (a int)", "CREATE TABLE stage_$n"),
            ("vacuum full analyze t", "VACUUM t"),
            ("call billing.close_month(7)", "CALL billing.close_month"),
            ("do $$ begin delete from t; end $$", "DO"),
            ("grant select on t to u", "GRANT"),
            ("'text'", ""),
            ("", ""),
        ] {
            assert_eq!(summary_of(sql), expected, "{sql}");
        }
    }

    #[test]
    fn a_long_summary_ends_with_a_whole_word() {
        let summary = summary_of(&["select * from orders"; 100].join(" union "));
        assert_eq!(summary, ["SELECT orders"; 18].join(" "));
    }
}
