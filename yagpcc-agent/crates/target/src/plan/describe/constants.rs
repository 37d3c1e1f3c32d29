//! Writes the values of the common types as the server does. Times with a zone are written in UTC.

use std::fmt::Write;

use jiff::{SignedDuration, civil};
use yagpcc_model::sql::TextEnding;

use super::types::{BuiltInType, Format};
use crate::plan::snapshot::MemorySnapshot;

/// A value that takes more is elided whole, since a part of it could not be searched for credentials.
const MAX_VALUE_BYTES: usize = 1024;
/// The server counts dates and times from here.
const EPOCH: civil::DateTime = civil::datetime(2000, 1, 1, 0, 0, 0, 0);
const MICROS_PER_SECOND: u64 = 1_000_000;

/// A value of variable length.
struct Varlena {
    data: Vec<u8>,
    /// How much it takes with its header.
    size: usize,
}

/// Reads a value of variable length, unless it is compressed, stored apart or too long.
fn varlena(snapshot: &MemorySnapshot, address: u64) -> Option<Varlena> {
    let first: u8 = snapshot.at(address)?;
    let word = || snapshot.bytes(address, 4)?.try_into().ok();
    // Greenplum 6 and 7 have these headers in network order.
    let (header, size) = match (snapshot.is_greenplum(), snapshot.major()) {
        (true, ..=12) if first & 0x80 != 0 => (1, u32::from(first & 0x7f)),
        (true, ..=12) if first & 0x40 == 0 => (4, u32::from_be_bytes(word()?)),
        (false, _) if first & 1 != 0 => (1, u32::from(first >> 1)),
        (false, _) if first & 2 == 0 => (4, u32::from_le_bytes(word()?) >> 2),
        _ => return None,
    };
    let length = (size as usize).checked_sub(header).filter(|&length| length <= MAX_VALUE_BYTES)?;
    Some(Varlena { data: snapshot.bytes(address.checked_add(header as u64)?, length)?, size: size as usize })
}

fn text(snapshot: &MemorySnapshot, bytes: &[u8]) -> String {
    snapshot.encoding.decode(bytes, TextEnding::Whole).replace(char::is_control, "\u{fffd}")
}

/// Writes a `numeric`, which is a sign, a weight and a scale, and then groups of four digits.
fn numeric(data: &[u8]) -> Option<String> {
    let words: Vec<_> = data.as_chunks().0.iter().map(|&word| u16::from_le_bytes(word)).collect();
    let (&header, rest) = words.split_first()?;
    let (is_negative, scale, weight, groups) = match header >> 14 {
        0b11 => return (header == 0xc000).then(|| "NaN".into()),
        0b10 => (header & 0x2000 != 0, header >> 7 & 0x3f, (header << 9).cast_signed() >> 9, rest),
        sign => (sign == 1, header & 0x3fff, rest.first()?.cast_signed(), &rest[1..]),
    };
    if usize::from(scale.max(weight.unsigned_abs())) > MAX_VALUE_BYTES / 4 {
        return None;
    }
    let group =
        |place: i16| usize::try_from(place).ok().and_then(|place| groups.get(place)).copied().unwrap_or(0);
    let digits = |places: std::ops::Range<i16>| {
        places.fold(String::new(), |mut digits, place| {
            // Writing to a string cannot fail.
            let _ = write!(digits, "{:04}", group(place) % 10_000);
            digits
        })
    };
    let whole = digits(0..weight + 1);
    let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
    let fraction = digits(weight + 1..weight + 1 + scale.div_ceil(4).cast_signed());
    let (sign, point) = (if is_negative { "-" } else { "" }, if scale == 0 { "" } else { "." });
    Some([sign, whole, point, &fraction[..scale.into()]].concat())
}

