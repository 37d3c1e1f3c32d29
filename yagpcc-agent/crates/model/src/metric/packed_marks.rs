//! Quality marks in the form in which agents send them and history stores them.

use super::{Metric, MetricSet, Quality};

/// The first metric whose marks are a digit, and not bits.
const FIRST_LATER: usize = 67;

/// What each mark adds to a metric's digit.
const MISSING: u8 = 1;
const SAMPLED: u8 = 2;
const PARTIAL: u8 = 4;

/// The sets `missing`, `sampled` and `partial` of a [`Quality`], for any number of metrics.
///
/// Each word has a bit for each id below 64. Its highest bit stands for all four waits, whose ids run to 66, and
/// which always have the same marks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PackedMarks {
    pub missing: u64,
    pub sampled: u64,
    pub partial: u64,
    /// A digit for each metric from id 67 on. A metric past the end is one that the writer did not know, and so
    /// is missing.
    pub later: String,
}

impl PackedMarks {
    pub fn of(quality: &Quality) -> Self {
        let digit = |&metric: &Metric| {
            let mut digit = b'0';
            for (set, mark) in
                [(quality.missing, MISSING), (quality.sampled, SAMPLED), (quality.partial, PARTIAL)]
            {
                if set.contains(metric) {
                    digit += mark;
                }
            }
            char::from(digit)
        };
        Self {
            missing: quality.missing.first_word(),
            sampled: quality.sampled.first_word(),
            partial: quality.partial.first_word(),
            later: Metric::ALL[FIRST_LATER..].iter().map(digit).collect(),
        }
    }

    /// Returns a quality that has these marks, and its defaults otherwise.
    pub fn unpack(&self) -> Quality {
        Quality {
            missing: self.unpack_set(self.missing, MISSING),
            sampled: self.unpack_set(self.sampled, SAMPLED),
            partial: self.unpack_set(self.partial, PARTIAL),
            ..Quality::default()
        }
    }

    fn unpack_set(&self, word: u64, mark: u8) -> MetricSet {
        let mut set = MetricSet::from_first_word(word);
        if set.contains(Metric::DiskWait) {
            set |= MetricSet::WAITS;
        }
        for (place, &metric) in Metric::ALL[FIRST_LATER..].iter().enumerate() {
            let marks = match self.later.as_bytes().get(place) {
                Some(digit @ b'0'..=b'7') => digit - b'0',
                _ => MISSING,
            };
            if marks & mark != 0 {
                set |= metric;
            }
        }
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_mark_of_every_metric_comes_back() {
        for &metric in Metric::ALL {
            let set = if MetricSet::WAITS.contains(metric) { MetricSet::WAITS } else { metric.into() };
            let exact = Quality::default();
            for quality in [
                Quality { missing: set, ..exact },
                Quality { sampled: set, ..exact },
                Quality { sampled: set, partial: set, ..exact },
            ] {
                assert_eq!(PackedMarks::of(&quality).unpack(), quality, "{metric:?}");
            }
        }
    }

    #[test]
    fn the_stored_form_is_that_of_the_manual() {
        let quality = Quality {
            missing: MetricSet::WAL | Metric::UserCpu,
            sampled: MetricSet::WAITS | MetricSet::FAULTS,
            partial: Metric::MajorFaults.into(),
            ..Quality::default()
        };
        let packed = PackedMarks::of(&quality);
        assert_eq!((packed.missing, packed.sampled, packed.partial), (2, 1 << 63, 0));
        assert!(packed.later.starts_with("2611"), "{}", packed.later);
    }

    #[test]
    fn what_the_writer_did_not_know_is_missing_and_what_the_reader_does_not_know_is_ignored() {
        let missing =
            |later: &str| PackedMarks { later: later.into(), ..PackedMarks::default() }.unpack().missing;
        let from = |first: usize| Metric::ALL[first..].iter().copied().collect::<MetricSet>();
        assert_eq!(missing(""), from(FIRST_LATER));
        assert_eq!(missing("00"), from(FIRST_LATER + 2));
        assert_eq!(missing("0é"), from(FIRST_LATER + 1));
        assert_eq!(missing(&("0".repeat(Metric::COUNT) + "1")), MetricSet::NONE);
    }
}
