//! Analyses each statement's text, and caches the shapes so that a repeated statement costs little.

use std::{borrow::Cow, ops::Range, sync::Arc};

use foldhash::HashMap;

use super::{
    comment_cache::{CommentCache, Commented},
    comments::{read_tags, tags_of_comments},
    encoding::Encoding,
    ending::{CUT_ENDING, TextEnding},
    fingerprint::fingerprint,
    lexer::{Backslash, TokenKind, tokens},
    secrets::{self, HiddenWords, mask_plan},
    split::statement_ranges,
    template::{self, GeneratedNames},
    text::{Shape, SqlText},
};
use crate::Tags;

/// Shapes are shared through a cache, which starts over when its templates pass this size.
const MAX_CACHE_BYTES: usize = 2 << 20;
/// What a cache entry is reckoned to take, apart from its template.
const BYTES_PER_ENTRY: usize = 96;

/// Turns the text that a client sent into a [`SqlText`].
#[derive(Default)]
pub struct Analyzer {
    /// Whether the template is served in place of the text.
    redact_constants: bool,
    /// The template of the statement being analysed. The buffer is reused.
    template: String,
    shapes_by_id: HashMap<u64, Arc<Shape>>,
    /// The shapes of single statements with no tags and nothing to hide, which need not be tokenised again.
    shapes_by_fingerprint: HashMap<(u128, TextEnding), Arc<Shape>>,
    fingerprint_buffer: Vec<u8>,
    cached_bytes: usize,
    comments: CommentCache,
}

impl Analyzer {
    /// An analyzer that serves each statement's template in place of its text.
    pub fn redacting() -> Self {
        Self { redact_constants: true, ..Self::default() }
    }

    /// Decodes a text from its database's encoding, and analyses it.
    pub fn analyze_bytes(&mut self, bytes: &[u8], encoding: Encoding, ending: TextEnding) -> SqlText {
        self.analyze(&encoding.decode(bytes, ending), ending)
    }

    /// Masks a text and finds its shape.
    pub fn analyze(&mut self, sql: &str, ending: TextEnding) -> SqlText {
        if ending == TextEnding::Whole
            && let Some(parts) = Commented::split(sql)
            && let Some(text) = self.analyze_apart(sql, &parts)
        {
            return text;
        }
        self.analyze_in_one(sql, ending)
    }

    /// Analyses a statement and the comments around it each by itself. `None` if either has something to mask.
    fn analyze_apart(&mut self, sql: &str, parts: &Commented) -> Option<SqlText> {
        let tags = self.comments.tags(parts.leading)?.or(&self.comments.tags(parts.trailing)?);
        let bare = self.analyze_in_one(parts.statement, TextEnding::Whole);
        if bare.hidden.has_secrets() || secrets::is_not_sql(sql) {
            return None;
        }
        if self.redact_constants {
            return Some(SqlText { tags: tags.without_data(), ..bare });
        }
        Some(SqlText { text: sql.into(), tags, ..bare })
    }

