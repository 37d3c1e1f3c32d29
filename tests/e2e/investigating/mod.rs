//! Plans, the time breakdown and profiles. `greenplum::investigating` runs some of these with Greenplum.

pub mod breakdown;
pub mod damaged_plans;
pub mod findings;
pub mod node_times;
pub mod partitions;
pub mod plan_constants;
pub mod plan_history;
pub mod plan_json;
pub mod plans;
pub mod profiles;
pub mod progress;
