//! What the command line and the web console share in showing the API's messages to people.

pub mod breakdown;
mod cell;
pub mod history_gap;
pub mod moment;
pub mod profile;
pub mod statement;
pub mod text;
mod tone;
pub mod tree;
pub mod units;

pub use cell::Cell;
pub use tone::Tone;
