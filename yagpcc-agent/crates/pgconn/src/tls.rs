//! libpq's `sslmode` and its other TLS settings, on rustls.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    SupportedProtocolVersion,
    client::{
        ServerCertVerifierBuilder, WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{
        CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject,
    },
    server::ParsedCertificate,
    version::{TLS12, TLS13},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{Dsn, DsnError};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

fn has_system_roots(dsn: &Dsn) -> bool {
    dsn.get("sslrootcert") == Some("system")
}

/// The mode that the settings ask for. It fails if another setting needs a stronger one.
pub fn mode(dsn: &Dsn) -> Result<SslMode, DsnError> {
    let mode = match dsn.get("sslmode") {
        Some("disable") => SslMode::Disable,
        Some("allow") => SslMode::Allow,
        Some("prefer") => SslMode::Prefer,
        Some("require") => SslMode::Require,
        Some("verify-ca") => SslMode::VerifyCa,
        None if !has_system_roots(dsn) => SslMode::Prefer,
        _ => SslMode::VerifyFull,
    };
    // Anyone can get a certificate from a public authority, so with those the name must match.
    if has_system_roots(dsn) && mode != SslMode::VerifyFull {
        return Err(DsnError::Value("sslmode", "verify-full with sslrootcert=system".into()));
    }
    if dsn.get("sslnegotiation") == Some("direct") && mode < SslMode::Require {
        return Err(DsnError::Value("sslmode", "require or stronger with sslnegotiation=direct".into()));
    }
    Ok(mode)
}

/// The versions of TLS that rustls has and the settings allow. There is at least one.
pub fn versions(dsn: &Dsn) -> Result<Vec<&'static SupportedProtocolVersion>, DsnError> {
    let mut versions = Vec::new();
    if dsn.get("ssl_min_protocol_version") != Some("TLSv1.3") {
        versions.push(&TLS12);
    }
    if dsn.get("ssl_max_protocol_version") != Some("TLSv1.2") {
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

#[derive(Debug)]
struct Verifier {
    /// `None` accepts any certificate, as libpq does when it has no root to check against.
    roots: Option<RootCertStore>,
    /// A self-signed certificate is often its own root, which the chain check would refuse.
    pinned: Vec<CertificateDer<'static>>,
    /// These check the chain against the revocation lists, if there are any.
    revocation: Vec<Arc<WebPkiServerVerifier>>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

type Verdict<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        if let Some(roots) = &self.roots {
            let parsed = ParsedCertificate::try_from(own)?;
            for revocation in &self.revocation {
                match revocation.verify_server_cert(own, chain, name, &[], now) {
                    // It checks the name last. Whether that matters is decided below.
                    Ok(_)
                    | Err(rustls::Error::InvalidCertificate(
                        CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
                    )) => {}
                    Err(error) => return Err(error),
                }
            }
            if !self.pinned.contains(own) {
                verify_server_cert_signed_by_trust_anchor(&parsed, roots, chain, now, self.algorithms.all)?;
            }
            if self.check_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        verify_tls12_signature(message, own, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        verify_tls13_signature(message, own, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Every item of one kind in a PEM file, which must have one. `kind` names it for the user.
fn read_pem<T: PemObject>(path: &Path, kind: &str) -> Result<Vec<T>, String> {
    let read = T::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    match read {
        Ok(found) if found.is_empty() => Err(format!("{} holds no PEM {kind}", path.display())),
        read => read.map_err(|error| format!("cannot read {}: {error}", path.display())),
    }
}

/// The revocation lists in a directory that `openssl rehash` has prepared, which names them `HASH.rN`.
fn hashed_lists(directory: &str) -> Result<Vec<PathBuf>, String> {
    let unreadable = |error| format!("cannot read the sslcrldir {directory}: {error}");
    let mut paths = Vec::new();
    for entry in std::fs::read_dir(directory).map_err(unreadable)? {
        let path = entry.map_err(unreadable)?.path();
        let number = path.extension().and_then(|extension| extension.to_str()?.strip_prefix('r'));
        if number.is_some_and(|number| number.parse::<u32>().is_ok()) {
            paths.push(path);
        }
    }
    if paths.is_empty() {
        return Err(format!("the sslcrldir {directory} has no revocation list; run `openssl rehash` on it"));
    }
    Ok(paths)
}

fn revocation_lists(dsn: &Dsn) -> Result<Vec<CertificateRevocationListDer<'static>>, String> {
    let mut paths = Vec::new();
    match dsn.get("sslcrldir") {
        Some(directory) => {
            paths.extend(dsn.get("sslcrl").map(PathBuf::from));
            paths.extend(hashed_lists(directory)?);
        }
        None => paths.extend(dsn.file("sslcrl", ".postgresql/root.crl")),
    }
    let mut lists = Vec::new();
    for path in paths {
        lists.extend(read_pem(&path, "revocation list")?);
    }
    Ok(lists)
}

/// The verifiers that a chain must all pass.
fn revocation_verifiers(
    dsn: &Dsn,
    roots: &RootCertStore,
    provider: &Arc<CryptoProvider>,
) -> Result<Vec<Arc<WebPkiServerVerifier>>, String> {
    let lists = revocation_lists(dsn)?;
    if lists.is_empty() {
        return Ok(Vec::new());
    }
    let base = WebPkiServerVerifier::builder_with_provider(Arc::new(roots.clone()), Arc::clone(provider));
    let mut builders = Vec::new();
    // rustls reads only the first of an issuer's lists, so each is also checked by itself.
    for list in &lists {
        builders.push(base.clone().with_crls([list.clone()]).allow_unknown_revocation_status());
    }
    // As in libpq, every certificate of the chain needs a list that has not expired.
    builders.push(base.with_crls(lists).enforce_revocation_expiration());
    let verifiers: Result<_, _> = builders.into_iter().map(ServerCertVerifierBuilder::build).collect();
    verifiers.map_err(|error| format!("cannot use sslcrl, sslcrldir or ~/.postgresql/root.crl: {error}"))
}

fn verifier(dsn: &Dsn, provider: &Arc<CryptoProvider>) -> Result<Verifier, String> {
    let mut verifier = Verifier {
        roots: None,
        pinned: Vec::new(),
        revocation: Vec::new(),
        check_name: dsn.ssl_mode == SslMode::VerifyFull,
        algorithms: provider.signature_verification_algorithms,
    };
    let mut roots = RootCertStore::empty();
    if has_system_roots(dsn) {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    } else if let Some(path) = dsn.file("sslrootcert", ".postgresql/root.crt") {
        verifier.pinned = read_pem(&path, "certificate")?;
        roots.add_parsable_certificates(verifier.pinned.clone());
    } else if dsn.ssl_mode >= SslMode::VerifyCa {
        return Err("this sslmode needs sslrootcert".into());
    } else if dsn.get("sslcrl").or(dsn.get("sslcrldir")).is_some() {
        return Err("sslcrl and sslcrldir need sslrootcert".into());
    } else {
        return Ok(verifier);
    }
    verifier.revocation = revocation_verifiers(dsn, &roots, provider)?;
    verifier.roots = Some(roots);
    Ok(verifier)
}

/// The error is a sentence for the user.
pub fn connector(dsn: &Dsn) -> Result<MakeRustlsConnect, String> {
    let versions = versions(dsn).map_err(|error| error.to_string())?;
    #[expect(deprecated, reason = "the post-quantum provider would add a large C library to every build")]
    let builder = ClientConfig::builder_with_protocol_versions(&versions);
    let verifier = verifier(dsn, builder.crypto_provider())?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let certificate = match dsn.get("sslcertmode") {
        Some("disable") => None,
        _ => dsn.file("sslcert", ".postgresql/postgresql.crt"),
    };
    let mut config = match (certificate, dsn.file("sslkey", ".postgresql/postgresql.key")) {
        (Some(certificate), Some(key)) => {
            let private = PrivateKeyDer::from_pem_file(&key)
                .map_err(|error| format!("cannot read {}: {error}", key.display()))?;
            builder
                .with_client_auth_cert(read_pem(&certificate, "certificate")?, private)
                .map_err(|error| format!("sslkey: {error}"))?
        }
        (Some(_), None) => return Err("sslcert needs sslkey".into()),
        (None, _) => builder.with_no_client_auth(),
    };
    config.enable_sni = dsn.get("sslsni") != Some("0");
    // A server takes a direct handshake only from a client that names the protocol.
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(MakeRustlsConnect::new(config))
}
