//! Turns one backend's events and samples into statements. Nothing here does I/O of its own.

mod backend;
mod cursor;
mod dispatch;
mod event;
mod exchange;
mod executor;
mod nested;
mod open;
mod plans;
mod publish;
mod totals;
mod traffic;

pub use backend::Backend;
pub use event::{Event, GreenplumTraits, Mark, Network, Plan, RawText, RoundTrip, Running, Sample, Traits};
pub use exchange::{Exchange, rows_in_tag};
pub use executor::{Executor, Progress};
pub use plans::Survey;
