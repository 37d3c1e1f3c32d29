//! Joins an `EXECUTE` to the SQL that it runs, so that the name of a prepared statement is not all of its shape.

use std::{num::NonZeroU32, ops::Range};

use super::{
    analyzer::Analyzer,
    ending::{TextEnding, split_cut_ending},
    lexer::{Backslash, Token, TokenKind, tokens},
    secrets::{self, HiddenWords},
    split::statement_ranges,
    template::without_counters,
    text::SqlText,
};

/// The length to which the server cuts a name.
const MAX_NAME_BYTES: usize = 63;

impl SqlText {
    /// The name of the prepared statement that this text runs, as the server folds it.
    ///
    /// The text is one `EXECUTE`, by itself or in an `EXPLAIN` or a `CREATE TABLE AS`.
    pub fn executed_name(&self) -> Option<String> {
        let template = &*self.shape.template;
        let is_wrapper = template.starts_with("explain ") || template.starts_with("create ");
        if self.several
            || !(template.starts_with("execute ") || (is_wrapper && template.contains(" execute ")))
        {
            return None;
        }
        let sent = self.as_sent();
        let name = executed_token(sent, TextEnding::from_cut(self.cut))?;
        let may_go_on = self.cut && name.end() == sent.len();
        if may_go_on { None } else { folded_name(&name) }
    }
}

impl Analyzer {
    /// The text of an `EXECUTE`, followed by a comment with the SQL that it runs. Its template has that SQL too.
    ///
    /// `prepared_source` is the string that held the `PREPARE`, or the SQL of a Parse message. If the SQL is not
    /// in it, `execute` is returned as it is.
    pub fn executing(&mut self, execute: &SqlText, prepared_source: &SqlText) -> SqlText {
        let body = execute.executed_name().and_then(|name| prepared_sql(prepared_source, &name));
        let Some(body) = body.filter(|_| execute.sent_bytes.is_none()) else { return execute.clone() };
        let is_body_cut = prepared_source.cut && body.end >= prepared_source.text.trim_end().len();
        let prepared = self.analyze(&prepared_source.text[body], TextEnding::from_cut(is_body_cut));
        let cut = execute.cut || prepared.cut;

        // Only the prepared SQL shows whether an argument is a credential.
        let arguments = if secrets::has_secret_parameter(&prepared.text) {
            secrets::all_possible_secrets(&execute.text, TextEnding::from_cut(execute.cut))
        } else {
            Vec::new()
        };
        let sent = secrets::replace(split_cut_ending(&execute.text).0, &arguments);
        let template = with_comment(
            &without_statement_number(split_cut_ending(&execute.shape.template).0),
            split_cut_ending(&prepared.shape.template).0,
        );
        SqlText {
            text: with_comment(&sent, split_cut_ending(&prepared.text).0).into(),
            shape: self.shape_of_template(&template, cut),
            cut,
            masked: execute.masked || prepared_source.masked || !arguments.is_empty(),
            hidden: HiddenWords::of(&execute.text, &arguments)
                .union(&execute.hidden)
                .union(&prepared_source.hidden),
            // The request that prepared a statement need not be the one that executes it.
            tags: execute.tags.or(&prepared.tags.for_sums()),
            sent_bytes: u32::try_from(sent.len()).ok().and_then(NonZeroU32::new),
            ..execute.clone()
        }
    }
}

/// The name after `EXECUTE`, if a statement runs a prepared one.
fn executed_token(sql: &str, ending: TextEnding) -> Option<Token<'_>> {
    let mut words = outer_tokens(sql, ending);
    let mut word = words.find(|word| !word.is_any_word(&["explain", "analyze", "analyse", "verbose"]))?;
    if word.is_word("create") {
        words.find(|word| word.is_word("as"))?;
        word = words.next()?;
    }
    words.next().filter(|_| word.is_word("execute"))
}

/// The template of an `EXECUTE` without any counter in the name. Only where the SQL is known can that go.
fn without_statement_number(template: &str) -> String {
    let mut general = template.to_owned();
    if let Some(name) = executed_token(template, TextEnding::Cut)
        && let Some(replacement) = without_counters(name.text)
    {
        general.replace_range(name.start..name.end(), &replacement);
    }
    general
}

/// The tokens that lie outside all parentheses, without the comments.
fn outer_tokens(sql: &str, ending: TextEnding) -> impl Iterator<Item = Token<'_>> {
    let mut depth = 0_usize;
    tokens(sql, Backslash::infer(sql, ending)).filter(move |token| {
        match token.text {
            "(" => depth += 1,
            ")" => depth = depth.saturating_sub(1),
            _ => return depth == 0 && token.kind != TokenKind::Comment,
        }
        false
    })
}

/// The name that a token stands for.
fn folded_name(token: &Token) -> Option<String> {
    let mut name = match token.kind {
        TokenKind::Word => token.text.to_ascii_lowercase(),
        TokenKind::QuotedName => token.text.strip_prefix('"')?.strip_suffix('"')?.replace("\"\"", "\""),
        _ => return None,
    };
    name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
    Some(name)
}

/// Where in its source the SQL of the prepared statement `name` lies.
fn prepared_sql(source: &SqlText, name: &str) -> Option<Range<usize>> {
    let ending = TextEnding::from_cut(source.cut);
    let statements = statement_ranges(&source.text);
    let first_word = outer_tokens(&source.text, ending).next()?;
    if statements.len() == 1 && !first_word.is_word("prepare") {
        return Some(0..source.text.trim_end().len());
    }
    // A name that is prepared again in one string has been deallocated in between.
    statements.into_iter().rev().find_map(|statement| {
        let text = &source.text[statement.clone()];
        let mut words = outer_tokens(text, ending);
        let is_wanted = words.next()?.is_word("prepare") && folded_name(&words.next()?)? == name;
        let keyword = words.next().filter(|word| is_wanted && word.is_word("as"))?;
        let body = text[keyword.end()..].trim_start();
        (!body.is_empty()).then(|| statement.end - body.len()..statement.end)
    })
}

/// `statement` followed by a comment that holds `content`, which can neither end that comment nor open another.
fn with_comment(statement: &str, content: &str) -> String {
    let may_end_in_comment = statement.lines().next_back().is_some_and(|line| line.contains("--"));
    let opening = if may_end_in_comment { "\n/* " } else { " /* " };
    [statement, opening, &content.replace("/*", "/ *").replace("*/", "* /"), " */"].concat()
}
