//! Converts the quality marks of figures to their message, and back.

use yagpcc_model::{Level, PackedMarks, Quality};
use yagpcc_proto::cluster::v1 as proto;

/// Encodes the marks. A level goes as its index in [`Level::ALL`].
pub fn encode(quality: Quality) -> proto::Quality {
    let numbered = (0..).zip(Level::ALL).find(|(_, level)| *level == quality.level);
    let PackedMarks { missing, sampled, partial, later } = PackedMarks::of(&quality);
    proto::Quality {
        level: numbered.map_or(0, |(number, _)| number),
        missing,
        sampled,
        partial,
        later_marks: later,
    }
}

/// Decodes the marks. A level that this release does not know becomes the default one.
pub fn decode(message: proto::Quality) -> Quality {
    let proto::Quality { level, missing, sampled, partial, later_marks } = message;
    let marks = PackedMarks { missing, sampled, partial, later: later_marks };
    Quality { level: Level::ALL.get(level as usize).copied().unwrap_or_default(), ..marks.unpack() }
}
