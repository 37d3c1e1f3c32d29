//! Wall-clock time.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Wall-clock time in nanoseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Timestamp(pub i64);

const NANOS: i64 = 1_000_000_000;
const YEAR_2000: i64 = 946_684_800 * NANOS;

impl Timestamp {
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    /// Converts the server's `TimestampTz`, which counts microseconds since 2000 and is 0 when unset.
    pub fn from_server(micros: i64) -> Option<Self> {
        (micros != 0).then(|| Self(micros.saturating_mul(1000).saturating_add(YEAR_2000)))
    }

    pub const fn seconds(self) -> i64 {
        self.0.div_euclid(NANOS)
    }

    /// This time as the epoch in a key, whose wire type is 32 bits wide.
    #[expect(clippy::cast_possible_truncation, reason = "wrapping in 2038 keeps keys distinct")]
    pub const fn epoch(self) -> i32 {
        self.seconds() as i32
    }

    pub const fn minute(self) -> i64 {
        self.seconds().div_euclid(60)
    }

    pub const fn at_minute(minute: i64) -> Self {
        Self(minute * 60 * NANOS)
    }

    #[must_use]
    pub const fn plus_nanos(self, nanos: u64) -> Self {
        Self(self.0.saturating_add_unsigned(nanos))
    }

    /// The nanoseconds since `earlier`, or 0 if that is in fact later.
    pub fn nanos_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0).try_into().unwrap_or(0)
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.nanos_since(earlier))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(
            time.duration_since(UNIX_EPOCH)
                .map_or(0, |since| since.as_nanos().try_into().unwrap_or(i64::MAX)),
        )
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        UNIX_EPOCH + time.since(Timestamp(0))
    }
}
