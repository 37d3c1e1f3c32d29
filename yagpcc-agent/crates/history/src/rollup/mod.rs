//! Sums of the statements and of the load for every five minutes and every hour, which outlast the rows that they sum.
//!
//! A question reads the sums of its whole hours, those of five minutes near its edges, and rows only at the very
//! edges. So it reads little however many statements there were, and has an answer after the rows have gone.
//!
//! - `cube` holds the sums of one span of time. `totals`, `plan_runs` and `load` are the things that it can sum.
//! - `leaders` has a span's highest figures, and `moments` each second's samples.
//! - `blocks` stores any of those as a row of `rollups`, and `templates` keeps the texts that they name.
//! - `roller` adds the rows behind `Horizons::rolled_until` to the blocks, by way of `additions`. A row that is
//!   written behind it is added in the same transaction, so the sums are never stale.
//! - `costliest` chooses the statements that are kept when the others go, and `trim` deletes the blocks themselves.

mod additions;
pub mod blocks;
pub mod bytes;
pub mod costliest;
pub mod cube;
mod fold;
pub mod leaders;
pub mod load;
pub mod moments;
pub mod plan_runs;
pub mod roller;
pub mod templates;
pub mod totals;
pub mod trim;
