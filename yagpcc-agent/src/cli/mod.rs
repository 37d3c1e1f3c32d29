//! The command line. `serve` and `doctor` are in [`daemon`](crate::daemon); here are the clients of the API.

mod actions;
mod client;
mod cluster;
mod console;
mod exit;
mod history;
mod manual;
mod output;
mod profile;
mod query;
mod sessions;
mod table;
mod top;

use std::{io, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};

use crate::{
    daemon::{config, doctor, logging, serve, signals::BlockedSignals},
    present::{moment, units},
    state_directory::StateDirectory,
};

/// Shows what every query costs on an unmodified PostgreSQL or Greenplum server
///
/// With no command it serves from ./yagpcc.yaml, or from the file that --config names, with the defaults of open-gpdb/yagpcc.
#[derive(Parser)]
#[command(name = "yagpcc", version, after_help = exit::CODES)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Watch this host's servers and serve the gRPC API
    Serve(Box<serve::Options>),
    /// Check what can be measured on this host, and say how to get the rest
    Doctor(doctor::Options),
    /// List sessions, each with its running or last statement
    Sessions(sessions::SessionsOptions),
    /// List running statements, or the costliest recent ones
    Queries(sessions::QueriesOptions),
    /// Show one statement's text, status and figures
    Query(query::Options),
    /// Sample a running statement's stacks on every host, and write a flame graph
    Profile(profile::Options),
    /// Watch running statements live, with their rates, their segments and who blocks whom
    Top(top::Options),
    /// Print a link that signs a browser in to the web console
    Console(console::Options),
    /// Cancel a running statement, and leave its session open
    Cancel(actions::CancelOptions),
    /// End a session or all that match, and roll back their transactions
    Terminate(actions::TerminateOptions),
    /// Move a running statement to another resource group, on Greenplum
    Move(actions::MoveOptions),
    /// Search, rank and compare the statements that have been stored
    History(Box<history::Options>),
    /// Show the agents of a cluster, set one up, change its settings or stop an agent
    Cluster(cluster::Options),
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

/// Listing is the only work that can keep a thread busy, and the database needs the CPUs more.
const MAX_WORKER_THREADS: usize = 4;

pub fn main() -> ExitCode {
    let signals = BlockedSignals::block();
    crate::heap::limit_heaps();
    let mut arguments = std::env::args_os().collect();
    let config = config::complete(&Cli::command(), &mut arguments);
    let command = Cli::parse_from(arguments).command;
    let workers = std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(MAX_WORKER_THREADS));
    let run = || {
        let mut log_file = None;
        if let Command::Serve(options) = &command {
            log_file = logging::start(Some(&options.log))?;
            signals.handle(log_file.clone())?;
        } else {
            signals.unblock()?;
            logging::start(None)?;
        }
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
        let outcome = runtime.block_on(async {
            match command {
                Command::Serve(options) => return Box::pin(serve::run(*options, config)).await,
                Command::Doctor(options) => doctor::run(options, config).await,
                Command::Sessions(options) => sessions::sessions(options).await,
                Command::Queries(options) => sessions::queries(options).await,
                Command::Top(options) => top::run(options).await,
                Command::Console(options) => console::run(options).await,
                Command::Cancel(options) => actions::cancel(options).await,
                Command::Terminate(options) => actions::terminate(options).await,
                Command::Move(options) => actions::move_query(options).await,
                Command::Completions { shell } => manual::completions(shell, Cli::command()),
                Command::Man => manual::man(&Cli::command()),
                Command::History(options) => history::run(*options).await,
                Command::Cluster(options) => cluster::run(options).await,
                Command::Profile(options) => profile::run(options).await,
                Command::Query(options) => query::run(options).await,
            }?;
            Ok(ExitCode::SUCCESS)
        });
        // A scan of history that nobody waits for must not hold up the exit.
        runtime.shutdown_background();
        if let (Err(error), Some(_)) = (&outcome, log_file) {
            tracing::error!("exiting: {}", output::one_line(&error.to_string()));
        }
        outcome
    };
    match run() {
        Ok(code) => code,
        // As when piped into `head`.
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("yagpcc: {}", output::one_line(&error.to_string()));
            exit::code(&error).into()
        }
    }
}
