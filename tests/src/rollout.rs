//! Agents that are set up from what `yagpcc cluster init` makes.

use std::{fs, path::PathBuf, process::Command};

use tempfile::TempDir;

use crate::{Launch, agent_binary};

pub struct Rollout(TempDir);

impl Rollout {
    /// `masters` are separated by commas.
    pub fn new(masters: &str, port: u16) -> Self {
        let directory = tempfile::tempdir().expect("a temporary directory");
        let arguments =
            ["cluster", "init", "--master", masters, "--port", &port.to_string(), "--install-dir", "/there"];
        let made = Command::new(agent_binary())
            .args(arguments)
            .current_dir(&directory)
            .output()
            .expect("yagpcc runs");
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        Self(directory)
    }

    /// That of `master` or `segment`.
    pub fn directory(&self, role: &str) -> PathBuf {
        self.0.path().join("yagpcc-cluster").join(role)
    }

    fn configure(&self, role: &str, mut launch: Launch, name: &str) -> Launch {
        let directory = self.directory(role);
        let file = fs::read_to_string(directory.join("yagpcc.env")).expect("it was made");
        let variables = file.lines().filter_map(|line| line.split_once('='));
        launch.environment.extend(
            variables
                .map(|(name, value)| (name.into(), value.replace("/there", &directory.to_string_lossy()))),
        );
        launch.with("--hostname", name)
    }

    pub fn master(&self, launch: Launch, name: &str) -> Launch {
        self.configure("master", launch, name)
    }

    pub fn segment(&self, launch: Launch, name: &str) -> Launch {
        self.configure("segment", launch.on_default_ports(), name)
    }
}
