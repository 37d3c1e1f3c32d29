//! Finds the useful message in a chain of errors.

use std::error::Error;

/// The message of the innermost error. Those around it often say no more than "transport error".
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let mut cause = error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    cause.to_string()
}
