//! Reads the keys of a file that are about rules, and finds all that is wrong with them.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, bail, ensure};
use clap::builder::{BoolishValueParser, TypedValueParser};
use yagpcc_proto::ext::v1::TestRulesRequest;
use yagpcc_rules::{Condition, Rule, RuleSettings, Selector, WebhookUrl, nearest};

use super::{
    ConfigFile, DefaultsOf, ExplicitValues,
    diagnostics::{Diagnostic, Diagnostics},
    yaml::{YamlEntry, YamlFile, YamlValue},
};

pub const KEYS: [&str; 4] = ["rules", "webhook", "console_url", "max_actions_per_minute"];
pub const RULE_KEYS: [&str; 6] = ["name", "match", "except", "when", "action", "dry_run"];
const MAX_ACTIONS_PER_MINUTE: u32 = 10_000;

/// Reads the settings. They are of no use unless `diagnostics` is still free of errors afterwards.
pub fn read(yaml: &YamlFile, diagnostics: &mut Diagnostics) -> RuleSettings {
    let mut settings = RuleSettings::default();
    let mut reader = RulesReader { diagnostics };
    for entry in yaml.entries.iter().filter(|entry| !matches!(entry.value, YamlValue::Null)) {
        match &*entry.key {
            "rules" => settings.rules = reader.rules(entry),
            "webhook" => settings.webhook = reader.webhook(entry, yaml.is_public),
            "console_url" => settings.console_url = reader.value(entry, parse_console_url),
            "max_actions_per_minute" => {
                settings.max_actions_per_minute = reader.value(entry, parse_limit).unwrap_or_default();
            }
            _ => {}
        }
    }
    settings
}

/// Reads the rules of a file for `yagpcc rules test`, as the agent would.
pub fn rules_to_test(path: &Path) -> Result<TestRulesRequest> {
    let file = ConfigFile::read(path, &ExplicitValues::default(), DefaultsOf::ThisAgent);
    let errors = file.errors();
    if !errors.is_empty() {
        eprintln!("{}", errors.join("\n"));
        bail!("cannot test {}; mend what is listed above", path.display());
    }
    let RuleSettings { rules, max_actions_per_minute, .. } = file.rule_settings;
    ensure!(!rules.is_empty(), "{} has no rules", path.display());
    Ok(TestRulesRequest {
        rules: rules.iter().map(Into::into).collect(),
        max_actions_per_minute,
        ..TestRulesRequest::default()
    })
}

fn parse_console_url(text: &str) -> Result<String, &'static str> {
    let is_url = text.parse::<WebhookUrl>().is_ok() && !text.contains(['?', '#', '@']);
    if is_url {
        Ok(text.into())
    } else {
        Err("it is the address at which people open the console, such as https://db1.example:1433")
    }
}

fn parse_limit(text: &str) -> Result<u32, &'static str> {
    let limit = text.parse().ok().filter(|limit| (1..=MAX_ACTIONS_PER_MINUTE).contains(limit));
    limit.ok_or("it is a number from 1 to 10000")
}

fn parse_switch(text: &str) -> Result<bool, &'static str> {
    let parsed = BoolishValueParser::new().parse_ref(&clap::Command::new(""), None, text.as_ref());
    parsed.map_err(|_| "it is true or false")
}

/// The text of `action: {move: GROUP}`.
fn text_of_move(entry: &YamlEntry) -> Option<String> {
    let YamlValue::Map(entries) = &entry.value else { return None };
    let [only] = &entries[..] else { return None };
    (entry.key == "action").then_some(format!("{}: {}", only.key, only.value.text()?))
}

/// Explains a key that YAML has made of something else. Between braces, a comma ends a value and a colon needs a space.
fn slip_in_braces(YamlEntry { key, value, .. }: &YamlEntry) -> Option<String> {
    if !matches!(value, YamlValue::Null) {
        None
    } else if key.contains(':') {
        Some(format!("{key} needs a space after its colon"))
    } else {
        key.starts_with(|first: char| first.is_ascii_digit())
            .then(|| "a comma ends a value here; write 1000000 or 1.5s".into())
    }
}

struct RulesReader<'a> {
    diagnostics: &'a mut Diagnostics,
}

