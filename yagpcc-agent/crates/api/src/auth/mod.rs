//! Who may call what. The agent sees every user's SQL, so no local account gets it for free.

mod access;
mod console_sessions;
mod links;
mod right;
mod tokens;

pub use access::AccessControl;
pub use links::ConsoleUrl;
pub use right::{Caller, Right};
pub use tokens::{COOKIE_SECONDS, Tokens};