    /// Analyses a text together with any comments in it.
    pub(super) fn analyze_in_one(&mut self, sql: &str, ending: TextEnding) -> SqlText {
        let cut = ending == TextEnding::Cut;
        let fingerprint =
            if self.redact_constants { None } else { fingerprint(sql, &mut self.fingerprint_buffer) };
        if let Some(fingerprint) = fingerprint
            && let Some(shape) = self.shapes_by_fingerprint.get(&(fingerprint, ending))
        {
            return SqlText {
                tags: Tags::default(),
                sent_bytes: None,
                text: sql.into(),
                shape: Arc::clone(shape),
                shortened: false,
                cut,
                masked: false,
                hidden: HiddenWords::default(),
                several: false,
            };
        }
        if self.cached_bytes > MAX_CACHE_BYTES {
            self.shapes_by_id.clear();
            self.shapes_by_fingerprint.clear();
            self.cached_bytes = 0;
        }
        let is_suspect = secrets::is_suspect(sql);
        let secrets = if is_suspect { secrets::find(sql, ending) } else { Vec::new() };
        let text = secrets::replace(sql, &secrets);
        // The template is made of the masked text, since a password without the right quotes looks like
        // a name.
        let findings = template::write(&text, ending, GeneratedNames::Replace, &mut self.template);
        self.end_template(cut && !sql.is_empty());
        let shape = self.intern_shape();
        // A comment with a credential is masked whole, so its other tags are only in the original.
        let tags = read_tags(sql, ending);
        if let Some(fingerprint) = fingerprint
            && !is_suspect
            && !findings.inner_semicolon
            && !findings.has_block
            && tags.is_empty()
        {
            self.shapes_by_fingerprint.insert((fingerprint, ending), Arc::clone(&shape));
            self.cached_bytes += BYTES_PER_ENTRY;
        }
        if self.redact_constants && findings.replaced_name {
            // A name is no constant, and it tells which table or prepared statement is meant.
            template::write(&text, ending, GeneratedNames::Keep, &mut self.template);
            self.end_template(cut);
        }
        SqlText {
            tags: if self.redact_constants { tags.without_data() } else { tags },
            sent_bytes: None,
            several: findings.inner_semicolon && statement_ranges(&text).len() > 1,
            text: if self.redact_constants { self.template.as_str().into() } else { text.into() },
            shape,
            shortened: false,
            cut,
            masked: self.redact_constants || !secrets.is_empty(),
            hidden: HiddenWords::of(sql, &secrets),
        }
    }

    /// The statement that lies at `range` in a string of several. It has the tags of its own comments, and for
    /// other keys those of the string, since a library tags a string once.
    pub fn statement_in(&mut self, whole: &SqlText, range: Range<usize>) -> SqlText {
        let cut = whole.cut && range.end >= whole.text.trim_end().len();
        let part = self.analyze(&whole.text[range.clone()], TextEnding::from_cut(cut));
        let mut tags = part.tags.clone();
        if !whole.tags.is_empty() {
            let after = tokens(&whole.text[range.end..], Backslash::Plain);
            let trailing = after.take_while(|token| token.kind == TokenKind::Comment);
            tags = tags.or(&tags_of_comments(trailing.map(|comment| comment.text))).or(&whole.tags);
        }
        // The whole string has been masked already, so the part's own analysis finds no credential.
        SqlText { masked: whole.masked, hidden: whole.hidden.clone(), tags, ..part }
    }

    /// The shared shape of a template that has been put together from others.
    pub(super) fn shape_of_template(&mut self, template: &str, is_cut: bool) -> Arc<Shape> {
        template.clone_into(&mut self.template);
        self.end_template(is_cut);
        self.intern_shape()
    }

    /// Whether no constant may show in a text or a plan.
    pub const fn redacts_constants(&self) -> bool {
        self.redact_constants
    }

    /// A plan as EXPLAIN prints it, with its credentials masked. `None` if no constant may show.
    pub fn conceal<'a>(&self, plan: &'a str) -> Option<Cow<'a, str>> {
        if self.redact_constants { None } else { Some(mask_plan(plan)) }
    }

    /// Gives the template of a cut text an ending of its own, so that it never shares a shape with a whole text.
    fn end_template(&mut self, is_cut: bool) {
        if is_cut {
            self.template.push_str(CUT_ENDING);
        } else if self.template.ends_with(CUT_ENDING) {
            // A template has no comments, so only a quoted name that is never closed can end like this.
            self.template.push(' ');
        }
    }

    /// The shared shape of the template that was last written.
    fn intern_shape(&mut self) -> Arc<Shape> {
        let id = Shape::id_of(&self.template);
        if let Some(shape) = self.shapes_by_id.get(&id)
            && *shape.template == self.template
        {
            return Arc::clone(shape);
        }
        self.cached_bytes += self.template.len() + BYTES_PER_ENTRY;
        let shape = Arc::new(Shape { id, template: self.template.as_str().into() });
        self.shapes_by_id.insert(id, Arc::clone(&shape));
        shape
    }
}
