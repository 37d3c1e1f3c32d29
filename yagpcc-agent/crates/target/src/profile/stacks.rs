//! A profile's stacks, from all its hosts, and the files that are made of them.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use inferno::flamegraph::{self, color::MultiPalette};
use prost::Message;
use yagpcc_proto::ext::v1::{HotSpot, ProfileFormat};

use super::{
    frames::{KERNEL_SUFFIX, ON_CPU},
    pprof,
};

/// The most memory that a profile's stacks take, and that their copies for each segment and slice do.
const MAX_STACKS_BYTES: usize = 32 << 20;
/// What a stack is taken to cost beside its text.
const BYTES_PER_STACK: usize = 96;
/// The most text that stacks are packed from. It compresses to about a twentieth.
const MAX_PACKED_TEXT_BYTES: usize = 4 << 20;
const RARE_STACKS: &str = "[rare stacks]";
/// How many frames a hot spot off CPU shows. A sleeper's innermost are the same for every kind of wait.
const FRAMES_OF_A_WAIT: usize = 4;
const FLAME_GRAPH_WIDTH: usize = 1400;

/// Where samples were taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct SampleOrigin {
    /// The segment's index, which is negative on the coordinator.
    segment: i32,
    /// The slice, which is negative on PostgreSQL.
    slice: i32,
}

impl SampleOrigin {
    /// Puts frames that name it outside a stack.
    fn prefix(self, stack: &str) -> String {
        let Self { segment, slice } = self;
        if slice < 0 {
            format!("backend;{stack}")
        } else if segment < 0 {
            format!("coordinator;slice {slice};{stack}")
        } else {
            format!("segment {segment};slice {slice};{stack}")
        }
    }
}

/// The folded stacks of one profile.
#[derive(Debug, Default)]
pub struct Stacks {
    /// Each stack is stored once, with its samples from each origin.
    by_stack: BTreeMap<String, BTreeMap<SampleOrigin, u64>>,
    bytes: usize,
}

fn add_samples<K: Ord>(sums: &mut BTreeMap<K, u64>, key: K, samples: u64) {
    let sum = sums.entry(key).or_default();
    *sum = sum.saturating_add(samples);
}

impl Stacks {
    /// Counts a stack's samples. Returns false, and counts nothing, if there is no more room.
    pub fn add(&mut self, segment_and_slice: (i32, i32), stack: String, samples: u32) -> bool {
        let (segment, slice) = segment_and_slice;
        let origin = SampleOrigin { segment, slice };
        let growth = match self.by_stack.get(&stack) {
            None => BYTES_PER_STACK + stack.len(),
            Some(origins) if origins.contains_key(&origin) => 0,
            Some(_) => size_of::<(SampleOrigin, u64)>(),
        };
        self.bytes += growth;
        if growth != 0 && self.bytes > MAX_STACKS_BYTES {
            return false;
        }
        *self.by_stack.entry(stack).or_default().entry(origin).or_default() += u64::from(samples);
        true
    }

    /// Each stack, with its samples from all origins.
    fn totals(&self) -> impl Iterator<Item = (&str, u64)> {
        self.by_stack.iter().map(|(stack, origins)| (&**stack, origins.values().sum()))
    }

    /// The samples of the stacks whose outermost frame is `root`.
    pub fn samples_under(&self, root: &str) -> u64 {
        self.totals().filter(|(stack, _)| stack.starts_with(root)).map(|(_, samples)| samples).sum()
    }

    /// The innermost places outside the kernel that have the most samples, with the busiest first.
    pub fn hot_spots(&self, limit: usize) -> Vec<HotSpot> {
        let mut sums = BTreeMap::new();
        for (stack, samples) in self.totals() {
            let (state, frames) = stack.split_once(';').unwrap_or((stack, ""));
            let user_frames: Vec<_> =
                frames.split(';').filter(|frame| !frame.ends_with(KERNEL_SUFFIX)).collect();
            let shown = if state == ON_CPU { 1 } else { FRAMES_OF_A_WAIT };
            let place = user_frames[user_frames.len().saturating_sub(shown)..].join(" > ");
            add_samples(&mut sums, (state.to_owned(), place), samples);
        }
        let mut spots: Vec<_> =
            sums.into_iter().map(|((state, place), samples)| HotSpot { state, place, samples }).collect();
        spots.sort_by_key(|spot| Reverse(spot.samples));
        spots.truncate(limit);
        spots
    }

