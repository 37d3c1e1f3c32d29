//! The names of the kernel's functions.

use std::{
    cell::OnceCell,
    fs::File,
    io::{BufRead, BufReader},
};

/// Addresses above this are the markers that perf puts between the parts of a call chain.
const FIRST_MARKER: u64 = u64::MAX - 4095;

#[derive(Default)]
pub struct KernelNames(OnceCell<Vec<(u64, Box<str>)>>);

/// Empty where `kernel.kptr_restrict` hides the addresses even from root.
fn read() -> Vec<(u64, Box<str>)> {
    let function = |line: String| {
        let mut words = line.split_ascii_whitespace();
        let address = u64::from_str_radix(words.next()?, 16).ok().filter(|&address| address != 0)?;
        matches!(words.next()?, "t" | "T" | "w" | "W").then_some((address, words.next()?.into()))
    };
    let lines = File::open("/proc/kallsyms")
        .into_iter()
        .flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    let mut all: Vec<_> = lines.filter_map(function).collect();
    all.sort_unstable_by_key(|function| function.0);
    all
}

impl KernelNames {
    /// The chain starts with the innermost frame, and the names with the outermost.
    pub fn of<'a>(&'a self, chain: &'a [u64]) -> impl Iterator<Item = &'a str> {
        let addresses = chain.iter().filter(|&&address| address < FIRST_MARKER).enumerate();
        // A return address can be the first of the next function.
        let addresses: Vec<_> =
            addresses.map(|(depth, address)| address.saturating_sub((depth != 0).into())).collect();
        addresses.into_iter().rev().map(|address| {
            let all = self.0.get_or_init(read);
            all[..all.partition_point(|function| function.0 <= address)]
                .last()
                .map_or("kernel", |function| &*function.1)
        })
    }
}
