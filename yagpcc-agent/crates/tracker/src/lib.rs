//! Turns one backend's events and samples into statements. Nothing here does I/O of its own.

pub mod attribution;
mod backend;
pub mod checkpoints;
mod cursor;
mod dispatch;
mod event;
mod exchange;
mod executor;
pub mod ledger;
mod nested;
mod open;
pub mod output;
mod plans;
mod publish;
pub mod reading;
mod totals;
mod traffic;
pub mod waits;

pub use backend::Backend;
pub use event::{Event, GreenplumTraits, Mark, Network, Plan, RawText, RoundTrip, Running, Sample, Traits};
pub use exchange::{Exchange, rows_in_tag};
pub use executor::{Executor, Progress};
pub use plans::Survey;
