//! Rewrites a value in upstream's notation as the text that the agent's flag takes.

use std::{net::IpAddr, path::Path, time::Duration};

/// The notation of a key's value in upstream's file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Conversion {
    /// The same as the flag's.
    Unchanged,
    /// A number of seconds.
    Seconds,
    /// Go's notation for a duration, in which a bare number is nanoseconds.
    GoDuration,
    /// A port on every interface, or 0 for none.
    PublicPort,
    /// A port on `[::1]`, or 0 for none.
    LoopbackPort,
    /// `HOST:PORT`, in which an empty host means every interface.
    PublicAddress,
}

/// Where the ports go that upstream opens to other hosts with no authentication.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exposure {
    LoopbackOnly,
    /// As upstream has them, which takes `insecure: true`.
    AsUpstream,
}

impl Exposure {
    /// The address for a port that upstream would open on every interface.
    fn address(self, port: u16) -> String {
        let host = match self {
            Self::LoopbackOnly => "127.0.0.1",
            // Go listens on both protocols where the host has IPv6.
            Self::AsUpstream if Path::new("/proc/net/if_inet6").exists() => "[::]",
            Self::AsUpstream => "0.0.0.0",
        };
        format!("{host}:{port}")
    }
}

impl Conversion {
    /// The flag's value, which is empty if the flag is to stay unset.
    pub fn convert(self, text: &str, exposure: Exposure) -> Result<String, &'static str> {
        match self {
            Self::Seconds => convert_seconds(text).ok_or("it is a number of seconds"),
            Self::GoDuration if text.parse::<u64>().is_ok() => Ok(format!("{text}ns")),
            Self::Unchanged | Self::GoDuration => Ok(text.into()),
            Self::PublicPort => match parse_port(text)? {
                0 => Ok("off".into()),
                port => Ok(exposure.address(port)),
            },
            Self::LoopbackPort => match parse_port(text)? {
                0 => Ok(String::new()),
                port => Ok(format!("[::1]:{port}")),
            },
            Self::PublicAddress => convert_address(text, exposure),
        }
    }
}

fn convert_seconds(text: &str) -> Option<String> {
    let time = Duration::try_from_secs_f64(text.parse().ok()?).ok()?;
    Some(format!("{}ms", time.as_millis()))
}

fn convert_address(text: &str, exposure: Exposure) -> Result<String, &'static str> {
    if text.is_empty() {
        return Ok(String::new());
    }
    let (host, port) = text.rsplit_once(':').ok_or("write it as HOST:PORT")?;
    let port = parse_port(port)?;
    if !host.is_empty() && (exposure == Exposure::AsUpstream || is_loopback(host)) {
        Ok(format!("{host}:{port}"))
    } else {
        Ok(exposure.address(port))
    }
}

/// Parses a port's number, or the service name `http`, which Go accepts too.
fn parse_port(text: &str) -> Result<u16, &'static str> {
    if text == "http" { Ok(80) } else { text.parse().map_err(|_| "a port is a number up to 65535") }
}

/// Whether listening on this `HOST:PORT` would let other hosts connect.
pub fn reaches_beyond_loopback(address: &str) -> bool {
    address.rsplit_once(':').is_some_and(|(host, _)| !is_loopback(host))
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}
