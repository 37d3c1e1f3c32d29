//! What a caller may do, and who the caller is.

use tonic::Request;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Right {
    Read,
    Admin,
}

/// Who made a request, in words for the log.
#[derive(Clone, Debug)]
pub struct Caller(pub String);

impl Caller {
    /// The caller that access control has noted in a request.
    pub(crate) fn of<T>(request: &Request<T>) -> &str {
        request.extensions().get::<Self>().map_or("unknown", |caller| &caller.0)
    }
}
