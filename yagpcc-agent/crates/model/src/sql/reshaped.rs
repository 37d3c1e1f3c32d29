//! Works out the present shape of a statement that an earlier release stored under another.

use super::{
    ending::{TextEnding, split_cut_ending},
    lexer::{Backslash, TokenKind, tokens},
    template::{self, GeneratedNames},
    text::Shape,
};

/// What becomes of the rows that have a stored template.
#[derive(Debug, PartialEq, Eq)]
pub struct Reshaped {
    /// The shape that the template has now, if that is another.
    pub shape: Option<Shape>,
    /// If the template lacks the code of a `DO`, a row that has its own text gets its shape from that. Those
    /// texts have this ending.
    pub text_ending: Option<TextEnding>,
}

/// What the present rules make of a stored template. A template that they have made stays as it is.
pub fn reshape_template(stored: &str) -> Reshaped {
    let (sql, cut_ending) = split_cut_ending(stored);
    // Only the present rules put a block's code or prepared SQL in a template.
    let is_present = tokens(sql, Backslash::Plain)
        .any(|token| matches!(token.kind, TokenKind::DollarText | TokenKind::Comment));
    if is_present {
        return Reshaped { shape: None, text_ending: None };
    }
    let ending = TextEnding::from_cut(!cut_ending.is_empty());
    let mut template = String::new();
    template::write(sql, ending, GeneratedNames::Replace, &mut template);
    template.push_str(cut_ending);
    Reshaped {
        shape: (template != stored.trim_end() && !template.is_empty()).then(|| Shape::of(&template)),
        text_ending: template::has_unread_block(sql).then_some(ending),
    }
}
