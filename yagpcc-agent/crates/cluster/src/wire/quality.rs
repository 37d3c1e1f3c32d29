//! Converts the quality marks of figures to their message, and back.

use yagpcc_model::{Level, MetricSet, Quality};
use yagpcc_proto::cluster::v1 as proto;

/// Encodes the marks. A level goes as its index in [`Level::ALL`].
pub fn encode(quality: Quality) -> proto::Quality {
    let numbered = (0..).zip(Level::ALL).find(|(_, level)| *level == quality.level);
    proto::Quality {
        level: numbered.map_or(0, |(number, _)| number),
        missing: quality.missing.bits(),
        sampled: quality.sampled.bits(),
        partial: quality.partial.bits(),
    }
}

/// Decodes the marks. A level that this release does not know becomes the default one.
pub fn decode(message: proto::Quality) -> Quality {
    Quality {
        level: Level::ALL.get(message.level as usize).copied().unwrap_or_default(),
        missing: MetricSet::from_bits(message.missing),
        sampled: MetricSet::from_bits(message.sampled),
        partial: MetricSet::from_bits(message.partial),
        ..Quality::default()
    }
}
