//! Times as people write and read them, in the local zone.

use jiff::{
    Timestamp, ZonedDateTime,
    civil::{DateTime, Time},
    tz::TimeZone,
};
use yagpcc_model::{duration, duration::DurationError};

use crate::Cell;

const HOW_TO_WRITE: &str =
    "write it as 2h, 7d, 03:00, yesterday, 'today 08:30', 2026-03-01 or '2026-03-01 22:00'";

/// Reads a time of day that has no date and no offset, such as `3:00` or `3am`.
fn time_of_day(text: &str) -> Option<Time> {
    let is_bare =
        text.len() <= "00:00:00.000000".len() && text.contains(':') && !text.contains(['-', '+', ' ']);
    let padding = if text.find(':') == Some(1) { "0" } else { "" };
    let by_halves = || ["%I:%M %p", "%I %p"].iter().find_map(|format| Time::strptime(format, text).ok());
    by_halves().or_else(|| [padding, text].concat().parse().ok().filter(|_| is_bare))
}

/// Reads a time as a server's log has it, with its zone after a space. A zone's letters must be UTC, or the local ones.
fn logged_time(text: &str, local_zone: &TimeZone) -> Option<Timestamp> {
    let (time, zone) = text.rsplit_once(' ')?;
    if zone.starts_with(['+', '-']) {
        return [time, zone].concat().parse().ok();
    }
    let is_utc = ["utc", "gmt"].contains(&&*zone.to_lowercase());
    let time = time.parse::<DateTime>().ok()?;
    let time = time.to_zoned_datetime(if is_utc { TimeZone::UTC } else { local_zone.clone() }).ok()?;
    (is_utc || time.strftime("%Z").to_string().eq_ignore_ascii_case(zone)).then(|| time.timestamp())
}

/// Reads a date or a time of day.
fn parse_absolute(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    let lowercase = text.to_lowercase();
    let (word, rest) = lowercase.split_once(' ').unwrap_or((&lowercase, "00:00"));
    let local = |time: DateTime| Some(time.to_zoned_datetime(now.time_zone().clone()).ok()?.timestamp());
    match word {
        "now" if lowercase == word => Some(now.timestamp()),
        "today" => {
            local(now.date().to_datetime(time_of_day(rest.trim()).or_else(|| rest.trim().parse().ok())?))
        }
        "yesterday" => local(
            now.date()
                .yesterday()
                .ok()?
                .to_datetime(time_of_day(rest.trim()).or_else(|| rest.trim().parse().ok())?),
        ),
        // A time of day by itself is the last one that has passed.
        _ if let Some(time) = time_of_day(text) => {
            let date = if time <= now.time() { now.date() } else { now.date().yesterday().ok()? };
            local(date.to_datetime(time))
        }
        _ => text
            .parse()
            .ok()
            .or_else(|| local(text.parse().ok()?))
            .or_else(|| logged_time(text, now.time_zone())),
    }
}

/// Reads a time, counting "2h" or "yesterday" from `now`.
fn parse_at(text: &str, now: &ZonedDateTime) -> Result<Timestamp, String> {
    let text = text.trim();
    let ago_text = text.to_ascii_lowercase().strip_suffix("ago").map_or(text, |rest| &text[..rest.len()]);
    match duration::parse(ago_text) {
        Ok(ago) => Ok(now.timestamp().checked_sub(ago).unwrap_or(Timestamp::UNIX_EPOCH)),
        Err(DurationError::Malformed) => parse_absolute(text, now).ok_or_else(|| HOW_TO_WRITE.into()),
        Err(error) => Err(error.to_string()),
    }
}

fn on_wire(time: Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }
}

/// Reads a date, a time of day, or a duration before now. The error says what is accepted.
pub fn parse(text: &str) -> Result<prost_types::Timestamp, String> {
    parse_at(text, &ZonedDateTime::now()).map(on_wire)
}

/// The end of a period, as it was typed. A time of day by itself is the first one after the period's start.
#[derive(Clone, Debug)]
pub struct PeriodEnd {
    /// What it means in a period with no start.
    time: Timestamp,
    time_of_day: Option<Time>,
    zone: TimeZone,
}

impl PeriodEnd {
    pub fn parse(text: &str) -> Result<Self, String> {
        Self::parse_at(text, &ZonedDateTime::now())
    }

