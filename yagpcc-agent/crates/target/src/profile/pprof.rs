//! Writes folded stacks in pprof's format, with only the fields of `profile.proto` that they fill.
//!
//! A number that stands for a text is an index into the profile's `strings`.

use std::collections::BTreeMap;

use foldhash::HashMap;
use prost::Message;

#[derive(Message)]
pub struct PprofProfile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<PprofSample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<PprofLocation>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<PprofFunction>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(uint64, tag = "12")]
    period: u64,
    #[prost(uint64, repeated, tag = "13")]
    comments: Vec<u64>,
}

/// What a sample's value measures.
#[derive(Clone, Copy, Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    kind: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct PprofFunction {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
}

#[derive(Message)]
struct PprofLine {
    #[prost(uint64, tag = "1")]
    function_id: u64,
}

#[derive(Message)]
struct PprofSample {
    /// The ids of its frames' locations, the innermost first.
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
}

#[derive(Message)]
struct PprofLocation {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<PprofLine>,
}

impl PprofProfile {
    /// Adds a text, and returns its index.
    fn add_string(&mut self, text: &str) -> u64 {
        self.strings.push(text.into());
        self.strings.len() as u64 - 1
    }

    fn add_sample_type(&mut self, kind: &str, unit: &str) -> ValueType {
        let value_type = ValueType { kind: self.add_string(kind), unit: self.add_string(unit) };
        self.sample_types.push(value_type);
        value_type
    }

    /// Adds a function, and returns the one number that is its id, its location's id and its name's index.
    fn add_function(&mut self, name: &str) -> u64 {
        let id = self.add_string(name);
        self.functions.push(PprofFunction { id, name: id });
        self.locations.push(PprofLocation { id, lines: vec![PprofLine { function_id: id }] });
        id
    }
}

/// Makes a profile of folded stacks and their samples, which were taken at `hertz`.
pub fn profile(folded: &BTreeMap<String, u64>, hertz: u32, comments: &[String]) -> PprofProfile {
    let period = 1_000_000_000 / u64::from(hertz.max(1));
    let mut profile = PprofProfile { period, ..PprofProfile::default() };
    // The format requires the first string to be empty.
    profile.add_string("");
    profile.add_sample_type("samples", "count");
    profile.period_type = Some(profile.add_sample_type("wall", "nanoseconds"));
    for comment in comments {
        let index = profile.add_string(comment);
        profile.comments.push(index);
    }
    let mut ids = HashMap::default();
    for (stack, &samples) in folded {
        let mut locations = Vec::new();
        for frame in stack.rsplit(';') {
            locations.push(*ids.entry(frame).or_insert_with(|| profile.add_function(frame)));
        }
        profile
            .samples
            .push(PprofSample { locations, values: vec![samples, samples.saturating_mul(period)] });
    }
    profile
}
