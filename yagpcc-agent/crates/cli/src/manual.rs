//! Completions and the man page, from the same definitions as `--help`.

use std::io::{self, Write};

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

/// Prints the script that completes commands in a shell.
pub fn completions(shell: Shell, mut command: Command) -> Result<()> {
    // Given stdout itself, the generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "yagpcc", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

fn add_subcommands(command: &Command, path: &str, page: &mut Vec<u8>) -> Result<()> {
    for subcommand in command.get_subcommands() {
        let path = format!("{path} {}", subcommand.get_name());
        let mut parts = Vec::new();
        let man = Man::new(subcommand.clone().bin_name(&path));
        man.render_synopsis_section(&mut parts)?;
        man.render_description_section(&mut parts)?;
        man.render_options_section(&mut parts)?;
        writeln!(page, ".SH \"{}\"", path.to_uppercase())?;
        page.extend(String::from_utf8(parts)?.replace("\n.SH ", "\n.SS ").into_bytes());
        add_subcommands(subcommand, &path, page)?;
    }
    Ok(())
}

/// Prints one man page, with a section for each command.
pub fn man(command: &Command) -> Result<()> {
    let mut page = Vec::new();
    let man = Man::new(command.clone());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    add_subcommands(command, "yagpcc", &mut page)?;
    man.render_extra_section(&mut page)?;
    Ok(io::stdout().write_all(&page)?)
}
