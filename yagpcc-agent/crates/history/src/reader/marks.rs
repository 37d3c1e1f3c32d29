//! The marks of a sum over many rows. They follow the rule of [`Quality::merge`].

use yagpcc_model::{Metric, Quality};

use crate::{sql::Row, tables::StoredMark};

/// Reads the sums of the counts of [`crate::tables::MarkCount::of_rows`].
pub fn read_marks(row: &mut Row, metrics: &[Metric]) -> Quality {
    let records: u64 = row.read();
    let mut quality = Quality { batch: row.read(), ..Quality::default() };
    for &metric in metrics {
        let [missing, sampled, partial] = StoredMark::ALL.map(|_| row.read::<u64>());
        if missing == records {
            quality.missing |= metric;
            continue;
        }
        if sampled > 0 {
            quality.sampled |= metric;
        }
        if missing > 0 || partial > 0 {
            quality.partial |= metric;
        }
    }
    quality
}
