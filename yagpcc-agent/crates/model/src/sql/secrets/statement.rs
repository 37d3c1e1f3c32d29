//! Finds credentials by SQL's syntax: the values of secret names, the secret arguments of functions,
//! and the strings and comments that hold one.

use std::{borrow::Cow, ops::Range, sync::LazyLock};

use regex::bytes::Regex;

use super::{
    STARS, calls, find_in_sql, is_among, is_suspect, literal,
    names::{Secrecy, secrecy},
    outline::Outline,
    pattern,
    text::{self, Usage},
};
use crate::sql::{
    Ending,
    lexer::{Backslash, Kind, Token, dollar_body, tokens},
};

/// A shorter number beside a secret name is a count or a flag, and not a PIN.
const MIN_SECRET_DIGITS: usize = 4;

/// The most tokens between a name and its operator, as in `(pwd)::character varying(20) = `.
const MAX_TYPE_TOKENS: usize = 12;
const TYPE_WORDS: &str = "bpchar bytea char character citext constant not null set text uuid varchar varying";

/// A dollar-quoted string that begins with one of these is SQL, and only its secrets are hidden.
const BODY_STARTS: &str = "alter begin create declare delete insert select update";

/// Stands for an operand that is not a string where strings are joined.
const UNKNOWN_OPERAND: &str = "%s";

/// The secrets of `sql` under one reading of its backslashes, in no order.
pub fn find(sql: &str, backslash: Backslash, ending: Ending, depth: u32) -> Vec<Range<usize>> {
    let (comments, code): (Vec<_>, Vec<_>) =
        tokens(sql, backslash).partition(|token| token.kind == Kind::Comment);
    let mut search = Search {
        sql,
        backslash,
        ending,
        depth,
        marks: vec![Marks::default(); code.len()],
        outline: Outline::new(code),
        seen: Seen::default(),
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
struct Marks {
    /// Strings are hidden from this token up to that index.
    hide_strings_until: usize,
    hide_numbers_until: usize,
    /// It is a string that was searched together with an earlier one.
    is_joined: bool,
}

/// What kind of statement the words since the last semicolon show.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Seen {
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
struct Joined<'a> {
    value: Cow<'a, str>,
    tokens: Range<usize>,
}

struct Search<'a> {
    sql: &'a str,
    backslash: Backslash,
    ending: Ending,
    depth: u32,
    outline: Outline<'a>,
    /// One for each token of the outline.
    marks: Vec<Marks>,
    seen: Seen,
    /// The token after the last value without quotes that was hidden.
    plain_value_end: usize,
    /// Those found so far that are not whole constants, by their bytes.
    secrets: Vec<Range<usize>>,
}

impl<'a> Search<'a> {
    fn check_token(&mut self, at: usize) {
        let token = self.outline.at(at);
        match token.kind {
            Kind::Word | Kind::QuotedName => {
                self.note_keyword(at);
                self.check_name(at);
            }
            Kind::Text | Kind::DollarText => {
                self.check_string(at);
                self.check_string_as_name(at);
            }
            _ if token.text == "(" => self.check_column_list(at),
            _ if token.text == ";" => self.seen = Seen::Nothing,
            _ => {}
        }
    }

    fn note_keyword(&mut self, at: usize) {
        let token = self.outline.at(at);
        if token.is_any_word(&["role", "user", "group"])
            && self.outline.before(at).is_any_word(&["create", "alter"])
        {
            self.seen = Seen::Role;
        } else if token.is_word("external") {
            self.seen = Seen::ExternalTable;
        } else if token.is_word("update") {
            self.seen = Seen::Update(at);
        } else if token.is_word("set") && !matches!(self.seen, Seen::Update(_)) {
            self.seen = Seen::Setting;
        }
    }

    fn hide_strings(&mut self, tokens: Range<usize>) {
        if let Some(marks) = self.marks.get_mut(tokens.start) {
            marks.hide_strings_until = marks.hide_strings_until.max(tokens.end);
        }
    }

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
        if ends_value(token) || token.kind == Kind::Parameter || token.is_any_word(&["null", "default"]) {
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
        let names_setting = self.seen == Seen::Setting
            && outline.before(first_part).is_any_word(&["set", "local", "session"])
            && (next.text == "=" || next.is_word("to"));
        if names_setting {
            if secrecy(&self.sql[outline.at(first_part).start..token.end()]).is_some() {
                self.hide_constants(self.outline.expression_from(at + 2));
                self.hide_plain_value(at + 2);
            }
            return;
        }
        let Some(secrecy) = secrecy(name) else { return };
        let is_role_password = self.seen == Seen::Role
            && token.is_word("password")
            && !outline.before(at).is_any_word(&["role", "user", "group", "for"]);
        let is_option = outline.owner(at).is_word("options");
        if is_role_password || is_option || (secrecy == Secrecy::Certain && next.is_string()) {
            self.hide_plain_value(if next.text == "=" { at + 2 } else { at + 1 });
        }
        let names_argument = next.text == "=>" || next.text == ":";
        if secrecy == Secrecy::Certain || (secrecy == Secrecy::Likely && names_argument) {
            self.check_operands(at, name);
        }
    }

