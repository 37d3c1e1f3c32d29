//! Runs an installation's `pg_config`, and the compiler on its headers, without root's rights.
//!
//! A database's owner can usually change its installation. What that user can change must not run as root.

use std::{
    env, fs,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use nix::unistd::{geteuid, setsid};

/// The uid and the gid of `nobody`.
const NOBODY: u32 = 65_534;
/// The only variables that are passed on. Others may hold root's secrets.
const KEPT_VARIABLES: [&str; 2] = ["PATH", "LD_LIBRARY_PATH"];

/// Makes the commands for one installation.
pub struct Runner {
    /// The uid and the gid that they run as; `None` unless this process is root's.
    account: Option<(u32, u32)>,
}

impl Runner {
    /// For root, the commands run as the owner of `pg_config`, or as `nobody` if root owns that too.
    pub fn for_owner_of(pg_config: &Path) -> Result<Self> {
        let file = fs::metadata(pg_config)
            .map_err(|cause| anyhow::anyhow!("cannot use {}: {cause}", pg_config.display()))?;
        ensure!(
            file.is_file(),
            "{} is no program; name the server's pg_config, which is in its bin directory",
            pg_config.display()
        );
        let unless_root = |id| if id == 0 { NOBODY } else { id };
        let account = (unless_root(file.uid()), unless_root(file.gid()));
        Ok(Self { account: geteuid().is_root().then_some(account) })
    }

    #[expect(unsafe_code, reason = "the standard library cannot start a session")]
    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(KEPT_VARIABLES.iter().filter_map(|name| Some((name, env::var_os(name)?))));
        command.current_dir("/").stdin(Stdio::null());
        if let Some((uid, gid)) = self.account {
            command.uid(uid).gid(gid);
            // A process in the same session could type into root's terminal.
            // SAFETY: `setsid` is one system call, which is safe between a fork and an exec.
            unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
        }
        command
    }

    /// What `pg_config` says to an option such as `--includedir`.
    pub fn setting(&self, pg_config: &Path, option: &str) -> Result<String> {
        let as_whom = self.account.map(|(uid, _)| format!(" as uid {uid}")).unwrap_or_default();
        let shown = pg_config.display();
        let output = self
            .command(pg_config)
            .arg(option)
            .output()
            .map_err(|cause| anyhow::anyhow!("cannot run {shown}{as_whom}: {cause}"))?;
        let value = String::from_utf8_lossy(&output.stdout).trim().to_owned();
        let is_directory = output.status.success() && value.starts_with('/');
        is_directory.then_some(value).with_context(|| {
            let said = String::from_utf8_lossy(&output.stderr);
            format!(
                "{shown} does not answer {option} as pg_config does: {}",
                said.lines().next().unwrap_or("no path")
            )
        })
    }
}
