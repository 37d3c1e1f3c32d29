//! Bearer tokens, as they are made, presented and checked.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use ring::{
    digest::{Digest, SHA256, digest},
    hmac,
    rand::{SystemRandom, generate},
};
use subtle::ConstantTimeEq;
use tonic::{Request, Status, metadata::AsciiMetadataValue, service::Interceptor};

const MAX_TOKEN_FILE_BYTES: u64 = 4096;

/// A function that puts a file's path into an error's message.
fn with_path(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot use {}: {error}", path.display()))
}

/// The token in a file, without any byte order mark or white space that an editor added.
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

/// A token of 256 random bits, safe to put in a URL.
pub fn new_token() -> io::Result<String> {
    let random: [u8; 32] =
        generate(&SystemRandom::new()).map_err(|_| io::Error::other("no random numbers"))?.expose();
    Ok(BASE64_URL_SAFE_NO_PAD.encode(random))
}

/// The token that a server expects. Hashes are compared, so that not even its length shows in the time taken.
#[derive(Clone, Copy)]
pub struct Secret(Digest);

impl Secret {
    pub fn of(token: &str) -> Self {
        Self(digest(&SHA256, token.as_bytes()))
    }

    /// The HMAC of a message under this secret, safe to put in a URL.
    pub fn sign(&self, message: &str) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.0.as_ref());
        BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&key, message.as_bytes()))
    }

    /// Reads a token file, and refuses one that every user has access to.
    pub fn read(path: &Path) -> io::Result<Self> {
        let read = || {
            if fs::metadata(path)?.permissions().mode() & 0o007 != 0 {
                return Err(io::Error::other("every user has access to it; chmod it to 0600"));
            }
            Ok(Self::of(&read_token(path)?))
        };
        read().map_err(with_path(path))
    }

    /// Reads a token file, first writing a new token to it if it does not exist.
    pub fn read_or_make(path: &Path) -> io::Result<Self> {
        let make = || {
            if !path.try_exists()? {
                yagpcc_os::files::write_whole(path, &format!("{}\n", new_token()?))?;
            }
            Ok(())
        };
        make().map_err(with_path(path))?;
        Self::read(path)
    }

    /// Whether a client presented this token. The comparison takes constant time.
    pub fn is(&self, presented: &str) -> bool {
        self.0.as_ref().ct_eq(digest(&SHA256, presented.as_bytes()).as_ref()).into()
    }
}

/// The token in a request's `authorization` header.
pub fn presented<T>(request: &Request<T>) -> Option<&str> {
    let (scheme, token) = request.metadata().get("authorization")?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") { Some(token.trim()) } else { None }
}

/// Adds a token, if it has one, to each of a client's requests.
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
    /// Reads the token in a file. Without a path, requests carry no token.
    pub fn read(path: Option<&Path>) -> io::Result<Self> {
        let Some(path) = path else { return Ok(Self(None)) };
        let token = read_token(path).map_err(with_path(path))?;
        let header = format!("Bearer {token}").parse().map_err(io::Error::other)?;
        Ok(Self(Some(header)))
    }
}
