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

fn url_pairs(url: &str) -> Option<Vec<(String, String)>> {
    let (url, query) = url.split_once('?').unwrap_or((url, ""));
    let (authority, database) = url.split_once('/').unwrap_or((url, ""));
    let (login, places) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = places
        .split(',')
        .map(|place| match place.strip_prefix('[').and_then(|place| place.split_once(']')) {
            Some((address, port)) => (address, port.trim_start_matches(':')),
            None => place.split_once(':').unwrap_or((place, "")),
        })
        .unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let fixed =
        [("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)];
    let fixed = fixed.into_iter().filter(|(_, value)| !value.is_empty()).map(Some);
    let pairs =
        fixed.chain(query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('=')));
    pairs
        .map(|pair| Some((pair?.0.to_owned(), percent_decode_str(pair?.1).decode_utf8().ok()?.into_owned())))
        .collect()
}

fn keyword_pairs(mut rest: &str) -> Option<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !rest.trim().is_empty() {
        let (key, after) = rest.split_once('=')?;
        let mut characters = after.trim_start().chars();
        let quoted = characters.as_str().starts_with('\'') && characters.next().is_some();
        let mut value = String::new();
        loop {
            match characters.next() {
                None if quoted => return None,
                Some('\\') => value.extend(characters.next()),
                Some(next) if if quoted { next != '\'' } else { !next.is_whitespace() } => value.push(next),
                _ => break,
            }
        }
        pairs.push((key.trim().to_owned(), value));
        rest = characters.as_str();
    }
    Some(pairs)
}
