//! The options that were given as flags or environment variables, and so override the file.

use std::collections::BTreeMap;

use clap::{Arg, ArgAction, ArgMatches, Command, parser::ValueSource};

/// The first value of each such option, by its flag's name. A switch that is off has an empty value.
#[derive(Clone, Default)]
pub struct ExplicitValues(pub(super) BTreeMap<String, String>);

impl ExplicitValues {
    pub fn of(command: &Command, matches: &ArgMatches) -> Self {
        let values = command
            .get_arguments()
            .filter_map(|option| Some((option.get_long()?.to_owned(), explicit_value(option, matches)?)));
        Self(values.collect())
    }

    pub(super) fn get(&self, flag: &str) -> Option<&str> {
        self.0.get(flag).map(String::as_str)
    }
}

fn explicit_value(option: &Arg, matches: &ArgMatches) -> Option<String> {
    let id = option.get_id().as_str();
    if matches.value_source(id)? == ValueSource::DefaultValue {
        return None;
    }
    if matches!(option.get_action(), ArgAction::SetTrue) && !*matches.get_one::<bool>(id)? {
        return Some(String::new());
    }
    let first = matches.get_raw(id)?.next()?;
    Some(first.to_string_lossy().into_owned())
}
