//! `cargo xtask fuzz`.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use anyhow::Result;
use xtask::{
    shell::{self, cargo, step, target_directory},
    task::FUZZ_TARGETS,
};

/// Stands in for rustc. Only the agent is instrumented, so that most crates are shared with other builds.
const WRAPPER: &str = r#"#!/bin/sh
case "$CARGO_MANIFEST_DIR" in */yagpcc-agent/crates/*) ;; *) exec "$@" ;; esac
coverage=-Cllvm-args=-sanitizer-coverage
exec "$@" -Cpasses=sancov-module $coverage-level=3 $coverage-inline-8bit-counters $coverage-pc-table $coverage-trace-compares
"#;

pub fn run(seconds: u64, only: &[String]) -> Result<()> {
    step("Building the fuzzer");
    let wrapper = target_directory().join("fuzz/rustc");
    fs::create_dir_all(target_directory().join("fuzz"))?;
    fs::write(&wrapper, WRAPPER)?;
    fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755))?;
    shell::run(
        cargo()
            .args(["build", "--locked", "--bin", "yagpcc-fuzzer", "--features", "yagpcc-fuzz/engine"])
            .env("RUSTC_WORKSPACE_WRAPPER", wrapper),
    )?;
    for target in
        FUZZ_TARGETS.into_iter().filter(|target| only.is_empty() || only.iter().any(|name| name == target))
    {
        let corpus = target_directory().join("fuzz").join(target);
        step(&format!("Fuzzing {target} in {}", corpus.display()));
        fs::create_dir_all(&corpus)?;
        shell::run(
            Command::new(target_directory().join("debug/yagpcc-fuzzer"))
                .args([&format!("-max_total_time={seconds}"), "-timeout=10", "-artifact_prefix=../"])
                .args(["-verbosity=0", "-print_final_stats=1", "."])
                .current_dir(corpus)
                .env("YAGPCC_FUZZ_TARGET", target),
        )?;
    }
    Ok(())
}
