//! Who may call what. The agent sees every user's SQL, so no local account gets it for free.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use ring::{
    digest::{Digest, SHA256, digest},
    rand::{SystemRandom, generate},
};
use subtle::ConstantTimeEq;
use tonic::{Request, Status, transport::server::UdsConnectInfo};

use super::Api;

const MAX_TOKEN_FILE_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Right {
    Read,
    Admin,
}

/// Who made a request, in words for the log.
#[derive(Clone, Debug)]
pub struct Caller(pub String);

/// Hashes are compared, so that not even a token's length shows in the time taken.
pub struct Tokens {
    read: Digest,
    admin: Digest,
}

/// The token in a file, however an editor saved it.
pub fn read_token(path: &Path) -> io::Result<String> {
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

fn read_or_make(path: &Path) -> io::Result<Digest> {
    if !path.try_exists()? {
        let random: [u8; 32] =
            generate(&SystemRandom::new()).map_err(|_| io::Error::other("no random numbers"))?.expose();
        // Written whole and then named, so that a crash leaves no empty token behind.
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        writeln!(file, "{}", BASE64_URL_SAFE_NO_PAD.encode(random))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
    }
    if fs::metadata(path)?.permissions().mode() & 0o007 != 0 {
        return Err(io::Error::other("every user has access to it; chmod it to 0600"));
    }
    Ok(digest(&SHA256, read_token(path)?.as_bytes()))
}

impl Tokens {
    /// Makes the two files on first start.
    pub fn load(state_directory: &Path) -> io::Result<Self> {
        let load = |name| {
            let path = state_directory.join(name);
            read_or_make(&path).map_err(|error| {
                io::Error::new(error.kind(), format!("cannot use {}: {error}", path.display()))
            })
        };
        Ok(Self { read: load("read.token")?, admin: load("admin.token")? })
    }

    fn right_of(&self, presented: &str) -> Option<Right> {
        let presented = digest(&SHA256, presented.as_bytes());
        let [admin, read] =
            [&self.admin, &self.read].map(|known| bool::from(known.as_ref().ct_eq(presented.as_ref())));
        admin.then_some(Right::Admin).or(read.then_some(Right::Read))
    }
}

impl Api {
    /// Anyone can run something that looks like a server, so an owner is trusted only while every
    /// server seen has been theirs.
    fn trusts(&self, uid: u32) -> bool {
        uid == 0
            || uid == nix::unistd::geteuid().as_raw()
            || self.store.read().server_owners.iter().eq([&uid])
    }

    /// Lets a request through if it has the right, and notes its caller in it.
    pub(super) fn admit(&self, needed: Right, mut request: Request<()>) -> Result<Request<()>, Status> {
        let peer = request.extensions().get::<UdsConnectInfo>().and_then(|info| info.peer_cred);
        let mut caller = match (peer, request.remote_addr()) {
            (Some(peer), _) => format!("uid {} (pid {})", peer.uid(), peer.pid().unwrap_or(0)),
            (None, address) => address.map_or_else(|| "unknown".into(), |address| address.to_string()),
        };
        if let Some(certificate) = request.peer_certs().as_deref().and_then(|chain| chain.first()) {
            caller = format!(
                "{caller} with certificate sha256:{}",
                BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, certificate))
            );
        }
        if let Some(tokens) =
            self.tokens.as_ref().filter(|_| !peer.is_some_and(|peer| self.trusts(peer.uid())))
        {
            let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok());
            let presented = header
                .and_then(|header| header.split_once(' '))
                .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
            let checked = match presented.map(|(_, token)| tokens.right_of(token.trim())) {
                Some(Some(right)) if right >= needed => Ok(()),
                Some(Some(_)) => Err(Status::permission_denied(
                    "the read token changes nothing; send the one in admin.token",
                )),
                Some(None) => Err(Status::unauthenticated(
                    "the token is wrong; send the one in the agent's read.token or admin.token",
                )),
                None => Err(Status::unauthenticated(
                    "send the header `authorization: Bearer TOKEN`, with read.token or admin.token from the agent's state directory",
                )),
            };
            checked.inspect_err(|refusal| {
                if needed == Right::Admin && refusal.code() == tonic::Code::PermissionDenied {
                    tracing::info!(target: "yagpcc::audit", "action by {caller} refused: {}", refusal.message());
                }
            })?;
            caller.push_str(if needed == Right::Admin { " with the admin token" } else { " with a token" });
        }
        request.extensions_mut().insert(Caller(caller));
        Ok(request)
    }
}
