//! A certificate authority of the test's own.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// PEM files: an authority, and one certificate from it that serves both ends.
pub struct Certificates {
    pub authority: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Certificates {
    /// The certificate is for the host `localhost` and the user `postgres`.
    pub fn new(directory: &Path, name: &str) -> anyhow::Result<Self> {
        let mut root = CertificateParams::default();
        root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        root.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(root, KeyPair::generate()?)?;
        let (mut leaf, key) = (CertificateParams::new(["localhost".into()])?, KeyPair::generate()?);
        leaf.distinguished_name.push(DnType::CommonName, "postgres");

        let write = |ending: &str, pem: String| {
            let path = directory.join(format!("{name}.{ending}"));
            fs::write(&path, pem)
                .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o600)))
                .map(|()| path)
        };
        Ok(Self {
            authority: write("ca", issuer.pem())?,
            certificate: write("crt", leaf.signed_by(&key, &issuer)?.pem())?,
            key: write("key", key.serialize_pem())?,
        })
    }

    pub fn files(&self) -> [&Path; 3] {
        [&self.authority, &self.certificate, &self.key]
    }
}
