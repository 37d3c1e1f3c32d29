//! Tokens and TLS files, for both ends of the API and of the cluster's protocol.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use ring::{
    digest::{Digest, SHA256, digest},
    hmac,
    rand::{SystemRandom, generate},
};
use subtle::ConstantTimeEq;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::Interceptor,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity},
};

const MAX_TOKEN_FILE_BYTES: u64 = 4096;

fn naming(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot use {}: {error}", path.display()))
}

/// The token in a file, however an editor saved it.
fn read_token(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_TOKEN_FILE_BYTES).read_to_end(&mut bytes)?;
    let token = encoding_rs::UTF_8.decode(&bytes).0.trim().to_owned();
    if token.is_empty()
        || bytes.len() as u64 == MAX_TOKEN_FILE_BYTES
        || !token.bytes().all(|byte| byte.is_ascii_graphic())
    {
        return Err(io::Error::other("a token file holds one word of printable ASCII, under 4 KiB"));
    }
    Ok(token)
}

pub fn new_token() -> io::Result<String> {
    let random: [u8; 32] =
        generate(&SystemRandom::new()).map_err(|_| io::Error::other("no random numbers"))?.expose();
    Ok(BASE64_URL_SAFE_NO_PAD.encode(random))
}

/// A token that is asked for. Hashes are compared, so that not even its length shows in the time taken.
#[derive(Clone, Copy)]
pub struct Secret(Digest);

impl Secret {
    pub fn of(token: &str) -> Self {
        Self(digest(&SHA256, token.as_bytes()))
    }

    pub fn sign(&self, message: &str) -> String {
        BASE64_URL_SAFE_NO_PAD
            .encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, self.0.as_ref()), message.as_bytes()))
    }

    pub fn read(path: &Path) -> io::Result<Self> {
        let read = || {
            if fs::metadata(path)?.permissions().mode() & 0o007 != 0 {
                return Err(io::Error::other("every user has access to it; chmod it to 0600"));
            }
            Ok(Self::of(&read_token(path)?))
        };
        read().map_err(naming(path))
    }

    pub fn read_or_make(path: &Path) -> io::Result<Self> {
        let make = || {
            if !path.try_exists()? {
                // Written whole and then named, so that a crash leaves no empty token behind.
                let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
                writeln!(file, "{}", new_token()?)?;
                file.as_file().sync_all()?;
                file.persist(path)?;
            }
            Ok(())
        };
        make().map_err(naming(path))?;
        Self::read(path)
    }

    pub fn is(&self, presented: &str) -> bool {
        self.0.as_ref().ct_eq(digest(&SHA256, presented.as_bytes()).as_ref()).into()
    }
}

/// The token in a request's `authorization` header.
pub fn presented<T>(request: &Request<T>) -> Option<&str> {
    let (scheme, token) = request.metadata().get("authorization")?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// Presents a token, if it has one.
#[derive(Clone, Default)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

impl Bearer {
    pub fn read(path: Option<&Path>) -> io::Result<Self> {
        let header = |path| {
            let token = read_token(path).map_err(naming(path))?;
            format!("Bearer {token}").parse().map_err(io::Error::other)
        };
        path.map(header).transpose().map(Self)
    }
}

/// A PEM file, without the byte order mark that would hide its first line.
pub fn read_pem(path: &Path) -> io::Result<String> {
    let bytes = fs::read(path)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display())))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

/// PEM files, of which a client needs none.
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

    /// `None` if the address is malformed.
    pub fn endpoint(&self, address: &str) -> io::Result<Option<Endpoint>> {
        let is_encrypted = self.applies_to(address);
        let authority = address.split_once("://").map_or(address, |(_, rest)| rest);
        let Ok(endpoint) =
            Endpoint::from_shared(format!("{}://{authority}", if is_encrypted { "https" } else { "http" }))
        else {
            return Ok(None);
        };
        if !is_encrypted {
            return Ok(Some(endpoint));
        }
        let mut tls = match &self.authority {
            Some(authority) => {
                ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read_pem(authority)?))
            }
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some((certificate, key)) = &self.identity {
            tls = tls.identity(Identity::from_pem(read_pem(certificate)?, read_pem(key)?));
        }
        let configured = endpoint.tls_config(tls);
        configured
            .map(Some)
            .map_err(|error| io::Error::other(format!("cannot use the TLS files: {}", root_cause(&error))))
    }
}
