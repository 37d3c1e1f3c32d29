//! The `yagpcc` program. `serve` and `doctor` are here; the other commands are in [`yagpcc_cli`].

mod config;
mod doctor;
mod logging;
mod self_test;
mod serve;
mod signals;

use std::{io, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};
use yagpcc_cli::{exit, manual};
use yagpcc_present::text::one_line;

use crate::signals::BlockedSignals;

/// Shows what every query costs on an unmodified PostgreSQL or Greenplum server
///
/// With no command it serves from ./yagpcc.yaml, or from the file that --config names, with the defaults of open-gpdb/yagpcc.
#[derive(Parser)]
#[command(name = "yagpcc", version, after_help = exit::CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Watch this host's servers and serve the gRPC API
    Serve(Box<serve::Options>),
    /// Check what can be measured on this host, and say how to get the rest
    Doctor(doctor::Options),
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

/// Listing is the only work that can keep a thread busy, and the database needs the CPUs more.
const MAX_WORKER_THREADS: usize = 4;

fn main() -> ExitCode {
    let signals = BlockedSignals::block();
    yagpcc_os::heap::limit_heaps();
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
                Command::Client(command) => command.run().await,
                Command::Completions { shell } => manual::completions(shell, Cli::command()),
                Command::Man => manual::man(&Cli::command()),
            }?;
            Ok(ExitCode::SUCCESS)
        });
        // A scan of history that nobody waits for must not hold up the exit.
        runtime.shutdown_background();
        if let (Err(error), Some(_)) = (&outcome, log_file) {
            tracing::error!("exiting: {}", one_line(&error.to_string()));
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
            eprintln!("yagpcc: {}", one_line(&error.to_string()));
            exit::code(&error).into()
        }
    }
}
