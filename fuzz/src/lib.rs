//! The agent's parsers, each with inputs to start from and with what must hold for any input.

mod plans;
mod reports;
mod texts;

use std::{env, fs, sync::LazyLock};

pub struct Target {
    pub name: &'static str,
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics if the parser does, or if its result cannot be right.
    pub check: fn(&[u8]),
}

pub const TARGETS: [Target; 7] = [
    Target { name: "sql", seeds: texts::statements, check: texts::check_sql },
    Target { name: "titles", seeds: texts::titles, check: texts::check_title },
    Target { name: "tokens", seeds: texts::tokens, check: texts::check_token },
    Target { name: "frames", seeds: reports::frames, check: reports::check_frames },
    Target { name: "records", seeds: reports::records, check: reports::check_records },
    Target { name: "slices", seeds: reports::slices, check: reports::check_slices },
    Target { name: "plans", seeds: plans::seeds, check: plans::check },
];

/// The one that `YAGPCC_FUZZ_TARGET` names.
pub static CHOSEN: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("YAGPCC_FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("YAGPCC_FUZZ_TARGET names no target")
});

impl Target {
    /// Writes the seeds into the working directory, which is the corpus.
    pub fn write_seeds(&self) {
        for (number, seed) in (self.seeds)().into_iter().enumerate() {
            fs::write(format!("seed-{number}"), seed).expect("the corpus can be written");
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        sample::Index,
        test_runner::{RngSeed, TestRunner},
    };

    use super::*;

    #[test]
    fn every_parser_takes_its_seeds_with_any_bytes_changed() {
        for target in &TARGETS {
            let seeds = (target.seeds)();
            let config = ProptestConfig {
                rng_seed: RngSeed::Fixed(10),
                failure_persistence: None,
                ..ProptestConfig::default()
            };
            let changes = vec((any::<Index>(), prop_oneof![Just(0), Just(255), any::<u8>()]), 0..12);
            let outcome = TestRunner::new(config).run(&(any::<Index>(), changes), |(seed, changes)| {
                let mut bytes = seed.get(&seeds).clone();
                for (place, byte) in changes {
                    *place.get_mut(&mut bytes) = byte;
                }
                (target.check)(&bytes);
                Ok(())
            });
            assert!(outcome.is_ok(), "{}: {outcome:?}", target.name);
        }
    }
}
