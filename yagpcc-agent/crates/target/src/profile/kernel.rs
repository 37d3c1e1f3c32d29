//! The names of the kernel's functions.

use std::{
    cell::OnceCell,
    fs::File,
    io::{BufRead, BufReader},
};

/// Addresses above this are the markers that perf puts between the parts of a call chain.
const FIRST_MARKER: u64 = u64::MAX - 4095;

struct KernelFunction {
    address: u64,
    name: Box<str>,
}

/// The kernel's functions in the order of their addresses, which are read when a name is first needed.
#[derive(Default)]
pub struct KernelSymbols(OnceCell<Vec<KernelFunction>>);

/// Parses a line of `/proc/kallsyms`; `None` unless it is a function's.
fn parse_function(line: &str) -> Option<KernelFunction> {
    let mut words = line.split_ascii_whitespace();
    let address = u64::from_str_radix(words.next()?, 16).ok()?;
    if address == 0 || !matches!(words.next()?, "t" | "T" | "w" | "W") {
        return None;
    }
    Some(KernelFunction { address, name: words.next()?.into() })
}

/// Reads the kernel's functions. There are none where `kernel.kptr_restrict` hides the addresses even from root.
fn read_functions() -> Vec<KernelFunction> {
    let Ok(file) = File::open("/proc/kallsyms") else { return Vec::new() };
    let lines = BufReader::new(file).lines().map_while(Result::ok);
    let mut functions: Vec<_> = lines.filter_map(|line| parse_function(&line)).collect();
    functions.sort_unstable_by_key(|function| function.address);
    functions
}

impl KernelSymbols {
    fn name_at(&self, address: u64) -> &str {
        let functions = self.0.get_or_init(read_functions);
        let before = &functions[..functions.partition_point(|function| function.address <= address)];
        before.last().map_or("kernel", |function| &function.name)
    }

    /// Names the frames of a call chain. The chain starts with the innermost, and the names with the outermost.
    pub fn names<'a>(&'a self, chain: &'a [u64]) -> impl Iterator<Item = &'a str> {
        let mut addresses: Vec<_> = chain.iter().copied().filter(|&address| address < FIRST_MARKER).collect();
        // A return address can be the first of the next function.
        for return_address in addresses.iter_mut().skip(1) {
            *return_address = return_address.saturating_sub(1);
        }
        addresses.into_iter().rev().map(|address| self.name_at(address))
    }
}
