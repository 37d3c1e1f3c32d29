//! Lengths of time as people type them, such as `100ms`, `1h 30min` or `6 months`.
//!
//! `m` means minutes in some programs and months in others, and `M` is as often `m` typed in
//! capitals. So `M` is always refused, and `m` is refused where months are a likely meaning.

use std::{sync::LazyLock, time::Duration};

use regex::Regex;

/// One number and the unit that follows it.
static TERM: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^([0-9]+(?:\.[0-9]+)?)\s*([a-zA-Zµ]+)\s*").expect("the pattern is valid"));

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DurationError {
    #[error("{number}{unit} could mean minutes or months; write {number}min or {number}months")]
    Ambiguous { number: String, unit: String },
    #[error("the point in {0} could mark decimals or thousands; write a whole number, without separators")]
    AmbiguousPoint(String),
    #[error("write a number and its unit, such as 100ms, 1.5s, 30min, 12h, 30d or 6months")]
    Malformed,
    #[error("it is too long, or has too many decimals")]
    OutOfRange,
}

struct Term<'a> {
    number: &'a str,
    unit: &'a str,
}

impl Term<'_> {
    fn ambiguous(&self) -> DurationError {
        DurationError::Ambiguous { number: self.number.into(), unit: self.unit.into() }
    }

    fn length(&self) -> Result<Duration, DurationError> {
        if self.unit == "M" {
            return Err(self.ambiguous());
        }
        let unit = self.unit.to_ascii_lowercase();
        // PostgreSQL writes `mon` and `mons`.
        let unit = if matches!(&*unit, "mo" | "mos" | "mon" | "mons") { "months" } else { &unit };
        humantime::parse_duration(&format!("{}{unit}", self.number)).map_err(|error| match error {
            humantime::DurationError::NumberOverflow => DurationError::OutOfRange,
            _ => DurationError::Malformed,
        })
    }
}

fn terms(text: &str) -> Result<Vec<Term<'_>>, DurationError> {
    let mut rest = text.trim();
    if rest == "0" {
        return Ok(vec![Term { number: "0", unit: "s" }]);
    }
    let mut terms = Vec::new();
    loop {
        let (whole, [number, unit]) = TERM.captures(rest).ok_or(DurationError::Malformed)?.extract();
        terms.push(Term { number, unit });
        rest = &rest[whole.len()..];
        if rest.is_empty() {
            return Ok(terms);
        }
    }
}

fn sum(terms: &[Term]) -> Result<Duration, DurationError> {
    let mut total = Duration::ZERO;
    for term in terms {
        total = total.checked_add(term.length()?).ok_or(DurationError::OutOfRange)?;
    }
    Ok(total)
}

/// Reads an interval or a threshold, in which `m` means minutes.
pub fn parse(text: &str) -> Result<Duration, DurationError> {
    sum(&terms(text)?)
}

/// Reads a time that may well be months. `m` is accepted only straight after hours, as in `1h30m`,
/// and `1.000d` is refused since it may mean a thousand days.
pub fn parse_long(text: &str) -> Result<Duration, DurationError> {
    let terms = terms(text)?;
    let mut follows_hours = false;
    for term in &terms {
        if term.unit == "m" && !follows_hours {
            return Err(term.ambiguous());
        }
        if term.number.split_once('.').is_some_and(|(whole, decimals)| whole != "0" && decimals.len() == 3) {
            return Err(DurationError::AmbiguousPoint(term.number.into()));
        }
        follows_hours = term.unit.starts_with(['h', 'H']);
    }
    sum(&terms)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: u64 = 86_400;
    /// 30.44 days.
    const MONTH: u64 = 2_630_016;

    #[test]
    fn every_clear_spelling_is_read() {
        for (spellings, seconds) in [
            (&["30d", " 30 d\r\n", "30D", "30 Days", "30\u{a0}days", "4w 2d", "720h", "030d"][..], 30 * DAY),
            (&["6months", "6 Months", "6mo", "6 mons", "6MON"], 6 * MONTH),
            (&["6min", "6 MIN", "6 minutes", "360s", "0.1h"], 360),
            (&["1h30m", "1 hour 30 m", "1.5h"], 5400),
            (&["0", "0s"], 0),
        ] {
            for text in spellings {
                assert_eq!(parse_long(text), Ok(Duration::from_secs(seconds)), "{text:?}");
                assert_eq!(parse(text), Ok(Duration::from_secs(seconds)), "{text:?}");
            }
        }
        assert_eq!(parse("6m"), Ok(Duration::from_mins(6)));
        assert_eq!(parse("100MS"), Ok(Duration::from_millis(100)));
    }

    #[test]
    fn minutes_or_months_is_refused_with_both_spellings() {
        for text in ["6m", "6M", "6 m", " 6m ", "1y6m", "1y 6M", "6m 15d", "1h6M"] {
            let said = parse_long(text).unwrap_err().to_string();
            assert!(said.ends_with("write 6min or 6months"), "{text:?}: {said}");
        }
        assert_eq!(
            parse("10M").unwrap_err().to_string(),
            "10M could mean minutes or months; write 10min or 10months"
        );
    }

    #[test]
    fn nothing_else_is_guessed_at() {
        for text in
            ["", "30", "d", "1 5d", "1,5d", "-1d", "1.d", "1e3s", "30d!", "P6M", "6:00", "3 fortnights"]
        {
            assert_eq!(parse(text), Err(DurationError::Malformed), "{text:?}");
        }
        assert_eq!(parse_long("1.095d"), Err(DurationError::AmbiguousPoint("1.095".into())));
        assert_eq!(parse("1.095s"), Ok(Duration::from_millis(1095)));
        assert_eq!(parse("99999999999999999999y"), Err(DurationError::OutOfRange));
    }
}
