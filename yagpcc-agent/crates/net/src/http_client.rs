//! The HTTP client with which the agent calls others.

use std::{sync::Arc, time::Duration};

use ureq::{
    Agent,
    tls::{Certificate, RootCerts, TlsConfig},
};

/// Returns a blocking client that trusts the system's authorities, and gives up on a request after `timeout`.
///
/// It follows no redirect, which could carry statements' texts to a host that nobody has named. A status
/// other than success is a response like any other, and no error.
pub fn http_client(timeout: Duration) -> Agent {
    let authorities = rustls_native_certs::load_native_certs().certs;
    let authorities = authorities.iter().map(|authority| Certificate::from_der(authority).to_owned());
    #[expect(deprecated, reason = "the post-quantum provider would add a large C library to every build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider)
        .root_certs(RootCerts::Specific(Arc::new(authorities.collect())));
    Agent::config_builder()
        .tls_config(tls.build())
        .timeout_global(Some(timeout))
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent(concat!("yagpcc/", env!("CARGO_PKG_VERSION")))
        .build()
        .new_agent()
}
