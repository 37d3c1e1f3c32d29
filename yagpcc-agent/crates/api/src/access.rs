//! Who may call what. The agent sees every user's SQL, so no local account gets it for free.

use std::{io, path::Path};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use ring::digest::{SHA256, digest};
use tonic::{Request, Status};
use yagpcc_net::{Origin, Peer, Secret, presented};

use crate::{Api, console_sessions::ConsoleSessions};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Right {
    Read,
    Admin,
}

/// Who made a request, in words for the log.
#[derive(Clone, Debug)]
pub struct Caller(pub String);

pub struct Tokens {
    read: Secret,
    admin: Secret,
    /// The browsers that have exchanged a token or a link for a cookie.
    pub(super) sessions: ConsoleSessions,
}

impl Tokens {
    /// Makes the two files on first start.
    pub fn load(state_directory: &Path) -> io::Result<Self> {
        let load = |name| Secret::read_or_make(&state_directory.join(name));
        Ok(Self {
            read: load("read.token")?,
            admin: load("admin.token")?,
            sessions: ConsoleSessions::load(state_directory),
        })
    }

    pub(super) const fn secret(&self, right: Right) -> &Secret {
        match right {
            Right::Read => &self.read,
            Right::Admin => &self.admin,
        }
    }

    pub(super) fn right_of(&self, presented: &str) -> Option<Right> {
        let [admin, read] = [&self.admin, &self.read].map(|known| known.is(presented));
        admin.then_some(Right::Admin).or(read.then_some(Right::Read))
    }
}

impl Api {
    /// One server's owner must not see another's SQL, so an owner is trusted only while every server
    /// seen has been theirs.
    fn trusts(&self, uid: u32) -> bool {
        uid == 0
            || uid == nix::unistd::geteuid().as_raw()
            || self.store.read().server_owners.iter().eq([&uid])
    }

    /// Lets a request through if it has the right, and notes in it its caller and the right that it has.
    pub(super) fn admit(&self, needed: Right, mut request: Request<()>) -> Result<Request<()>, Status> {
        let (right, caller) = self.identify(needed, &request, None)?;
        request.extensions_mut().insert(right);
        request.extensions_mut().insert(caller);
        Ok(request)
    }

    /// A browser's `cookie` stands in for a token.
    pub fn identify(
        &self,
        needed: Right,
        request: &Request<()>,
        cookie: Option<&str>,
    ) -> Result<(Right, Caller), Status> {
        let mut granted = Right::Admin;
        let origin = Peer::origin(request);
        let mut caller = origin.map_or_else(|| "unknown".into(), |origin| origin.to_string());
        if let Some(certificate) = Peer::certificate(request) {
            caller = format!(
                "{caller} with certificate sha256:{}",
                BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, &certificate))
            );
        }
        if let Some(tokens) = self
            .tokens
            .as_ref()
            .filter(|_| !matches!(origin, Some(Origin::Local { uid, .. }) if self.trusts(uid)))
        {
            let checked = match cookie
                .and_then(|it| self.right_of_cookie(it))
                .map(Some)
                .or_else(|| presented(request).map(|token| tokens.right_of(token)))
            {
                Some(Some(right)) if right >= needed => Ok(right),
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
            granted = checked.inspect_err(|refusal| {
                if needed == Right::Admin && refusal.code() == tonic::Code::PermissionDenied {
                    tracing::info!(target: "yagpcc::audit", "action by {caller} refused: {}", refusal.message());
                }
            })?;
            caller.push_str(if needed == Right::Admin { " with the admin token" } else { " with a token" });
        }
        Peer::note_authenticated(request);
        Ok((granted, Caller(caller)))
    }
}
