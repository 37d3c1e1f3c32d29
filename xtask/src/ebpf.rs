//! Builds and lints the eBPF crate, whose objects are committed inside the agent.

use std::{env, fs, process::Command};

use anyhow::Result;
use xtask::{
    shell::{forget_xtask_package, run, workspace},
    tools,
};

const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];

fn cargo(subcommand: &str, architecture: &str) -> Result<Command> {
    let directories = tools::bpf_toolchain()?;
    let mut command = Command::new(directories[0].join("cargo"));
    let inherited = env::var_os("PATH").unwrap_or_default();
    // The log macros embed file names, which must not depend on where things are installed.
    let flags = format!("--remap-path-prefix={}=", workspace().display());
    command
        .current_dir(workspace())
        .args([subcommand, "--locked", "--package", "yagpcc-ebpf", "--profile", "ebpf"])
        .args(["--target", "bpfel-unknown-none", "-Z", "build-std=core", "--target-dir", "target/bpf"])
        .env("PATH", env::join_paths(directories.into_iter().chain(env::split_paths(&inherited)))?)
        .env("RUSTC_BOOTSTRAP", "1")
        // As a flag, it would make `core` build once for each architecture.
        .env("AYA_BPF_TARGET_ARCH", architecture)
        .env("CARGO_ENCODED_RUSTFLAGS", flags)
        // `cargo run` points these at the toolchain that built xtask, which has no `rust-src`.
        .env_remove("LD_LIBRARY_PATH")
        .env_remove("CARGO")
        .env_remove("RUSTC");
    forget_xtask_package(&mut command);
    Ok(command)
}

pub fn build() -> Result<()> {
    let built = |name| fs::read(workspace().join("target/bpf/bpfel-unknown-none/ebpf").join(name));
    let digest = ("sources.digest".to_owned(), yagpcc_paths::ebpf_sources_digest()?.into_bytes());
    let mut files = vec![digest];
    for architecture in ARCHITECTURES {
        run(&mut cargo("build", architecture)?)?;
        files.push((format!("{architecture}.o"), built("yagpcc-ebpf")?));
    }
    // All that it knows of the architecture, the agent tells it.
    files.push(("syscalls.o".into(), built("yagpcc-syscalls")?));
    for (name, contents) in files {
        let committed = workspace().join("yagpcc-agent/bpf").join(name);
        // Rewriting an unchanged object would make the agent build again.
        if fs::read(&committed).ok().as_ref() != Some(&contents) {
            fs::write(&committed, contents)?;
            eprintln!("==> Wrote {}", committed.display());
        }
    }
    Ok(())
}

pub fn lint() -> Result<()> {
    ARCHITECTURES
        .iter()
        .try_for_each(|architecture| run(cargo("clippy", architecture)?.args(["--", "-D", "warnings"])))
}
