//! The failures that scripts can tell apart by the exit code. Any other is 1.

/// A kind of failure, whose value is its exit code.
#[derive(Clone, Copy, Debug)]
pub(crate) enum FailureKind {
    /// It is clap's code too.
    BadUsage = 2,
    NoAgent = 3,
    NoTarget = 4,
    Denied = 5,
    Declined = 6,
}

/// The part of `--help` that lists the exit codes.
pub const CODES: &str = "\
Exit codes:
  1 any other failure, 2 bad usage, 3 no agent answers, 4 no such query or session, or it is not running,
  5 access is denied, 6 not confirmed";

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct CommandFailure {
    kind: FailureKind,
    message: String,
}

impl FailureKind {
    /// Makes an error that ends the program with this kind's exit code.
    pub(crate) fn error(self, message: impl Into<String>) -> anyhow::Error {
        CommandFailure { kind: self, message: message.into() }.into()
    }
}

/// The exit code for a command's error.
pub fn code(error: &anyhow::Error) -> u8 {
    error.downcast_ref::<CommandFailure>().map_or(1, |failure| failure.kind as u8)
}
