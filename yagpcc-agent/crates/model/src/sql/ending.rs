//! Whether a text was cut short, which changes how its last token is read.

/// Whether a text is all of its statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextEnding {
    Whole,
    /// The statement goes on past the end of the text, or may do so.
    Cut,
}

impl TextEnding {
    /// The ending of a text whose `cut` flag is given.
    pub const fn from_cut(cut: bool) -> Self {
        if cut { Self::Cut } else { Self::Whole }
    }
}
