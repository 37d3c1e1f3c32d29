//! The signs that say how far a figure can be trusted.

use std::collections::BTreeSet;

use crate::Cell;

/// One reason that a figure is not simply exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Missing,
    Sampled,
    Partial,
    /// Said of calls, some of which were sent together and share one record.
    Batch,
    /// Said of a change between two figures, of which at least one is partial.
    Uncertain,
}

impl Mark {
    /// The word for it in CSV.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Missing => "missing",
            Self::Sampled => "sampled",
            Self::Partial => "partial",
            Self::Batch => "batch",
            Self::Uncertain => "uncertain",
        }
    }

    /// Adds its sign to a figure as people read it.
    pub fn sign(self, figure: &str) -> String {
        match self {
            Self::Missing => "?".into(),
            Self::Sampled => format!("~{figure}"),
            Self::Partial => format!("{figure}+"),
            Self::Batch => format!("{figure}*"),
            Self::Uncertain => format!("({figure})"),
        }
    }

    const fn explanation(self) -> &'static str {
        match self {
            Self::Missing => "? not measured",
            Self::Sampled => "~ sampled",
            Self::Partial => "+ partial",
            Self::Batch => "* includes batches",
            Self::Uncertain => "( ) uncertain, since a side is partial",
        }
    }
}

/// Explains the signs that these cells have. It is empty if they have none.
pub fn legend<'a>(cells: impl IntoIterator<Item = &'a Cell>) -> String {
    let marks: BTreeSet<_> = cells.into_iter().flat_map(|cell| &cell.marks).collect();
    marks.into_iter().map(|mark| mark.explanation()).collect::<Vec<_>>().join(", ")
}
