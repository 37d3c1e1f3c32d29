//! Finds credentials by SQL's syntax: the values of secret names, the secret arguments of functions,
//! and the strings and comments that hold one.
//!
//! The search is recursive, since a string or a comment can hold SQL in its turn.

use std::{borrow::Cow, ops::Range, sync::LazyLock};

use regex::bytes::Regex;

use super::{
    calls,
    hint::is_suspect,
    literal,
    mask::{STARS, is_long_number, merge, whole_text},
    matching::{is_among, pattern},
    names::{Secrecy, secrecy},
    operands,
    outline::Outline,
    text::{self, TextUsage},
};
use crate::sql::{
    backslash::first_disputed_string,
    ending::TextEnding,
    lexer::{Backslash, Token, TokenKind, dollar_body, tokens},
};

/// SQL inside strings and comments is searched to this depth. Below it, whatever is suspect is hidden.
const MAX_DEPTH: u32 = 4;

/// The greatest depth for SQL whose backslashes can be read in two ways, which doubles the work at each
/// depth.
const MAX_DEPTH_OF_TWO_READINGS: u32 = 1;

/// A dollar-quoted string that begins with one of these is SQL, and only its secrets are hidden.
const SQL_BODY_STARTS: &str = "alter begin create declare delete insert select update";

/// Words that come before the format string of PL/pgSQL's `RAISE`.
const RAISE_WORDS: [&str; 7] = ["raise", "exception", "warning", "notice", "info", "log", "debug"];

/// Stands for an operand that is not a string where strings are joined.
const UNKNOWN_OPERAND: &str = "%s";

/// Whether masking would take anything out of a statement's text.
pub fn holds_credential(sql: &str) -> bool {
    is_suspect(sql) && !find(sql, TextEnding::Whole).is_empty()
}

/// Whether a text begins like a shell command or a URL. One that was pasted into the wrong window is recorded with its
/// syntax error.
pub fn is_not_sql(text: &str) -> bool {
    static NOT_SQL: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"^\s*(\w+=[^\s(]|[\w:]+://|(curl|export|mysql|pg_dump|pg_restore|psql|sudo|wget)\s+[^\s:=(])",
        )
    });
    NOT_SQL.is_match(text.as_bytes())
}

/// The secrets in a text that a client sent as a statement, in order and apart from each other.
pub fn find(sql: &str, ending: TextEnding) -> Vec<Range<usize>> {
    let mut secrets = find_in_sql(sql, ending, 0);
    if is_not_sql(sql) && text::find(sql, TextUsage::Configuration, ending).is_some() {
        secrets.push(0..sql.len());
    }
    merge(secrets)
}

/// The secrets in SQL that lies inside `depth` strings or comments, in no order.
pub fn find_in_sql(sql: &str, ending: TextEnding, depth: u32) -> Vec<Range<usize>> {
    if depth > MAX_DEPTH {
        return whole_text(sql);
    }
    let backslash = Backslash::infer(sql, ending);
    if backslash != Backslash::Unknown {
        return find_in_reading(sql, backslash, ending, depth);
    }
    let Some(disputed) = first_disputed_string(sql) else {
        return find_in_reading(sql, Backslash::Plain, ending, depth);
    };
    if depth > MAX_DEPTH_OF_TWO_READINGS {
        return whole_text(sql);
    }
    let mut secrets = find_in_reading(sql, Backslash::Plain, ending, depth);
    secrets.extend(find_in_reading(sql, Backslash::Escapes, ending, depth));
    // A mask put in under one reading would move the quotes under the other.
    if secrets.iter().any(|secret| secret.end > disputed) {
        secrets.push(disputed..sql.len());
    }
    secrets
}

/// The secrets of `sql` under one reading of its backslashes, in no order.
fn find_in_reading(sql: &str, backslash: Backslash, ending: TextEnding, depth: u32) -> Vec<Range<usize>> {
    let (comments, code): (Vec<_>, Vec<_>) =
        tokens(sql, backslash).partition(|token| token.kind == TokenKind::Comment);
    let mut search = SecretSearch {
        sql,
        backslash,
        ending,
        depth,
        marks: vec![TokenMarks::default(); code.len()],
        outline: Outline::new(code),
        clue: StatementClue::default(),
        plain_value_end: 0,
        secrets: Vec::new(),
    };
    for comment in &comments {
        search.check_comment(comment);
    }
    for at in 0..search.outline.tokens.len() {
        search.check_token(at);
    }
    search.finish()
}

