//! Plans, the time breakdown and profiles. `greenplum::investigating` runs some of these with Greenplum.

pub mod breakdown;
pub mod partitions;
pub mod plan_json;
pub mod plans;
pub mod profiles;
