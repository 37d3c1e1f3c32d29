//! libFuzzer on one parser. `cargo xtask fuzz` builds and runs it.

#![no_main]

use yagpcc_fuzz::CHOSEN;

libfuzzer_sys::fuzz_target!(init: CHOSEN.write_seeds(), |bytes: &[u8]| (CHOSEN.check)(bytes));
