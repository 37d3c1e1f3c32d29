//! Durations, amounts, keys and statuses as people read them.

use yagpcc_model::{Metric, SessionKey, Unit};
use yagpcc_proto::{DataQuality, QueryKey, QueryStatus};

use crate::Cell;

/// Formats nanoseconds in the unit that suits their size.
pub fn duration(nanos: u64) -> String {
    let seconds = nanos / 1_000_000_000;
    match nanos {
        0 => "0".into(),
        1..1_000_000 => format!("{} µs", nanos.div_ceil(1000)),
        1_000_000..1_000_000_000 => format!("{:.1} ms", nanos as f64 / 1e6),
        _ if seconds < 60 => format!("{:.2} s", nanos as f64 / 1e9),
        _ if seconds < 3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        _ => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// A time that is given in seconds.
pub fn seconds(seconds: f64) -> Cell {
    amount(Metric::Elapsed, seconds, 0)
}

/// Formats a key as TMID-SSID-CCNT, or as nothing if it names no statement.
pub fn key(key: Option<QueryKey>) -> String {
    match key {
        Some(key) if key.ccnt != 0 => {
            SessionKey { id: key.ssid, epoch: key.tmid }.query(key.ccnt).to_string()
        }
        _ => String::new(),
    }
}

/// Names a status. A statement whose outcome was not seen is "ended" rather than "done".
pub fn status(status: QueryStatus, quality: Option<&DataQuality>) -> &'static str {
    let is_outcome_unknown =
        quality.is_some_and(|quality| quality.missing.iter().any(|name| name == "status"));
    match status {
        QueryStatus::Unspecified => "",
        QueryStatus::Submit => "planning",
        QueryStatus::Start => "running",
        QueryStatus::Cancelling => "cancelling",
        QueryStatus::Canceled => "canceled",
        QueryStatus::Error => "error",
        _ if is_outcome_unknown => "ended",
        _ => "done",
    }
}

/// Formats a sum, a mean or a rate of a metric. As in the API, a time is given in seconds.
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "it is only shown, and the cast saturates"
)]
pub fn amount(metric: Metric, value: f64, page_size: u64) -> Cell {
    let bytes = |size: u64| Cell {
        exact: (value * size as f64).to_string(),
        ..Cell::bytes((value * size as f64) as u64)
    };
    match metric.unit() {
        Unit::Nanoseconds => Cell::figure(duration((value * 1e9) as u64), value),
        Unit::Bytes => bytes(1),
        Unit::Kibibytes => bytes(1024),
        Unit::Pages => bytes(page_size),
        Unit::Count => Cell::figure(((value * 10.0).round() / 10.0).to_string(), value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_takes_the_unit_that_suits_it() {
        for (nanos, shown) in [
            (0, "0"),
            (1, "1 µs"),
            (1_500_000, "1.5 ms"),
            (59_000_000_000, "59.00 s"),
            (61_000_000_000, "1m 01s"),
            (90_060_000_000_000, "25h 01m"),
        ] {
            assert_eq!(duration(nanos), shown);
        }
    }
}
