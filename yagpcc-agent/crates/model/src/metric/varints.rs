//! Metrics as the bytes in which agents send them and history stores them.
//!
//! A varint has a bit for each of the first 63 metrics that is not zero, and those metrics follow as varints,
//! in the order of their ids. The word's highest bit says that a word for the next 63 comes after them.

use prost::encoding::encode_varint;

use super::{Metric, Metrics};

const METRICS_PER_WORD: usize = 63;
const MORE_FOLLOW: u64 = 1 << METRICS_PER_WORD;

/// Appends the metrics that are not zero.
pub fn pack_metrics(metrics: &Metrics, into: &mut Vec<u8>) {
    let last = Metric::ALL.iter().rposition(|&metric| metrics[metric] != 0).unwrap_or(0);
    let mut chunks = Metric::ALL[..=last].chunks(METRICS_PER_WORD).peekable();
    while let Some(chunk) = chunks.next() {
        let mut word = if chunks.peek().is_some() { MORE_FOLLOW } else { 0 };
        for (place, &metric) in chunk.iter().enumerate() {
            word |= u64::from(metrics[metric] != 0) << place;
        }
        encode_varint(word, into);
        for &metric in chunk {
            if metrics[metric] != 0 {
                encode_varint(metrics[metric], into);
            }
        }
    }
}

/// Unpacks the metrics up to and including `last`. Returns `None` if the bytes are malformed.
pub fn unpack_metrics(bytes: &[u8], last: Metric) -> Option<Metrics> {
    let mut metrics = Metrics::default();
    read_metrics(bytes, last, |metric, value| metrics[metric] = value)?;
    Some(metrics)
}

/// Gives `each` the metrics that are not zero, up to and including `last`. Returns `None` if the bytes are
/// malformed. Metrics that a newer agent has added come after ours, and are left unread.
#[inline]
pub fn read_metrics(mut bytes: &[u8], last: Metric, mut each: impl FnMut(Metric, u64)) -> Option<()> {
    for chunk in Metric::ALL[..=last as usize].chunks(METRICS_PER_WORD) {
        let word = take_varint(&mut bytes)?;
        let mut present = word & ((1 << chunk.len()) - 1);
        while let Some(&metric) = chunk.get(present.trailing_zeros() as usize) {
            each(metric, take_varint(&mut bytes)?);
            present &= present - 1;
        }
        if word & MORE_FOLLOW == 0 {
            break;
        }
    }
    Some(())
}

/// Removes a varint from the front of `bytes`.
///
/// Prost's decoder makes a call for each number that takes several bytes, and one reply can need 200,000.
#[inline]
pub fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for (place, &byte) in bytes.iter().take(10).enumerate() {
        number |= u64::from(byte & 0x7f) << (7 * place);
        if byte < 0x80 {
            *bytes = &bytes[place + 1..];
            return Some(number);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_metric_is_packed_alone_and_with_all_before_it() {
        let mut all = Metrics::default();
        for &metric in Metric::ALL {
            let mut alone = Metrics::default();
            alone[metric] = u64::MAX;
            all[metric] = 1 + metric as u64;
            for metrics in [&alone, &all] {
                let mut bytes = Vec::new();
                pack_metrics(metrics, &mut bytes);
                assert_eq!(unpack_metrics(&bytes, Metric::LAST).as_ref(), Some(metrics));
            }
        }
    }
}
