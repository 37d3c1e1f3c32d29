//! Makes a rustls connector that checks certificates as libpq does.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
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
};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{
    dsn::Dsn,
    ssl_settings::{SYSTEM_ROOTS, SslMode},
};

/// Checks as much of a server's certificate as `sslmode` and the files ask for.
#[derive(Debug)]
struct CertificateVerifier {
    /// The trusted authorities. `None` accepts any certificate, as libpq does when it has no root to check against.
    roots: Option<RootCertStore>,
    /// The certificates in `sslrootcert`, which a server may present as they are. A self-signed certificate
    /// is often its own root, which the chain check would refuse.
    pinned: Vec<CertificateDer<'static>>,
    /// These check the chain against the revocation lists, if there are any.
    revocation: Vec<Arc<WebPkiServerVerifier>>,
    /// Whether the certificate must be for the host's name, as with `verify-full`.
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

type TlsResult<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> TlsResult<ServerCertVerified> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let parsed = ParsedCertificate::try_from(end_entity)?;
        for revocation in &self.revocation {
            match revocation.verify_server_cert(end_entity, intermediates, name, &[], now) {
                // It checks the name last. Whether that matters is decided below.
                Ok(_)
                | Err(rustls::Error::InvalidCertificate(
                    CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
                )) => {}
                Err(error) => return Err(error),
            }
        }
        if !self.pinned.contains(end_entity) {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        if self.check_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        end_entity: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        verify_tls12_signature(message, end_entity, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        end_entity: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        verify_tls13_signature(message, end_entity, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Every item of one kind in a PEM file, which must have one. `kind` names it for the user.
fn read_pem<T: PemObject>(path: &Path, kind: &str) -> Result<Vec<T>, String> {
    match T::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(items) if items.is_empty() => Err(format!("{} holds no PEM {kind}", path.display())),
        Ok(items) => Ok(items),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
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

fn verifier(dsn: &Dsn, provider: &Arc<CryptoProvider>) -> Result<CertificateVerifier, String> {
    let mut verifier = CertificateVerifier {
        roots: None,
        pinned: Vec::new(),
        revocation: Vec::new(),
        check_name: dsn.ssl_mode == SslMode::VerifyFull,
        algorithms: provider.signature_verification_algorithms,
    };
    let mut roots = RootCertStore::empty();
    if dsn.get("sslrootcert") == Some(SYSTEM_ROOTS) {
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

/// Reads the certificates and keys that the DSN names, and makes a connector. The error is a sentence for the user.
pub fn connector(dsn: &Dsn) -> Result<MakeRustlsConnect, String> {
    #[expect(deprecated, reason = "the post-quantum provider would add a large C library to every build")]
    let builder = ClientConfig::builder_with_protocol_versions(&dsn.tls_versions);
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
