//! `cargo xtask test`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use anyhow::{Result, ensure};
use xtask::{
    shell::{self, AGENT, PACKAGE, PROGRAM, cargo, is_root, step, target_directory, timed, workspace},
    tools,
};
use yagpcc_paths::{PYTHON, UPSTREAM_EXTENSION, greenplum_home, has_upstream_extension, otlp_python};

use crate::{
    build::{self, AGENT_PROGRAM, LAB_PROGRAM, Profile},
    ebpf, layouts, package,
};

const TESTED_SERVERS: [u32; 3] = [12, 15, 18];
const GUEST_KERNEL: &str = "6.1";

/// Checks the format and the lints. It uses the tests' profile, so that both share their build scripts and macros.
fn lint() -> Result<()> {
    tools::rust_components()?;
    shell::run(cargo().args(["fmt", "--all", "--check"]))?;
    let everything = ["--all-targets", "--features=yagpcc-fuzz/entry"];
    shell::run(
        cargo()
            .args(["clippy", "--locked"])
            .args(Profile::EndToEnd.flags())
            .args(everything)
            .args(["--", "-D", "warnings"]),
    )
}

fn lint_console() -> Result<()> {
    let deno = tools::deno()?;
    let assets = workspace().join("yagpcc-agent/crates/console/src/assets");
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

/// Checks the Python that drives psycopg, and the receiver of spans. The tests compile the Java, with warnings as errors.
fn lint_drivers() -> Result<()> {
    lint_python("tests/drivers", PYTHON)?;
    lint_python("tests/receiver", &otlp_python().to_string_lossy())
}

/// Checks the programs in a directory against the packages of the interpreter that runs them.
fn lint_python(directory: &str, interpreter: &str) -> Result<()> {
    let linters = tools::python_linters()?;
    for (program, arguments) in [
        ("ruff", &["format", "--no-cache", "--check"][..]),
        ("ruff", &["check", "--no-cache"]),
        ("mypy", &["--strict", "--cache-dir=/dev/null", "--python-executable", interpreter, "."]),
    ] {
        let mut linter = Command::new(linters.join(program));
        shell::run(linter.args(arguments).current_dir(workspace().join(directory)))?;
    }
    Ok(())
}

/// Rebuilds the eBPF objects, so that the tests run what the sources say.
fn rebuild_ebpf() -> Result<()> {
    let committed = fs::read_to_string(workspace().join("yagpcc-agent/bpf/sources.digest"))?;
    ensure!(
        committed == yagpcc_paths::ebpf_sources_digest()?,
        "the eBPF sources have changed; run `cargo xtask build-ebpf` and commit its objects"
    );
    ebpf::build()
}

fn check_dependencies() -> Result<()> {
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

/// Runs the tests whose names contain one of the filters, or with none all of them.
fn test(built: &Built, filters: &[String]) -> Result<()> {
    let mut nextest = Command::new(tools::nextest()?);
    nextest.current_dir(workspace());
    shell::forget_xtask_package(&mut nextest);
    nextest.args(["nextest", "run", "--locked", "--cargo-profile=e2e"]);
    nextest.env(AGENT, &built.agent).env(PACKAGE, &built.package);
    if !is_root() {
        tools::explain_sudo();
        nextest.args(["--config", "target.'cfg(all())'.runner = 'sudo --preserve-env'"]);
    }
    if greenplum_home().is_some() {
        let mut filterset =
            "not test(in_guest::) and not test(in_full::) and not test(in_matrix_)".to_owned();
        if !has_upstream_extension() {
            filterset.push_str(" and not test(real_extension::installed::)");
        }
        nextest.args(["--run-ignored=all", "--filterset", &filterset]);
    }
    shell::run(nextest.args(filters))
}

/// Installs as a user would: with stable Rust alone, to outside the checkout. It has the tests' profile, which
/// shares what has been compiled.
fn test_installed(built: Built) -> Result<()> {
    let root = tempfile::tempdir()?;
    shell::run(
        cargo()
            .args(["install", "--quiet", "--locked", "--path", "yagpcc-agent"])
            .args(Profile::EndToEnd.flags())
            .arg("--root")
            .arg(root.path())
            .arg("--target-dir")
            .arg(target_directory()),
    )?;
    let installed = Built { agent: root.path().join("bin/yagpcc"), ..built };
    test(&installed, &["accuracy::detail::cpu_matches".into()])
}

fn test_in_guest(built: &Built, tests: &Path) -> Result<()> {
    let mut matrix = shell::as_root(Profile::EndToEnd.build(LAB_PROGRAM)?);
    matrix.args(["matrix", &format!("linux-{GUEST_KERNEL}")]);
    matrix.env(AGENT, &built.agent).env(PACKAGE, &built.package).env(PROGRAM, tests);
    shell::run(&mut matrix)
}

pub fn install_test_tools() -> Result<()> {
    TESTED_SERVERS.into_iter().try_for_each(tools::postgres_with_headers)?;
    tools::arm64_samples()?;
    tools::drivers()?;
    tools::grpcurl()?;
    tools::nextest()?;
    tools::otlp_receiver()?;
    tools::packages(&["chromium", "curl", "iproute2", "libc6-dbg", "shellcheck"])?;
    if greenplum_home().is_some() {
        tools::packages(&["binutils", "nftables"])?;
    }
    tools::promtool()
}

/// The checks that spend most of their time on downloads, and so can run beside the compiler.
fn install_and_check() -> Result<()> {
    timed("Linting the eBPF crate", ebpf::lint)?;
    timed("Rebuilding the eBPF objects", rebuild_ebpf)?;
    timed("Installing servers and tools", install_test_tools)?;
    timed("Installing the virtual machine", || tools::guest_kernel(GUEST_KERNEL))?;
    timed("Checking the console's script and styles", lint_console)?;
    timed("Checking the drivers' Python", lint_drivers)?;
    timed("Comparing the built-in layouts with the servers' headers", || layouts::check(&TESTED_SERVERS))?;
    timed("Checking the dependencies and the shell scripts", check_dependencies)
}

/// With filters, runs only the tests that match, and nothing else.
pub fn run(filters: &[String]) -> Result<()> {
    if filters.is_empty() {
        thread::scope(|scope| {
            let checks = scope.spawn(install_and_check);
            let lints = timed("Checking the format and the lints", lint);
            // On a fresh machine the installing takes longer than the lints. Should it change the eBPF objects, the
            // tests are built again below.
            let built = lints.and_then(|()| timed("Building the tests", build::tests));
            checks.join().expect("a step does not panic").and(built)
        })?;
    } else {
        install_test_tools()?;
    }
    if greenplum_home().is_some() {
        timed("Building the last release's agent", build::released_agent)?;
    }
    let tests = timed("Building the tests", build::tests)?;
    let agent = timed("Building the agent", || Profile::EndToEnd.build(AGENT_PROGRAM))?;
    let built = Built { package: package::for_tests(&agent)?, agent };
    timed("Running the tests", || test(&built, filters))?;
    if filters.is_empty() {
        timed("Testing on Linux 6.1, in a virtual machine", || test_in_guest(&built, &tests))?;
        timed("Testing the binary from `cargo install`", || test_installed(built))?;
    }
    if greenplum_home().is_none() {
        step(
            "SKIPPED: the tests of a live Greenplum cluster, since GPHOME is not set; only recorded traces were replayed",
        );
    }
    if !has_upstream_extension() {
        step(&format!(
            "SKIPPED: the tests of upstream's extension, since no GPHOME has {UPSTREAM_EXTENSION}.so; only its recorded frames were replayed"
        ));
    }
    Ok(())
}
