//! The framing of the server's wire protocol, and the types of its messages.

/// A message begins with a type byte, and then a length that counts itself.
pub const HEADER_BYTES: usize = 5;
pub const READY_FOR_QUERY: &[u8] = b"Z\0\0\0\x05";

/// A message's type byte and its body.
pub type Message<'a> = (u8, &'a [u8]);

/// Splits the first message off, if it is whole.
pub fn first_message(bytes: &[u8]) -> Option<(Message<'_>, &[u8])> {
    let (&[kind, length @ ..], rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
    let (body, rest) = rest.split_at_checked((u32::from_be_bytes(length) as usize).checked_sub(4)?)?;
    Some(((kind, body), rest))
}

/// The messages of bytes that start where one starts.
pub fn forwards(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (message, rest) = first_message(bytes)?;
        bytes = rest;
        Some(message)
    })
}

/// The messages of a tail, the last one first.
///
/// A tail starts in the middle of some message, but it ends where one ends: the message before a
/// known boundary is the nearest one of a known type whose length reaches exactly there.
pub fn backwards<'a>(mut bytes: &'a [u8], kinds: &'static [u8]) -> impl Iterator<Item = (u8, &'a [u8])> {
    std::iter::from_fn(move || {
        let (start, message) = (0..bytes.len()).rev().find_map(|start| {
            let (message, rest) = first_message(&bytes[start..])?;
            if rest.is_empty() && kinds.contains(&message.0) { Some((start, message)) } else { None }
        })?;
        bytes = &bytes[..start];
        Some(message)
    })
}

/// The count that ends a command tag such as `INSERT 0 5`; 0 for one such as `BEGIN`.
pub fn rows_in_tag(tag: &[u8]) -> u64 {
    let tag = tag.strip_suffix(b"\0").unwrap_or(tag);
    let digits = tag.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    tag[tag.len() - digits..]
        .iter()
        .fold(0_u64, |rows, digit| rows.saturating_mul(10).saturating_add((digit - b'0').into()))
}

// The type bytes of the client's messages.
pub const BIND: u8 = b'B';
pub const CLOSE: u8 = b'C';
pub const DESCRIBE: u8 = b'D';
pub const EXECUTE: u8 = b'E';
pub const PARSE: u8 = b'P';
pub const QUERY: u8 = b'Q';
pub const SYNC: u8 = b'S';
/// Those, with Flush.
pub const REQUEST_TYPES: &[u8] = b"SQPBDECH";

// The type bytes of the server's messages.
pub const BIND_COMPLETE: u8 = b'2';
pub const PARSE_COMPLETE: u8 = b'1';
pub const COMMAND_COMPLETE: u8 = b'C';
pub const DATA_ROW: u8 = b'D';
pub const EMPTY_QUERY: u8 = b'I';
pub const PORTAL_SUSPENDED: u8 = b's';
/// The messages that can come just before `ReadyForQuery`.
pub const CLOSING_TYPES: &[u8] = b"CsISAN312Ttn";
/// The closing messages that say nothing of the execution: a changed parameter, a notification, a notice, and a
/// closed portal.
pub const INCIDENTAL_TYPES: &[u8] = b"SAN3";

/// Splits a C string off the start of a message's body. `None` if it does not end there.
pub fn split_string(body: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = memchr::memchr(0, body)?;
    Some((&body[..end], &body[end + 1..]))
}
