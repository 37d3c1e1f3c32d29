//! The two tokens, and the cookies that browsers get in exchange for them.

use std::{io, path::Path};

use yagpcc_model::Timestamp;
use yagpcc_net::{Secret, new_token};

use super::{
    console_sessions::{ConsoleSession, ConsoleSessions},
    right::Right,
};

/// How long a cookie lasts.
pub const COOKIE_SECONDS: i64 = 12 * 3600;

pub struct Tokens {
    read: Secret,
    admin: Secret,
    sessions: ConsoleSessions,
}

impl Tokens {
    /// Reads the tokens' files, and makes them on first start.
    pub fn load(state_directory: &Path) -> io::Result<Self> {
        let load = |name| Secret::read_or_make(&state_directory.join(name));
        Ok(Self {
            read: load("read.token")?,
            admin: load("admin.token")?,
            sessions: ConsoleSessions::load(state_directory),
        })
    }

    pub(super) fn right_of_token(&self, token: &str) -> Option<Right> {
        // Both are compared, so that the time taken tells nothing.
        match (self.admin.is(token), self.read.is(token)) {
            (true, _) => Some(Right::Admin),
            (false, true) => Some(Right::Read),
            (false, false) => None,
        }
    }

    /// What the agent keeps of a cookie. It is signed with the token of its right, so a change of that
    /// token ends the cookie, and the cookie cannot be had from it.
    fn session_id(&self, right: Right, cookie: &str) -> String {
        match right {
            Right::Read => self.read.sign(cookie),
            Right::Admin => self.admin.sign(cookie),
        }
    }

    pub(super) fn right_of_cookie(&self, cookie: &str) -> Option<Right> {
        let now = Timestamp::now().seconds();
        let mut rights = [Right::Admin, Right::Read].into_iter();
        rights.find(|&right| self.sessions.contains(&self.session_id(right, cookie), right, now))
    }

    pub(super) fn issue_cookie(&self, right: Right) -> Option<String> {
        let cookie = new_token().ok()?;
        let now = Timestamp::now().seconds();
        let id = self.session_id(right, &cookie);
        self.sessions.add(ConsoleSession { id, right, expires: now + COOKIE_SECONDS }, now);
        Some(cookie)
    }

    pub(super) fn revoke_cookie(&self, cookie: &str) -> io::Result<()> {
        let Some(right) = self.right_of_cookie(cookie) else { return Ok(()) };
        self.sessions.remove(&self.session_id(right, cookie))
    }
}
