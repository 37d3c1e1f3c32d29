//! Tells from the name of a column, option, setting or variable whether its value is a credential.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::matching::{is_among, pattern};

/// Matches in every name that has a [`Secrecy`]. The short words count only as whole words, so that
/// `l_orderkey` and `author` do not make a text suspect.
pub const HINT: &str = concat!(
    "pass|pwd|psw|secret|token|cred(ential|s)|cookie|signature|authori[sz]ation|bearer|auth.?header|access.?id",
    "|(api|access|private|priv|account|shared|master|crypt|cryption|signing|auth|license|subscription|hmac|aes).?key",
    "|(^|[^a-z])(key|auth|sig|sas|pw|pin|jwt|otp)($|[^a-z])|(?-i:[a-z](Key|Auth|Sig|Sas|Pw|Pin|Jwt|Otp))",
);

/// Words that make a name secret wherever they stand in it, with or without separators.
const PHRASES: &str = "password passwd passphrase passcode apikey accesskey secretkey privatekey privkey \
    accountkey sharedkey masterkey cryptkey cryptionkey signingkey authkey licensekey subscriptionkey hmackey aeskey";

/// Words that make a name secret at its end, as in `sastoken`, and suspect before that.
const ENDINGS: &str = "pass pwd psw pswd secret token credential credentials creds";

/// Words that end like a secret's name and are none.
const LOOKALIKES: &str = "bypass compass encompass overpass surpass trespass underpass";

/// Last words that leave a name meaning what it did without them, as in `token_value`.
const NEUTRAL_WORDS: &str =
    "value val text txt string str plain raw hash hashed hex base enc encrypted new old";

/// Last words that name a fact about a credential, as in `token_type` and `password_changed_at`.
const DESCRIPTORS: &str = "age algorithm at attempts by changed column count created date days dir enabled \
    encryption endpoint expiration expired expires expiry file flag format id ids kind label len length \
    lifetime limit method mode name on path policy provider required scope size source state status time \
    timeout timestamp ts ttl type until updated uri url used version";

/// Last words that name a credential in a URL or a header, and something else as often in a table.
const AMBIGUOUS_WORDS: &str = "auth authorization authorisation bearer cookie jwt otp pin sas sig signature";

/// How surely a name is that of a credential, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Secrecy {
    /// Its last word is `key`, which in SQL is mostly a join's or a map's.
    Possible,
    /// It is a credential's as an option, a setting or a header, and not as a column.
    Likely,
    /// It is a credential's wherever it stands.
    Certain,
}

/// How surely `name` is that of a credential. `None` if it is not.
pub fn secrecy(name: &str) -> Option<Secrecy> {
    static HINTED: LazyLock<Regex> = LazyLock::new(|| pattern(HINT));
    static PHRASE: LazyLock<Regex> = LazyLock::new(|| pattern(&PHRASES.replace(' ', "|")));
    static ENDING: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("({})$", ENDINGS.replace(' ', "|"))));
    if !HINTED.is_match(name.as_bytes()) {
        return None;
    }
    let mut words = words(name);
    while words.last().is_some_and(|last| is_among(last, NEUTRAL_WORDS)) {
        words.pop();
    }
    let last = words.last()?;
    let letters = words.concat();
    if ["accesskeyid", "accessid", "authheader"].iter().any(|ending| letters.ends_with(ending)) {
        return Some(Secrecy::Certain);
    }
    let is_flag = words.len() > 1 && is_among(&words[0], "is has no");
    if is_flag || is_among(last, DESCRIPTORS) || letters == "sessionauthorization" {
        return None;
    }
    let has_secret_ending =
        |word: &String| word == "pw" || (ENDING.is_match(word.as_bytes()) && !is_among(word, LOOKALIKES));
    if has_secret_ending(last)
        || PHRASE.is_match(letters.as_bytes())
        || words.iter().any(|word| word.ends_with("secret"))
    {
        return Some(Secrecy::Certain);
    }
    if is_among(last, AMBIGUOUS_WORDS) || words.iter().any(has_secret_ending) {
        return Some(Secrecy::Likely);
    }
    if last == "key" { Some(Secrecy::Possible) } else { None }
}

/// The words of a name in lower case. Whatever is not a letter separates them, and so does camel case.
fn words(name: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word = String::new();
    let mut after_lower_case = false;
    for character in name.chars().chain([' ']) {
        let ends_word =
            !character.is_ascii_alphabetic() || (after_lower_case && character.is_ascii_uppercase());
        if ends_word && !word.is_empty() {
            words.push(std::mem::take(&mut word));
        }
        if character.is_ascii_alphabetic() {
            word.push(character.to_ascii_lowercase());
        }
        after_lower_case = character.is_ascii_lowercase();
    }
    words
}
