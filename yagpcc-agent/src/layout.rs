//! `yagpcc layout`: makes the layout of a server that has no built-in one, and saves it where the agent finds it.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use clap::Args;
use yagpcc_headers::Generated;
use yagpcc_os::state_directory::StateDirectory;
use yagpcc_present::text::one_line;
use yagpcc_target::Layouts;

#[derive(Args)]
#[command(after_help = "It needs a C compiler, and the server's headers.\n\n\
    Examples:\n  sudo yagpcc layout /usr/local/greenplum-db/bin/pg_config\n  yagpcc layout ./bin/pg_config --output fork.toml")]
pub struct LayoutOptions {
    /// The pg_config program of the server's installation
    pg_config: PathBuf,
    /// Write it to this file, or with - to standard output [default: a file in the state directory]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    state: StateDirectory,
}

pub fn run(options: &LayoutOptions) -> Result<()> {
    let generated = Generated::from_headers(&options.pg_config)?;
    let text = generated.file_for_build();
    let cannot_write = |path: &Path, cause| anyhow!("cannot write the layout to {}: {cause}", path.display());
    let (path, next_step) = match &options.output {
        Some(path) if path == Path::new("-") => return Ok(io::stdout().write_all(text.as_bytes())?),
        Some(path) => {
            fs::write(path, text).map_err(|cause| cannot_write(path, cause))?;
            (
                path.clone(),
                "Copy it into the directory `layouts` in each agent's state directory, or name it with --layout.",
            )
        }
        None => {
            let directory = options.state.own();
            let path = Layouts::save(&directory, &generated.build, &text)
                .map_err(|cause| cannot_write(&directory, cause))?;
            (path, "An agent with this state directory takes it up within seconds, with no restart.")
        }
    };
    let build = one_line(&generated.build);
    Ok(writeln!(io::stdout(), "{build}\nIts layout is in {}.\n{next_step}", path.display())?)
}
