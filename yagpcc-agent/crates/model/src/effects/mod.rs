//! What a statement's text tells of its effects on transactions, cursors and locks.
//!
//! Nothing here parses SQL. It goes by a statement's first words, and by the words before a table's name.

mod command;
mod summary;
mod table_use;
mod words;

pub use command::{SessionCommand, has_one_working_statement};
pub use summary::summarize;
pub use table_use::{Reach, TableUse};
