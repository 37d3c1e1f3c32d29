//! `cargo xtask test`.

use std::{env, fs, path::Path, process::Command, thread};

use anyhow::{Result, ensure};
use yagpcc_tests::{greenplum, tools::postgres_prefix};

use crate::{
    ebpf, layout,
    shell::{self, agent, cargo, is_root, step, target_directory, workspace},
    tools,
};

const TESTED_SERVERS: [u32; 3] = [12, 15, 18];

/// The end-to-end tests spend much of their time waiting, so this suits two cores too.
const TEST_THREADS: &str = "--test-threads=4";

/// For builds of the agent that meet no load, in a third of the time.
const UNOPTIMIZED: [&str; 2] = ["--config", "profile.dev.package.yagpcc-agent.opt-level=0"];

fn lint() -> Result<()> {
    step("Checking the format and the lints");
    tools::rust_components()?;
    shell::run(cargo().args(["fmt", "--all", "--check"]))?;
    shell::run(cargo().args(["clippy", "--locked", "--all-targets", "--", "-D", "warnings"]))
}

fn lint_console() -> Result<()> {
    step("Checking the console's script and styles");
    let (deno, assets) = (tools::deno()?, workspace().join("yagpcc-agent/src/web/assets"));
    for arguments in [
        &["fmt", "--check", "--line-width=110", "console.js", "console.css"][..],
        &["lint", "console.js"],
        &["check", "--no-remote", "console.js"],
    ] {
        shell::run(
            Command::new(&deno).args(arguments).current_dir(&assets).env("DENO_NO_UPDATE_CHECK", "1"),
        )?;
    }
    Ok(())
}

/// The tests then run what was just built from the sources.
fn rebuild_ebpf() -> Result<()> {
    step("Rebuilding the eBPF objects");
    let committed = fs::read_to_string(workspace().join("yagpcc-agent/bpf/sources.digest"))?;
    ensure!(
        committed == yagpcc_tests::ebpf_sources_digest()?,
        "the eBPF sources have changed; run `cargo xtask build-ebpf` and commit its objects"
    );
    ebpf::build()
}

fn check_layouts() -> Result<()> {
    step("Comparing the built-in layouts with the installed servers' headers");
    let servers = TESTED_SERVERS.map(|major| (format!("postgresql-{major}"), postgres_prefix(major)));
    for (name, prefix) in
        servers.into_iter().chain(greenplum::home().map(|home| ("greenplum-9.4".into(), home)))
    {
        let file = workspace().join(format!("yagpcc-agent/layouts/{name}.toml"));
        let generated = layout::generate(&prefix.join("bin/pg_config"))?;
        ensure!(
            fs::read_to_string(&file)? == generated,
            "{} differs from what `cargo xtask layout` makes",
            file.display()
        );
    }
    Ok(())
}

fn test(binary: &Path, selection: &[&str], filters: &[String]) -> Result<()> {
    let mut command = cargo();
    command.args(["test", "--locked", "--no-fail-fast"]).env("YAGPCC_TEST_BINARY", binary);
    if !is_root() {
        tools::explain_sudo();
        command.args(["--config", "target.'cfg(all())'.runner = 'sudo --preserve-env'"]);
    }
    shell::run(
        command
            .args(selection)
            .args(["--", TEST_THREADS])
            .args(greenplum::home().map(|_| "--include-ignored"))
            .args(filters),
    )
}

/// Installs as a user would: from a git URL, with stable Rust alone, to outside the checkout.
/// It is a debug build, which shares the dependencies already compiled and saves CI six minutes.
fn test_installed() -> Result<()> {
    step("Installing the last commit with `cargo install`, and testing that binary");
    let (root, repository) = (tempfile::tempdir()?, tempfile::tempdir()?);
    // Cargo looks for a branch, which a checkout for CI may not be on.
    shell::run(
        Command::new("git")
            .args(["init", "--quiet", "--bare", "--initial-branch=main"])
            .arg(repository.path()),
    )?;
    let fetch = ["fetch", "--quiet", "--update-shallow"];
    shell::run(Command::new("git").current_dir(&repository).args(fetch).arg(workspace()).arg("HEAD:main"))?;
    let url = format!("file://{}", repository.path().display());
    shell::run(
        cargo()
            .args(["install", "--quiet", "--locked", "--debug", "--git", &url, "yagpcc-agent", "--root"])
            .arg(root.path())
            .args(UNOPTIMIZED)
            .args(["--config", "profile.dev.package.yagpcc-proto.opt-level=0"])
            .arg("--target-dir")
            .arg(target_directory())
            .current_dir(env::temp_dir()),
    )?;
    test(
        &root.path().join("bin/yagpcc"),
        &["--test", "e2e"],
        &["cpu_matches_the_kernel".into(), "doctor".into()],
    )
}

pub fn run(filters: &[String]) -> Result<()> {
    // Downloads and compilers leave each other room.
    thread::scope(|scope| {
        let downloads = scope.spawn(|| {
            TESTED_SERVERS.into_iter().try_for_each(|major| tools::postgres(major, true))?;
            tools::grpcurl()?;
            tools::packages(&["chromium", "curl", "iproute2", "libc6-dbg"])?;
            tools::promtool()?;
            if greenplum::home().is_some() {
                tools::packages(&["binutils", "nftables"])?;
            }
            filters.is_empty().then(tools::bpf_toolchain).transpose()
        });
        let linted = if filters.is_empty() { lint() } else { Ok(()) };
        downloads.join().expect("installing does not panic").and(linted)
    })?;
    if filters.is_empty() {
        lint_console()?;
        ebpf::lint()?;
        rebuild_ebpf()?;
        check_layouts()?;
    }
    step("Running the tests");
    let (agent, units) =
        (agent(false)?, [&["--package", "yagpcc-agent", "--lib"][..], &UNOPTIMIZED].concat());
    let others = [
        "--package",
        "yagpcc-tests",
        "--package",
        "yagpcc-proto",
        "--package",
        "yagpcc-common",
        "--package",
        "xtask",
    ];
    test(&agent, &units, filters).and(test(&agent, &others, filters))?;
    if filters.is_empty() {
        test_installed()?;
    }
    if greenplum::home().is_none() {
        step(
            "SKIPPED: the tests of a live Greenplum cluster, since GPHOME is not set; only recorded traces were replayed",
        );
    }
    Ok(())
}
