//! The ways in which writing or reading history fails.

use std::{fmt::Display, time::Duration};

/// How long a question may take. A reader gives up just before its caller's own limit.
pub const MAX_READ_TIME: Duration = Duration::from_secs(25);

pub type Result<T> = std::result::Result<T, HistoryError>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HistoryError {
    /// History will not work without someone's help, so nothing is tried again.
    #[error("{0}")]
    Refused(String),
    /// The database cannot be used now, and a later attempt may succeed.
    #[error("{0}")]
    Unavailable(String),
    /// The database works, and refuses the values in some row.
    #[error("{0}")]
    BadRow(String),
    #[error("the history database does not answer")]
    NoAnswer,
    #[error("history took over {} s to answer; ask about a shorter time", MAX_READ_TIME.as_secs())]
    TooSlow,
    /// A reader has come before the writer made the tables.
    #[error("nothing is stored yet")]
    Empty,
}

impl HistoryError {
    pub(crate) fn off() -> Self {
        Self::Refused(
            "this agent stores no history; ask the master, and start it without --history off".into(),
        )
    }

    pub(crate) fn too_new(location: &dyn Display, version: i64, newest_known: usize) -> Self {
        Self::Refused(format!(
            "{location} has history of version {version}, and this agent knows only up to {newest_known}; it is left untouched. \
             Upgrade the agent, or pass another --history"
        ))
    }

    pub(crate) const fn is_refusal(&self) -> bool {
        matches!(self, Self::Refused(_))
    }
}
