//! A condition of a rule: some figure is at least a threshold.

use bytesize::ByteSize;
use yagpcc_model::{Bound, FigureUnit, HitFigure, Merge, Metric, Unit, duration};

use super::nearest;

/// Skew is counted in millionths, so that every figure is a whole number.
pub const SKEW_SCALE: f64 = 1e6;

/// What a condition is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    /// A metric of the running statement. A size is in bytes, whatever the metric's own unit.
    Metric(Metric),
    Skew,
    Slices,
    /// The length of the statement's present wait for a lock or in a queue.
    Waiting,
    IdleInTransaction,
    TransactionAge,
    /// How many sessions wait behind this one, which waits for no lock itself.
    Blocks,
    /// For how long some session has.
    BlockingTime,
}

/// The names that a condition can have besides those that [`Metric::named`] knows.
const NAMES: [(&str, Measure); 9] = [
    ("memory", Measure::Metric(Metric::PrivateBytes)),
    ("sent", Measure::Metric(Metric::SentTotalBytes)),
    ("skew", Measure::Skew),
    ("slices", Measure::Slices),
    ("waiting", Measure::Waiting),
    ("idle_in_transaction", Measure::IdleInTransaction),
    ("transaction_age", Measure::TransactionAge),
    ("blocks", Measure::Blocks),
    ("blocking_time", Measure::BlockingTime),
];

impl Measure {
    fn named(name: &str) -> Option<Self> {
        let own = NAMES.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        own.map(|(_, measure)| measure).or_else(|| Metric::named(name).map(Self::Metric))
    }

    /// Whether only a running statement has it.
    pub const fn is_of_statement(self) -> bool {
        matches!(self, Self::Metric(_) | Self::Skew | Self::Slices | Self::Waiting)
    }

    pub const fn is_of_blocker(self) -> bool {
        matches!(self, Self::Blocks | Self::BlockingTime)
    }

    pub const fn unit(self) -> FigureUnit {
        match self {
            Self::Metric(metric) => match metric.unit() {
                Unit::Nanoseconds => FigureUnit::Seconds,
                Unit::Bytes | Unit::Kibibytes | Unit::Pages => FigureUnit::Bytes,
                Unit::Count => FigureUnit::Count,
            },
            Self::Skew => FigureUnit::Ratio,
            Self::Slices | Self::Blocks => FigureUnit::Count,
            Self::Waiting | Self::IdleInTransaction | Self::TransactionAge | Self::BlockingTime => {
                FigureUnit::Seconds
            }
        }
    }

    /// Converts a metric's value from its own unit to that of a threshold.
    pub fn scale(metric: Metric, value: u64) -> u64 {
        match metric.unit() {
            Unit::Kibibytes => value.saturating_mul(1024),
            Unit::Pages => value.saturating_mul(procfs::page_size()),
            _ => value,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    /// The condition's key and its value, as they are written under `when`.
    pub name: String,
    pub text: String,
    pub(crate) measure: Measure,
    /// In nanoseconds, bytes, millionths of skew, or a count. It is never 0.
    pub(crate) threshold: u64,
}

impl Condition {
    /// Reads one entry of `when`. An error is a sentence that begins with the key.
    pub fn parse(name: &str, text: &str) -> Result<Self, String> {
        let text = text.trim();
        let Some(measure) = Measure::named(name) else {
            let own = NAMES.iter().map(|(name, _)| *name).chain(Metric::COMMON.map(|(name, _)| name));
            let known = own.chain(Metric::ALL.iter().map(|metric| metric.column()));
            return Err(format!("{name} is no condition; the nearest is {}", nearest(name, known)));
        };
        if matches!(measure, Measure::Metric(metric) if metric.merge() == Merge::Min) {
            return Err(format!(
                "{name} is the least of several figures, and so proves nothing until all are in"
            ));
        }
        let threshold =
            parse_threshold(measure, text).map_err(|why| format!("{name} cannot be {text:?}: {why}"))?;
        Ok(Self { name: name.into(), text: text.into(), measure, threshold })
    }

    /// Describes the value that has met it.
    pub(crate) fn figure(&self, value: u64, bound: Bound) -> HitFigure {
        let unit = self.measure.unit();
        let scale = match unit {
            FigureUnit::Seconds => 1e9,
            FigureUnit::Ratio => SKEW_SCALE,
            FigureUnit::Bytes | FigureUnit::Count => 1.0,
        };
        let [value, threshold] = [value, self.threshold].map(|amount| amount as f64 / scale);
        HitFigure { name: self.name.clone(), unit, value, threshold, bound }
    }
}

fn parse_threshold(measure: Measure, text: &str) -> Result<u64, String> {
    if text.starts_with(['<', '>', '=', '≥', '≤']) {
        return Err("a condition holds from its value up, so give the value alone".into());
    }
    let threshold = match measure.unit() {
        FigureUnit::Seconds => {
            let length = duration::parse(text).map_err(|error| error.to_string())?;
            length.as_nanos().try_into().unwrap_or(u64::MAX)
        }
        FigureUnit::Bytes => parse_size(text)?,
        FigureUnit::Count => parse_count(text)?,
        FigureUnit::Ratio => parse_skew(text)?,
    };
    if threshold == 0 || (measure == Measure::Slices && threshold == 1) {
        return Err("that would always hold".into());
    }
    Ok(threshold)
}

/// A size must have its unit, since 50 for 50GiB would stop nearly everything.
fn parse_size(text: &str) -> Result<u64, &'static str> {
    let has_unit = text == "0" || text.ends_with(|last: char| last.is_ascii_alphabetic());
    let size = text.parse::<ByteSize>().ok().filter(|_| has_unit);
    size.map(|size| size.as_u64()).ok_or("write a number and its unit, such as 500MiB or 50GiB")
}

fn parse_count(text: &str) -> Result<u64, &'static str> {
    text.replace('_', "").parse().map_err(|_| "write a whole number, such as 1000000 or 1_000_000")
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is between 0 and a million")]
fn parse_skew(text: &str) -> Result<u64, &'static str> {
    let ratio = match text.strip_suffix('%') {
        Some(percent) => percent.trim().parse().map(|percent: f64| percent / 100.0),
        None => text.parse(),
    };
    match ratio {
        Ok(ratio) if (0.0..1.0).contains(&ratio) => Ok((ratio * SKEW_SCALE).round() as u64),
        _ => Err(
            "skew is one minus the segments' mean CPU time over the busiest one's, and so under 1, such as 0.5",
        ),
    }
}
