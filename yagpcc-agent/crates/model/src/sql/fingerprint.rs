//! A quick fingerprint that texts differing only in their numbers share. It saves tokenising the
//! statements of a client that does not prepare them, which is most of the agent's work.

use xxhash_rust::xxh3::xxh3_128;

/// The longest text that gets a fingerprint.
/// Longer texts seldom repeat, and are cheap beside what the server spends on them.
const MAX_TEXT_BYTES: usize = 1024;

/// Whether digits beside this byte are part of a name or a parameter, and not a number of their own.
const fn joins_a_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$' || byte >= 0x80
}

/// The hash of `sql` with `0` in place of each number. `buffer` is scratch space.
///
/// Texts with one fingerprint have one template. It is `None` where that cannot be promised.
pub fn fingerprint(sql: &str, buffer: &mut Vec<u8>) -> Option<u128> {
    let bytes = sql.as_bytes();
    // Digits in a quoted name are part of the template, and a backslash is read differently in a cut text.
    if bytes.len() > MAX_TEXT_BYTES || memchr::memchr2(b'"', b'\\', bytes).is_some() {
        return None;
    }
    buffer.clear();
    let mut copied = 0;
    let mut at = 0;
    while let Some(found) = bytes[at..].iter().position(u8::is_ascii_digit) {
        let start = at + found;
        at = start + bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        let follows_word = bytes[..start].last().copied().is_some_and(joins_a_word);
        let precedes_word = bytes.get(at).copied().is_some_and(joins_a_word);
        if !follows_word && !precedes_word {
            buffer.extend_from_slice(&bytes[copied..start]);
            buffer.push(b'0');
            copied = at;
        }
    }
    buffer.extend_from_slice(&bytes[copied..]);
    Some(xxh3_128(buffer))
}
