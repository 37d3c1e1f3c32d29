//! Live sessions, with their running statements and their totals.

mod session;
mod table;
mod window;

pub use session::{LiveSession, SessionSummary};
pub use table::SessionTable;
pub use window::increase;
