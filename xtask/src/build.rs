//! Builds the agent, the end-to-end tests and `yagpcc-lab`.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use xtask::{
    shell::{self, cargo, target_directory, workspace},
    tools,
};
use yagpcc_paths::LAST_RELEASE;

/// The profiles of the workspace's Cargo.toml that tasks build with.
#[derive(Clone, Copy)]
pub enum Profile {
    /// Unoptimized, and the quickest to build.
    Dev,
    /// Optimized just enough to keep up with a server under load.
    EndToEnd,
    /// The same, with the code that makes the load optimized too.
    Benchmark,
}

impl Profile {
    pub const fn flags(self) -> &'static [&'static str] {
        match self {
            Self::Dev => &["--profile=dev"],
            Self::EndToEnd => &["--profile=e2e"],
            Self::Benchmark => &[
                "--profile=e2e",
                "--config=profile.e2e.package.yagpcc-lab.opt-level=1",
                "--config=profile.e2e.package.yagpcc-tests.opt-level=1",
                // These fill the files of `bench history`.
                "--config=profile.e2e.package.yagpcc-history.opt-level=3",
                "--config=profile.e2e.package.yagpcc-history.debug-assertions=false",
                "--config=profile.e2e.package.libsqlite3-sys.opt-level=3",
            ],
        }
    }

    fn directory(self) -> PathBuf {
        target_directory().join(match self {
            Self::Dev => "debug",
            Self::EndToEnd | Self::Benchmark => "e2e",
        })
    }

    /// Builds one of the workspace's programs, and returns its path.
    pub fn build(self, program: &str) -> Result<PathBuf> {
        let [path] = self.build_together([program])?;
        Ok(path)
    }

    /// Builds several programs in one run, which keeps every CPU busy to its end.
    pub fn build_together<const N: usize>(self, programs: [&str; N]) -> Result<[PathBuf; N]> {
        let wanted = programs.map(|program| format!("--bin={program}"));
        shell::run(cargo().args(["build", "--locked"]).args(wanted).args(self.flags()))?;
        Ok(programs.map(|program| self.directory().join(program)))
    }
}

pub const AGENT_PROGRAM: &str = "yagpcc";
pub const LAB_PROGRAM: &str = "yagpcc-lab";

/// Builds the agent as it is packaged, and returns its path.
pub fn release_agent() -> Result<PathBuf> {
    let compiler = tools::compiler_for_old_glibc()?;
    shell::run(
        cargo()
            .args([
                "rustc",
                "--locked",
                "--release",
                "--package",
                "yagpcc-agent",
                "--bin",
                AGENT_PROGRAM,
                "--",
            ])
            .arg(format!("-Clinker={}", compiler.display()))
            .env("CC", compiler),
    )?;
    Ok(target_directory().join("release").join(AGENT_PROGRAM))
}

/// Builds the last release's agent from the repository's history, unless that has been done.
pub fn released_agent() -> Result<()> {
    let installed = yagpcc_paths::released_agent();
    if installed.exists() {
        return Ok(());
    }
    let work = tempfile::tempdir_in(tools::writable_directory()?)?;
    let archive = work.path().join("source.tar");
    shell::run(
        Command::new("git")
            .args(["archive", LAST_RELEASE, "--output"])
            .arg(&archive)
            .current_dir(workspace()),
    )
    .context("the checkout lacks the last release; run `git fetch --unshallow`")?;
    shell::run(Command::new("tar").arg("--extract").arg("--file").arg(&archive).current_dir(&work))?;
    shell::run(
        cargo()
            .args([
                "build",
                "--locked",
                "--bin",
                AGENT_PROGRAM,
                "--config=profile.dev.opt-level=0",
                "--target-dir",
            ])
            .arg(target_directory())
            .current_dir(&work),
    )?;
    let copy = work.path().join(AGENT_PROGRAM);
    fs::copy(Profile::Dev.directory().join(AGENT_PROGRAM), &copy)?;
    Ok(fs::rename(copy, installed)?)
}

/// Builds all the tests, and returns the path of the program that has the end-to-end ones.
pub fn tests() -> Result<PathBuf> {
    let options = ["test", "--locked", "--no-run", "--message-format=json-render-diagnostics"];
    let messages = shell::output(cargo().args(options).args(Profile::EndToEnd.flags()))?;
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    messages
        .filter(|message| message["target"]["name"] == "e2e")
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo built no end-to-end tests")
}
