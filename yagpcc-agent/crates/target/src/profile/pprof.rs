//! As much of pprof's format as folded stacks fill. Numbers that stand for texts are places in `strings`.

use std::collections::BTreeMap;

use foldhash::HashMap;
use prost::Message;

#[derive(Message)]
pub struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<Pair>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Pair>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(message, optional, tag = "11")]
    period_type: Option<Pair>,
    #[prost(uint64, tag = "12")]
    period: u64,
    #[prost(uint64, repeated, tag = "13")]
    comments: Vec<u64>,
}

/// A value's kind and unit, a function's id and name, or a line's function and number.
#[derive(Clone, Copy, Message)]
struct Pair(#[prost(uint64, tag = "1")] u64, #[prost(uint64, tag = "2")] u64);

#[derive(Message)]
struct Sample {
    /// The innermost first.
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Pair>,
}

pub fn profile(folded: &BTreeMap<String, u64>, hertz: u32, comments: &[String; 2]) -> Profile {
    let (count, time, period) = (Pair(1, 2), Pair(3, 4), 1_000_000_000 / u64::from(hertz.max(1)));
    let mut profile = Profile {
        sample_types: vec![count, time],
        strings: ["", "samples", "count", "wall", "nanoseconds", &comments[0], &comments[1]]
            .map(Into::into)
            .into(),
        period_type: Some(time),
        period,
        comments: vec![5, 6],
        ..Profile::default()
    };
    // A function, its location and its name have one number.
    let mut ids = HashMap::default();
    for (stack, &samples) in folded {
        let locations = stack.rsplit(';').map(|frame| {
            *ids.entry(frame).or_insert_with(|| {
                let id = profile.strings.len() as u64;
                profile.strings.push(frame.into());
                profile.functions.push(Pair(id, id));
                profile.locations.push(Location { id, lines: vec![Pair(id, 0)] });
                id
            })
        });
        let sample =
            Sample { locations: locations.collect(), values: vec![samples, samples.saturating_mul(period)] };
        profile.samples.push(sample);
    }
    profile
}
