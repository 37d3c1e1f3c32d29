//! The two ways to write a DSN: a URL, or `key=value` pairs.
//!
//! tokio-postgres has a parser too, but it refuses the TLS keys and hides which keys were given.

use percent_encoding::percent_decode_str;

/// The keys and values in the order that they are written, or `None` if the text has neither form.
pub fn parse(text: &str) -> Option<Vec<(String, String)>> {
    let text = text.trim();
    match text.strip_prefix("postgres://").or_else(|| text.strip_prefix("postgresql://")) {
        Some(url) => url_pairs(url),
        None => keyword_pairs(text),
    }
}

/// Parses what follows a URL's scheme: `user:password@host:port,host:port/database?key=value&key=value`.
fn url_pairs(url: &str) -> Option<Vec<(String, String)>> {
    let (url, query) = url.split_once('?').unwrap_or((url, ""));
    let (authority, database) = url.split_once('/').unwrap_or((url, ""));
    let (login, host_list) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = host_list.split(',').map(split_port).unzip();
    let hosts = hosts.join(",");
    let ports = ports.join(",");

    let mut pairs = Vec::new();
    for (key, value) in
        [("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)]
    {
        if !value.is_empty() {
            pairs.push((key.to_owned(), percent_decoded(value)?));
        }
    }
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        let (key, value) = parameter.split_once('=')?;
        pairs.push((key.to_owned(), percent_decoded(value)?));
    }
    Some(pairs)
}

/// Splits `host:port` or `[IPv6 address]:port`. A missing port is empty.
fn split_port(host: &str) -> (&str, &str) {
    match host.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((address, port)) => (address, port.trim_start_matches(':')),
        None => host.split_once(':').unwrap_or((host, "")),
    }
}

fn percent_decoded(text: &str) -> Option<String> {
    Some(percent_decode_str(text).decode_utf8().ok()?.into_owned())
}

/// Parses `key=value key='quoted value'`.
fn keyword_pairs(mut rest: &str) -> Option<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !rest.trim().is_empty() {
        let (key, after_key) = rest.split_once('=')?;
        let (value, after_value) = split_value(after_key.trim_start())?;
        pairs.push((key.trim().to_owned(), value));
        rest = after_value;
    }
    Some(pairs)
}

/// The value that `text` starts with, and the text after it; `None` if a quote is not closed.
fn split_value(text: &str) -> Option<(String, &str)> {
    let is_quoted = text.starts_with('\'');
    let mut characters = text.strip_prefix('\'').unwrap_or(text).chars();
    let mut value = String::new();
    loop {
        match characters.next() {
            None if is_quoted => return None,
            None => break,
            Some('\\') => value.extend(characters.next()),
            Some('\'') if is_quoted => break,
            Some(character) if !is_quoted && character.is_whitespace() => break,
            Some(character) => value.push(character),
        }
    }
    Some((value, characters.as_str()))
}