    /// Hides what a secret name is given or compared with, on either side of it.
    fn check_operands(&mut self, at: usize, name: &str) {
        if let Some(value) = self.value_after(at) {
            self.hide_value(name, self.outline.expression_from(value));
        }
        let first_part = self.outline.name_start(at);
        let previous = self.outline.before(first_part);
        if first_part >= 2 && (previous.text == "=" || previous.is_any_word(&["as", "into"])) {
            self.hide_value(name, self.outline.expression_to(first_part - 2));
        }
    }

    /// The first token of the value that is assigned to the name at a token, or compared with it.
    fn value_after(&self, name: usize) -> Option<usize> {
        let outline = &self.outline;
        let mut at = name + 1;
        while at < name + MAX_TYPE_TOKENS {
            let token = outline.at(at);
            let next = outline.at(at + 1);
            if token.text == ":" && next.text == "=" {
                return Some(at + 2);
            }
            if matches!(token.text, "=" | "=>" | "==" | "<>" | "!=" | "~~" | "~~*" | ":")
                || token.is_any_word(&["default", "like", "ilike", "in", "value"])
            {
                return Some(at + 1);
            }
            if token.is_word("distinct") && next.is_word("from") {
                return Some(at + 2);
            }
            if token.text == "::" {
                at += 2;
            } else if token.text == "(" {
                at = outline.next_sibling(at);
            } else if token.text == ")" || token.is_word("is") || is_among(token.text, TYPE_WORDS) {
                at += 1;
            } else {
                return None;
            }
        }
        None
    }

