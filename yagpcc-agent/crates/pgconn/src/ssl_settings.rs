//! What libpq's `sslmode` and its settings of TLS versions ask for.

use rustls::{
    SupportedProtocolVersion,
    version::{TLS12, TLS13},
};

use crate::{error::DsnError, settings::ConnectionSettings};

/// libpq's `sslmode`, from the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// The value of `sslrootcert` that stands for the system's certificate authorities.
pub const SYSTEM_ROOTS: &str = "system";

/// The mode that the settings ask for. It fails if another setting needs a stronger one.
pub fn mode(settings: &ConnectionSettings) -> Result<SslMode, DsnError> {
    let get = |key| settings.get(key).map(String::as_str);
    let has_system_roots = get("sslrootcert") == Some(SYSTEM_ROOTS);
    let mode = match get("sslmode") {
        Some("disable") => SslMode::Disable,
        Some("allow") => SslMode::Allow,
        Some("prefer") => SslMode::Prefer,
        Some("require") => SslMode::Require,
        Some("verify-ca") => SslMode::VerifyCa,
        None if !has_system_roots => SslMode::Prefer,
        _ => SslMode::VerifyFull,
    };
    // Anyone can get a certificate from a public authority, so with those the name must match.
    if has_system_roots && mode != SslMode::VerifyFull {
        return Err(DsnError::Value("sslmode", "verify-full with sslrootcert=system".into()));
    }
    if get("sslnegotiation") == Some("direct") && mode < SslMode::Require {
        return Err(DsnError::Value("sslmode", "require or stronger with sslnegotiation=direct".into()));
    }
    Ok(mode)
}

/// The versions of TLS that rustls has and the settings allow. There is at least one.
pub fn versions(settings: &ConnectionSettings) -> Result<Vec<&'static SupportedProtocolVersion>, DsnError> {
    let get = |key| settings.get(key).map(String::as_str);
    let mut versions = Vec::new();
    if get("ssl_min_protocol_version") != Some("TLSv1.3") {
        versions.push(&TLS12);
    }
    if get("ssl_max_protocol_version") != Some("TLSv1.2") {
        versions.push(&TLS13);
    }
    if versions.is_empty() {
        return Err(DsnError::Value(
            "ssl_max_protocol_version",
            "no less than ssl_min_protocol_version".into(),
        ));
    }
    Ok(versions)
}
