//! libpq's `sslmode`, on rustls.

use std::{path::Path, sync::Arc};

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::Dsn;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl SslMode {
    pub fn named(name: &str) -> Option<Self> {
        Some(match &*name.to_ascii_lowercase() {
            "disable" => Self::Disable,
            "allow" => Self::Allow,
            "prefer" => Self::Prefer,
            "require" => Self::Require,
            "verify-ca" => Self::VerifyCa,
            "verify-full" => Self::VerifyFull,
            _ => return None,
        })
    }
}

#[derive(Debug)]
struct Verifier {
    /// `None` accepts any certificate, as libpq does when it has no root to check against.
    roots: Option<RootCertStore>,
    /// A self-signed certificate is often its own root, which the chain check would refuse.
    pinned: Vec<CertificateDer<'static>>,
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

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    match read {
        Ok(found) if found.is_empty() => Err(format!("{} holds no PEM certificate", path.display())),
        read => read.map_err(|error| format!("cannot read {}: {error}", path.display())),
    }
}

/// The error is a sentence for the user.
pub fn connector(dsn: &Dsn) -> Result<MakeRustlsConnect, String> {
    let system = dsn.get("sslrootcert") == Some("system");
    let trusted =
        match dsn.file("sslrootcert", ".postgresql/root.crt").filter(|_| dsn.ssl_mode != SslMode::Disable) {
            Some(_) if system => Some(rustls_native_certs::load_native_certs().certs),
            Some(path) => Some(certificates(&path)?),
            None if dsn.ssl_mode >= SslMode::VerifyCa => return Err("this sslmode needs sslrootcert".into()),
            None => None,
        };
    #[expect(deprecated, reason = "the post-quantum provider would add a large C library to every build")]
    let builder = ClientConfig::builder();
    let verifier = Verifier {
        roots: trusted.clone().map(|trusted| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(trusted);
            roots
        }),
        pinned: trusted.filter(|_| !system).unwrap_or_default(),
        // Anyone can get a certificate from a public authority, so with those the name must match.
        check_name: dsn.ssl_mode == SslMode::VerifyFull || system,
        algorithms: builder.crypto_provider().signature_verification_algorithms,
    };
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let config = match (
        dsn.file("sslcert", ".postgresql/postgresql.crt"),
        dsn.file("sslkey", ".postgresql/postgresql.key"),
    ) {
        (Some(certificate), Some(key)) => {
            let private = PrivateKeyDer::from_pem_file(&key)
                .map_err(|error| format!("cannot read {}: {error}", key.display()))?;
            builder
                .with_client_auth_cert(certificates(&certificate)?, private)
                .map_err(|error| format!("sslkey: {error}"))?
        }
        (Some(_), None) => return Err("sslcert needs sslkey".into()),
        (None, _) => builder.with_no_client_auth(),
    };
    Ok(MakeRustlsConnect::new(config))
}
