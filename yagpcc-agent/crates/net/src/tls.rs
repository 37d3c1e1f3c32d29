//! Certificates and keys in PEM files.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use crate::error::root_cause;

/// A PEM file, without the byte order mark that would hide its first line.
pub fn read_pem(path: &Path) -> io::Result<String> {
    let bytes = fs::read(path)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display())))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// The PEM files of one end of a TLS connection. A client needs none of them.
#[derive(Clone, Debug, Default)]
pub struct TlsFiles {
    /// Our certificate chain, and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// Who signs the other end's certificate.
    pub authority: Option<PathBuf>,
}

impl TlsFiles {
    /// Whether `HOST:PORT` or a URL is reached through TLS.
    pub fn applies_to(&self, address: &str) -> bool {
        self.identity.is_some() || self.authority.is_some() || address.starts_with("https://")
    }

    /// A client's endpoint for `HOST:PORT` or a URL, with TLS if that applies. `None` if the address is
    /// malformed.
    pub fn endpoint(&self, address: &str) -> io::Result<Option<Endpoint>> {
        let is_encrypted = self.applies_to(address);
        let scheme = if is_encrypted { "https" } else { "http" };
        let host_and_port = address.split_once("://").map_or(address, |(_, rest)| rest);
        let Ok(endpoint) = Endpoint::from_shared(format!("{scheme}://{host_and_port}")) else {
            return Ok(None);
        };
        if !is_encrypted {
            return Ok(Some(endpoint));
        }
        match endpoint.tls_config(self.client_config()?) {
            Ok(endpoint) => Ok(Some(endpoint)),
            Err(error) => Err(io::Error::other(format!("cannot use the TLS files: {}", root_cause(&error)))),
        }
    }

    /// Reads the files into a client's configuration. Without an authority, the system's are trusted.
    fn client_config(&self) -> io::Result<ClientTlsConfig> {
        let mut config = match &self.authority {
            Some(authority) => {
                ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read_pem(authority)?))
            }
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some((certificate, key)) = &self.identity {
            config = config.identity(Identity::from_pem(read_pem(certificate)?, read_pem(key)?));
        }
        Ok(config)
    }
}
