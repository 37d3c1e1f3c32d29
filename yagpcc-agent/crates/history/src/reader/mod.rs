//! Answers questions about history.
//!
//! `groups`, `series`, `plans`, `load`, `lists`, `moment`, `table_reads` and `interference` each add one kind of question to
//! [`Reader`]. The first four read sums: `sources` chooses the blocks and rows that cover a period, and `scan` and
//! `entries` go through them. `waits`, `sessions` and `rules` read the tables of events.

mod connection;
mod coverage;
mod entries;
mod event_filter;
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
mod rules;
mod scan;
mod series;
mod sessions;
mod sources;
mod steps;
mod table_reads;
mod waits;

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
pub use rules::HitCount;
pub use series::{Point, Series};
pub use sessions::{TransactionOrder, read_transactions};
pub use steps::StepRequest;
pub use table_reads::{ReadSum, TableOrder, TableQuestion, TableUse, TableUses};
pub use waits::{RootBlocker, WaitSessions, read_waits};
