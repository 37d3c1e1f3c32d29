//! The configuration file. Its keys become flags of `serve`, so each setting is declared once, as a flag.

mod document;
mod flags;
mod keys;
#[cfg(test)]
mod tests;
mod upstream;

use std::{
    collections::BTreeSet,
    ffi::OsString,
    path::{Path, PathBuf},
};

use clap::{ArgAction, ArgMatches, Command, parser::ValueSource};
use flags::Translation;
use yagpcc_present::text::one_line;

const DEFAULT_FILE: &str = "yagpcc.yaml";
/// A file with more is some other kind of file.
const MAX_ERRORS: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    /// 0 if it is about the whole file.
    line: usize,
    text: String,
}

impl Finding {
    fn at(line: usize, text: impl Into<String>) -> Self {
        Self { line, text: text.into() }
    }
}

#[derive(Default)]
pub struct Config {
    pub path: PathBuf,
    /// Each flag's name, and the argument that sets it.
    flags: Vec<(String, String)>,
    /// The flags that only upstream's defaults have set.
    pub unasked: BTreeSet<&'static str>,
    warnings: Vec<Finding>,
    errors: Vec<Finding>,
}

/// The value that a flag has from the command line or a variable. A switch that is off has an empty one.
fn outside(command: &Command, matches: &ArgMatches, long: &str) -> Option<String> {
    let flag = command.get_arguments().find(|flag| flag.get_long() == Some(long))?;
    let id = flag.get_id().as_str();
    matches.value_source(id).filter(|&source| source != ValueSource::DefaultValue)?;
    if matches!(flag.get_action(), ArgAction::SetTrue) && !matches.get_flag(id) {
        return Some(String::new());
    }
    Some(matches.get_raw(id)?.next()?.to_string_lossy().into_owned())
}

impl Config {
    fn read(
        path: &Path,
        serve: &Command,
        outside: &dyn Fn(&str) -> Option<String>,
        is_upstream: bool,
    ) -> Self {
        let mut config = Self { path: path.into(), ..Self::default() };
        match document::read(path) {
            Err(error) => config.errors.push(error),
            Ok((entries, owner)) => {
                if owner != 0 && nix::unistd::geteuid().is_root() {
                    config.warnings.push(Finding::at(
                        0,
                        format!("its owner, uid {owner}, can make root write to any file; chown it to root"),
                    ));
                }
                Translation::run(&entries, serve, outside, is_upstream, &mut config);
            }
        }
        config
    }

    fn lines(&self, findings: &[Finding]) -> Vec<String> {
        let line = |Finding { line, text }: &Finding| {
            let place = if *line == 0 { String::new() } else { format!(", line {line}") };
            one_line(&format!("{}{place}: {text}", self.path.display()))
        };
        findings.iter().collect::<BTreeSet<_>>().into_iter().take(MAX_ERRORS).map(line).collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        self.lines(&self.warnings)
    }

    pub fn errors(&self) -> Vec<String> {
        self.lines(&self.errors)
    }

    /// Those that `command` has a flag for.
    pub fn arguments<'a>(&'a self, command: &'a Command) -> impl Iterator<Item = OsString> {
        let is_taken = |long: &str| command.get_arguments().any(|flag| flag.get_long() == Some(long));
        self.flags.iter().filter(move |(long, _)| is_taken(long)).map(|(_, argument)| argument.into())
    }
}

/// Adds to the arguments of `serve` or `doctor` what their file says. With no subcommand, the agent is
/// being started as upstream's is.
pub fn complete(cli: &Command, arguments: &mut Vec<OsString>) -> Option<Config> {
    let has_default = Path::new(DEFAULT_FILE).exists();
    let is_upstream =
        arguments.get(1).map_or(has_default || std::env::var_os("YAGPCC_CONFIG").is_some(), |first| {
            first.to_str().is_some_and(|first| first.split('=').next() == Some("--config"))
        });
    if is_upstream {
        arguments.insert(arguments.len().min(1), "serve".into());
    }
    let name =
        ["serve", "doctor"].into_iter().find(|name| arguments.get(1).is_some_and(|first| first == name))?;
    // What is wrong with the arguments is said once they are complete.
    let matches = cli.clone().ignore_errors(true).try_get_matches_from(&*arguments).ok()?;
    let (command, matches) = (cli.find_subcommand(name)?, matches.subcommand_matches(name)?);
    let unnamed = (has_default && (is_upstream || name == "doctor")).then(|| PathBuf::from(DEFAULT_FILE));
    let path = matches.get_one::<PathBuf>("config").cloned().or(unnamed)?;
    let config = Config::read(
        &path,
        cli.find_subcommand("serve")?,
        &|long| outside(command, matches, long),
        is_upstream,
    );
    if config.errors.is_empty() {
        arguments.extend(config.arguments(command));
    }
    Some(config)
}
