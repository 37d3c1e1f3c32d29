//! Finds who waits for a lock or in a queue, and who is in the way.
//!
//! `poll` reads `pg_locks`, and `segments` does so for a whole Greenplum cluster. `rows` makes locks of the rows, with
//! the names from `relation_names` and `prepared`. `blocking` works out the waits, `groups` adds those for resource
//! groups, and `starts` says when each began.

mod blocking;
mod groups;
mod poll;
mod prepared;
mod relation_names;
mod rows;
mod segments;
mod starts;

pub use poll::{LockPollSettings, poll};
