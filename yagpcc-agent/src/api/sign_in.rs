//! How a browser comes by a right: a link that works once, or a token, in exchange for a cookie.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tonic::Status;

use super::{Api, Right};
use crate::{
    model::Timestamp,
    net::{Secret, new_token},
};

const LINK_LASTS: Duration = Duration::from_mins(10);
const MOST_LINKS: usize = 256;
pub const COOKIE_SECONDS: i64 = 12 * 3600;

#[derive(Default)]
pub struct Links {
    /// The console's, if it is served.
    url: Option<String>,
    open: Mutex<Vec<(Secret, Right, Instant)>>,
}

impl Links {
    pub fn new(url: Option<String>) -> Self {
        Self { url, ..Self::default() }
    }

    pub(super) fn make(&self, right: Right) -> Result<String, Status> {
        let url = self.url.as_ref().ok_or_else(|| {
            Status::failed_precondition("this agent serves no console; start it with --http ADDR")
        })?;
        let (code, mut open) = (new_token()?, self.open.lock());
        open.retain(|(_, _, made)| made.elapsed() < LINK_LASTS);
        if open.len() == MOST_LINKS {
            open.remove(0);
        }
        open.push((Secret::of(&code), right, Instant::now()));
        Ok(format!("{url}/sign-in?code={code}"))
    }

    fn redeem(&self, code: &str) -> Option<Right> {
        let mut open = self.open.lock();
        let place =
            open.iter().position(|(secret, _, made)| secret.is(code) && made.elapsed() < LINK_LASTS)?;
        Some(open.remove(place).1)
    }
}

impl Api {
    /// For a link's code or a token. The cookie is signed with its right's token, so it outlasts a
    /// restart and not a change of that token.
    pub fn cookie_for(&self, code_or_token: &str) -> Option<String> {
        let Some(tokens) = &self.tokens else { return Some(String::new()) };
        let right = self.links.redeem(code_or_token).or_else(|| tokens.right_of(code_or_token))?;
        let expiry = (Timestamp::now().seconds() + COOKIE_SECONDS).to_string();
        Some(format!("{expiry}.{}", tokens.secret(right).sign(&expiry)))
    }

    pub(super) fn right_of_cookie(&self, cookie: &str) -> Option<Right> {
        let (expiry, signature) = cookie
            .split_once('.')
            .filter(|(expiry, _)| expiry.parse().is_ok_and(|it: i64| it > Timestamp::now().seconds()))?;
        let tokens = self.tokens.as_ref()?;
        [Right::Admin, Right::Read]
            .into_iter()
            .find(|&right| Secret::of(&tokens.secret(right).sign(expiry)).is(signature))
    }
}
