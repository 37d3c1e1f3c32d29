//! `yagpcc history`: searches, ranks and compares the statements that have been stored.

mod groups;
pub mod interference;
mod load;
mod locks;
mod options;
mod run;
mod session;
mod table_reads;
mod tables;

pub use options::HistoryArgs;
pub use run::run;
