//! Decides which key sets each option, and checks every value with that option's own parser.

use std::{collections::BTreeMap, error::Error};

use clap::{Arg, ArgAction, Command, builder::PossibleValue};
use yagpcc_pgconn::Dsn;

use super::{
    diagnostics::{Diagnostic, Diagnostics},
    explicit::ExplicitValues,
    keys::{FileKeys, KeyValues},
};

/// The flags that need each other: a certificate and its private key.
const PAIRED_FLAGS: [[&str; 2]; 2] = [["tls-cert", "tls-key"], ["cluster-tls-cert", "cluster-tls-key"]];

/// The flag that must be set whenever this one is.
pub fn partner_of(flag: &str) -> Option<&'static str> {
    let pair = PAIRED_FLAGS.into_iter().find(|pair| pair.contains(&flag))?;
    pair.into_iter().find(|&member| member != flag)
}

/// The flags of `serve` that a file can set.
pub fn settable_flags(serve: &Command) -> impl Iterator<Item = &str> {
    serve.get_arguments().filter_map(Arg::get_long).filter(|&flag| flag != "config")
}

/// A flag's own key in the file.
pub fn key_of(flag: &str) -> String {
    flag.replace('-', "_")
}

/// Gathers the file's value of each option. Keys are applied from the strongest to the weakest.
pub struct OptionResolver<'a> {
    serve: &'a Command,
    explicit: &'a ExplicitValues,
    pub diagnostics: &'a mut Diagnostics,
    /// The key that sets each flag, with its checked values. It has none if it leaves the flag off.
    by_flag: BTreeMap<String, KeyValues>,
}

impl<'a> OptionResolver<'a> {
    pub const fn new(
        serve: &'a Command,
        explicit: &'a ExplicitValues,
        diagnostics: &'a mut Diagnostics,
    ) -> Self {
        Self { serve, explicit, diagnostics, by_flag: BTreeMap::new() }
    }

    /// The first value that a flag has so far, from any source but its own default.
    pub fn value(&self, flag: &str) -> Option<&str> {
        let value = match self.explicit.get(flag) {
            Some(explicit) => explicit,
            None => self.by_flag.get(flag)?.values.first()?,
        };
        if value.is_empty() { None } else { Some(value) }
    }

    pub fn is_set(&self, flag: &str) -> bool {
        self.value(flag).is_some()
    }

    /// Applies the keys that are named after the agent's flags.
    pub fn apply_own_keys(&mut self, keys: &FileKeys) {
        for flag in settable_flags(self.serve) {
            if let Some(given) = keys.get(&key_of(flag)) {
                self.apply(flag, given);
            }
        }
    }

    /// Sets a flag from a key whose values are in the flag's own notation.
    pub fn apply(&mut self, flag: &str, given: &KeyValues) {
        self.apply_converted(flag, given, |text| Ok(text.into()));
    }

    /// Sets a flag from a key, unless a stronger key has set it. The values are checked either way.
    pub fn apply_converted(
        &mut self,
        flag: &str,
        given: &KeyValues,
        convert: impl Fn(&str) -> Result<String, &'static str>,
    ) {
        let option = self.serve.get_arguments().find(|option| option.get_long() == Some(flag));
        let option = option.expect("the tables of keys name only flags of `serve`");
        let key = &given.key;
        if given.values.len() > 1 && !matches!(option.get_action(), ArgAction::Append) {
            self.error(given.line, format!("{key} takes one value, not a list"));
            return;
        }
        let mut values = Vec::new();
        for text in &given.values {
            let converted = convert(text.trim()).map_err(String::from);
            match converted.and_then(|value| check_value(option, value)) {
                Ok(value) => values.extend(value),
                Err(why) => self.error(given.line, format!("{key} cannot be {text:?}: {why}")),
            }
        }
        match (self.by_flag.get(flag), given.line) {
            (None, line) => {
                self.by_flag.insert(flag.into(), KeyValues { key: key.clone(), line, values });
            }
            (Some(stronger), Some(line)) => {
                let text = format!("{key} has no effect: {} is set", stronger.key);
                self.diagnostics.warnings.push(Diagnostic::at(line, text));
            }
            // A default gives way without a word.
            (Some(_), None) => {}
        }
    }

    /// Makes the checks that no single parser can, and returns what no flag or variable overrides.
    pub fn finish(mut self) -> BTreeMap<String, KeyValues> {
        self.check_dsn();
        self.check_paired_flags();
        self.by_flag.retain(|flag, _| self.explicit.get(flag).is_none());
        self.by_flag
    }

    /// Checks the DSN here, so that an error in it has its line. The flag itself takes any text.
    fn check_dsn(&mut self) {
        if let Some(KeyValues { key, line, values }) = self.by_flag.get("dsn")
            && let Some(dsn) = values.first()
            && let Err(error) = Dsn::new(Some(dsn), |name| std::env::var(name).ok())
        {
            self.error(*line, format!("{key}: {error}"));
        }
    }

    fn check_paired_flags(&mut self) {
        for (flag, given) in &self.by_flag {
            if let Some(partner) = partner_of(flag)
                && !given.values.is_empty()
                && !self.is_set(partner)
            {
                let text = format!("{} needs {}", given.key, key_of(partner));
                self.diagnostics.errors.push(Diagnostic::new(given.line, text));
            }
        }
    }

    fn error(&mut self, line: Option<usize>, text: String) {
        self.diagnostics.errors.push(Diagnostic::new(line, text));
    }
}

/// Checks a value with the option's parser. Returns `None` for an empty one, or a switch that is off.
fn check_value(option: &Arg, value: String) -> Result<Option<String>, String> {
    if value.is_empty() {
        return Ok(None);
    }
    // clap runs a value parser only as part of a command, so this is a command with nothing else.
    let alone = Arg::new("value")
        .long("value")
        .value_parser(option.get_value_parser().clone())
        .ignore_case(option.is_ignore_case_set());
    let parsed = Command::new("").arg(alone).try_get_matches_from(["", &format!("--value={value}")]);
    let is_switch = matches!(option.get_action(), ArgAction::SetTrue);
    match parsed {
        Ok(matches) if is_switch && !matches.get_flag("value") => Ok(None),
        Ok(_) => Ok(Some(value)),
        Err(_) if is_switch => Err("it is true or false".into()),
        Err(error) => Err(error.source().map_or_else(|| list_choices(option), ToString::to_string)),
    }
}

fn list_choices(option: &Arg) -> String {
    let choices = option.get_possible_values();
    let names: Vec<_> = choices.iter().map(PossibleValue::get_name).collect();
    format!("it is one of {}", names.join(", "))
}
