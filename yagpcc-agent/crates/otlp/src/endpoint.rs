//! The address of a receiver of spans.

use std::{fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::percent_decode_str;
use tonic::transport::Uri;

/// The port that is registered for OTLP over gRPC.
const GRPC_PORT: u16 = 4317;
/// Where OTLP over HTTP takes spans, below a receiver's base URL.
const TRACES_PATH: &str = "/v1/traces";

/// How spans are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    /// Protobuf in HTTP requests.
    Http,
}

impl FromStr for Protocol {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.trim() {
            "grpc" => Ok(Self::Grpc),
            "http/protobuf" | "http" => Ok(Self::Http),
            _ => Err("it is grpc or http/protobuf"),
        }
    }
}

/// What is wrong with a URL. No message quotes the URL, which may hold a secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadEndpoint {
    #[error("is a URL that begins with http:// or https://, such as http://localhost:4318")]
    NotUrl,
    #[error("has a port that is not a number from 1 to 65535")]
    Port,
    #[error("has a # or a misplaced @; in a password, write / ? # as %2F %3F %23")]
    Unescaped,
    #[error("can have no path and no query with gRPC")]
    GrpcPath,
}

/// A receiver's URL. It prints without its user, password, path and query, any of which may be a secret.
pub struct Endpoint {
    pub(crate) protocol: Protocol,
    /// The scheme, the host and the port.
    pub(crate) origin: String,
    /// The path and the query of a request over HTTP.
    pub(crate) target: String,
    /// The `Authorization` header that stands for the URL's user and password.
    pub(crate) authorization: Option<String>,
}

impl Endpoint {
    /// Reads a URL. Without a protocol, the port decides.
    pub fn parse(url: &str, protocol: Option<Protocol>) -> Result<Self, BadEndpoint> {
        let uri: Uri = url.trim().parse().map_err(|_| BadEndpoint::NotUrl)?;
        let (Some(scheme @ ("http" | "https")), Some(authority)) = (uri.scheme_str(), uri.authority()) else {
            return Err(BadEndpoint::NotUrl);
        };
        // One of these characters in a password ends the authority early, and makes a host of the user's name.
        if url.contains('#') || url.matches('@').count() != authority.as_str().matches('@').count() {
            return Err(BadEndpoint::Unescaped);
        }
        if authority.host().is_empty() {
            return Err(BadEndpoint::NotUrl);
        }
        let (login, address) = authority.as_str().rsplit_once('@').unwrap_or(("", authority.as_str()));
        let port = authority.port_u16().filter(|&port| port != 0);
        if port.is_none() && address != authority.host() {
            return Err(BadEndpoint::Port);
        }

        let by_port = if port == Some(GRPC_PORT) { Protocol::Grpc } else { Protocol::Http };
        let protocol = protocol.unwrap_or(by_port);
        let path = uri.path().trim_end_matches('/');
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        if protocol == Protocol::Grpc && !(path.is_empty() && query.is_empty()) {
            return Err(BadEndpoint::GrpcPath);
        }
        let base = path.strip_suffix(TRACES_PATH).unwrap_or(path);
        Ok(Self {
            protocol,
            origin: format!("{scheme}://{address}"),
            target: format!("{base}{TRACES_PATH}{query}"),
            authorization: (!login.is_empty()).then(|| basic_authorization(login)),
        })
    }
}

/// The header's value for a URL's `USER` or `USER:PASSWORD`.
fn basic_authorization(login: &str) -> String {
    let mut credentials: Vec<u8> = percent_decode_str(login).collect();
    if !login.contains(':') {
        credentials.push(b':');
    }
    format!("Basic {}", BASE64_STANDARD.encode(credentials))
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = match self.protocol {
            Protocol::Grpc => "gRPC",
            Protocol::Http => "HTTP",
        };
        write!(f, "{} (OTLP/{protocol})", self.origin)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_chooses_the_protocol_and_the_path_of_traces_is_added_once() {
        for (url, protocol, target) in [
            ("http://receiver:4317/", Protocol::Grpc, "/v1/traces"),
            ("http://[::1]:4318", Protocol::Http, "/v1/traces"),
            ("https://receiver/otlp/?key=1", Protocol::Http, "/otlp/v1/traces?key=1"),
            (" https://receiver/v1/traces ", Protocol::Http, "/v1/traces"),
        ] {
            let endpoint = Endpoint::parse(url, None).unwrap();
            assert_eq!((endpoint.protocol, &*endpoint.target), (protocol, target), "{url}");
        }
        let chosen = Endpoint::parse("http://receiver:4317", Some(Protocol::Http)).unwrap();
        assert_eq!(chosen.protocol, Protocol::Http);
    }

    #[test]
    fn a_secret_is_sent_and_never_printed() {
        let endpoint = Endpoint::parse("https://ann:p%2Fw@receiver:8443/hidden?key=hidden", None).unwrap();
        assert_eq!(endpoint.authorization.as_deref(), Some("Basic YW5uOnAvdw=="));
        assert_eq!(endpoint.to_string(), "https://receiver:8443 (OTLP/HTTP)");
        assert_eq!(format!("{endpoint:?}"), endpoint.to_string());
    }

    #[test]
    fn a_bad_url_is_refused() {
        for (url, why) in [
            ("receiver:4318", BadEndpoint::NotUrl),
            ("ftp://receiver", BadEndpoint::NotUrl),
            ("http://", BadEndpoint::NotUrl),
            ("http://:4318", BadEndpoint::NotUrl),
            ("http://two words", BadEndpoint::NotUrl),
            ("http://receiver:70000", BadEndpoint::Port),
            ("http://receiver:0", BadEndpoint::Port),
            ("http://ann:password", BadEndpoint::Port),
            ("http://ann:12/34@receiver", BadEndpoint::Unescaped),
            ("http://ann:12#34@receiver", BadEndpoint::Unescaped),
            ("http://receiver:4317/v1/traces", BadEndpoint::GrpcPath),
        ] {
            assert_eq!(Endpoint::parse(url, None).unwrap_err(), why, "{url}");
        }
    }
}