    fn check_call(&mut self, at: usize, function: &str) {
        let outline = &self.outline;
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
            source += 3;
        }
        let keyword = outline.at(source);
        let is_insert =
            outline.before(outline.name_start(opening.saturating_sub(1))).is_any_word(&["into", "as"]);
        if !(keyword.is_word("values") || keyword.text == "=" || (keyword.is_word("select") && is_insert)) {
            return;
        }
        let columns: Vec<Option<&str>> = outline
            .list_from(opening + 1)
            .into_iter()
            .map(|column| outline.at(column.start).text.trim_matches('"'))
            .map(|name| (secrecy(name) == Some(Secrecy::Certain)).then_some(name))
            .collect();
        if columns.iter().all(Option::is_none) {
            return;
        }
        for first_value in self.rows_after(source) {
            for (column, value) in columns.iter().zip(self.outline.list_from(first_value)) {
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

    /// A string can be a name too, as in `set_config('app.secret', 'x', true)` and `doc->>'pwd' = 'x'`.
    fn check_string_as_name(&mut self, at: usize) {
        static NAME: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[\w.{},$-]{1,128}$"));
        let outline = &self.outline;
        let name = literal::value(&outline.at(at), self.backslash);
        if !NAME.is_match(name.as_bytes()) {
            return;
        }
        let Some(secrecy) = secrecy(&name) else { return };
        if let Seen::Update(update) = self.seen
            && secrecy == Secrecy::Certain
            && outline.before(at).text == "="
        {
            // In a table of settings, the condition names the value that is set.
            self.hide_strings(update..at);
        }
        let outline = &self.outline;
        let after = if outline.at(at + 1).text == "::" { at + 3 } else { at + 1 };
        let owner = outline.owner(at);
        let is_set_member = owner.is_word("in")
            || outline.parent(at).is_some_and(|array| outline.owner(array).is_any_word(&["any", "all"]));
        let is_paired = outline.at(after).text == "," && outline.parent(at).is_some() && !is_set_member;
        let counts_in_pair =
            secrecy > Secrecy::Possible || owner.is_word("set_config") || name.contains(['.', '-']);
        if is_paired && counts_in_pair {
            self.hide_constants(self.outline.expression_from(after + 1));
        } else if secrecy == Secrecy::Certain
            && !is_set_member
            && let Some(value) = self.value_after(at)
        {
            self.hide_value(&name, self.outline.expression_from(value));
        }
    }

    fn check_string(&mut self, at: usize) {
        if self.marks[at].is_joined {
            return;
        }
        let joined = self.join_strings(at);
        let usage = self.usage(at);
        if usage == Usage::Data && !is_suspect(&joined.value) {
            return;
        }
        let outline = &self.outline;
        let token = outline.at(at);
        let ending = self.ending_of(&outline.before(joined.tokens.end));
        // The arguments after these are put into the string.
        let is_format = outline.owner(at).is_any_word(&["format", "replace", "concat_ws"])
            || outline.before(at).is_any_word(&[
                "raise",
                "exception",
                "warning",
                "notice",
                "info",
                "log",
                "debug",
            ])
            || outline.at(joined.tokens.end).is_word("using");
        let is_body = token.kind == Kind::DollarText && joined.tokens.len() == 1 && !is_format;
        if is_body && usage == Usage::Data && is_sql_body(&joined.value) {
            let start = token.start + dollar_body(token.text).0;
            let found = find_in_sql(&joined.value, ending, self.depth + 1);
            self.secrets.extend(found.into_iter().map(|secret| start + secret.start..start + secret.end));
        } else if self.holds_secret(&joined.value, usage, ending) {
            let hidden = if is_format { outline.group_from(at) } else { joined.tokens };
            self.hide_constants(hidden);
        }
    }

    fn join_strings(&mut self, first: usize) -> Joined<'a> {
        let outline = &self.outline;
        let in_concat = outline.owner(first).is_word("concat");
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
            } else if token.text == "::" && outline.at(at + 1).kind == Kind::Word {
                at += 2;
            } else if joins(previous) && !outline.expression_from(at).is_empty() {
                value.to_mut().push_str(UNKNOWN_OPERAND);
                let end = outline.expression_from(at).end;
                while at < end && !joins(outline.at(at)) && !outline.at(at).is_string() {
                    at = outline.next_sibling(at);
                }
            } else {
                return Joined { value, tokens: first..at };
            }
        }
    }

    fn usage(&self, string: usize) -> Usage {
        let previous = self.outline.before(string);
        let is_configuration = previous.is_any_word(&["program", "connection"])
            || (self.seen == Seen::ExternalTable && previous.is_word("execute"))
            || (self.seen == Seen::Setting && (previous.text == "=" || previous.is_word("to")))
            || self.outline.owner(string).is_any_word(&["location", "options", "set_config"]);
        if is_configuration { Usage::Configuration } else { Usage::Data }
    }

    /// Whether the text was cut inside this string or comment.
    fn ending_of(&self, token: &Token) -> Ending {
        let is_cut = self.ending == Ending::Cut
            && token.end() == self.sql.len()
            && token.is_unterminated(self.backslash);
        if is_cut { Ending::Cut } else { Ending::Whole }
    }

    /// Whether the content of a string or a comment has a credential, read as text or as SQL.
    fn holds_secret(&self, content: &str, usage: Usage, ending: Ending) -> bool {
        text::find(content, usage, ending).is_some()
            || (is_suspect(content)
                && !find_in_sql(&fill_placeholders(content), ending, self.depth + 1).is_empty())
    }

    fn check_comment(&mut self, comment: &Token) {
        let inside = &comment.text[2..];
        let inside =
            if comment.text.starts_with("/*") { inside.strip_suffix("*/").unwrap_or(inside) } else { inside };
        // A rule of dashes would be one comment inside another.
        let content = inside.trim_start_matches('-');
        if is_suspect(content) && self.holds_secret(content, Usage::Data, self.ending_of(comment)) {
            self.secrets.push(comment.start + 2..comment.start + 2 + inside.len());
        }
    }

    fn finish(mut self) -> Vec<Range<usize>> {
        let mut strings_until = 0;
        let mut numbers_until = 0;
        for (at, (token, marks)) in self.outline.tokens.iter().zip(&self.marks).enumerate() {
            strings_until = marks.hide_strings_until.max(strings_until);
            numbers_until = marks.hide_numbers_until.max(numbers_until);
            let is_long_number = token.kind == Kind::Number && token.text.len() >= MIN_SECRET_DIGITS;
            if (token.is_string() && at < strings_until) || (is_long_number && at < numbers_until) {
                self.secrets.push(token.start..token.end());
            }
        }
        self.secrets
    }
}

/// Whether a dollar-quoted string is SQL or PL/pgSQL, and not a command or a body in another language.
fn is_sql_body(body: &str) -> bool {
    let first = tokens(body, Backslash::Plain).find(|token| token.kind != Kind::Comment);
    first.is_some_and(|first| first.text == "<<" || is_among(first.text, BODY_STARTS))
}