/// `sql` with a constant in place of each parameter and each of `format`'s placeholders.
pub fn fill_placeholders(sql: &str) -> String {
    static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?-i)%([0-9]+\$)?[sL]\b|\$[0-9]+"));
    String::from_utf8_lossy(&PLACEHOLDER.replace_all(sql.as_bytes(), b"0000")).into_owned()
}

/// What has been decided about a token, and about those that follow it.
#[derive(Clone, Copy, Default)]
struct TokenMarks {
    /// Strings are hidden from this token up to that index.
    hide_strings_until: usize,
    /// Long numbers are hidden from this token up to that index.
    hide_numbers_until: usize,
    /// The token is a string that was searched together with an earlier one.
    is_joined: bool,
}

/// What kind of statement the words since the last semicolon show.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum StatementClue {
    #[default]
    Nothing,
    /// `CREATE ROLE`, `ALTER USER` or the like.
    Role,
    ExternalTable,
    /// `UPDATE` at that token, after which `SET` names columns.
    Update(usize),
    /// A `SET` that names a setting.
    Setting,
}

/// Strings that are joined into one, by `||`, by `concat` or by standing on successive lines.
struct JoinedStrings<'a> {
    value: Cow<'a, str>,
    tokens: Range<usize>,
}

/// One pass over the tokens of a text.
///
/// A check marks where a range of tokens to hide begins, and `finish` collects the constants in those
/// ranges. So ranges that overlap cost no more than one. A parameter named `at` is the index of a token.
struct SecretSearch<'a> {
    sql: &'a str,
    backslash: Backslash,
    ending: TextEnding,
    /// How many strings or comments the text lies inside.
    depth: u32,
    outline: Outline<'a>,
    /// The marks of each token of the outline.
    marks: Vec<TokenMarks>,
    clue: StatementClue,
    /// The token after the last value without quotes that was hidden.
    plain_value_end: usize,
    /// The byte ranges of the secrets found so far, other than the constants that `marks` hide.
    secrets: Vec<Range<usize>>,
}

impl<'a> SecretSearch<'a> {
    fn check_token(&mut self, at: usize) {
        let token = self.outline.at(at);
        match token.kind {
            TokenKind::Word | TokenKind::QuotedName => {
                self.note_keyword(at);
                self.check_name(at);
            }
            TokenKind::Text | TokenKind::DollarText => {
                self.check_string(at);
                self.check_string_as_name(at);
                self.check_role_attribute(at);
            }
            _ if token.text == "(" => self.check_column_list(at),
            _ if token.text == ";" => self.clue = StatementClue::Nothing,
            _ => {}
        }
    }

    /// Updates the clue to the kind of statement, if the word at a token gives one.
    fn note_keyword(&mut self, at: usize) {
        let token = self.outline.at(at);
        if token.is_any_word(&["role", "user", "group"])
            && self.outline.before(at).is_any_word(&["create", "alter"])
        {
            self.clue = StatementClue::Role;
        } else if token.is_word("external") {
            self.clue = StatementClue::ExternalTable;
        } else if token.is_word("update") {
            self.clue = StatementClue::Update(at);
        } else if token.is_word("set") && !matches!(self.clue, StatementClue::Update(_)) {
            self.clue = StatementClue::Setting;
        }
    }

    /// Hides a string among a role's attributes that is no time. It is a password whose keyword is mistyped or
    /// left out, and the statement is recorded with its syntax error.
    fn check_role_attribute(&mut self, at: usize) {
        let previous = self.outline.before(at);
        if self.clue == StatementClue::Role
            && self.outline.parent(at).is_none()
            && matches!(previous.kind, TokenKind::Word | TokenKind::QuotedName)
            && !previous.is_any_word(&["until", "day", "time"])
        {
            self.hide_plain_value(at);
        }
    }

    fn hide_strings(&mut self, tokens: Range<usize>) {
        if let Some(marks) = self.marks.get_mut(tokens.start) {
            marks.hide_strings_until = marks.hide_strings_until.max(tokens.end);
        }
    }

    /// Hides the strings and the long numbers among some tokens.
    fn hide_constants(&mut self, tokens: Range<usize>) {
        if let Some(marks) = self.marks.get_mut(tokens.start) {
            marks.hide_numbers_until = marks.hide_numbers_until.max(tokens.end);
        }
        self.hide_strings(tokens);
    }

    /// Hides the constants of a value that is called `name`. A number in `account_key` joins two tables.
    fn hide_value(&mut self, name: &str, tokens: Range<usize>) {
        let is_key = name.as_bytes().last_chunk::<3>().is_some_and(|end| end.eq_ignore_ascii_case(b"key"));
        if is_key { self.hide_strings(tokens) } else { self.hide_constants(tokens) }
    }

