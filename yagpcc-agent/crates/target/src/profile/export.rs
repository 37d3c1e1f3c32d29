//! A profile's stacks, from all its hosts, and the files that are made of them.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use flate2::{Compression, write::GzEncoder};
use inferno::flamegraph::{self, color::MultiPalette};
use prost::Message;
use yagpcc_proto::ext::v1::HotSpot;
pub use yagpcc_proto::ext::v1::ProfileFormat as Format;

use super::{IN_KERNEL, ON_CPU};

const MAX_BYTES: usize = 32 << 20;
const BYTES_PER_STACK: usize = 96;
/// A sleeper's innermost frames are the same for every kind of wait.
const FRAMES_OF_A_WAIT: usize = 4;

#[derive(Debug, Default)]
pub struct Stacks {
    /// Each is stored once, with its samples by segment and slice.
    by_stack: BTreeMap<String, BTreeMap<(i32, i32), u64>>,
    bytes: usize,
}

fn sums<K: Ord>(all: impl Iterator<Item = (K, u64)>) -> BTreeMap<K, u64> {
    let mut sums = BTreeMap::<_, u64>::new();
    for (key, samples) in all {
        let sum = sums.entry(key).or_default();
        *sum = sum.saturating_add(samples);
    }
    sums
}

impl Stacks {
    /// False if there is no more room.
    pub fn add(&mut self, segment_and_slice: (i32, i32), stack: String, samples: u32) -> bool {
        let known = self.by_stack.get(&stack);
        if known.is_none_or(|places| !places.contains_key(&segment_and_slice)) {
            self.bytes += known.map_or(BYTES_PER_STACK + stack.len(), |_| size_of::<((i32, i32), u64)>());
            if self.bytes > MAX_BYTES {
                return false;
            }
        }
        *self.by_stack.entry(stack).or_default().entry(segment_and_slice).or_default() += u64::from(samples);
        true
    }

    fn whole(&self) -> impl Iterator<Item = (&str, u64)> {
        self.by_stack.iter().map(|(stack, places)| (&**stack, places.values().sum()))
    }

    pub fn samples_under(&self, root: &str) -> u64 {
        self.whole().filter(|(stack, _)| stack.starts_with(root)).map(|(_, samples)| samples).sum()
    }

    pub fn hot_spots(&self, limit: usize) -> Vec<HotSpot> {
        let spot = |stack: &str| {
            let (state, frames) = stack.split_once(';').unwrap_or((stack, ""));
            let own: Vec<_> = frames.split(';').filter(|frame| !frame.ends_with(IN_KERNEL)).collect();
            let shown = if state == ON_CPU { 1 } else { FRAMES_OF_A_WAIT };
            (state.to_owned(), own[own.len().saturating_sub(shown)..].join(" > "))
        };
        let all = sums(self.whole().map(|(stack, samples)| (spot(stack), samples))).into_iter();
        let mut all: Vec<_> =
            all.map(|((state, place), samples)| HotSpot { state, place, samples }).collect();
        all.sort_by_key(|spot| std::cmp::Reverse(spot.samples));
        all.truncate(limit);
        all
    }

    fn folded(&self, per_segment: bool) -> BTreeMap<String, u64> {
        let places = self
            .by_stack
            .iter()
            .flat_map(|(stack, places)| places.iter().map(move |(place, samples)| (stack, *place, *samples)));
        let (mut places, mut bytes): (Vec<_>, _) = (places.collect(), 0);
        places.sort_by_key(|(_, _, samples)| std::cmp::Reverse(*samples));
        sums(places.into_iter().map(|(stack, place, samples)| {
            // Each segment and slice has a copy, so the rarest give way.
            bytes += BYTES_PER_STACK + stack.len();
            let stack = if per_segment && bytes > MAX_BYTES { "[rare stacks]" } else { stack };
            let stack = match place {
                _ if !per_segment => stack.into(),
                (_, ..0) => format!("backend;{stack}"),
                (..0, slice) => format!("coordinator;slice {slice};{stack}"),
                (segment, slice) => format!("segment {segment};slice {slice};{stack}"),
            };
            (stack, samples)
        }))
    }

    /// `titles` are a flame graph's two lines, and pprof's comments.
    pub fn export(
        &self,
        format: Format,
        per_segment: bool,
        hertz: u32,
        titles: [String; 2],
    ) -> io::Result<Vec<u8>> {
        let folded = self.folded(per_segment);
        let lines =
            || folded.iter().map(|(stack, samples)| format!("{stack} {samples}\n")).collect::<Vec<_>>();
        let mut file = Vec::new();
        match format {
            Format::Folded => file = lines().concat().into_bytes(),
            Format::Svg => {
                let ([title, subtitle], mut options) = (titles, flamegraph::Options::default());
                (options.title, options.subtitle) = (title, Some(subtitle));
                // This palette has a colour for the kernel. With a width, names fit where no script runs.
                (options.colors, options.deterministic, options.image_width) =
                    (flamegraph::Palette::Multi(MultiPalette::Java), true, Some(1400));
                flamegraph::from_lines(&mut options, lines().iter().map(String::as_str), &mut file)?;
            }
            Format::Pprof => {
                let mut compressed = GzEncoder::new(&mut file, Compression::default());
                compressed.write_all(&super::pprof::profile(&folded, hertz, &titles).encode_to_vec())?;
                compressed.finish()?;
            }
        }
        Ok(file)
    }
}
