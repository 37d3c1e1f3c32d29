//! The table of metrics, sets and values of them, and the marks that say how far a value can be trusted.

mod packed_marks;
mod quality;
mod set;
mod table;
mod values;
pub(crate) mod varints;

pub use packed_marks::PackedMarks;
pub use quality::{Level, Quality};
pub use set::MetricSet;
pub use table::{Merge, Metric, MetricGroup, Unit};
pub use values::{Metrics, PackedMetrics};
pub use varints::{pack_metrics, take_varint, unpack_metrics};
