//! Parsers of the values that options in several areas take.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    time::Duration,
};

use yagpcc_model::duration::{self, DurationError};

/// An address to listen on, or the word `off`.
#[derive(Clone, Copy)]
pub enum AddressOrOff {
    Address(SocketAddr),
    Off,
}

impl AddressOrOff {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        if is_off(text) {
            return Ok(Self::Off);
        }
        let address = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
        address.map(Self::Address).ok_or("write it as HOST:PORT, such as 127.0.0.1:1432")
    }

    pub const fn address(self) -> Option<SocketAddr> {
        match self {
            Self::Address(address) => Some(address),
            Self::Off => None,
        }
    }
}

/// A length of time, or `None` for the word `off`.
///
/// It needs a name of its own, because clap takes a field of the type `Option` for a flag with no default.
pub type TimeOrOff = Option<Duration>;

pub fn time_or_off(text: &str) -> Result<TimeOrOff, DurationError> {
    if is_off(text) { Ok(None) } else { duration::parse(text).map(Some) }
}

pub fn is_off(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("off")
}
