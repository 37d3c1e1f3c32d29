//! Converts the model's values to and from protobuf, for the API's replies and the archive's files alike.

mod fields;
mod json_plans;
mod limits;
mod listings;
mod metrics;
mod plan_json;
mod plans;
mod quality;
mod queries;
mod rule_hits;
mod runtime;
mod segments;
mod sessions;
mod texts;
mod values;
mod waits;

pub use fields::{Scope, field_metric, query_field};
pub use json_plans::add_json_plans;
pub use limits::{FittedList, MAX_REPLY_BYTES, fit_in_reply};
pub use listings::{listed_query, session_totals, transaction};
pub use metrics::{from_wire, real, to_wire};
pub use plan_json::plan_json;
pub use plans::{query_plan, table_read};
pub use quality::marks;
pub use queries::{query_data, query_stat};
pub use rule_hits::rule_hit;
pub use runtime::{WorkState, running_matrix, runtime_metrics};
pub use segments::query_slices;
pub use sessions::session_state;
pub use texts::{describe_sql, query_info};
pub use values::{aggregated_metrics, count, generator, key, segment_key, session_key, skew, status, time};
pub use waits::{blocker, recorded_wait, wait_precision};
