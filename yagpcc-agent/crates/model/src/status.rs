//! How far a statement has got, and why it failed.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StatementStatus {
    /// Queued, or being parsed or planned.
    Submitted,
    Started,
    Cancelling,
    Done,
    Failed,
    Canceled,
}

impl StatementStatus {
    pub const fn is_final(self) -> bool {
        matches!(self, Self::Done | Self::Failed | Self::Canceled)
    }
}

/// A cancel request and `statement_timeout` raise this SQLSTATE.
const QUERY_CANCELED: &str = "57014";
/// A Greenplum segment raises this SQLSTATE when its coordinator cancels it.
const OPERATION_CANCELED: &str = "25M01";
const SYNTAX_ERROR: &str = "42601";

/// The error that ended a statement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// Empty if the process died without raising an error.
    pub sqlstate: String,
    pub message: String,
}

impl Failure {
    /// `sqlstate` is as the server holds it, in six bits a character.
    pub fn from_packed(sqlstate: u64, message: String) -> Self {
        let character = |index: u32| char::from(b'0' + (sqlstate >> (6 * index)).to_le_bytes()[0] % 64);
        Self { sqlstate: (0..5).map(character).collect(), message }
    }

    /// The status of a statement that ended with this error.
    pub fn status(&self) -> StatementStatus {
        match &*self.sqlstate {
            QUERY_CANCELED | OPERATION_CANCELED => StatementStatus::Canceled,
            _ => StatementStatus::Failed,
        }
    }

    pub fn is_syntax_error(&self) -> bool {
        self.sqlstate == SYNTAX_ERROR
    }
}
