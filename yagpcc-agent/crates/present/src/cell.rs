//! A value in a table.

use crate::Mark;

/// One value, in a form for people and a form for programs.
#[derive(Clone, Debug, Default)]
pub struct Cell {
    /// The value for people, rounded and with its unit.
    pub readable: String,
    /// The value for CSV: times in seconds, sizes in bytes, and empty if it was not measured.
    pub exact: String,
    /// Whether it is a number, which a table aligns to the right.
    pub is_figure: bool,
    /// Whether a table may cut it to the width that the other columns leave.
    pub is_elastic: bool,
    /// The marks whose signs `readable` has.
    pub marks: Vec<Mark>,
}

impl Cell {
    pub fn text(text: impl Into<String>) -> Self {
        let text = text.into();
        Self { readable: text.clone(), exact: text, ..Self::default() }
    }

    pub fn figure(readable: impl Into<String>, exact: impl std::fmt::Display) -> Self {
        Self { readable: readable.into(), exact: exact.to_string(), is_figure: true, ..Self::default() }
    }

    /// A figure that was not measured.
    pub fn missing() -> Self {
        Self::figure("", "").marked(Mark::Missing)
    }

    /// Adds a mark and its sign. A figure that was not measured takes no other.
    #[must_use]
    pub fn marked(mut self, mark: Mark) -> Self {
        if !self.marks.contains(&Mark::Missing) && !self.marks.contains(&mark) {
            self.readable = mark.sign(&self.readable);
            self.marks.push(mark);
        }
        self
    }

    #[must_use]
    pub fn marked_if(self, applies: bool, mark: Mark) -> Self {
        if applies { self.marked(mark) } else { self }
    }

    /// Whether this figure was not measured.
    pub const fn is_missing(&self) -> bool {
        self.exact.is_empty()
    }

    pub fn count(count: impl std::fmt::Display) -> Self {
        Self::figure(count.to_string(), count)
    }

    pub fn bytes(bytes: u64) -> Self {
        Self::figure(if bytes == 0 { "0".into() } else { bytesize::ByteSize(bytes).to_string() }, bytes)
    }

    /// A long text such as SQL, which people see on one line and perhaps cut.
    pub fn elastic(text: &str) -> Self {
        Self {
            readable: text.split_whitespace().collect::<Vec<_>>().join(" "),
            is_elastic: true,
            ..Self::text(text)
        }
    }
}
