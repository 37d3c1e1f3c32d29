//! A statement's text: decoding it, hiding its secrets, and reducing it to a shape.

mod encoding;
mod lexer;
mod secrets;
mod skeleton;
mod split;
mod template;

use std::{borrow::Cow, sync::Arc};

pub use encoding::Encoding;
use foldhash::HashMap;
pub use split::statement_ranges;
use xxhash_rust::xxh3::xxh3_64;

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
        self.text.len() + self.shape.template.len()
    }

    /// Whether both can be the same statement, allowing for either being cut.
    pub fn matches(&self, other: &Self) -> bool {
        let is_start_of = |part: &Self, whole: &Self| part.cut && whole.text.starts_with(&*part.text);
        self.text == other.text || is_start_of(self, other) || is_start_of(other, self)
    }

    /// An error message about this statement, without the quoted values that the text hides. A
    /// syntax error can also quote a password from beyond a cut, or from SQL that a function built.
    pub fn censor<'a>(&self, message: &'a str, is_syntax_error: bool) -> Cow<'a, str> {
        let Some((before, rest)) = message.split_once('"') else { return message.into() };
        let (quoted, after) = rest.rsplit_once('"').unwrap_or((rest, ""));
        if self.masked || self.is_missing() || (is_syntax_error && !self.text.contains(quoted)) {
            return format!("{before}\"********\"{after}").into();
        }
        message.into()
    }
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
                several: false,
            };
        }
        if self.cached_bytes > CACHE_BYTES {
            self.shapes.clear();
            self.familiar.clear();
            self.cached_bytes = 0;
        }
        let findings = template::write(sql, &mut self.template);
        let mut text = if findings.may_hold_secret { secrets::mask(sql, cut) } else { Cow::Borrowed(sql) };
        if let Cow::Owned(masked) = &text {
            // A password in the wrong quotes looks like a name, which a template would keep.
            template::write(masked, &mut self.template);
        }
        if self.redact_constants {
            text = Cow::Owned(self.template.clone());
        }
        let shape = self.shape();
        if let Some(fingerprint) =
            fingerprint.filter(|_| !findings.may_hold_secret && !findings.inner_semicolon)
        {
            self.familiar.insert(fingerprint, Arc::clone(&shape));
            self.cached_bytes += BYTES_PER_ENTRY;
        }
        SqlText {
            masked: matches!(text, Cow::Owned(_)),
            text: text.into(),
            shape,
            cut,
            several: findings.inner_semicolon && statement_ranges(sql).len() > 1,
        }
    }

    /// Another's text that quotes SQL, such as a plan, with its passwords masked. `None` if no constant may show.
    pub fn conceal<'a>(&self, text: &'a str) -> Option<Cow<'a, str>> {
        (!self.redact_constants).then(|| secrets::mask(text, false))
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
