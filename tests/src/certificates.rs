//! A certificate authority of the test's own.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, DnType, IsCa,
    KeyIdMethod, KeyPair, RevokedCertParams, date_time_ymd,
};

/// PEM files: an authority, and one certificate from it that serves both ends.
pub struct Certificates {
    pub authority: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// The authority's revocation list, with that certificate on it.
    pub revoked: PathBuf,
    /// Its list with only another certificate on it.
    pub not_revoked: PathBuf,
}

impl Certificates {
    /// The certificate is for the host `localhost` and the user `postgres`.
    pub fn new(directory: &Path, name: &str) -> anyhow::Result<Self> {
        let mut root = CertificateParams::default();
        root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        root.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(root, KeyPair::generate()?)?;
        let mut leaf = CertificateParams::new(["localhost".into()])?;
        let key = KeyPair::generate()?;
        leaf.distinguished_name.push(DnType::CommonName, "postgres");
        leaf.serial_number = Some(1.into());
        let revocation_list = |serial: u64| {
            let revoked = RevokedCertParams {
                serial_number: serial.into(),
                revocation_time: date_time_ymd(2020, 1, 1),
                reason_code: None,
                invalidity_date: None,
            };
            let list = CertificateRevocationListParams {
                this_update: date_time_ymd(2020, 1, 1),
                next_update: date_time_ymd(3000, 1, 1),
                crl_number: serial.into(),
                issuing_distribution_point: None,
                revoked_certs: vec![revoked],
                key_identifier_method: KeyIdMethod::Sha256,
            };
            list.signed_by(&issuer)?.pem()
        };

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
            revoked: write("revoked", revocation_list(1)?)?,
            not_revoked: write("not-revoked", revocation_list(2)?)?,
        })
    }

    pub fn files(&self) -> [&Path; 3] {
        [&self.authority, &self.certificate, &self.key]
    }
}
