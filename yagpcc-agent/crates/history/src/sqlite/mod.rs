//! The backend that keeps history in an `SQLite` file.

mod check;
mod connection;
mod errors;
mod file;
mod masking;
mod open;
mod schema;
mod trim;
mod write;

pub use file::HistoryFile;
pub use schema::ROW_BYTES;
