//! Upstream's `queries.json`, `segments.json` and `sessions.json`, for the log shippers that read them.
//!
//! `pending` subscribes to the store, and holds statements until their segments have reported. Each second,
//! `writer` has `source` make messages of what is due, and appends them to the files as `lines`.

mod file;
mod json;
mod lines;
mod pending;
mod source;
mod writer;

pub use file::Rotating;
pub use pending::ArchiveRules;
pub use source::ArchiveSource;
pub use writer::ArchiveFiles;