    /// The samples of each stack from each origin, the most first.
    fn entries(&self) -> Vec<(&String, SampleOrigin, u64)> {
        let mut entries = Vec::new();
        for (stack, origins) in &self.by_stack {
            entries.extend(origins.iter().map(|(&origin, &samples)| (stack, origin, samples)));
        }
        entries.sort_by_key(|&(_, _, samples)| Reverse(samples));
        entries
    }

    /// Compresses the stacks for history, as lines of a segment, a slice, the samples and the stack. The rarest keep only
    /// their outermost frame when room runs out.
    pub fn pack(&self) -> io::Result<Vec<u8>> {
        let mut kept = BTreeMap::new();
        let mut bytes = 0;
        for (stack, origin, samples) in self.entries() {
            bytes += stack.len();
            let root = stack.split(';').next().unwrap_or_default();
            let stack =
                if bytes > MAX_PACKED_TEXT_BYTES { format!("{root};{RARE_STACKS}") } else { stack.clone() };
            add_samples(&mut kept, (stack, origin), samples);
        }
        let mut packed = GzEncoder::new(Vec::new(), Compression::default());
        for ((stack, origin), samples) in kept {
            writeln!(packed, "{} {} {samples} {stack}", origin.segment, origin.slice)?;
        }
        packed.finish()
    }

    /// Reads what [`Self::pack`] has made.
    pub fn unpack(packed: &[u8]) -> io::Result<Self> {
        let mut stacks = Self::default();
        for line in BufReader::new(GzDecoder::new(packed).take(MAX_STACKS_BYTES as u64)).lines() {
            stacks.add_packed(&line?).ok_or(io::ErrorKind::InvalidData)?;
        }
        Ok(stacks)
    }

    fn add_packed(&mut self, line: &str) -> Option<()> {
        let mut fields = line.splitn(4, ' ');
        let origin = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        let samples = fields.next()?.parse().ok()?;
        self.add(origin, fields.next()?.into(), samples);
        Some(())
    }

    /// The stacks under frames that name their segment and slice. Each origin has its own copy of a
    /// stack, so the rarest give way when room runs out.
    fn by_origin(&self) -> BTreeMap<String, u64> {
        let mut sums = BTreeMap::new();
        let mut bytes = 0;
        for (stack, origin, samples) in self.entries() {
            bytes += BYTES_PER_STACK + stack.len();
            let stack = if bytes > MAX_STACKS_BYTES { RARE_STACKS } else { stack };
            add_samples(&mut sums, origin.prefix(stack), samples);
        }
        sums
    }

    /// Makes a file of the stacks. `titles` are a flame graph's two lines, and pprof's comments.
    pub fn export(
        &self,
        format: ProfileFormat,
        per_segment: bool,
        hertz: u32,
        titles: [String; 2],
    ) -> io::Result<Vec<u8>> {
        let folded = if per_segment {
            self.by_origin()
        } else {
            self.totals().map(|(stack, samples)| (stack.to_owned(), samples)).collect()
        };
        match format {
            ProfileFormat::Folded => Ok(folded_lines(&folded).concat().into_bytes()),
            ProfileFormat::Svg => flame_graph(&folded, titles),
            ProfileFormat::Pprof => {
                let mut file = GzEncoder::new(Vec::new(), Compression::default());
                file.write_all(&pprof::profile(&folded, hertz, &titles).encode_to_vec())?;
                file.finish()
            }
        }
    }
}

fn folded_lines(folded: &BTreeMap<String, u64>) -> Vec<String> {
    folded.iter().map(|(stack, samples)| format!("{stack} {samples}\n")).collect()
}

fn flame_graph(folded: &BTreeMap<String, u64>, [title, subtitle]: [String; 2]) -> io::Result<Vec<u8>> {
    let mut options = flamegraph::Options::default();
    options.title = title;
    options.subtitle = Some(subtitle);
    // This palette has a colour for the kernel.
    options.colors = flamegraph::Palette::Multi(MultiPalette::Java);
    options.deterministic = true;
    // With a width, names fit where no script runs.
    options.image_width = Some(FLAME_GRAPH_WIDTH);
    let mut file = Vec::new();
    flamegraph::from_lines(&mut options, folded_lines(folded).iter().map(String::as_str), &mut file)?;
    Ok(file)
}
