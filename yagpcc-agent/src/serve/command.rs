//! The steps of `serve`: configure, build, run, shut down.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
};

use super::{build::build, cluster::StoppedBy, rules};
use crate::{
    config::{Config, ConfigFile},
    options::ServeOptions,
    signals::StopSignals,
};

pub async fn run(options: ServeOptions, file: Option<&ConfigFile>, hangups: &Notify) -> Result<ExitCode> {
    let config = configure(options, file)?;

    // From here on, a signal waits until the agent has started and can act on it cleanly.
    let stop_signals = StopSignals::listen()?;
    let suspend_signals = signal(SignalKind::from_raw(libc::SIGTSTP))?;
    let (agent, endpoints) = build(&config).await?;

    let outcome = tokio::select! {
        outcome = Box::pin(agent.run(endpoints, stop_signals, suspend_signals)) => outcome,
        never = rules::reload_on_hangups(&agent.api.rules, file, config.is_master(), hangups) => match never {},
    };

    agent.shut_down().await;
    Ok(match outcome? {
        StoppedBy::Signal => ExitCode::SUCCESS,
        StoppedBy::Request => config.cluster.stop_agent_exit_code.into(),
    })
}

/// Reports what is wrong with the file and the options, and fails if the agent cannot start with them.
fn configure(options: ServeOptions, file: Option<&ConfigFile>) -> Result<Config> {
    if let Some(file) = file {
        report_diagnostics(file)?;
    }
    check_segment_has_master(&options, file)?;
    Config::new(options, file)
}

fn report_diagnostics(file: &ConfigFile) -> Result<()> {
    for warning in file.warnings() {
        tracing::warn!("{warning}");
    }
    let errors = file.errors();
    for error in &errors {
        eprintln!("{error}");
    }
    ensure!(errors.is_empty(), "cannot start with {}; mend what is listed above", file.path.display());
    Ok(())
}

/// Objects to a segment's agent whose figures reach no master, neither ours nor upstream's.
fn check_segment_has_master(options: &ServeOptions, file: Option<&ConfigFile>) -> Result<()> {
    if !options.cluster.lacks_master() || options.upstream.pull_address().is_some() {
        return Ok(());
    }
    // Upstream's files name no master, and must not stop the agent.
    let may_be_upstreams_file =
        options.config.is_some() || file.is_some_and(|file| !file.upstream_defaults_in_use().is_empty());
    ensure!(may_be_upstreams_file, "--role segment needs --master ADDR");
    // With `insecure`, upstream's master can pull from the API's port.
    if !options.security.insecure {
        tracing::warn!(
            "no master gets this host's figures; set `master` for ours, or `upstream_listen` for upstream's"
        );
    }
    Ok(())
}
