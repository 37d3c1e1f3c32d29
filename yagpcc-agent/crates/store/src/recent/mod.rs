//! Finished statements, one by one or in buckets.

mod bucket_table;
mod buckets;
mod repeats;
mod retained;
mod statements;
#[cfg(test)]
mod tests;

pub use statements::{BucketSlot, RecentStatements};
