//! Where a page of a list ends, and its form as a page token.

use std::{fmt, str::FromStr};

use yagpcc_model::{Metric, QueryDetails, QueryKey, Timestamp};

use crate::{
    records::Snapshot,
    sql::{Value, time_from_micros},
};

/// The last row of a page, by the columns that order the list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// The row's figure for the metric that the list is sorted by, or 0.
    pub(super) figure: i64,
    micros: i64,
    tmid: i64,
    ssid: i64,
    ccnt: i64,
}

impl Position {
    pub(super) fn new(figure: u64, time: Timestamp, key: QueryKey) -> Self {
        Self {
            figure: figure.try_into().unwrap_or(i64::MAX),
            micros: time.0 / 1000,
            tmid: key.session.epoch.into(),
            ssid: key.session.id.into(),
            ccnt: key.ccnt.into(),
        }
    }

    /// The position of a record in a list that is sorted by this metric, or else by time.
    pub fn of(stored: &QueryDetails, order: Option<Metric>) -> Self {
        let figure = order.map_or(0, |metric| stored.total[metric]);
        Self::new(figure, stored.observed, stored.key)
    }

    pub fn of_snapshot(snapshot: &Snapshot) -> Self {
        Self::new(0, snapshot.taken, snapshot.key)
    }

    pub(super) const fn time(self) -> Timestamp {
        time_from_micros(self.micros)
    }

    /// The row's `tmid`, `ssid` and `ccnt` as a row of `values`.
    pub(super) fn key_literal(self) -> String {
        format!("({}, {}, {})", self.tmid, self.ssid, self.ccnt)
    }

    /// The row's time, `tmid`, `ssid` and `ccnt`.
    pub(super) fn key_values(self) -> [Value<'static>; 4] {
        [Value::Time(self.micros), self.tmid.into(), self.ssid.into(), self.ccnt.into()]
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { figure, micros, tmid, ssid, ccnt } = self;
        write!(f, "{figure:x}.{micros:x}.{tmid:x}.{ssid:x}.{ccnt:x}")
    }
}

impl FromStr for Position {
    type Err = ();

    fn from_str(token: &str) -> Result<Self, ()> {
        let mut parts = token.split('.');
        let mut number = || {
            let part = parts.next().ok_or(())?;
            u64::from_str_radix(part, 16).map(u64::cast_signed).map_err(drop)
        };
        let position =
            Self { figure: number()?, micros: number()?, tmid: number()?, ssid: number()?, ccnt: number()? };
        let is_a_time = (0..=i64::MAX / 1000).contains(&position.micros);
        if parts.next().is_some() || !is_a_time {
            return Err(());
        }
        Ok(position)
    }
}
