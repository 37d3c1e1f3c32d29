//! Links that sign a browser in to the console, and work once.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tonic::Status;
use yagpcc_net::{Secret, new_token};

use super::right::Right;

const LINK_LASTS: Duration = Duration::from_mins(10);
/// Past this many unused links, the oldest stops working.
const MAX_LINKS: usize = 256;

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

struct UnusedLink {
    code: Secret,
    right: Right,
    made: Instant,
}

impl UnusedLink {
    fn has_expired(&self) -> bool {
        self.made.elapsed() >= LINK_LASTS
    }
}

pub struct SignInLinks {
    console: ConsoleUrl,
    /// Oldest first.
    unused: Mutex<Vec<UnusedLink>>,
}

impl SignInLinks {
    pub fn new(console: ConsoleUrl) -> Self {
        Self { console, unused: Mutex::default() }
    }

    pub fn make(&self, right: Right) -> Result<String, Status> {
        let url = self.console.get()?;
        let code = new_token()?;
        let mut unused = self.unused.lock();
        unused.retain(|link| !link.has_expired());
        if unused.len() == MAX_LINKS {
            unused.remove(0);
        }
        unused.push(UnusedLink { code: Secret::of(&code), right, made: Instant::now() });
        Ok(format!("{url}/sign-in?code={code}"))
    }

    /// Uses up the link with this code, and returns its right.
    pub fn redeem(&self, code: &str) -> Option<Right> {
        let mut unused = self.unused.lock();
        let index = unused.iter().position(|link| link.code.is(code) && !link.has_expired())?;
        Some(unused.remove(index).right)
    }
}
