//! Turns statements, buckets and snapshots of sessions into the rows that `tables` declares, and back.

mod names;
mod plan_reading;
mod slices;
mod snapshot;
mod statements;
mod stored;
mod texts;

pub use names::{parse_level, parse_status, status_name};
pub use plan_reading::parse_reading;
pub use slices::{StoredSlices, slice_rows};
pub use snapshot::Snapshot;
pub use statements::{statement_row, stored_time};
pub use stored::{details_from_row, owner_of, parse_histogram};
pub use texts::{TextSet, text_id};