    /// Hides a value where the syntax allows only a constant, whatever quotes it has or lacks.
    fn hide_plain_value(&mut self, first: usize) {
        let outline = &self.outline;
        let ends_value = |token: Token| matches!(token.text, "" | "," | ")" | ";");
        let token = outline.at(first);
        if ends_value(token) || token.kind == TokenKind::Parameter || token.is_any_word(&["null", "default"])
        {
            return;
        }
        // The stars of a message that was masked before are no secret.
        if first < self.plain_value_end || token.text == STARS {
            return;
        }
        if token.is_string() {
            let count = outline.tokens[first..].iter().take_while(|next| next.is_string()).count();
            return self.hide_strings(first..first + count);
        }
        let mut last = first;
        while !ends_value(outline.at(last + 1)) && outline.at(last + 1).start == outline.at(last).end() {
            last += 1;
        }
        self.plain_value_end = last + 1;
        self.secrets.push(token.start..outline.at(last).end());
    }

    /// Hides what follows or is paired with the name at a token, if that is the name of a credential.
    fn check_name(&mut self, at: usize) {
        let outline = &self.outline;
        let token = outline.at(at);
        let next = outline.at(at + 1);
        if token.is_word("identified") && next.is_word("by") {
            return self.hide_plain_value(at + 2);
        }
        if next.text == "." {
            return;
        }
        let name = token.text.trim_matches('"');
        if next.text == "(" {
            return self.check_call(at, name);
        }
        let first_part = outline.name_start(at);
        let names_setting = self.clue == StatementClue::Setting
            && outline.before(first_part).is_any_word(&["set", "local", "session"])
            && (next.text == "=" || next.is_word("to"));
        if names_setting {
            return self.check_setting(first_part, at);
        }
        let Some(secrecy) = secrecy(name) else { return };
        let is_role_password = self.clue == StatementClue::Role
            && token.is_word("password")
            && !outline.before(at).is_any_word(&["role", "user", "group", "for"]);
        let is_option = outline.before_bracket(at).is_word("options");
        if is_role_password || is_option || (secrecy == Secrecy::Certain && next.is_string()) {
            self.hide_plain_value(if next.text == "=" { at + 2 } else { at + 1 });
        }
        let names_argument = next.text == "=>" || next.text == ":";
        if secrecy == Secrecy::Certain || (secrecy == Secrecy::Likely && names_argument) {
            self.check_operands(first_part..at + 1, name);
        }
    }

    /// Hides the value in `SET name = value`, if the dotted name between two tokens is a credential's.
    fn check_setting(&mut self, first_part: usize, last_part: usize) {
        let name = &self.sql[self.outline.at(first_part).start..self.outline.at(last_part).end()];
        if secrecy(name).is_some() {
            let value = last_part + 2;
            self.hide_constants(self.outline.expression_from(value));
            self.hide_plain_value(value);
        }
    }

    /// Hides what the secret name in some tokens is given or compared with, on either side of it.
    fn check_operands(&mut self, tokens: Range<usize>, name: &str) {
        for value in operands::values(&self.outline, tokens) {
            self.hide_value(name, value);
        }
    }

    /// Hides the secret arguments of a known function, or every string given to one with a credential's name.
    fn check_call(&mut self, at: usize, function: &str) {
        let outline = &self.outline;
        // A table's name before its list of columns looks like a call.
        let is_definition =
            outline.before(outline.name_start(at)).is_any_word(&["table", "exists", "into", "references"]);
        if is_definition {
            return;
        }
        let Some(positions) = calls::secret_arguments(function) else {
            if secrecy(function) == Some(Secrecy::Certain) {
                self.hide_strings(self.outline.group_from(at + 2));
            }
            return;
        };
        for (position, argument) in outline.list_from(at + 2).into_iter().enumerate() {
            // A named argument can stand at any position.
            let is_named = matches!(self.outline.at(argument.start + 1).text, "=>" | ":");
            if is_named || positions.contains(&position) {
                self.hide_constants(argument);
            }
        }
    }

