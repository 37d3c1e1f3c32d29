//! What a file's failures mean for history.

use std::{fmt::Display, path::Path};

use rusqlite::ErrorCode;

use crate::error::HistoryError;

pub fn refused(path: &Path, why: &str) -> HistoryError {
    HistoryError::Refused(format!(
        "{} {why}; it is left untouched. Move it away and restart, or pass another --history",
        path.display()
    ))
}

pub fn damaged(path: &Path, how: &dyn Display) -> HistoryError {
    refused(path, &format!("is damaged ({how})"))
}

pub fn unavailable(path: &Path, why: &dyn Display) -> HistoryError {
    HistoryError::Unavailable(format!("cannot use {}: {why}", path.display()))
}

pub fn classify(path: &Path, error: &rusqlite::Error) -> HistoryError {
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => damaged(path, error),
        Some(ErrorCode::ConstraintViolation | ErrorCode::TooBig | ErrorCode::TypeMismatch) => {
            HistoryError::BadRow(error.to_string())
        }
        // Only a reader's deadline interrupts a statement.
        Some(ErrorCode::OperationInterrupted) => HistoryError::TooSlow,
        _ => unavailable(path, error),
    }
}