    fn parse_at(text: &str, now: &ZonedDateTime) -> Result<Self, String> {
        Ok(Self {
            time: parse_at(text, now)?,
            time_of_day: time_of_day(text.trim()),
            zone: now.time_zone().clone(),
        })
    }

    pub fn after(&self, start: Option<prost_types::Timestamp>) -> prost_types::Timestamp {
        let first_after = |start: prost_types::Timestamp| {
            let start = Timestamp::new(start.seconds, start.nanos).ok()?.to_zoned_datetime(self.zone.clone());
            let time = self.time_of_day?;
            let date = if time > start.time() { start.date() } else { start.date().tomorrow().ok()? };
            Some(date.to_datetime(time).to_zoned_datetime(self.zone.clone()).ok()?.timestamp())
        };
        on_wire(start.and_then(first_after).unwrap_or(self.time))
    }
}

/// Formats a time: in the local zone for people, and in UTC for programs.
pub fn cell(time: Option<prost_types::Timestamp>) -> Cell {
    let Some(time) = time.and_then(|time| Timestamp::new(time.seconds, time.nanos).ok()) else {
        return Cell::default();
    };
    Cell {
        readable: time.to_zoned_datetime(TimeZone::system()).strftime("%F %T").to_string(),
        ..Cell::text(time.to_string())
    }
}

/// Like [`cell`], but for people a time on the same day as `start` has no date.
pub fn cell_after(time: Option<prost_types::Timestamp>, start: Option<prost_types::Timestamp>) -> Cell {
    let mut end = cell(time);
    if let Some((date, time_of_day)) = end.readable.split_once(' ')
        && cell(start).readable.starts_with(date)
    {
        end.readable = time_of_day.into();
    }
    end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_of_day_ends_a_period_after_its_start() {
        let now: ZonedDateTime = "2026-03-02T10:00+03:00[+03:00]".parse().unwrap();
        for (since, until, meant) in [
            (Some("9:50"), "10:10", "2026-03-02 10:10"),
            (Some("23:00"), "01:00", "2026-03-02 01:00"),
            (Some("2026-02-20 02:50"), "03:10", "2026-02-20 03:10"),
            (Some("7d"), "2h", "2026-03-02 08:00"),
            (None, "10:10", "2026-03-01 10:10"),
        ] {
            let start = since.map(|since| on_wire(parse_at(since, &now).unwrap()));
            let end = PeriodEnd::parse_at(until, &now).unwrap().after(start);
            assert_eq!(end, on_wire(parse_at(meant, &now).unwrap()), "{since:?} to {until}");
        }
    }

    #[test]
    fn a_time_is_local_unless_it_says_otherwise() {
        let now: ZonedDateTime = "2026-03-02T10:00+03:00[+03:00]".parse().unwrap();
        for (text, utc) in [
            ("2h", "2026-03-02T05:00:00Z"),
            (" 1d 30m AGO ", "2026-03-01T06:30:00Z"),
            ("Now", "2026-03-02T07:00:00Z"),
            ("3:00", "2026-03-02T00:00:00Z"),
            ("22:15:30", "2026-03-01T19:15:30Z"),
            ("3am", "2026-03-02T00:00:00Z"),
            ("yesterday 3:30 PM", "2026-03-01T12:30:00Z"),
            ("2026-03-01 22:00:05.192 UTC", "2026-03-01T22:00:05.192Z"),
            ("2026-03-01 22:00:05.192 +04", "2026-03-01T18:00:05.192Z"),
            ("today", "2026-03-01T21:00:00Z"),
            ("Yesterday 22:00", "2026-03-01T19:00:00Z"),
            ("2026-03-01", "2026-02-28T21:00:00Z"),
            ("2026-03-01 22:00", "2026-03-01T19:00:00Z"),
            ("2026-03-01T22:00:00Z", "2026-03-01T22:00:00Z"),
            ("2026-03-01 22:00-01:00", "2026-03-01T23:00:00Z"),
        ] {
            assert_eq!(parse_at(text, &now).map(|time| time.to_string()).as_deref(), Ok(utc), "{text}");
        }
        for bad in ["", "2", "2026-02-30", "yesterday noon", "now 5", "soon", "2026-03-01 22:00 CST"] {
            assert_eq!(parse_at(bad, &now), Err(HOW_TO_WRITE.into()), "{bad}");
        }
        assert!(parse_at("6M ago", &now).unwrap_err().contains("6min or 6months"));
    }
}
