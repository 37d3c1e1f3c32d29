//! Works out the present shape of a statement that an earlier release stored under another.

use super::{
    analyzer::Analyzer,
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
    /// The template lacks the code of a `DO`, so a row that has its own text gets its shape from that.
    pub depends_on_text: bool,
}

/// What the present rules make of a stored template. A template that they have made stays as it is.
pub fn reshape_template(stored: &str) -> Reshaped {
    let (sql, cut_ending) = split_cut_ending(stored);
    // Only the present rules put a block's code or prepared SQL in a template.
    let is_present = tokens(sql, Backslash::Plain)
        .any(|token| matches!(token.kind, TokenKind::DollarText | TokenKind::Comment));
    if is_present {
        return Reshaped { shape: None, depends_on_text: false };
    }
    let mut template = String::new();
    template::write(sql, ending_of(stored), GeneratedNames::Replace, &mut template);
    template.push_str(cut_ending);
    Reshaped {
        shape: (template != stored.trim_end() && !template.is_empty()).then(|| Shape::of(&template)),
        depends_on_text: template::has_unread_block(sql),
    }
}

/// The present shape of a stored text, whose stored template tells whether it was cut.
pub fn reshape_text(analyzer: &mut Analyzer, text: &str, stored_template: &str) -> Shape {
    Shape::of(&analyzer.analyze(text, ending_of(stored_template)).shape.template)
}

fn ending_of(template: &str) -> TextEnding {
    TextEnding::from_cut(!split_cut_ending(template).1.is_empty())
}
