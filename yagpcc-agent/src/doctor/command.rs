//! The steps of `doctor`, and its checks of the host and the configuration file.

use anyhow::Result;

use super::{capture, checklist::Checklist, running_agent};
use crate::{
    config::{Config, ConfigFile},
    options::DoctorOptions,
};

pub async fn run(options: &DoctorOptions, file: Option<&ConfigFile>) -> Result<()> {
    let mut list = Checklist::default();
    check_host(&mut list)?;
    if let Some(file) = file {
        check_file(&mut list, file);
        // Without the file, nothing says which servers may be probed.
        if list.has_failures() {
            return list.print();
        }
        list.heading("Kernel");
    }
    capture::check(&mut list, options).await?;
    running_agent::check(&mut list, &options.state.socket()).await;
    list.print()
}

fn check_host(list: &mut Checklist) -> Result<()> {
    let system = nix::sys::utsname::uname()?;
    list.heading(format!(
        "yagpcc {} on Linux {}, {}",
        env!("CARGO_PKG_VERSION"),
        system.release().display(),
        system.machine().display()
    ));
    if nix::unistd::geteuid().is_root() {
        list.ok("running as root");
    } else {
        list.off("not root: only your own servers can be watched; use sudo");
    }
    Ok(())
}

fn check_file(list: &mut Checklist, file: &ConfigFile) {
    list.heading("Configuration");
    let errors = file.errors();
    if errors.is_empty() {
        match validate(file) {
            Ok(_) => list.ok(format!("{} has no errors", file.path.display())),
            Err(error) => list.fail(format!("{}: {error}", file.path.display())),
        }
    }
    for error in errors {
        list.fail(error);
    }
    for warning in file.warnings() {
        list.off(warning);
    }
}

/// Validates the file's options as `serve` would.
fn validate(file: &ConfigFile) -> Result<Config> {
    Config::new(file.serve_options()?, Some(file))
}
