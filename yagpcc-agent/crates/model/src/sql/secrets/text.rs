//! Finds credentials in text that is not SQL: URLs, connection strings, JSON, XML and shell commands.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::{
    literal::without_escapes,
    matching::pattern,
    names::{Secrecy, secrecy},
};
use crate::sql::ending::TextEnding;

/// Matches in every text in which this module finds a credential that has no secret name.
pub const HINT: &str = concat!(
    r"://|jdbc:|[:/]\S*@|akia|eyj|gh[pousr]_|github_pat|xox[abprs]-|scram-sha|\bsk[-_]|netrc|kinit|sudo",
    r"|\b(curl|wget|mysql|mariadb|mongo|7z|unrar|beeline|sqlcmd|bcp|[it]sql|zip|unzip|redis|ldap|openssl|lftp|smbclient|sqlplus|sqlldr)",
);

/// Credentials that are known by their form, or by the program that they are given to.
const FORMS: [&str; 21] = [
    // A URL with a password, or with a token for its user.
    r"://[^/@\s]*:\S*@",
    r"\bhttps?://[^/@\s?#]+@",
    // The connection strings of Oracle's and Go's drivers.
    r"jdbc:oracle:\w+:[^@/\s]+/\S*@",
    r"[^\s:]*:\S*@(tcp|unix)\(",
    // A gpcloud location whose configuration is not a file's path.
    r"s3://.*\sconfig=[^/]",
    r"hooks\.slack\.com/services/|api\.telegram\.org/bot",
    r"-----BEGIN [A-Z ]*PRIVATE KEY",
    r"^bearer\s+\S+$|\bbearer\s+[\w.~+/-]{16}",
    r"(?-i)\b(AKIA[0-9A-Z]{16}|eyJ[\w-]{8,}\.eyJ|SCRAM-SHA-256\$)",
    r"(?-i)\b(gh[pousr]_\w{30}|github_pat_\w|xox[abprs]-\w|sk-[\w-]{32}|sk_(live|test)_\w)",
    r"\bsshpass\s",
    r"(?s)\bcurl\s(.*\s)?(?-i:-[a-zA-Z]*[uUbE]|--(proxy-)?user[\s=])",
    r"(?s)\b(mysql\w*|mariadb[\w-]*|mongo\w*|7z\w?|unrar|beeline)\s(.*\s)?(?-i:-p)",
    r"(?s)\b(sqlcmd|bcp|[it]sql|zip|unzip)\s(.*\s)?(?-i:-P)",
    r"(?s)\bredis-cli\s(.*\s)?-a",
    r"(?s)\bldap\w+\s(.*\s)?(?-i:-w)",
    r"(?s)\bopenssl\s(.*\s)?-(k|hmac|passin|passout)\s",
    r"(?s)\b(lftp|smbclient)\s(.*\s)?-u",
    r"(?s)\b(sqlplus|sqlldr)\s(.*\s)?(userid=)?\w+/\S",
    // A password that is piped to a program, or written to a file of passwords.
    r"(?s)\b(echo|printf)\s.*\|.*(kinit|chpasswd|sudo\s+-S|-stdin|passphrase-fd)",
    r"(?s)\b(echo|printf)\s.*\.(pgpass|netrc|passwd)",
];

/// What a text is for, as far as the SQL around it tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextUsage {
    /// It may be anything, prose and SQL included.
    Data,
    /// It is a command, a location, an option or a setting. Weaker signs count there.
    Configuration,
}

/// Where the first credential begins, or a place before that.
pub fn find(text: &str, usage: TextUsage, ending: TextEnding) -> Option<usize> {
    let as_written = find_undisguised(text, usage, ending);
    let Some(first_escape) = text.find(['%', '\\']) else { return as_written };
    if as_written.is_some_and(|start| start <= first_escape) {
        return as_written;
    }
    // Offsets in the decoded text hold for the original only up to its first escape.
    let decoded = find_undisguised(&without_escapes(text), usage, ending);
    decoded.map(|start| start.min(first_escape)).or(as_written)
}

