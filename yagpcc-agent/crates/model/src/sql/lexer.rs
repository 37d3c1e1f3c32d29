//! Splits SQL into tokens by PostgreSQL's lexical rules. Any text is accepted, cut text too.

use memchr::{memchr, memchr2, memmem};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A keyword or a bare identifier.
    Word,
    QuotedName,
    Number,
    /// In single quotes, with any prefix.
    Text,
    DollarText,
    Parameter,
    Operator,
    Comment,
    /// One of `( ) [ ] , ; . :`, or `::`, or a character that SQL has no use for.
    Punctuation,
}

/// What a backslash means in a string without the prefix `E`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backslash {
    /// It is a character like any other, as with `standard_conforming_strings` on.
    Plain,
    /// It escapes the next character, as with that setting off.
    Escapes,
    /// A string whose end depends on the setting runs to the end of the text.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub kind: Kind,
    pub start: usize,
    pub text: &'a str,
}

impl Token<'_> {
    pub fn is_word(&self, word: &str) -> bool {
        self.kind == Kind::Word && self.text.eq_ignore_ascii_case(word)
    }

    pub fn is_any_word(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.is_word(word))
    }

    pub const fn is_string(&self) -> bool {
        matches!(self.kind, Kind::Text | Kind::DollarText)
    }

    pub const fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// Whether it is a string, a quoted name or a comment that would take in whatever came next.
    pub fn is_unterminated(&self, backslash: Backslash) -> bool {
        let longer = [self.text.as_bytes(), b" "].concat();
        token(&longer, backslash).1 > self.text.len()
    }
}

pub fn tokens(sql: &str, backslash: Backslash) -> impl Iterator<Item = Token<'_>> + Clone {
    let bytes = sql.as_bytes();
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = next + bytes[next..].iter().position(|byte| !matches!(byte, b' ' | b'\t'..=b'\r'))?;
        let (kind, len) = token(&bytes[start..], backslash);
        next = start + len;
        Some(Token { kind, start, text: &sql[start..next] })
    })
}

/// The first token of `rest`. It ends at an ASCII byte or at the end, so on a character boundary.
#[inline]
fn token(rest: &[u8], backslash: Backslash) -> (Kind, usize) {
    match rest {
        [b'\'', ..] => (Kind::Text, plain_string(rest, 0, backslash)),
        [b'n' | b'N', b'\'', ..] => (Kind::Text, plain_string(rest, 1, backslash)),
        [b'e' | b'E', b'\'', ..] => (Kind::Text, quoted(rest, 1, true)),
        [b'b' | b'B' | b'x' | b'X', b'\'', ..] => (Kind::Text, quoted(rest, 1, false)),
        [b'u' | b'U', b'&', b'\'', ..] => (Kind::Text, quoted(rest, 2, false)),
        [b'"', ..] => (Kind::QuotedName, quoted(rest, 0, false)),
        [b'u' | b'U', b'&', b'"', ..] => (Kind::QuotedName, quoted(rest, 2, false)),
        [b'a'..=b'z' | b'A'..=b'Z' | b'_' | 0x80.., ..] => {
            (Kind::Word, run(rest, 1, |b| is_word_byte(b) || b == b'$'))
        }
        [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => (Kind::Number, number(rest)),
        [b'$', b'0'..=b'9', ..] => (Kind::Parameter, run(rest, 1, |byte| byte.is_ascii_digit())),
        [b'$', ..] => dollar_quoted(rest),
        [b'-', b'-', ..] => (Kind::Comment, memchr2(b'\n', b'\r', rest).unwrap_or(rest.len())),
        [b'/', b'*', ..] => (Kind::Comment, block_comment(rest)),
        [b':', b':', ..] => (Kind::Punctuation, 2),
        [first, ..] if is_operator_byte(*first) => (Kind::Operator, operator(rest)),
        _ => (Kind::Punctuation, 1),
    }
}

const fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte >= 0x80
}

const fn is_operator_byte(byte: u8) -> bool {
    matches!(byte, b'+' | b'-' | b'*' | b'/' | b'<' | b'>' | b'=') || is_rare_operator_byte(byte)
}

