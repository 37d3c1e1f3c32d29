//! `cargo xtask test`.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use anyhow::{Context, Result, ensure};
use yagpcc_tests::{greenplum, tools::postgres_prefix};

use crate::{
    ebpf, layout,
    matrix::guest,
    package,
    shell::{self, AGENT, PACKAGE, PROGRAM, agent, cargo, is_root, step, target_directory, workspace},
    tools,
};

const TESTED_SERVERS: [u32; 3] = [12, 15, 18];

/// The end-to-end tests spend much of their time waiting, so this suits two cores too.
pub const TEST_THREADS: &str = "--test-threads=6";

/// The eBPF crate has no tests. Optimizing the three packages named here would take longer than it saves.
const TESTED_PACKAGES: [&str; 5] = [
    "--workspace",
    "--exclude=yagpcc-ebpf",
    "--config=profile.dev.package.yagpcc-tests.opt-level=0",
    "--config=profile.dev.package.yagpcc-fuzz.opt-level=0",
    "--config=profile.dev.package.xtask.opt-level=0",
];

fn lint() -> Result<()> {
    step("Checking the format and the lints");
    tools::rust_components()?;
    shell::run(cargo().args(["fmt", "--all", "--check"]))?;
    let everything = ["--all-targets", "--features=yagpcc-fuzz/entry"];
    shell::run(cargo().args(["clippy", "--locked"]).args(everything).args(["--", "-D", "warnings"]))
}

fn lint_console() -> Result<()> {
    step("Checking the console's script and styles");
    let (deno, assets) = (tools::deno()?, workspace().join("yagpcc-agent/crates/console/src/assets"));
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
        let file = workspace().join(format!("yagpcc-agent/crates/target/layouts/{name}.toml"));
        let generated = layout::generate(&prefix.join("bin/pg_config"))?;
        ensure!(
            fs::read_to_string(&file)? == generated,
            "{} differs from what `cargo xtask layout` makes",
            file.display()
        );
    }
    Ok(())
}

fn check_dependencies() -> Result<()> {
    step("Checking the dependencies' licences and sources, and the shell scripts");
    // Advisories need a database from the network, and would fail a commit for news that came after it.
    let checks =
        ["--locked", "--workspace", "check", "--hide-inclusion-graph", "licenses", "bans", "sources"];
    shell::run(Command::new(tools::cargo_deny()?).args(checks).current_dir(workspace()))?;
    let scripts = [".ci/run", "packaging/after-install.sh", "packaging/before-remove.sh"];
    shell::run(Command::new("shellcheck").args(scripts).current_dir(workspace()))
}

/// What the end-to-end tests run.
struct Built {
    agent: PathBuf,
    package: PathBuf,
}

fn test(built: &Built, selection: &[&str], filters: &[String]) -> Result<()> {
    let mut command = cargo();
    command
        .args(["test", "--locked", "--no-fail-fast"])
        .envs([(AGENT, &built.agent), (PACKAGE, &built.package)]);
    if !is_root() {
        tools::explain_sudo();
        command.args(["--config", "target.'cfg(all())'.runner = 'sudo --preserve-env'"]);
    }
    let with_greenplum = ["--include-ignored", "--skip", "in_guest::", "--skip", "in_full::"];
    shell::run(
        command
            .args(selection)
            .args(["--", TEST_THREADS])
            .args(greenplum::home().map(|_| with_greenplum).into_iter().flatten())
            .args(filters),
    )
}

/// Returns the test program.
pub fn build_end_to_end_tests() -> Result<PathBuf> {
    let options = ["test", "--locked", "--no-run", "--message-format=json-render-diagnostics"];
    let messages = shell::output(cargo().args(options).args(TESTED_PACKAGES))?;
    let program = |line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().filter(|_| message["target"]["name"] == "e2e").map(PathBuf::from)
    };
    messages.lines().find_map(program).context("cargo built no end-to-end tests")
}

/// Installs as a user would: with stable Rust alone, to outside the checkout. It is a debug build, which
/// shares what has been compiled.
fn test_installed(built: Built) -> Result<()> {
    step("Installing with `cargo install`, and testing that binary");
    let root = tempfile::tempdir()?;
    shell::run(
        cargo()
            .args(["install", "--quiet", "--locked", "--debug", "--path", "yagpcc-agent", "--root"])
            .arg(root.path())
            .arg("--target-dir")
            .arg(target_directory()),
    )?;
    let installed = Built { agent: root.path().join("bin/yagpcc"), ..built };
    test(
        &installed,
        &[&TESTED_PACKAGES[..], &["--test", "e2e"]].concat(),
        &["accuracy::detail::cpu_matches".into()],
    )
}

fn test_in_guest(built: &Built, program: &Path) -> Result<()> {
    step("Testing on Linux 6.1, in a virtual machine");
    let mut matrix = shell::as_root(env::current_exe()?);
    matrix.args(["matrix", "linux-6.1"]).envs([
        (AGENT, &*built.agent),
        (PACKAGE, &built.package),
        (PROGRAM, program),
    ]);
    shell::run(&mut matrix)
}

pub fn install_test_tools() -> Result<()> {
    TESTED_SERVERS.into_iter().try_for_each(|major| tools::postgres(major, true))?;
    tools::grpcurl()?;
    tools::packages(&["chromium", "curl", "iproute2", "libc6-dbg", "shellcheck"])?;
    if greenplum::home().is_some() {
        tools::packages(&["binutils", "nftables"])?;
    }
    tools::promtool()
}

/// Downloads and compilers leave each other room.
fn side_by_side(
    first: impl FnOnce() -> Result<()> + Send,
    second: impl FnOnce() -> Result<()>,
) -> Result<()> {
    thread::scope(|scope| {
        let (first, second) = (scope.spawn(first), second());
        first.join().expect("a step does not panic").and(second)
    })
}

pub fn run(filters: &[String]) -> Result<()> {
    if filters.is_empty() {
        let rest = || {
            ebpf::lint()?;
            rebuild_ebpf()?;
            install_test_tools()?;
            guest::install("6.1")?;
            lint_console()?;
            check_layouts()?;
            check_dependencies()
        };
        side_by_side(rest, lint)?;
    } else {
        install_test_tools()?;
    }
    step("Building the tests");
    let (agent, program) = (agent(false)?, build_end_to_end_tests()?);
    let built = Built { package: package::for_tests(&agent)?, agent };
    step("Running the tests");
    test(&built, &TESTED_PACKAGES, filters)?;
    if filters.is_empty() {
        test_in_guest(&built, &program)?;
        test_installed(built)?;
    }
    if greenplum::home().is_none() {
        step(
            "SKIPPED: the tests of a live Greenplum cluster, since GPHOME is not set; only recorded traces were replayed",
        );
    }
    Ok(())
}
