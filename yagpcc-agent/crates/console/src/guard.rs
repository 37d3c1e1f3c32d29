//! What keeps other sites from using a browser against the console.

use std::net::IpAddr;

use axum::http::{HeaderMap, HeaderValue, header, request::Parts, uri::Authority};

const CONTENT_POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src 'self'; \
    form-action 'self'; frame-ancestors 'none'; base-uri 'none'";

/// Adds the security headers, except those that the response has set for itself.
pub fn add_headers(headers: &mut HeaderMap) {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // With no referrer at all, browsers would send `Origin: null` to us too.
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        headers.entry(name).or_insert(HeaderValue::from_static(value));
    }
}

/// The host and port that a request is addressed to: from its URI in HTTP/2, or else its `Host` header.
fn authority(request: &Parts) -> Option<Authority> {
    request
        .uri
        .authority()
        .cloned()
        .or_else(|| request.headers.get(header::HOST)?.to_str().ok()?.parse().ok())
}

/// Whether a request is addressed to an IP address or to one of `names`. Any other name could be one that
/// another site has pointed at this address (DNS rebinding).
pub fn has_known_host(request: &Parts, names: &[String]) -> bool {
    authority(request).is_some_and(|authority| {
        let host = authority.host();
        host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || names.iter().any(|name| name.eq_ignore_ascii_case(host))
    })
}

/// Whether a request comes from one of our own pages. Browsers name the origin of every POST.
pub fn is_same_origin(request: &Parts) -> bool {
    let origin = request
        .headers
        .get(header::ORIGIN)
        .and_then(|origin| origin.to_str().ok()?.split_once("://")?.1.parse::<Authority>().ok());
    origin.is_some() && origin == authority(request)
}

/// The value of the cookie with this name.
pub fn cookie<'a>(request: &'a Parts, name: &str) -> Option<&'a str> {
    let mut pairs = request
        .headers
        .get_all(header::COOKIE)
        .iter()
        .filter_map(|header| header.to_str().ok())
        .flat_map(|header| header.split(';'));
    pairs.find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix('='))
}