/// Where the first credential begins, without decoding any escapes.
fn find_undisguised(text: &str, usage: TextUsage, ending: TextEnding) -> Option<usize> {
    static FORM: LazyLock<Regex> =
        LazyLock::new(|| pattern(&FORMS.map(|form| format!("(?:{form})")).join("|")));
    static LOGIN: LazyLock<Regex> = LazyLock::new(|| pattern(r"[^\s:]+:[^\s/]+@"));
    static CUT_LOGIN: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"://[^/@\s]*(:\S*)?$|jdbc:oracle:\w+:[^@\s]*$"));
    let start_of = |form: &Regex| form.find(text.as_bytes()).map(|found| found.start());
    let mut starts = vec![start_of(&FORM), find_named(text, usage)];
    if usage == TextUsage::Configuration {
        starts.push(start_of(&LOGIN));
    }
    if ending == TextEnding::Cut {
        starts.push(start_of(&CUT_LOGIN));
    }
    starts.into_iter().flatten().min().map(|start| text.floor_char_boundary(start))
}

/// Where the first value begins whose name is a credential's.
fn find_named(text: &str, usage: TextUsage) -> Option<usize> {
    static NAME: LazyLock<Regex> = LazyLock::new(|| pattern(r"[\w.-]+"));
    NAME.find_iter(text.as_bytes()).find_map(|found| {
        let named = NameInText {
            before: &text[..found.start()],
            name: &text[found.range()],
            after: &text[found.end()..],
        };
        Some(found.end() + named.separator_len(usage)?)
    })
}

/// A name, with all the text on either side of it.
struct NameInText<'a> {
    before: &'a str,
    name: &'a str,
    after: &'a str,
}

impl NameInText<'_> {
    /// If a credential follows the name, the length of what stands between them.
    fn separator_len(&self, usage: TextUsage) -> Option<usize> {
        static EQUALS: LazyLock<Regex> = LazyLock::new(|| pattern(r#"^[\\"'\]]*\s*(=>?|:=)"#));
        static COLON: LazyLock<Regex> = LazyLock::new(|| pattern(r#"^[\\"']*\s*::?"#));
        static MARKUP: LazyLock<Regex> =
            LazyLock::new(|| pattern(r#"^(</\w+>\s*<value|\\*"\s*,?\s*\\*"?value\b)"#));
        static QUOTE: LazyLock<Regex> =
            LazyLock::new(|| pattern(r#"^\s+((e|u&)?\\*['"$]|%([0-9]+\$)?[sl])"#));
        let length_of = |separator: &Regex| separator.find(self.after.as_bytes()).map(|found| found.end());

        if self.is_custom_header() {
            return Some(1);
        }
        let secrecy = secrecy(self.name)?;
        let is_flag = self.name.starts_with('-');
        let is_configuration = usage == TextUsage::Configuration;
        if let Some(length) = length_of(&EQUALS) {
            let is_credential = match secrecy {
                Secrecy::Certain => true,
                Secrecy::Likely => self.after.starts_with('='),
                Secrecy::Possible => self.before.ends_with(['?', '&', ';']) || self.is_shell_variable(),
            };
            return if is_credential || is_flag || is_configuration { Some(length) } else { None };
        }
        if let Some(length) = length_of(&COLON) {
            let is_cast = self.after[..length].ends_with("::");
            let is_credential = !is_cast && (secrecy > Secrecy::Possible || is_configuration);
            return if is_credential { Some(length) } else { None };
        }
        let is_element =
            self.before.ends_with(['<', ':']) && self.after.starts_with('>') && self.after.len() > 1;
        if secrecy > Secrecy::Possible && (is_element || length_of(&MARKUP).is_some()) {
            return Some(1);
        }
        let precedes_word = self.after.starts_with(|next: char| next.is_ascii_whitespace());
        let is_credential = match secrecy {
            Secrecy::Certain => is_flag || is_configuration || length_of(&QUOTE).is_some(),
            Secrecy::Likely | Secrecy::Possible => is_flag,
        };
        if precedes_word && is_credential { Some(1) } else { None }
    }

    /// Whether the name is a header given to curl or wget, other than those that describe the content.
    fn is_custom_header(&self) -> bool {
        static HARMLESS: LazyLock<Regex> = LazyLock::new(|| pattern("^(accept|content-|user-agent$|host$)"));
        if !self.after.starts_with(':') {
            return false;
        }
        let option = self.before.trim_end_matches([' ', '=', '\'', '"', '\\']);
        (option.ends_with(" -H") || option.ends_with(" --header")) && !HARMLESS.is_match(self.name.as_bytes())
    }

    /// Whether the name and its value are like `STORAGE_KEY=abc`, and unlike SQL in either case.
    fn is_shell_variable(&self) -> bool {
        static VALUE: LazyLock<Regex> = LazyLock::new(|| pattern(r#"^=["']?[\w+/-]*(?-i:[a-z])"#));
        !self.name.contains(|letter: char| letter.is_ascii_lowercase())
            && VALUE.is_match(self.after.as_bytes())
    }
}
