//! Running other programs.

use std::{
    ffi::OsStr,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Arc, LazyLock, atomic::AtomicBool},
    time::Instant,
};

use anyhow::{Context, Result, ensure};

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn run(command: &mut Command) -> Result<()> {
    let status =
        command.status().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(status.success(), "{command:?} failed: {status}");
    Ok(())
}

/// What the command prints. Its errors go to ours.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(output.status.success(), "{command:?} failed: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// Cargo, in the workspace.
pub fn cargo() -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(workspace());
    forget_xtask_package(&mut command);
    command
}

/// `cargo run` describes xtask in variables that build scripts watch, so passing them on would
/// make everything build again.
pub fn forget_xtask_package(command: &mut Command) {
    for (name, _) in std::env::vars_os() {
        if name
            .to_str()
            .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        {
            command.env_remove(name);
        }
    }
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// `program`, through sudo unless we are root.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if is_root() {
        return Command::new(program);
    }
    let mut command = Command::new("sudo");
    command.arg("--preserve-env").arg(program);
    command
}

pub fn step(what: &str) {
    static BEGAN: LazyLock<Instant> = LazyLock::new(Instant::now);
    eprintln!("==> [{} s] {what}", BEGAN.elapsed().as_secs());
}

pub fn target_directory() -> PathBuf {
    std::env::var_os("CARGO_TARGET_DIR").map_or_else(|| workspace().join("target"), PathBuf::from)
}

/// Builds the agent, and returns its path. A release build is the one that is packaged.
pub fn agent(release: bool) -> Result<PathBuf> {
    if !release {
        return run(cargo().args(["build", "--locked", "--bin", "yagpcc"]))
            .map(|()| target_directory().join("debug/yagpcc"));
    }
    let compiler = crate::tools::compiler_for_old_glibc()?;
    run(cargo()
        .args(["rustc", "--locked", "--release", "--package", "yagpcc-agent", "--bin", "yagpcc", "--"])
        .arg(format!("-Clinker={}", compiler.display()))
        .env("CC", compiler))?;
    Ok(target_directory().join("release/yagpcc"))
}

/// The variables that name the agent, its .deb, and the program of the end-to-end tests.
pub const AGENT: &str = "YAGPCC_TEST_BINARY";
pub const PACKAGE: &str = "YAGPCC_TEST_PACKAGE";
pub const PROGRAM: &str = "YAGPCC_TEST_PROGRAM";

/// Splits a task in two: `prepare` runs as the user, who owns the checkout, and names the agent
/// to use; then xtask starts again as root, and only there does this return.
pub fn continue_as_root(prepare: impl FnOnce() -> Result<PathBuf>) -> Result<()> {
    continue_as_root_with(|| Ok(vec![(AGENT, prepare()?)]))
}

/// The same, with what has been built in variables, of which one is [`AGENT`].
pub fn continue_as_root_with(prepare: impl FnOnce() -> Result<Vec<(&'static str, PathBuf)>>) -> Result<()> {
    if is_root() && std::env::var_os(AGENT).is_some() {
        return Ok(());
    }
    let built = prepare()?;
    crate::tools::explain_sudo();
    let mut again = as_root(std::env::current_exe()?);
    Err(again.args(std::env::args_os().skip(1)).envs(built).exec().into())
}

/// Set by Ctrl-C, so that a task can clean up after itself instead of dying on the spot.
pub fn interrupted() -> Result<Arc<AtomicBool>> {
    let flag = Arc::default();
    for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&flag))?;
    }
    Ok(flag)
}