fn clock(micros: u64) -> String {
    let seconds = micros / MICROS_PER_SECOND;
    let fraction = format!(".{:06}", micros % MICROS_PER_SECOND);
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    format!("{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

fn timestamp(micros: i64, zone: &str) -> Option<String> {
    let moment =
        EPOCH.checked_add(SignedDuration::from_micros(micros)).ok().filter(|moment| moment.year() > 0)?;
    let of_day = micros.rem_euclid(86_400_000_000).cast_unsigned();
    Some(format!("{} {}{zone}", moment.date(), clock(of_day)))
}

fn interval(micros: i64, days: i32, months: i32) -> String {
    let units = [(months / 12, "year"), (months % 12, "mon"), (days, "day")].into_iter();
    let mut parts: Vec<_> = units
        .filter(|&(count, _)| count != 0)
        .map(|(count, unit)| format!("{count} {unit}{}", if count == 1 { "" } else { "s" }))
        .collect();
    if micros != 0 || parts.is_empty() {
        parts.push([if micros < 0 { "-" } else { "" }, &clock(micros.unsigned_abs())].concat());
    }
    parts.join(" ")
}

fn uuid(bytes: &[u8]) -> String {
    bytes.iter().enumerate().fold(String::new(), |mut text, (place, byte)| {
        // Writing to a string cannot fail.
        let _ = write!(text, "{}{byte:02x}", if [4, 6, 8, 10].contains(&place) { "-" } else { "" });
        text
    })
}

/// Writes one value. `datum` is the value itself if that fits, and else its address.
fn scalar(snapshot: &MemorySnapshot, format: Format, datum: u64) -> Option<String> {
    let signed = |bytes: usize| (datum << (64 - 8 * bytes)).cast_signed() >> (64 - 8 * bytes);
    let low_half = u32::try_from(datum & u64::from(u32::MAX)).ok()?;
    Some(match format {
        Format::Boolean => if signed(1) == 0 { "f" } else { "t" }.into(),
        Format::Integer(bytes) => signed(bytes).to_string(),
        Format::Oid => low_half.to_string(),
        Format::Real => Some(f32::from_bits(low_half)).filter(|number| number.is_finite())?.to_string(),
        Format::Double => Some(f64::from_bits(datum)).filter(|number| number.abs() < 1e30)?.to_string(),
        Format::Numeric => numeric(&varlena(snapshot, datum)?.data)?,
        Format::Text => text(snapshot, &varlena(snapshot, datum)?.data),
        Format::Name => {
            text(snapshot, &snapshot.string(datum, MAX_VALUE_BYTES).filter(|(_, is_cut)| !is_cut)?.0)
        }
        Format::Date => timestamp(signed(4).checked_mul(86_400_000_000)?, "")?.split_once(' ')?.0.into(),
        Format::Time => clock(datum),
        Format::Timestamp => timestamp(signed(8), "")?,
        Format::TimestampWithZone => timestamp(signed(8), "+00")?,
        Format::Interval => {
            interval(snapshot.at(datum)?, snapshot.past(datum, 8)?, snapshot.past(datum, 12)?)
        }
        Format::Uuid => uuid(&snapshot.bytes(datum, 16)?),
        Format::Opaque => return None,
    })
}

/// An element as an array's text has it, in double quotes if it could be taken for something else.
fn element(text: &str) -> String {
    let is_plain = !text.is_empty()
        && !text.eq_ignore_ascii_case("null")
        && !text.contains([' ', '"', '\\', '{', '}', ',']);
    if is_plain { text.into() } else { format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")) }
}

/// Writes an array that has one dimension and no NULL.
fn array(snapshot: &MemorySnapshot, elements: &BuiltInType, address: u64) -> Option<String> {
    /// Where the elements begin, after the length and the five numbers that describe them.
    const DATA_OFFSET: u64 = 24;
    let whole = varlena(snapshot, address).filter(|whole| whole.size == whole.data.len() + 4)?;
    let numbers: Vec<_> =
        whole.data.as_chunks().0.iter().take(5).map(|&word| u32::from_le_bytes(word)).collect();
    let count = match numbers[..] {
        [0, ..] => 0,
        [1, 0, oid, count, 1] if oid == elements.oid => count,
        _ => return None,
    };
    let mut at = address.checked_add(DATA_OFFSET)?;
    let mut texts = Vec::new();
    for _ in 0..count {
        let by_value = |bytes: usize| {
            let value = snapshot
                .bytes(at, bytes)?
                .into_iter()
                .rev()
                .fold(0, |value, byte| value << 8 | u64::from(byte));
            Some((value, bytes))
        };
        let (datum, size) = match elements.format {
            Format::Boolean => by_value(1)?,
            Format::Integer(bytes) => by_value(bytes)?,
            Format::Oid | Format::Real | Format::Date => by_value(4)?,
            Format::Double | Format::Time | Format::Timestamp | Format::TimestampWithZone => by_value(8)?,
            Format::Interval | Format::Uuid => (at, 16),
            Format::Name => (at, 64),
            Format::Text | Format::Numeric | Format::Opaque => {
                (at, varlena(snapshot, at)?.size.next_multiple_of(4))
            }
        };
        texts.push(element(&scalar(snapshot, elements.format, datum)?));
        at = at
            .checked_add(size as u64)
            .filter(|end| end - address <= whole.size.next_multiple_of(4) as u64)?;
    }
    Some(format!("{{{}}}", texts.join(",")))
}

/// The text of a value of the type with this OID, or `None` if it is not of a common one.
pub fn value(snapshot: &MemorySnapshot, oid: u32, datum: u64) -> Option<String> {
    let known = BuiltInType::of(oid)?;
    if oid == known.oid { scalar(snapshot, known.format, datum) } else { array(snapshot, known, datum) }
}