    /// Hides the values for the secret columns of a list, as in `INSERT INTO t (a, pwd) VALUES (1, 'x')`.
    fn check_column_list(&mut self, opening: usize) {
        let outline = &self.outline;
        let mut source = outline.next_sibling(opening);
        if outline.at(source).is_word("overriding") {
            // OVERRIDING SYSTEM VALUE, or OVERRIDING USER VALUE.
            source += 3;
        }
        let keyword = outline.at(source);
        let is_insert =
            outline.before(outline.name_start(opening.saturating_sub(1))).is_any_word(&["into", "as"]);
        if !(keyword.is_word("values") || keyword.text == "=" || (keyword.is_word("select") && is_insert)) {
            return;
        }
        let secret_columns: Vec<Option<&str>> = outline
            .list_from(opening + 1)
            .into_iter()
            .map(|column| outline.at(column.start).text.trim_matches('"'))
            .map(|name| if secrecy(name) == Some(Secrecy::Certain) { Some(name) } else { None })
            .collect();
        if secret_columns.iter().all(Option::is_none) {
            return;
        }
        for first_value in self.rows_after(source) {
            for (column, value) in secret_columns.iter().zip(self.outline.list_from(first_value)) {
                if let Some(name) = column {
                    self.hide_value(name, value);
                }
            }
        }
    }

    /// The first token of each row after `VALUES`, `SELECT` or `=`.
    fn rows_after(&self, keyword: usize) -> Vec<usize> {
        let outline = &self.outline;
        let mut rows = Vec::new();
        let mut select = keyword;
        while outline.at(select).is_word("select") {
            rows.push(select + 1);
            select = outline.list_from(select + 1).last().map_or(select + 1, |item| item.end);
            if !outline.before(select).is_any_word(&["union", "all"]) {
                return rows;
            }
        }
        let mut at = if outline.at(keyword + 1).is_word("row") { keyword + 2 } else { keyword + 1 };
        while outline.at(at).text == "(" {
            rows.push(at + 1);
            let after = outline.next_sibling(at);
            if outline.at(after).text != "," {
                break;
            }
            at = after + 1;
        }
        rows
    }

    /// Hides the value that a string names, as in `set_config('app.secret', 'x', true)` and
    /// `doc->>'pwd' = 'x'`.
    fn check_string_as_name(&mut self, at: usize) {
        static NAME: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[\w.{},$-]{1,128}$"));
        let outline = &self.outline;
        let name = literal::value(&outline.at(at), self.backslash);
        if !NAME.is_match(name.as_bytes()) {
            return;
        }
        let Some(secrecy) = secrecy(&name) else { return };
        if let StatementClue::Update(update) = self.clue
            && secrecy == Secrecy::Certain
            && outline.before(at).text == "="
        {
            // In a table of settings, the condition names the value that is set.
            self.hide_strings(update..at);
        }
        if secrecy == Secrecy::Certain && at >= 2 && self.outline.before(at).text == "->>" {
            self.check_operands(self.outline.name_start(at - 2)..at + 1, &name);
        }
        let outline = &self.outline;
        let after = if outline.at(at + 1).text == "::" { at + 3 } else { at + 1 };
        let before_bracket = outline.before_bracket(at);
        let is_set_member = before_bracket.is_word("in")
            || outline
                .parent(at)
                .is_some_and(|array| outline.before_bracket(array).is_any_word(&["any", "all"]));
        let is_paired = outline.at(after).text == "," && outline.parent(at).is_some() && !is_set_member;
        let counts_in_pair =
            secrecy > Secrecy::Possible || before_bracket.is_word("set_config") || name.contains(['.', '-']);
        if is_paired && counts_in_pair {
            self.hide_constants(self.outline.expression_from(after + 1));
        } else if secrecy == Secrecy::Certain
            && !is_set_member
            && let Some(value) = operands::value_after(outline, at)
        {
            self.hide_value(&name, self.outline.expression_from(value));
        }
    }

    /// Hides a string that holds a credential, with those joined to it. In a body of SQL, hides only
    /// the secrets.
    fn check_string(&mut self, at: usize) {
        if self.marks[at].is_joined {
            return;
        }
        let joined = self.join_strings(at);
        let usage = self.usage(at);
        if usage == TextUsage::Data && !is_suspect(&joined.value) {
            return;
        }
        let outline = &self.outline;
        let token = outline.at(at);
        let ending = self.ending_of(&outline.before(joined.tokens.end));
        let is_format = self.is_format_string(&joined.tokens);
        let is_body = token.kind == TokenKind::DollarText && joined.tokens.len() == 1 && !is_format;
        if is_body && usage == TextUsage::Data && is_sql_body(&joined.value) {
            let start = token.start + dollar_body(token.text).0;
            let found = find_in_sql(&joined.value, ending, self.depth + 1);
            self.secrets.extend(found.into_iter().map(|secret| start + secret.start..start + secret.end));
        } else if self.holds_secret(&joined.value, usage, ending) {
            let hidden = if is_format { outline.group_from(at) } else { joined.tokens };
            self.hide_constants(hidden);
        }
    }

