//! The `yagpcc` program. `serve`, `doctor` and `layout` are here; the other commands are in [`yagpcc_cli`].

mod command_line;
mod config;
mod doctor;
mod layout;
mod logging;
mod options;
mod serve;
mod signals;

use std::{io, process::ExitCode, sync::Arc};

use anyhow::Result;
use clap::CommandFactory;
use tokio::{
    runtime::{self, Runtime},
    sync::Notify,
};
use yagpcc_cli::{exit, manual};
use yagpcc_present::text::one_line;

use crate::{
    command_line::{Cli, Invocation, ProgramCommand},
    signals::BlockedSignals,
};

/// The most threads that run async tasks. Listing is the only work that can keep one busy, and the
/// database needs the CPUs more.
const MAX_WORKER_THREADS: usize = 4;

fn main() -> ExitCode {
    let signals = BlockedSignals::block();
    yagpcc_os::heap::limit_heaps();
    match run(Invocation::parse(), signals) {
        Ok(code) => code,
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("yagpcc: {}", one_line(&error.to_string()));
            exit::code(&error).into()
        }
    }
}

/// Sets up the log, the signals and the runtime, and runs the command.
fn run(invocation: Invocation, signals: BlockedSignals) -> Result<ExitCode> {
    let mut log_file = None;
    let hangups = Arc::new(Notify::new());
    if let ProgramCommand::Serve(options) = &invocation.command {
        log_file = logging::start(&options.log)?;
        signals.handle(log_file.clone(), Arc::clone(&hangups))?;
    } else {
        signals.unblock()?;
        logging::start_quiet();
    }
    let runtime = build_runtime()?;
    let outcome = runtime.block_on(run_command(invocation, &hangups));
    // A scan of history that nobody waits for must not hold up the exit.
    runtime.shutdown_background();
    // `main` reports the error on standard error, which whoever reads the log file does not see.
    if let Err(error) = &outcome
        && log_file.is_some()
    {
        tracing::error!("exiting: {}", one_line(&error.to_string()));
    }
    outcome
}

async fn run_command(Invocation { command, file }: Invocation, hangups: &Notify) -> Result<ExitCode> {
    match command {
        ProgramCommand::Serve(options) => {
            return Box::pin(serve::run(*options, file.as_ref(), hangups)).await;
        }
        ProgramCommand::Doctor(options) => doctor::run(&options, file.as_ref()).await?,
        ProgramCommand::Layout(options) => layout::run(&options)?,
        ProgramCommand::Client(command) => command.run(config::rules_to_test).await?,
        ProgramCommand::Completions { shell } => manual::completions(shell, Cli::command())?,
        ProgramCommand::Man => manual::man(&Cli::command())?,
    }
    Ok(ExitCode::SUCCESS)
}

fn build_runtime() -> io::Result<Runtime> {
    let workers = std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(MAX_WORKER_THREADS));
    runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()
}

/// Whether the reader of the output has gone, as `head` does once it has enough.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
