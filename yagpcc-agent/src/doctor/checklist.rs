//! The output of `doctor`: headings, and under each a line for every check.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use yagpcc_present::text::one_line;

#[derive(Default)]
pub struct Checklist {
    lines: Vec<String>,
    has_failures: bool,
}

impl Checklist {
    pub fn heading(&mut self, heading: impl AsRef<str>) {
        self.lines.push(format!("\n{}", one_line(heading.as_ref())));
    }

    /// Adds something that works.
    pub fn ok(&mut self, text: impl AsRef<str>) {
        self.add("ok", text.as_ref());
    }

    /// Adds something that the agent works without.
    pub fn off(&mut self, text: impl AsRef<str>) {
        self.add("off", text.as_ref());
    }

    /// Adds something that must be mended, which makes `doctor` fail.
    pub fn fail(&mut self, text: impl AsRef<str>) {
        self.has_failures = true;
        self.add("FAIL", text.as_ref());
    }

    fn add(&mut self, label: &str, text: &str) {
        self.lines.push(format!("  {label:<4}  {}", one_line(text)));
    }

    pub const fn has_failures(&self) -> bool {
        self.has_failures
    }

    /// Prints the list, and returns an error if any check has failed.
    pub fn print(&self) -> Result<()> {
        writeln!(io::stdout(), "{}", self.lines.join("\n").trim_start())?;
        ensure!(!self.has_failures, "see the lines marked FAIL");
        Ok(())
    }
}
