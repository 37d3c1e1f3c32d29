//! How a browser comes by a right: a link that works once, or a token, in exchange for a cookie.

use std::{
    io,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tonic::Status;
use yagpcc_model::Timestamp;
use yagpcc_net::{Secret, new_token};

use crate::{Api, Right, Tokens, console_sessions::Session};

const LINK_LASTS: Duration = Duration::from_mins(10);
const MAX_LINKS: usize = 256;
pub const COOKIE_SECONDS: i64 = 12 * 3600;

/// Where the console is, or why there is none.
#[derive(Clone, Debug, Default)]
pub enum ConsoleUrl {
    Served(String),
    #[default]
    TurnedOff,
    /// A segment's agent has none unless it is asked to.
    OnSegment,
    /// The default address could not be had, for this reason.
    Unavailable(String),
}

impl ConsoleUrl {
    fn get(&self) -> Result<&str, Status> {
        let why = match self {
            Self::Served(url) => return Ok(url),
            Self::TurnedOff => {
                "it was started with --http off, or the same in YAGPCC_HTTP or its file".into()
            }
            Self::OnSegment => "it is a segment's agent, and the master has the console".into(),
            Self::Unavailable(cause) => format!("its default address failed ({cause})"),
        };
        Err(Status::failed_precondition(format!(
            "this agent serves no console, since {why}; to have one here, start it with --http ADDR"
        )))
    }
}

#[derive(Default)]
pub struct Links {
    url: ConsoleUrl,
    open: Mutex<Vec<(Secret, Right, Instant)>>,
}

impl Links {
    pub fn new(url: ConsoleUrl) -> Self {
        Self { url, ..Self::default() }
    }

    pub(super) fn make(&self, right: Right) -> Result<String, Status> {
        let url = self.url.get()?;
        let (code, mut open) = (new_token()?, self.open.lock());
        open.retain(|(_, _, made)| made.elapsed() < LINK_LASTS);
        if open.len() == MAX_LINKS {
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

/// What the agent keeps of a cookie. It is signed with the token of its right, so a change of that
/// token ends the cookie, and the cookie cannot be had from it.
fn session_id(tokens: &Tokens, right: Right, cookie: &str) -> String {
    tokens.secret(right).sign(cookie)
}

impl Api {
    /// Signs a browser in with a link's code or a token, and returns its cookie. It writes to the disk.
    pub fn sign_in(&self, code_or_token: &str) -> Option<String> {
        let Some(tokens) = &self.tokens else { return Some(String::new()) };
        let right = self.links.redeem(code_or_token).or_else(|| tokens.right_of(code_or_token))?;
        let cookie = new_token().ok()?;
        let now = Timestamp::now().seconds();
        let session =
            Session { id: session_id(tokens, right, &cookie), right, expires: now + COOKIE_SECONDS };
        tokens.sessions.add(session, now);
        Some(cookie)
    }

    /// Ends a cookie, and every copy of it. It writes to the disk, and fails if a restart would
    /// bring the cookie back.
    pub fn sign_out(&self, cookie: &str) -> io::Result<()> {
        let (Some(tokens), Some(right)) = (&self.tokens, self.right_of_cookie(cookie)) else { return Ok(()) };
        tokens.sessions.remove(&session_id(tokens, right, cookie))
    }

    pub(super) fn right_of_cookie(&self, cookie: &str) -> Option<Right> {
        let tokens = self.tokens.as_ref()?;
        let now = Timestamp::now().seconds();
        [Right::Admin, Right::Read]
            .into_iter()
            .find(|&right| tokens.sessions.contains(&session_id(tokens, right, cookie), right, now))
    }
}
