//! Decides which right a request has.

use std::io;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use ring::digest::{SHA256, digest};
use tonic::{Request, Status};
use yagpcc_net::{Origin, Peer, presented};
use yagpcc_store::SharedStore;

use super::{
    links::{ConsoleUrl, SignInLinks},
    right::{Caller, Right},
    tokens::Tokens,
};

/// Guards the API and the console alike.
pub struct AccessControl {
    tokens: Option<Tokens>,
    links: SignInLinks,
    /// It knows who owns the servers.
    store: SharedStore,
}

impl AccessControl {
    /// With no `tokens`, anyone may do anything.
    pub fn new(tokens: Option<Tokens>, console: ConsoleUrl, store: SharedStore) -> Self {
        Self { tokens, links: SignInLinks::new(console), store }
    }

    /// Whether a local user needs no token. One server's owner must not see another's SQL, so an owner is
    /// trusted only while every server seen has been theirs.
    fn trusts(&self, uid: u32) -> bool {
        uid == 0 || uid == nix::unistd::geteuid().as_raw() || self.store.read().servers().all_belong_to(uid)
    }

    /// Lets a request through if it has the right, and notes in it its caller and the right that it has.
    pub(crate) fn admit(&self, needed: Right, mut request: Request<()>) -> Result<Request<()>, Status> {
        let (right, caller) = self.identify(needed, &request, None)?;
        request.extensions_mut().insert(right);
        request.extensions_mut().insert(caller);
        Ok(request)
    }

    /// Returns a request's right and its caller, or fails if it has less than `needed`. A browser's `cookie`
    /// does in place of a token.
    pub fn identify(
        &self,
        needed: Right,
        request: &Request<()>,
        cookie: Option<&str>,
    ) -> Result<(Right, Caller), Status> {
        let mut caller = describe_peer(request);
        let mut granted = Right::Admin;
        if let Some(tokens) = &self.tokens
            && !matches!(Peer::origin(request), Some(Origin::Local { uid, .. }) if self.trusts(uid))
        {
            granted = authenticate(tokens, request, cookie)?;
            if granted < needed {
                let why = "the read token changes nothing; send the one in admin.token";
                tracing::info!(target: "yagpcc::audit", "action by {caller} refused: {why}");
                return Err(Status::permission_denied(why));
            }
            caller.push_str(if needed == Right::Admin { " with the admin token" } else { " with a token" });
        }
        Peer::note_authenticated(request);
        Ok((granted, Caller(caller)))
    }

    /// Makes a link that signs a browser in once.
    pub(crate) fn make_link(&self, right: Right) -> Result<String, Status> {
        self.links.make(right)
    }

    /// Signs a browser in with a link's code or a token, and returns its cookie. It writes to the disk.
    pub fn sign_in(&self, code_or_token: &str) -> Option<String> {
        let Some(tokens) = &self.tokens else { return Some(String::new()) };
        let right = self.links.redeem(code_or_token).or_else(|| tokens.right_of_token(code_or_token))?;
        tokens.issue_cookie(right)
    }

    /// Ends a cookie, and every copy of it. It writes to the disk, and fails if a restart would
    /// bring the cookie back.
    pub fn sign_out(&self, cookie: &str) -> io::Result<()> {
        self.tokens.as_ref().map_or(Ok(()), |tokens| tokens.revoke_cookie(cookie))
    }
}

fn describe_peer(request: &Request<()>) -> String {
    let origin = Peer::origin(request).map_or_else(|| "unknown".into(), |origin| origin.to_string());
    let Some(certificate) = Peer::certificate(request) else { return origin };
    let fingerprint = BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, &certificate));
    format!("{origin} with certificate sha256:{fingerprint}")
}

/// Returns the right of a good cookie, or else that of the request's token.
fn authenticate(tokens: &Tokens, request: &Request<()>, cookie: Option<&str>) -> Result<Right, Status> {
    if let Some(right) = cookie.and_then(|cookie| tokens.right_of_cookie(cookie)) {
        return Ok(right);
    }
    let Some(token) = presented(request) else {
        return Err(Status::unauthenticated(
            "send the header `authorization: Bearer TOKEN`, with read.token or admin.token from the agent's state directory",
        ));
    };
    tokens.right_of_token(token).ok_or_else(|| {
        Status::unauthenticated("the token is wrong; send the one in the agent's read.token or admin.token")
    })
}
