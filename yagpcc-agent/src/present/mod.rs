//! What the command line and the web console share in showing the API's messages to people.

mod cell;
pub mod moment;
pub mod statement;
pub mod tree;
pub mod units;

pub use cell::Cell;