const fn is_rare_operator_byte(byte: u8) -> bool {
    matches!(byte, b'~' | b'!' | b'@' | b'#' | b'%' | b'^' | b'&' | b'|' | b'`' | b'?')
}

/// Where the run of wanted bytes that begins at `from` ends.
#[inline]
fn run(rest: &[u8], from: usize, wanted: impl Fn(u8) -> bool) -> usize {
    from + rest[from..].iter().take_while(|&&byte| wanted(byte)).count()
}

#[inline]
fn plain_string(rest: &[u8], opening: usize, backslash: Backslash) -> usize {
    let end = quoted(rest, opening, backslash == Backslash::Escapes);
    if backslash == Backslash::Unknown && end != quoted(rest, opening, true) {
        return rest.len();
    }
    end
}

fn quoted(rest: &[u8], opening: usize, backslash_escapes: bool) -> usize {
    let quote = rest[opening];
    let escape = if backslash_escapes { b'\\' } else { quote };
    let mut at = opening + 1;
    while let Some(found) = rest.get(at..).and_then(|rest| memchr2(quote, escape, rest)) {
        at += found;
        if rest[at] == quote && rest.get(at + 1) != Some(&quote) {
            return at + 1;
        }
        at += 2;
    }
    rest.len()
}

/// Takes hexadecimal, octal, binary and underscores too.
fn number(rest: &[u8]) -> usize {
    let mut end = run(rest, 0, |byte| byte.is_ascii_digit() || byte == b'_');
    if end == 1
        && matches!(rest, [b'0', b'x' | b'X' | b'o' | b'O' | b'b' | b'B', next, ..] if next.is_ascii_hexdigit())
    {
        return run(rest, 2, |byte| byte.is_ascii_hexdigit() || byte == b'_');
    }
    if matches!(&rest[end..], [b'.', after @ ..] if after.first() != Some(&b'.')) {
        end = run(rest, end + 1, |byte| byte.is_ascii_digit() || byte == b'_');
    }
    match &rest[end..] {
        [b'e' | b'E', b'0'..=b'9', ..] | [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] => {
            run(rest, end + 2, |byte| byte.is_ascii_digit())
        }
        _ => end,
    }
}

fn dollar_quoted(rest: &[u8]) -> (Kind, usize) {
    let name_end = run(rest, 1, is_word_byte);
    if rest.get(name_end) != Some(&b'$') {
        return (Kind::Punctuation, 1);
    }
    let (tag, body) = rest.split_at(name_end + 1);
    (Kind::DollarText, memmem::find(body, tag).map_or(rest.len(), |at| at + 2 * tag.len()))
}

/// The text between a dollar-quoted token's tags, and where in the token it starts.
pub fn dollar_body(token: &str) -> (usize, &str) {
    let (tag, rest) = token.split_at(memchr(b'$', &token.as_bytes()[1..]).map_or(token.len(), |at| at + 2));
    (tag.len(), rest.strip_suffix(tag).unwrap_or(rest))
}

fn block_comment(rest: &[u8]) -> usize {
    let (mut at, mut depth) = (2, 1);
    while depth > 0 && at < rest.len() {
        match &rest[at..] {
            [b'/', b'*', ..] => (at, depth) = (at + 2, depth + 1),
            [b'*', b'/', ..] => (at, depth) = (at + 2, depth - 1),
            _ => at += 1,
        }
    }
    at
}

/// An operator stops before a comment, and gives a trailing sign to the operand: `a<-1`.
fn operator(rest: &[u8]) -> usize {
    // The server's limit on a name's length, which also keeps a long run of signs linear.
    let longest = rest.len().min(63);
    let continues = |&at: &usize| {
        is_operator_byte(rest[at]) && !matches!(&rest[at..], [b'-', b'-', ..] | [b'/', b'*', ..])
    };
    let mut end = 1 + (1..longest).take_while(continues).count();
    if !rest[..end].iter().any(|&byte| is_rare_operator_byte(byte)) {
        while end > 1 && matches!(rest[end - 1], b'+' | b'-') {
            end -= 1;
        }
    }
    end
}
