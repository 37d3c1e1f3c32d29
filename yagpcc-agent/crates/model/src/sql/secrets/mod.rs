//! Finds credentials and hides them. Where it cannot tell what belongs to one, it hides more.
//!
//! `statement` goes by SQL's syntax, and `text` by that of what a string can hold: URLs, connection
//! strings, JSON and shell commands. A string with a credential anywhere in it is hidden whole. Each
//! search takes time in proportion to the length of its text.
//!
//! `hint` decides whether a text is searched at all, and `mask` replaces what was found. `message` and
//! `plan` apply the searches to error messages and plans.

mod calls;
mod hidden_words;
mod hint;
mod literal;
mod mask;
mod matching;
mod message;
mod names;
mod operands;
mod outline;
mod plan;
mod statement;
mod text;

pub use hidden_words::HiddenWords;
pub use hint::is_suspect;
pub use literal::value as string_value;
pub use mask::{MASK, STARS, all_possible_secrets, all_strings, replace};
pub use matching::is_among;
pub use message::{
    Quotes, first_secret_in_text, has_secret_parameter, mask_label, mask_message, mask_tag,
    may_quote_secret_parameter, quoted_part,
};
pub use plan::{mask_plan, mask_plan_strings};
pub use statement::{find, holds_credential, is_not_sql};

#[cfg(test)]
mod tests;
