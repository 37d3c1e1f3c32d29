//! The quick test that spares most texts the search for credentials.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::{calls, matching::pattern, names, text};

/// Whether a text is worth searching. Most are not, and this is all that they cost.
///
/// The answer must not depend on the value or the length of a number, since texts that differ only
/// in those share an entry in the cache of shapes.
#[inline]
pub fn is_suspect(text: &str) -> bool {
    static HINT: LazyLock<Regex> = LazyLock::new(|| {
        // A name can be escaped, or divided between two strings.
        let disguises = r"\\|%[0-9]|\|\||'\s+'|concat";
        let role_statement = r"(create|alter)\s+(role|user|group)";
        pattern(&[names::HINT, text::HINT, &calls::hint(), "identified", role_statement, disguises].join("|"))
    });
    HINT.is_match(text.as_bytes())
}
