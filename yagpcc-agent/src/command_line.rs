//! The program's commands, and how the command line is parsed together with the configuration file.

use std::{
    env,
    path::{Path, PathBuf},
};

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use yagpcc_cli::exit;

use crate::{
    config::{ConfigFile, DefaultsOf, ExplicitValues},
    layout::LayoutOptions,
    options::{DoctorOptions, ServeOptions},
};

/// The file that upstream's agent reads, in the working directory.
const DEFAULT_FILE: &str = "yagpcc.yaml";

/// Shows what every query costs on an unmodified PostgreSQL or Greenplum server
///
/// With no command it serves from ./yagpcc.yaml, or from the file that --config names, with the defaults of open-gpdb/yagpcc.
#[derive(Parser)]
#[command(name = "yagpcc", version, after_help = exit::CODES)]
pub struct Cli {
    #[command(subcommand)]
    command: ProgramCommand,
}

#[derive(Subcommand)]
pub enum ProgramCommand {
    /// Watch this host's servers and serve the gRPC API
    Serve(Box<ServeOptions>),
    /// Check what can be measured on this host, and say how to get the rest
    Doctor(DoctorOptions),
    /// Describe a fork's or a new version's data structures to the agent, from its headers
    Layout(LayoutOptions),
    #[command(flatten)]
    Client(yagpcc_cli::Command),
    /// Print a completion script
    #[command(after_help = "Example:\n  yagpcc completions bash | sudo tee /etc/bash_completion.d/yagpcc")]
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Print the man page
    #[command(after_help = "Example:\n  yagpcc man | man -l -")]
    Man,
}

/// What the program was asked to do.
pub struct Invocation {
    /// The command, whose options include what the file says.
    pub command: ProgramCommand,
    /// The configuration file, if one was read. The command reports its errors, once the log is open.
    pub file: Option<ConfigFile>,
}

impl Invocation {
    /// Parses the program's arguments. Exits if they are wrong, or ask for help.
    pub fn parse() -> Self {
        let parsed = if is_started_as_upstream() { Self::parse_as_upstream() } else { Self::parse_command() };
        parsed.unwrap_or_else(|error| error.exit())
    }

    /// Parses arguments that begin with a command.
    fn parse_command() -> Result<Self, clap::Error> {
        let mut cli = Cli::command();
        let mut file = None;
        if let Some(name) = command_with_file()
            && let Some(matches) = parse_leniently(&cli)
            && let Some(matches) = matches.subcommand_matches(name)
        {
            let fallback = if name == "doctor" { default_file() } else { None };
            let command = cli.find_subcommand(name).expect("the command is declared above");
            file = read_file(command, matches, fallback, DefaultsOf::ThisAgent);
            if let Some(file) = &file {
                cli = cli.mut_subcommand(name, |command| file.set_defaults(command));
            }
        }
        let command = Cli::from_arg_matches(&cli.try_get_matches()?)?.command;
        Ok(Self { command, file })
    }

    /// Parses arguments that have no command as those of `serve`.
    fn parse_as_upstream() -> Result<Self, clap::Error> {
        let serve = Cli::command().find_subcommand("serve").expect("the command is declared above").clone();
        let mut serve = serve.bin_name(format!("{} serve", program_name()));
        let file = parse_leniently(&serve)
            .and_then(|matches| read_file(&serve, &matches, default_file(), DefaultsOf::Upstream));
        if let Some(file) = &file {
            serve = file.set_defaults(serve);
        }
        let options = ServeOptions::from_arg_matches(&serve.try_get_matches()?)?;
        Ok(Self { command: ProgramCommand::Serve(Box::new(options)), file })
    }
}

/// Whether the program was started as upstream's agent is: with a configuration file and no command.
fn is_started_as_upstream() -> bool {
    match env::args_os().nth(1) {
        Some(first) => {
            first.to_str().is_some_and(|first| first == "--config" || first.starts_with("--config="))
        }
        None => default_file().is_some() || env::var_os("YAGPCC_CONFIG").is_some(),
    }
}

/// The name of the command that was given, if it is one that reads a configuration file.
fn command_with_file() -> Option<&'static str> {
    let first = env::args_os().nth(1)?;
    ["serve", "doctor"].into_iter().find(|&name| first == name)
}

fn default_file() -> Option<&'static Path> {
    let path = Path::new(DEFAULT_FILE);
    if path.exists() { Some(path) } else { None }
}

/// The name by which the program was started, for usage messages.
fn program_name() -> String {
    let path = PathBuf::from(env::args_os().next().unwrap_or_default());
    path.file_name().and_then(|name| name.to_str()).unwrap_or("yagpcc").into()
}

/// Parses the arguments to learn which file to read and what overrides it.
///
/// Mistakes are left for the final parse, since the file may supply what is missing. Returns `None` if
/// the arguments ask for help, which therefore never shows a value from the file.
fn parse_leniently(command: &clap::Command) -> Option<ArgMatches> {
    command.clone().ignore_errors(true).try_get_matches().ok()
}

/// Reads the file that `--config` names, or else the `fallback`.
fn read_file(
    command: &clap::Command,
    matches: &ArgMatches,
    fallback: Option<&Path>,
    defaults: DefaultsOf,
) -> Option<ConfigFile> {
    let path = matches.get_one::<PathBuf>("config").map(PathBuf::as_path).or(fallback)?;
    Some(ConfigFile::read(path, &ExplicitValues::of(command, matches), defaults))
}
