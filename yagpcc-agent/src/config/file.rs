//! A configuration file that has been read: the value that it gives each option, and what is wrong with it.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use clap::{Arg, Args, Command, FromArgMatches, builder::Resettable};
use yagpcc_rules::RuleSettings;
use yagpcc_upstream::config_keys::STARTUP_DEFAULTS;

use super::{
    diagnostics::{self, Diagnostic, Diagnostics},
    explicit::ExplicitValues,
    keys::{FileKeys, KeyValues},
    resolver::{OptionResolver, key_of, partner_of, settable_flags},
    rules,
    upstream::{self, DefaultsOf},
    yaml::YamlFile,
};
use crate::options::ServeOptions;

pub struct ConfigFile {
    pub path: PathBuf,
    /// The values for each flag that is not given on the command line or by a variable.
    pub(super) by_flag: BTreeMap<String, KeyValues>,
    pub rule_settings: RuleSettings,
    diagnostics: Diagnostics,
    explicit: ExplicitValues,
    defaults: DefaultsOf,
}

/// The declarations of the options of `serve`, from which a file's keys and their parsers come.
pub(super) fn serve_command() -> Command {
    ServeOptions::augment_args(Command::new("serve"))
}

impl ConfigFile {
    /// Reads the file. Whatever goes wrong is kept in [`Self::errors`], and such a file sets nothing.
    pub fn read(path: &Path, explicit: &ExplicitValues, defaults: DefaultsOf) -> Self {
        let mut diagnostics = Diagnostics::default();
        let mut by_flag = BTreeMap::new();
        let mut rule_settings = RuleSettings::default();
        match YamlFile::read(path) {
            Ok(yaml) => {
                by_flag = resolve(&yaml, explicit, defaults, &mut diagnostics);
                rule_settings = rules::read(&yaml, &mut diagnostics);
            }
            Err(error) => diagnostics.errors.push(error),
        }
        if !diagnostics.errors.is_empty() {
            by_flag.clear();
            rule_settings = RuleSettings::default();
        }
        Self { path: path.into(), by_flag, rule_settings, diagnostics, explicit: explicit.clone(), defaults }
    }

    /// Reads the file as it is now.
    pub fn read_again(&self) -> Self {
        Self::read(&self.path, &self.explicit, self.defaults)
    }

    /// The keys of the options to which `later` gives other values.
    pub fn changed_keys(&self, later: &Self) -> BTreeSet<String> {
        let given = self.by_flag.iter().chain(&later.by_flag);
        given
            .filter(|(flag, _)| self.values(flag) != later.values(flag))
            .map(|(_, given)| given.key.clone())
            .collect()
    }

    pub fn errors(&self) -> Vec<String> {
        diagnostics::render(&self.diagnostics.errors, &self.path)
    }

    pub fn warnings(&self) -> Vec<String> {
        diagnostics::render(&self.diagnostics.warnings, &self.path)
    }

    /// The flags that nothing but upstream's start-up defaults has set.
    pub fn upstream_defaults_in_use(&self) -> BTreeSet<&'static str> {
        let flags = STARTUP_DEFAULTS.iter().map(|default| default.flag);
        flags.filter(|&flag| self.by_flag.get(flag).is_some_and(|given| given.line.is_none())).collect()
    }

    /// Makes the file's values the defaults of the command's options.
    pub fn set_defaults(&self, command: Command) -> Command {
        command.mut_args(|option| self.set_default(option))
    }

    fn set_default(&self, mut option: Arg) -> Arg {
        let flag = option.get_long().unwrap_or_default();
        let values = self.values(flag);
        // clap does not count a default as meeting a requirement.
        if partner_of(flag).is_some_and(|partner| !self.values(partner).is_empty()) {
            option = option.requires(Resettable::Reset);
        }
        if values.is_empty() {
            return option;
        }
        // clap wants defaults that live as long as the program. The file is read once, and is small.
        let defaults = values.iter().map(|value| &*value.clone().leak());
        option.default_values(defaults)
    }

    fn values(&self, flag: &str) -> &[String] {
        self.by_flag.get(flag).map_or(&[], |given| &given.values)
    }

    /// The options of `serve` as this file sets them, with no flags. `doctor` validates these.
    pub fn serve_options(&self) -> Result<ServeOptions, clap::Error> {
        // It is the file that is being checked, so no variable may hide one of its values.
        let serve = self.set_defaults(serve_command()).mut_args(|option| {
            let is_in_file = !self.values(option.get_long().unwrap_or_default()).is_empty();
            if is_in_file { option.env(Resettable::Reset) } else { option }
        });
        ServeOptions::from_arg_matches(&serve.try_get_matches_from(["serve"])?)
    }
}

fn resolve(
    yaml: &YamlFile,
    explicit: &ExplicitValues,
    defaults: DefaultsOf,
    diagnostics: &mut Diagnostics,
) -> BTreeMap<String, KeyValues> {
    let owner = yaml.owner_uid;
    if owner != 0 && nix::unistd::geteuid().is_root() {
        let text = format!("its owner, uid {owner}, can make root write to any file; chown it to root");
        diagnostics.warnings.push(Diagnostic::of_file(text));
    }
    let serve = serve_command();
    let keys = FileKeys::collect(&yaml.entries, settable_flags(&serve).map(key_of), diagnostics);
    let mut resolver = OptionResolver::new(&serve, explicit, diagnostics);
    resolver.apply_own_keys(&keys);
    upstream::apply(&mut resolver, &keys, defaults);
    resolver.finish()
}
