//! Splits SQL into tokens by PostgreSQL's lexical rules. Any text is accepted, cut text too.

use memchr::{memchr, memchr2, memmem};

/// The server's limit on a name's length, which also keeps lexing a long run of signs linear.
const MAX_OPERATOR_BYTES: usize = 63;

/// The lexical class of a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// A keyword or a bare identifier.
    Word,
    QuotedName,
    Number,
    /// A string in single quotes, with any prefix.
    Text,
    /// A dollar-quoted string.
    DollarText,
    /// `$1` and the like.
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

/// A token, with its quotes if it has any.
#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub kind: TokenKind,
    /// The offset of the token's first byte in the text.
    pub start: usize,
    pub text: &'a str,
}

impl Token<'_> {
    /// Whether the token is this keyword or bare identifier, in any case.
    pub fn is_word(&self, word: &str) -> bool {
        self.kind == TokenKind::Word && self.text.eq_ignore_ascii_case(word)
    }

    pub fn is_any_word(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.is_word(word))
    }

    pub const fn is_string(&self) -> bool {
        matches!(self.kind, TokenKind::Text | TokenKind::DollarText)
    }

    /// Whether it is a number, a string or a parameter.
    pub const fn is_constant(&self) -> bool {
        matches!(
            self.kind,
            TokenKind::Number | TokenKind::Text | TokenKind::DollarText | TokenKind::Parameter
        )
    }

    /// Whether it is a word, with or without quotes.
    pub const fn is_name(&self) -> bool {
        matches!(self.kind, TokenKind::Word | TokenKind::QuotedName)
    }

    pub const fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// Whether it is a string, a quoted name or a comment that would take in whatever came next.
    pub fn is_unterminated(&self, backslash: Backslash) -> bool {
        let longer = [self.text.as_bytes(), b" "].concat();
        first_token(&longer, backslash).1 > self.text.len()
    }
}

/// The tokens of `sql`, with its comments and without its white space.
pub fn tokens(sql: &str, backslash: Backslash) -> impl Iterator<Item = Token<'_>> + Clone {
    let bytes = sql.as_bytes();
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = next + bytes[next..].iter().position(|byte| !matches!(byte, b' ' | b'\t'..=b'\r'))?;
        let (kind, len) = first_token(&bytes[start..], backslash);
        next = start + len;
        Some(Token { kind, start, text: &sql[start..next] })
    })
}

/// The kind and length of the first token of `rest`.
///
/// It ends at an ASCII byte or at the end, so on a character boundary.
#[inline]
fn first_token(rest: &[u8], backslash: Backslash) -> (TokenKind, usize) {
    match rest {
        [b'\'', ..] => (TokenKind::Text, plain_string_end(rest, 0, backslash)),
        [b'n' | b'N', b'\'', ..] => (TokenKind::Text, plain_string_end(rest, 1, backslash)),
        [b'e' | b'E', b'\'', ..] => (TokenKind::Text, quoted_end(rest, 1, Backslash::Escapes)),
        [b'b' | b'B' | b'x' | b'X', b'\'', ..] => (TokenKind::Text, quoted_end(rest, 1, Backslash::Plain)),
        [b'u' | b'U', b'&', b'\'', ..] => (TokenKind::Text, quoted_end(rest, 2, Backslash::Plain)),
        [b'"', ..] => (TokenKind::QuotedName, quoted_end(rest, 0, Backslash::Plain)),
        [b'u' | b'U', b'&', b'"', ..] => (TokenKind::QuotedName, quoted_end(rest, 2, Backslash::Plain)),
        [b'a'..=b'z' | b'A'..=b'Z' | b'_' | 0x80.., ..] => {
            (TokenKind::Word, run_end(rest, 1, |byte| CONTINUES_WORD[usize::from(byte)]))
        }
        [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => (TokenKind::Number, number_end(rest)),
        [b'$', b'0'..=b'9', ..] => (TokenKind::Parameter, run_end(rest, 1, |byte| byte.is_ascii_digit())),
        [b'$', ..] => dollar_token(rest),
        [b'-', b'-', ..] => (TokenKind::Comment, memchr2(b'\n', b'\r', rest).unwrap_or(rest.len())),
        [b'/', b'*', ..] => (TokenKind::Comment, block_comment_end(rest)),
        [b':', b':', ..] => (TokenKind::Punctuation, 2),
        [first, ..] if is_operator_byte(*first) => (TokenKind::Operator, operator_end(rest)),
        _ => (TokenKind::Punctuation, 1),
    }
}

const fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte >= 0x80
}