impl RulesReader<'_> {
    fn error(&mut self, line: usize, text: impl Into<String>) {
        self.diagnostics.errors.push(Diagnostic::at(line, text));
    }

    fn text(&mut self, entry: &YamlEntry) -> Option<String> {
        let text = entry.value.text().or_else(|| text_of_move(entry));
        if text.is_none() {
            self.error(entry.line, format!("{} takes one value", entry.key));
        }
        text
    }

    fn value<T>(
        &mut self,
        entry: &YamlEntry,
        parse: impl FnOnce(&str) -> Result<T, &'static str>,
    ) -> Option<T> {
        let text = self.text(entry)?;
        parse(text.trim())
            .map_err(|why| self.error(entry.line, format!("{} cannot be {text:?}: {why}", entry.key)))
            .ok()
    }

    /// No message quotes the URL, which may be a secret even with a mistake in it.
    fn webhook(&mut self, entry: &YamlEntry, is_file_public: bool) -> Option<WebhookUrl> {
        let text = self.text(entry).filter(|text| !text.trim().is_empty())?;
        let url: WebhookUrl =
            text.parse().map_err(|why| self.error(entry.line, format!("webhook {why}"))).ok()?;
        let mut warn = |text| self.diagnostics.warnings.push(Diagnostic::at(entry.line, text));
        if is_file_public {
            warn("every user can read the webhook's URL; chmod the file to 0600");
        }
        if url.is_exposed() {
            warn("the webhook has no TLS, so statements' texts cross the network unencrypted");
        }
        Some(url)
    }

    /// The entries of a map, without any whose key it has had already.
    fn entries<'a>(&mut self, entries: &'a [YamlEntry]) -> Vec<&'a YamlEntry> {
        let mut lines = BTreeMap::new();
        let mut first = Vec::new();
        for entry in entries {
            if let Some(slip) = slip_in_braces(entry) {
                self.error(entry.line, slip);
                continue;
            }
            match lines.insert(&entry.key, entry.line) {
                Some(earlier) => self.error(entry.line, format!("{} is also on line {earlier}", entry.key)),
                None => first.push(entry),
            }
        }
        first
    }

    /// The entries under `match`, `except` or `when`. An empty one is a mistake, since it would widen its rule.
    fn section<'a>(&mut self, entry: &'a YamlEntry, example: &str) -> Vec<&'a YamlEntry> {
        if let YamlValue::Map(entries) = &entry.value {
            return self.entries(entries);
        }
        self.error(entry.line, format!("{0} has keys with values, as in `{0}: {{{example}}}`", entry.key));
        Vec::new()
    }

    fn rules(&mut self, entry: &YamlEntry) -> Vec<Rule> {
        const SHAPE: &str = "rules is a list, in which each rule begins with `- name: NAME`";
        let YamlValue::List(items) = &entry.value else {
            self.error(entry.line, SHAPE);
            return Vec::new();
        };
        if items.len() > Rule::MAX_RULES {
            self.error(entry.line, format!("there are {} rules at most", Rule::MAX_RULES));
            return Vec::new();
        }
        let mut rules = Vec::new();
        let mut lines_by_name = BTreeMap::new();
        for item in items {
            let entries = match item {
                YamlValue::Map(entries) if !entries.is_empty() => entries,
                _ => {
                    self.error(entry.line, SHAPE);
                    continue;
                }
            };
            let line = entries[0].line;
            let rule = self.rule(entries, line);
            if let Some(earlier) =
                lines_by_name.insert(rule.name.clone(), line).filter(|_| !rule.name.is_empty())
            {
                self.error(line, format!("the rule on line {earlier} is named {} too", rule.name));
            }
            rules.push(rule);
        }
        rules
    }

    fn rule(&mut self, entries: &[YamlEntry], line: usize) -> Rule {
        let mut rule = Rule::default();
        let mut has_bad_condition = false;
        for entry in self.entries(entries) {
            match &*entry.key {
                "name" => {
                    rule.name = self
                        .value(entry, |name| Rule::check_name(name).map(|()| name.into()))
                        .unwrap_or_default();
                }
                "match" => rule.matching = self.selector(entry),
                "except" => rule.except = self.selector(entry),
                "when" => {
                    let errors_before = self.diagnostics.errors.len();
                    rule.conditions = self.conditions(entry);
                    has_bad_condition = self.diagnostics.errors.len() > errors_before;
                }
                "action" => rule.action = self.value(entry, str::parse).unwrap_or_default(),
                "dry_run" => rule.dry_run = self.value(entry, parse_switch).unwrap_or_default(),
                key => self.error(
                    entry.line,
                    format!("{key} is no key of a rule; the nearest is {}", nearest(key, RULE_KEYS)),
                ),
            }
        }
        for needed in ["name", "action"] {
            if entries.iter().all(|entry| entry.key != needed) {
                self.error(line, format!("this rule has no {needed}"));
            }
        }
        // Without the conditions that could not be read, a rule would seem to lack them.
        if !(has_bad_condition && rule.conditions.is_empty()) {
            for conflict in rule.conflicts() {
                self.error(line, conflict);
            }
        }
        rule
    }

    fn conditions(&mut self, entry: &YamlEntry) -> Vec<Condition> {
        let mut conditions = Vec::new();
        for entry in self.section(entry, "time: 10min") {
            let Some(text) = self.text(entry) else { continue };
            match Condition::parse(&entry.key, &text) {
                Ok(condition) => conditions.push(condition),
                Err(why) => self.error(entry.line, why),
            }
        }
        conditions
    }

    fn selector(&mut self, entry: &YamlEntry) -> Selector {
        let mut selector = Selector::default();
        for YamlEntry { key, line, value } in self.section(entry, "user: [alice, bob]") {
            let values = if matches!(value, YamlValue::Null) { Some(Vec::new()) } else { value.texts() };
            let added = match values {
                Some(values) if values.is_empty() && !Selector::KEYS.contains(&&**key) => {
                    Err(format!("{key} is no label; if it is one of several values, put them in brackets"))
                }
                None if key == "tag" => {
                    Err("tag takes texts of the form KEY=VALUE, as in [job=backup]".into())
                }
                None => {
                    Err(format!("{key} takes a value or a list of them; put quotes around one such as null"))
                }
                // Such a name would match nobody, and so protect nobody as an exception.
                Some(values) if values.iter().any(|value| value.contains(char::REPLACEMENT_CHARACTER)) => {
                    Err(format!("{key} is not in UTF-8; save the file in that encoding"))
                }
                Some(values) => selector.add(key, values),
            };
            if let Err(why) = added {
                self.error(*line, why);
            }
        }
        selector
    }
}
