//! A statement's text: decoding it, hiding its secrets, and reducing it to a shape.
//!
//! [`Encoding`] turns the bytes that a client sent into a string, and [`Analyzer`] turns that into a
//! [`SqlText`]. It masks credentials first (`secrets`), and makes the template of what is left
//! (`template`). Both work on the tokens of `lexer`; nothing here parses SQL.

mod analyzer;
mod backslash;
mod comment_cache;
mod comments;
mod encoding;
mod ending;
mod fingerprint;
mod keywords;
mod lexer;
mod prepared;
mod reshaped;
mod secrets;
mod split;
mod stored;
mod template;
mod text;

pub use analyzer::Analyzer;
pub use encoding::Encoding;
pub use ending::{CUT_ENDING, TextEnding, split_cut_ending};
pub(crate) use lexer::{Backslash, Token, TokenKind, tokens};
pub use reshaped::{Reshaped, reshape_template};
pub use secrets::{STARS, holds_credential, mask_label, mask_plan};
pub use split::statement_ranges;
pub use stored::{mask_stored_message, mask_stored_plan, mask_stored_template, mask_stored_text};
pub use text::{Shape, SqlText};

#[cfg(test)]
mod tests;
