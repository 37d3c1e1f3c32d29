//! Answers questions about history.
//!
//! `groups`, `series`, `plans`, `load`, `lists`, `moment` and `interference` each add one kind of question to
//! [`Reader`]. The first four read sums: `sources` chooses the blocks and rows that cover a period, and `scan` and
//! `entries` go through them.

mod connection;
mod coverage;
mod entries;
mod filter;
mod grouper;
mod groups;
mod interference;
mod lists;
mod load;
mod moment;
mod plans;
mod pool;
mod position;
mod ranking;
mod scan;
mod series;
mod sources;
mod steps;

pub use connection::Reader;
pub use coverage::Coverage;
pub use filter::Filter;
pub use grouper::GroupName;
pub use groups::{Comparison, Group, Ranking, Regression, Totals};
pub use interference::{Competitor, Contention, Resource, Rival, Victim};
pub use load::{Load, LoadGroup, LoadPoint};
pub use moment::{ActiveStatement, Activity, HostWait};
pub use plans::PlanUse;
pub use pool::{Effort, ReaderPool};
pub use position::Position;
pub use series::{Point, Series};
pub use steps::StepRequest;
