//! The failures that scripts can tell apart by the exit code. Any other is 1, and bad usage 2.

#[derive(Clone, Copy, Debug)]
pub enum Exit {
    NoAgent = 3,
    NoTarget = 4,
    Denied = 5,
    Declined = 6,
}

pub const CODES: &str = "\
Exit codes:
  1 any other failure, 2 bad usage, 3 no agent answers, 4 no such query or session, or it is not running,
  5 access is denied, 6 not confirmed";

#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct Failure(Exit, String);

impl Exit {
    pub fn because(self, why: impl Into<String>) -> anyhow::Error {
        Failure(self, why.into()).into()
    }
}

pub fn code(error: &anyhow::Error) -> u8 {
    error.downcast_ref::<Failure>().map_or(1, |failure| failure.0 as u8)
}
