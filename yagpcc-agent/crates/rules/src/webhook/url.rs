//! The webhook's URL, any part of which may be a secret.

use std::{fmt, str::FromStr};

use ureq::http::Uri;

/// It has no `Display`, and its `Debug` shows nothing of it.
#[derive(Clone, PartialEq, Eq)]
pub struct WebhookUrl(pub(super) Uri);

impl WebhookUrl {
    /// Whether statements' texts would cross a network unencrypted.
    pub fn is_exposed(&self) -> bool {
        let host = self.0.host().unwrap_or_default();
        let is_loopback = host
            .trim_matches(['[', ']'])
            .parse()
            .is_ok_and(|address: std::net::IpAddr| address.is_loopback());
        self.0.scheme_str() == Some("http") && !is_loopback && host != "localhost"
    }

    /// Takes the host's name out of an error's message. An error in a certificate has it.
    pub(super) fn hide_in(&self, message: &str) -> String {
        message.replace(self.0.host().unwrap_or_default(), "its host")
    }
}

impl FromStr for WebhookUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_usable = |uri: &Uri| {
            let has_good_port = |authority: &ureq::http::uri::Authority| {
                authority.port_u16().is_some() || authority.as_str().ends_with(authority.host())
            };
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.host().is_some_and(|host| !host.is_empty())
                && uri.authority().is_some_and(has_good_port)
        };
        let uri = text.trim().parse().ok().filter(is_usable);
        uri.map(Self).ok_or("is not a URL such as https://alerts.example/hook")
    }
}

impl fmt::Debug for WebhookUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("WebhookUrl")
    }
}
