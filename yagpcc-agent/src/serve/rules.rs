//! Wiring of the rules, and their reload on SIGHUP.

use std::{convert::Infallible, sync::Arc};

use tokio::{sync::Notify, task::block_in_place};
use yagpcc_api::ConsoleUrl;
use yagpcc_history::History;
use yagpcc_rules::{RuleSettings, Rules, RulesSurroundings};

use super::api::identity;
use crate::config::{Config, ConfigFile};

/// Loads the rules. A segment's agent has none, even if its host has a copy of the master's file.
pub fn open(config: &Config, history: &Arc<History>, console_url: &ConsoleUrl) -> Rules {
    let settings = if config.is_master() { config.rules.clone() } else { RuleSettings::default() };
    if !settings.rules.is_empty() {
        tracing::info!("{}", describe(&settings));
    } else if !config.rules.rules.is_empty() {
        tracing::info!("a segment's agent runs no rules; the master's file decides those");
    }
    let history = Arc::clone(history);
    let surroundings = RulesSurroundings {
        identity: identity(config),
        console_url: if let ConsoleUrl::Served(url) = console_url { Some(url.clone()) } else { None },
        redacts_constants: config.capture.redact_constants,
        keep_hit: Box::new(move |hit| history.add_rule_hit(hit)),
    };
    Rules::open(settings, &config.state_directory, surroundings)
}

fn describe(settings: &RuleSettings) -> String {
    let webhook = if settings.webhook.is_some() { "a webhook" } else { "no webhook" };
    match settings.rules.len() {
        1 => format!("1 rule is in force, with {webhook}"),
        count => format!("{count} rules are in force, with {webhook}"),
    }
}

/// Reads the rules from `file` again after each SIGHUP.
pub async fn reload_on_hangups(
    rules: &Rules,
    file: Option<&ConfigFile>,
    is_master: bool,
    hangups: &Notify,
) -> Infallible {
    loop {
        hangups.notified().await;
        match file {
            None => tracing::info!(
                "SIGHUP: there are no rules to reload, since the agent was started without --config"
            ),
            Some(_) if !is_master => tracing::info!("SIGHUP: a segment's agent has no rules to reload"),
            Some(file) => block_in_place(|| reload(rules, file)),
        }
    }
}

fn reload(rules: &Rules, at_start: &ConfigFile) {
    let path = at_start.path.display();
    // A pipe has been read to its end, and would now seem to have no rules.
    if at_start.path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return refuse(rules, vec![format!("{path} is no regular file, and cannot be read again")]);
    }
    // A full disk, or an editor in the middle of a save, leaves such a file.
    if at_start.path.metadata().is_ok_and(|metadata| metadata.len() == 0) && !rules.status().rules.is_empty()
    {
        return refuse(rules, vec![format!("{path} is empty; to have no rules, write `rules: []` in it")]);
    }
    let file = at_start.read_again();
    let errors = file.errors();
    if !errors.is_empty() {
        return refuse(rules, errors);
    }
    for warning in file.warnings() {
        tracing::warn!("{warning}");
    }
    let changed = Vec::from_iter(at_start.changed_keys(&file));
    if !changed.is_empty() {
        tracing::warn!("SIGHUP: the change of {} needs a restart", changed.join(", "));
    }
    let description = describe(&file.rule_settings);
    rules.load(file.rule_settings);
    tracing::info!(target: "yagpcc::audit", "SIGHUP: reloaded {path}; {description}");
}

fn refuse(rules: &Rules, errors: Vec<String>) {
    rules.refuse_reload(errors.clone());
    for error in errors {
        tracing::error!("{error}");
    }
    tracing::error!("SIGHUP: the file has mistakes, so the rules stay as they were");
}
