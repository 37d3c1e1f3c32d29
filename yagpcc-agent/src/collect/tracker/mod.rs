//! Turns one backend's events and samples into statements. Nothing here does I/O of its own.

mod backend;
mod event;
mod exchange;
mod nested;
mod open;
mod publish;
mod totals;

pub use backend::Backend;
pub use event::{Event, Mark, Plan, RawText, RoundTrip, Running, Sample, Traits};
pub use exchange::{Exchange, rows_in_tag};
