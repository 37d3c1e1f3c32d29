//! The errors and warnings about a configuration file, which are collected so that all are shown at once.

use std::{collections::BTreeSet, path::Path};

use yagpcc_present::text::one_line;

/// How many errors, and how many warnings, are shown. A file with more is some other kind of file.
pub const MAX_DIAGNOSTICS: usize = 100;

/// One error or warning. They sort by their place in the file.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Diagnostic {
    /// The line that it is about, or `None` if it is about the whole file.
    line: Option<usize>,
    text: String,
}

impl Diagnostic {
    pub fn new(line: Option<usize>, text: impl Into<String>) -> Self {
        Self { line, text: text.into() }
    }

    pub fn at(line: usize, text: impl Into<String>) -> Self {
        Self::new(Some(line), text)
    }

    pub fn of_file(text: impl Into<String>) -> Self {
        Self::new(None, text)
    }

    /// One line that is safe to print, whatever characters the file holds.
    fn render(&self, path: &Path) -> String {
        let place = self.line.map(|line| format!(", line {line}")).unwrap_or_default();
        one_line(&format!("{}{place}: {}", path.display(), self.text))
    }
}

#[derive(Default)]
pub struct Diagnostics {
    pub errors: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
}

/// The lines to show about the file at `path`, in the file's order and without repeats.
pub fn render(diagnostics: &[Diagnostic], path: &Path) -> Vec<String> {
    let sorted: BTreeSet<_> = diagnostics.iter().collect();
    sorted.into_iter().take(MAX_DIAGNOSTICS).map(|diagnostic| diagnostic.render(path)).collect()
}
