//! Works out each server's [`Workload`](yagpcc_model::Workload), for `/metrics`.
//!
//! - `find` copies what is needed out of the store, and leaves out whatever is stale;
//! - `figures` makes the figures of that, with the store unlocked.

mod figures;
mod find;
#[cfg(test)]
mod tests;
