//! Sorts a file's keys into those that set something, those with no effect here, and mistakes.
//!
//! A key is named by its path, such as `app.logging.level`.

use std::collections::{BTreeMap, BTreeSet};

use strsim::damerau_levenshtein;
use yagpcc_upstream::config_keys::{self, NO_CLICKHOUSE, WRITER_TARGETS};

use super::{
    diagnostics::{Diagnostic, Diagnostics, MAX_DIAGNOSTICS},
    rules,
    yaml::{YamlEntry, YamlValue},
};

/// A key and the texts that it is given, which are not yet parsed.
#[derive(Clone)]
pub struct KeyValues {
    pub key: String,
    /// The key's line in the file, or `None` for one of upstream's defaults.
    pub line: Option<usize>,
    pub values: Vec<String>,
}

impl KeyValues {
    pub fn from_default(key: &str, value: impl Into<String>) -> Self {
        Self { key: key.into(), line: None, values: vec![value.into()] }
    }
}

/// The keys of one file.
pub struct FileKeys {
    /// Every key that a file may have.
    known: BTreeSet<String>,
    /// The line of each key and section in the file.
    lines: BTreeMap<String, usize>,
    with_values: BTreeMap<String, KeyValues>,
}

impl FileKeys {
    /// Collects the file's keys. `own_keys` are those of the agent's options, and those of rules and of upstream are added.
    pub fn collect(
        entries: &[YamlEntry],
        own_keys: impl Iterator<Item = String>,
        diagnostics: &mut Diagnostics,
    ) -> Self {
        let known = own_keys.chain(config_keys::all_keys().chain(rules::KEYS).map(String::from)).collect();
        let mut keys = Self { known, lines: BTreeMap::new(), with_values: BTreeMap::new() };
        keys.add_section("", entries, diagnostics);
        keys
    }

    pub fn get(&self, path: &str) -> Option<&KeyValues> {
        self.with_values.get(path)
    }

    /// The line of a key or a section, even an empty one.
    pub fn line(&self, path: &str) -> Option<usize> {
        self.lines.get(path).copied()
    }

    fn add_section<'a>(
        &mut self,
        section: &str,
        entries: impl IntoIterator<Item = &'a YamlEntry>,
        diagnostics: &mut Diagnostics,
    ) {
        for YamlEntry { key, line, value } in entries {
            if diagnostics.errors.len() > MAX_DIAGNOSTICS {
                return;
            }
            let path = if section.is_empty() { key.clone() } else { format!("{section}.{key}") };
            if let Err(complaint) = self.add_entry(&path, *line, value, diagnostics) {
                diagnostics.errors.push(Diagnostic::at(*line, format!("{path} {complaint}")));
            }
        }
    }

    /// Adds a key or a section. An error is the rest of a sentence that begins with the path.
    fn add_entry(
        &mut self,
        path: &str,
        line: usize,
        value: &YamlValue,
        diagnostics: &mut Diagnostics,
    ) -> Result<(), String> {
        if let Some(earlier) = self.lines.insert(path.into(), line) {
            return Err(format!("is also on line {earlier}"));
        }
        if let Some(reason) = config_keys::why_ignored(path) {
            diagnostics.warnings.push(Diagnostic::at(line, format!("{path} has no effect: {reason}")));
            return Ok(());
        }
        if rules::KEYS.contains(&path) {
            return Ok(());
        }
        let is_section = self.is_section(path);
        if !is_section && !self.known.contains(path) {
            if rules::RULE_KEYS.contains(&path) {
                return Err("is a key of a rule; indent it as far as that rule's name".into());
            }
            return Err(format!("is no key; the nearest is {}", self.nearest_known(path)));
        }
        match value {
            YamlValue::Null => {}
            YamlValue::List(targets) if path == WRITER_TARGETS => {
                for target in targets {
                    self.add_writer_target(target, diagnostics)?;
                }
            }
            _ if path == WRITER_TARGETS => return Err("is a list".into()),
            YamlValue::Map(entries) if is_section => self.add_section(path, entries, diagnostics),
            _ if is_section => return Err("is a section, with its keys indented on the lines below".into()),
            _ => self.add_values(path, line, value)?,
        }
        Ok(())
    }

    fn add_values(&mut self, path: &str, line: usize, value: &YamlValue) -> Result<(), &'static str> {
        let values = value.texts().ok_or("takes a value, and has keys under it")?;
        if values.iter().any(|text| text.contains(char::REPLACEMENT_CHARACTER)) {
            return Err("is not in UTF-8; save the file in that encoding");
        }
        self.with_values.insert(path.into(), KeyValues { key: path.into(), line: Some(line), values });
        Ok(())
    }

    /// Adds one item of `writers.targets`.
    fn add_writer_target(&mut self, target: &YamlValue, diagnostics: &mut Diagnostics) -> Result<(), String> {
        let YamlValue::Map(entries) = target else {
            return Err("is a list of sections, each with a type".into());
        };
        if let Some(entry) = entries.iter().find(|entry| entry.key == "type") {
            let kind = entry.value.texts().unwrap_or_default().concat().to_lowercase();
            match &*kind {
                "" | "file" => {}
                "clickhouse" => {
                    let text = format!("this target has no effect: {NO_CLICKHOUSE}");
                    diagnostics.warnings.push(Diagnostic::at(entry.line, text));
                    return Ok(());
                }
                _ => return Err(format!("has the type {kind:?}, which is neither file nor clickhouse")),
            }
        }
        // Upstream writes to a target of the type `file` whether or not it is enabled.
        let settings = entries.iter().filter(|entry| !matches!(&*entry.key, "type" | "enabled"));
        self.add_section(WRITER_TARGETS, settings, diagnostics);
        Ok(())
    }

    fn is_section(&self, path: &str) -> bool {
        self.known.iter().any(|known| known.strip_prefix(path).is_some_and(|rest| rest.starts_with('.')))
    }

    /// The key or section that an unknown path was most likely meant to be.
    ///
    /// The last word is compared on its own too, since a key is often put in the wrong section.
    fn nearest_known(&self, path: &str) -> &str {
        let keys = self.known.iter().map(String::as_str);
        let sections =
            self.known.iter().flat_map(|known| known.match_indices('.').map(|(end, _)| &known[..end]));
        let nearest = keys.chain(sections).min_by_key(|known| {
            let by_path = damerau_levenshtein(path, known);
            let by_last_word = 1 + damerau_levenshtein(last_word(path), last_word(known));
            (by_path.min(by_last_word), by_path)
        });
        nearest.unwrap_or_default()
    }
}

fn last_word(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or_default()
}
