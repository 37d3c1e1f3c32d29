//! Live sessions, with their running statements and their totals.

mod owner;
mod session;
mod state;
mod summary;
mod table;
mod totals;
mod window;

pub use session::LiveSession;
pub use summary::SessionSummary;
pub use table::SessionTable;
pub use window::increase;
