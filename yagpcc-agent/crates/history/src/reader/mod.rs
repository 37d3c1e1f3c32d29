//! Answers questions about history. Each file but `pool`, `connection`, `filter`, `marks` and `position` adds
//! one kind of question to [`Reader`].

mod connection;
mod filter;
mod groups;
mod lists;
mod marks;
mod plans;
mod pool;
mod position;
mod series;

pub use connection::Reader;
pub use filter::Filter;
pub use groups::{Group, Grouping, Ranking, Regression, Totals};
pub use plans::PlanUse;
pub use pool::{Effort, ReaderPool};
pub use position::Position;
pub use series::Point;