/// Whether each byte can continue a word. Most of a text is words, and a table is the quickest test.
static CONTINUES_WORD: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = u8::MAX;
    while byte > 0 {
        table[byte as usize] = is_word_byte(byte) || byte == b'$';
        byte -= 1;
    }
    table
};

const fn is_operator_byte(byte: u8) -> bool {
    matches!(byte, b'+' | b'-' | b'*' | b'/' | b'<' | b'>' | b'=') || is_nonstandard_operator_byte(byte)
}

/// Whether a byte is in no operator of standard SQL. An operator that has one may end in a sign.
const fn is_nonstandard_operator_byte(byte: u8) -> bool {
    matches!(byte, b'~' | b'!' | b'@' | b'#' | b'%' | b'^' | b'&' | b'|' | b'`' | b'?')
}

/// Where the run of wanted bytes that begins at `from` ends.
#[inline]
fn run_end(rest: &[u8], from: usize, wanted: impl Fn(u8) -> bool) -> usize {
    rest[from..].iter().position(|&byte| !wanted(byte)).map_or(rest.len(), |length| from + length)
}

/// Where a string ends whose backslashes depend on `standard_conforming_strings`.
#[inline]
fn plain_string_end(rest: &[u8], opening: usize, backslash: Backslash) -> usize {
    let end = quoted_end(rest, opening, backslash);
    if backslash == Backslash::Unknown && end != quoted_end(rest, opening, Backslash::Escapes) {
        return rest.len();
    }
    end
}

/// Where the string or name ends whose opening quote is at `opening`. A doubled quote does not end it.
fn quoted_end(rest: &[u8], opening: usize, backslash: Backslash) -> usize {
    let quote = rest[opening];
    let escape = if backslash == Backslash::Escapes { b'\\' } else { quote };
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

/// Where a number ends. It may be hexadecimal, octal or binary, and have underscores.
fn number_end(rest: &[u8]) -> usize {
    let mut end = run_end(rest, 0, |byte| byte.is_ascii_digit() || byte == b'_');
    if end == 1
        && matches!(rest, [b'0', b'x' | b'X' | b'o' | b'O' | b'b' | b'B', next, ..] if next.is_ascii_hexdigit())
    {
        return run_end(rest, 2, |byte| byte.is_ascii_hexdigit() || byte == b'_');
    }
    if matches!(&rest[end..], [b'.', after @ ..] if after.first() != Some(&b'.')) {
        end = run_end(rest, end + 1, |byte| byte.is_ascii_digit() || byte == b'_');
    }
    match &rest[end..] {
        [b'e' | b'E', b'0'..=b'9', ..] | [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] => {
            run_end(rest, end + 2, |byte| byte.is_ascii_digit())
        }
        _ => end,
    }
}

/// The kind and length of a token that begins with `$`: a dollar-quoted string, or else the lone sign.
fn dollar_token(rest: &[u8]) -> (TokenKind, usize) {
    let name_end = run_end(rest, 1, is_word_byte);
    if rest.get(name_end) != Some(&b'$') {
        return (TokenKind::Punctuation, 1);
    }
    let (tag, body) = rest.split_at(name_end + 1);
    (TokenKind::DollarText, memmem::find(body, tag).map_or(rest.len(), |at| at + 2 * tag.len()))
}

/// Where in a dollar-quoted token its body starts, and that body: the text between the tags.
pub fn dollar_body(token: &str) -> (usize, &str) {
    let (tag, rest) = token.split_at(memchr(b'$', &token.as_bytes()[1..]).map_or(token.len(), |at| at + 2));
    (tag.len(), rest.strip_suffix(tag).unwrap_or(rest))
}

/// Where a `/* */` comment ends. Such comments nest.
fn block_comment_end(rest: &[u8]) -> usize {
    let mut at = 2;
    let mut depth = 1;
    while depth > 0 && at < rest.len() {
        match &rest[at..] {
            [b'/', b'*', ..] => {
                at += 2;
                depth += 1;
            }
            [b'*', b'/', ..] => {
                at += 2;
                depth -= 1;
            }
            _ => at += 1,
        }
    }
    at
}

/// Where an operator ends. It stops before a comment, and gives a trailing sign to the operand: `a<-1`.
fn operator_end(rest: &[u8]) -> usize {
    let longest = rest.len().min(MAX_OPERATOR_BYTES);
    let continues = |&at: &usize| {
        is_operator_byte(rest[at]) && !matches!(&rest[at..], [b'-', b'-', ..] | [b'/', b'*', ..])
    };
    let mut end = 1 + (1..longest).take_while(continues).count();
    if !rest[..end].iter().any(|&byte| is_nonstandard_operator_byte(byte)) {
        while end > 1 && matches!(rest[end - 1], b'+' | b'-') {
            end -= 1;
        }
    }
    end
}
