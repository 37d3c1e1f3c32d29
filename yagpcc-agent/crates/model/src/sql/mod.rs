//! A statement's text: decoding it, hiding its secrets, and reducing it to a shape.

mod backslash;
mod encoding;
mod lexer;
mod secrets;
mod skeleton;
mod split;
mod stored;
mod template;

use std::{borrow::Cow, sync::Arc};

pub use encoding::Encoding;
use foldhash::HashMap;
use secrets::HiddenWords;
pub use secrets::{mask_label, mask_plan};
pub use split::statement_ranges;
pub use stored::{mask_stored_message, mask_stored_plan, mask_stored_template, mask_stored_text};
use xxhash_rust::xxh3::xxh3_64;

/// Whether a text is all of its statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    Whole,
    /// The statement goes on past the end of the text, or may do so.
    Cut,
}

/// What statements that differ only in constants and layout have in common.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Shape {
    pub id: u64,
    pub template: Box<str>,
}

/// A statement's text as it is served.
#[derive(Clone, Debug, Default)]
pub struct SqlText {
    pub text: Arc<str>,
    pub shape: Arc<Shape>,
    /// The statement goes on past the end of `text`.
    pub cut: bool,
    /// Something in it was hidden.
    pub masked: bool,
    /// The words of its credentials, by which an error message that repeats one is recognised.
    pub hidden: HiddenWords,
    /// It holds more than one statement.
    pub several: bool,
}

impl SqlText {
    pub fn declares_cursor(&self) -> bool {
        let mut statements = self.shape.template.split(';');
        statements.any(|text| {
            text.trim_start().get(..8).is_some_and(|start| start.eq_ignore_ascii_case("declare "))
        })
    }

    /// Whether the text could not be read at all.
    pub fn is_missing(&self) -> bool {
        self.text.is_empty()
    }

    /// The memory that its texts take.
    pub fn bytes(&self) -> usize {
        self.text.len() + self.shape.template.len() + self.hidden.bytes()
    }

    /// Whether both can be the same statement, allowing for either being cut.
    pub fn matches(&self, other: &Self) -> bool {
        self.text == other.text || self.is_start_of(other) || other.is_start_of(self)
    }

    fn is_start_of(&self, whole: &Self) -> bool {
        if !self.cut {
            return false;
        }
        // What lies past the cut can decide whether a string is masked, so both are compared up to the first mask.
        let first_mask = |sql: &Self| if sql.masked { sql.text.find(secrets::MASK) } else { None };
        let compared =
            [first_mask(self), first_mask(whole)].into_iter().flatten().fold(self.text.len(), usize::min);
        whole.text.as_bytes().starts_with(&self.text.as_bytes()[..compared])
    }

    /// This text as that of a statement that runs inside `outer`.
    ///
    /// A function runs its expressions without the names that they are assigned to. So all strings are
    /// masked if the outer statement has a credential, and so is a string that is selected by itself.
    #[must_use]
    pub fn inside(self, outer: &Self) -> Self {
        let is_lone_constant = self
            .shape
            .template
            .strip_prefix("select $1")
            .is_some_and(|rest| rest.is_empty() || (rest.starts_with("::") && !rest.contains(" from ")));
        if !outer.hidden.has_secrets() && !is_lone_constant {
            return self;
        }
        let strings = secrets::all_strings(&self.text, if self.cut { Ending::Cut } else { Ending::Whole });
        Self {
            text: secrets::replace(&self.text, &strings).into(),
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

/// Whether masking would take anything out of a statement's text.
pub fn holds_credential(sql: &str) -> bool {
    secrets::is_suspect(sql) && !secrets::find(sql, Ending::Whole).is_empty()
}

/// Shapes are shared through a cache, which starts over when its templates pass this size.
const CACHE_BYTES: usize = 2 << 20;
const BYTES_PER_ENTRY: usize = 96;

/// Turns the text that a client sent into a [`SqlText`].
pub struct Analyzer {
    redact_constants: bool,
    template: String,
    shapes: HashMap<u64, Arc<Shape>>,
    /// By fingerprint, for single statements with nothing to hide.
    familiar: HashMap<u128, Arc<Shape>>,
    skeleton: Vec<u8>,
    cached_bytes: usize,
}

impl Analyzer {
    /// With `redact_constants`, the template stands in for the text.
    pub fn new(redact_constants: bool) -> Self {
        Self {
            redact_constants,
            template: String::new(),
            shapes: HashMap::default(),
            familiar: HashMap::default(),
            skeleton: Vec::new(),
            cached_bytes: 0,
        }
    }

    pub fn analyze(&mut self, sql: &str, cut: bool) -> SqlText {
        let fingerprint = skeleton::fingerprint(sql, &mut self.skeleton).filter(|_| !self.redact_constants);
        if let Some(shape) = fingerprint.and_then(|fingerprint| self.familiar.get(&fingerprint)) {
            return SqlText {
                text: sql.into(),
                shape: Arc::clone(shape),
                cut,
                masked: false,
                hidden: HiddenWords::default(),
                several: false,
            };
        }
        if self.cached_bytes > CACHE_BYTES {
            self.shapes.clear();
            self.familiar.clear();
            self.cached_bytes = 0;
        }
        let ending = if cut { Ending::Cut } else { Ending::Whole };
        let is_suspect = secrets::is_suspect(sql);
        let secrets = if is_suspect { secrets::find(sql, ending) } else { Vec::new() };
        let text = secrets::replace(sql, &secrets);
        // The template is made of the masked text, since a password without the right quotes looks like a name.
        let findings = template::write(&text, ending, &mut self.template);
        let shape = self.shape();
        if let Some(fingerprint) = fingerprint
            && !is_suspect
            && !findings.inner_semicolon
        {
            self.familiar.insert(fingerprint, Arc::clone(&shape));
            self.cached_bytes += BYTES_PER_ENTRY;
        }
        SqlText {
            several: findings.inner_semicolon && statement_ranges(&text).len() > 1,
            text: if self.redact_constants { self.template.as_str().into() } else { text.into() },
            shape,
            cut,
            masked: self.redact_constants || !secrets.is_empty(),
            hidden: HiddenWords::of(sql, &secrets),
        }
    }

    /// A plan as EXPLAIN prints it, with its credentials masked. `None` if no constant may show.
    pub fn conceal<'a>(&self, plan: &'a str) -> Option<Cow<'a, str>> {
        (!self.redact_constants).then(|| mask_plan(plan))
    }

    fn shape(&mut self) -> Arc<Shape> {
        let id = if self.template.is_empty() { 0 } else { xxh3_64(self.template.as_bytes()) };
        if let Some(shape) = self.shapes.get(&id).filter(|shape| *shape.template == self.template) {
            return Arc::clone(shape);
        }
        self.cached_bytes += self.template.len() + BYTES_PER_ENTRY;
        let shape = Arc::new(Shape { id, template: self.template.as_str().into() });
        self.shapes.insert(id, Arc::clone(&shape));
        shape
    }
}

#[cfg(test)]
mod tests;
