//! A statement's text after analysis: masked, with its shape.

use std::{borrow::Cow, num::NonZeroU32, sync::Arc};

use xxhash_rust::xxh3::xxh3_64;

use super::{
    ending::{TextEnding, split_cut_ending},
    secrets::{self, HiddenWords},
    split::statement_ranges,
};
use crate::Tags;

/// What statements that differ only in constants and layout have in common.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Shape {
    /// The hash of the template, served as `query_id`. It is 0 for an empty template.
    pub id: u64,
    /// The statement in lower case and uniform spacing, with a placeholder for each constant.
    /// If the text was cut, it ends in [`super::CUT_ENDING`].
    pub template: Box<str>,
}

impl Shape {
    pub(super) fn of(template: &str) -> Self {
        Self { id: Self::id_of(template), template: template.into() }
    }

    pub(super) fn id_of(template: &str) -> u64 {
        if template.is_empty() { 0 } else { xxh3_64(template.as_bytes()) }
    }
}

/// A statement's text as it is served.
#[derive(Clone, Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct SqlText {
    /// The text with its credentials masked, or if constants are redacted, the template with its names as they were.
    pub text: Arc<str>,
    pub shape: Arc<Shape>,
    /// The statement goes on past the end of `text`.
    pub cut: bool,
    /// Only this copy has been shortened, for a listing. The shape is that of the text as it was read.
    pub shortened: bool,
    /// Something in the text was hidden.
    pub masked: bool,
    /// The words of the statement's credentials, by which an error message that repeats one is recognised.
    pub hidden: HiddenWords,
    /// The text holds more than one statement.
    pub several: bool,
    /// The tags in its comments.
    pub tags: Tags,
    /// How much of `text` the client sent, if the rest is a comment with the SQL that an `EXECUTE` runs.
    pub sent_bytes: Option<NonZeroU32>,
}

impl SqlText {
    /// The text without the prepared SQL that [`super::Analyzer::executing`] has added to it.
    pub fn as_sent(&self) -> &str {
        self.sent_bytes.and_then(|bytes| self.text.get(..bytes.get() as usize)).unwrap_or(&self.text)
    }

    /// Whether any statement in the text is a `DECLARE`.
    pub fn declares_cursor(&self) -> bool {
        let template = &*self.shape.template;
        template.contains("declare ")
            && statement_ranges(template).into_iter().any(|range| template[range].starts_with("declare "))
    }

    /// Whether it begins with a utility command, other than one that begins or ends a transaction.
    pub fn is_utility_work(&self) -> bool {
        const OTHERS: [&str; 11] = [
            "select", "insert", "update", "delete", "with", "values", "table", "begin", "commit", "end",
            "rollback",
        ];
        let word = self
            .shape
            .template
            .split(|letter: char| !letter.is_ascii_alphabetic())
            .next()
            .unwrap_or_default();
        !word.is_empty() && !OTHERS.iter().any(|other| other.eq_ignore_ascii_case(word))
    }

    /// Whether the text could not be read at all.
    pub fn is_missing(&self) -> bool {
        self.text.is_empty()
    }

    /// The memory that the text, the template, the hidden words and the tags take.
    pub fn bytes(&self) -> usize {
        self.text.len() + self.shape.template.len() + self.hidden.bytes() + self.tags.bytes()
    }

    /// Whether both can be the same statement, allowing for either being cut.
    pub fn matches(&self, other: &Self) -> bool {
        self.as_sent() == other.as_sent() || self.is_start_of(other) || other.is_start_of(self)
    }

    /// Whether this text is cut, and could have been cut from one that has the shape of `whole`.
    pub fn is_start_of_shape(&self, whole: &Self) -> bool {
        self.cut && whole.shape.template.starts_with(split_cut_ending(&self.shape.template).0)
    }

    /// Whether only the start of this text can be compared, and `whole` begins with that.
    fn is_start_of(&self, whole: &Self) -> bool {
        // The arguments of an `EXECUTE` may have been masked only once its SQL was known.
        let has_masked_arguments = self.sent_bytes.is_some() && self.as_sent().contains(secrets::MASK);
        if !self.cut && !has_masked_arguments {
            return false;
        }
        // A redacted text is a template, whose ending is no part of the statement.
        let mut compared = split_cut_ending(self.as_sent()).0.len();
        // What lies past the cut can decide whether a string is masked, so both are compared up to the
        // first mask.
        for sql in [self, whole] {
            if sql.masked
                && let Some(first_mask) = sql.text.find(secrets::MASK)
            {
                compared = compared.min(first_mask);
            }
        }
        whole.text.as_bytes().starts_with(&self.text.as_bytes()[..compared])
    }

    /// Whether the statement selects one constant, with or without a cast, and nothing else.
    fn selects_lone_constant(&self) -> bool {
        let (template, _) = split_cut_ending(&self.shape.template);
        let Some(rest) = template.strip_prefix("select $1") else { return false };
        rest.is_empty() || (rest.starts_with("::") && !rest.contains(" from "))
    }

    /// This text as that of a statement that runs inside `outer`.
    ///
    /// A function runs its expressions without the names that they are assigned to. So all strings are
    /// masked if the outer statement has a credential, and so is a string that is selected by itself.
    #[must_use]
    pub fn inside(self, outer: &Self) -> Self {
        if !outer.hidden.has_secrets() && !self.selects_lone_constant() {
            return self;
        }
        let strings = secrets::all_strings(self.as_sent(), TextEnding::from_cut(self.cut));
        Self {
            text: secrets::replace(self.as_sent(), &strings).into(),
            sent_bytes: None,
            // The outer one's credentials can also come as parameters, and show in an error or a plan.
            masked: self.masked || outer.masked || !strings.is_empty(),
            hidden: self.hidden.union(&outer.hidden),
            ..self
        }
    }

    /// An error message about this statement, without credentials and without the quoted values that
    /// the text hides. A syntax error can also quote a password from beyond a cut, or from SQL that a
    /// function built.
    pub fn censor<'a>(&self, message: &'a str, is_syntax_error: bool) -> Cow<'a, str> {
        let quotes_other_text =
            || secrets::quoted_part(message).is_some_and(|part| !self.text.contains(&message[part]));
        let quotes = if self.masked
            || self.is_missing()
            || (is_syntax_error && quotes_other_text())
            || secrets::may_quote_secret_parameter(&self.text, message)
        {
            secrets::Quotes::Hide
        } else {
            secrets::Quotes::Keep
        };
        secrets::mask_message(message, quotes, &self.hidden)
    }
}