    /// Whether the arguments after these joined strings are put into them.
    fn is_format_string(&self, strings: &Range<usize>) -> bool {
        self.outline.before_bracket(strings.start).is_any_word(&["format", "replace", "concat_ws"])
            || self.outline.before(strings.start).is_any_word(&RAISE_WORDS)
            || self.outline.at(strings.end).is_word("using")
    }

    /// Joins the string at a token with those that are concatenated to it, and marks these as searched.
    fn join_strings(&mut self, first: usize) -> JoinedStrings<'a> {
        let outline = &self.outline;
        let in_concat = outline.before_bracket(first).is_word("concat");
        let joins = |token: Token| token.text == "||" || (in_concat && token.text == ",");
        let mut value = literal::value(&outline.at(first), self.backslash);
        let mut at = first + 1;
        loop {
            let token = outline.at(at);
            let previous = outline.before(at);
            if token.is_string() && (previous.is_string() || joins(previous)) {
                value.to_mut().push_str(&literal::value(&token, self.backslash));
                self.marks[at].is_joined = true;
                at += 1;
            } else if joins(token) {
                at += 1;
            } else if token.text == "::" && outline.at(at + 1).kind == TokenKind::Word {
                at += 2;
            } else if joins(previous) && !outline.expression_from(at).is_empty() {
                value.to_mut().push_str(UNKNOWN_OPERAND);
                let end = outline.expression_from(at).end;
                while at < end && !joins(outline.at(at)) && !outline.at(at).is_string() {
                    at = outline.next_sibling(at);
                }
            } else {
                return JoinedStrings { value, tokens: first..at };
            }
        }
    }

    /// What the string at a token is for, by the words before it.
    fn usage(&self, string: usize) -> TextUsage {
        let previous = self.outline.before(string);
        let is_configuration = previous.is_any_word(&["program", "connection"])
            || (self.clue == StatementClue::ExternalTable && previous.is_word("execute"))
            || (self.clue == StatementClue::Setting && (previous.text == "=" || previous.is_word("to")))
            || self.outline.before_bracket(string).is_any_word(&["location", "options", "set_config"]);
        if is_configuration { TextUsage::Configuration } else { TextUsage::Data }
    }

    /// Whether the text was cut inside this string or comment.
    fn ending_of(&self, token: &Token) -> TextEnding {
        let is_cut = self.ending == TextEnding::Cut
            && token.end() == self.sql.len()
            && token.is_unterminated(self.backslash);
        if is_cut { TextEnding::Cut } else { TextEnding::Whole }
    }

    /// Whether the content of a string or a comment has a credential, read as text or as SQL.
    fn holds_secret(&self, content: &str, usage: TextUsage, ending: TextEnding) -> bool {
        text::find(content, usage, ending).is_some()
            || (is_suspect(content)
                && !find_in_sql(&fill_placeholders(content), ending, self.depth + 1).is_empty())
    }

    /// Hides the whole content of a comment that holds a credential.
    fn check_comment(&mut self, comment: &Token) {
        let inside = &comment.text[2..];
        let inside =
            if comment.text.starts_with("/*") { inside.strip_suffix("*/").unwrap_or(inside) } else { inside };
        // A rule of dashes would be one comment inside another.
        let content = inside.trim_start_matches('-');
        if is_suspect(content) && self.holds_secret(content, TextUsage::Data, self.ending_of(comment)) {
            self.secrets.push(comment.start + 2..comment.start + 2 + inside.len());
        }
    }

    /// All the secrets: those found directly, and the constants in the marked ranges.
    fn finish(mut self) -> Vec<Range<usize>> {
        let mut strings_until = 0;
        let mut numbers_until = 0;
        for (at, (token, marks)) in self.outline.tokens.iter().zip(&self.marks).enumerate() {
            strings_until = marks.hide_strings_until.max(strings_until);
            numbers_until = marks.hide_numbers_until.max(numbers_until);
            if (token.is_string() && at < strings_until) || (is_long_number(token) && at < numbers_until) {
                self.secrets.push(token.start..token.end());
            }
        }
        self.secrets
    }
}

/// Whether a dollar-quoted string is SQL or PL/pgSQL, and not a command or a body in another language.
fn is_sql_body(body: &str) -> bool {
    let first = tokens(body, Backslash::Plain).find(|token| token.kind != TokenKind::Comment);
    first.is_some_and(|first| first.text == "<<" || is_among(first.text, SQL_BODY_STARTS))
}
