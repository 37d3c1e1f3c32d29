//! Whether a text was cut short, which changes how its last token is read.

/// How the template of a cut text ends, and that of no whole one.
pub const CUT_ENDING: &str = " /* cut */";

/// Whether a text is all of its statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

/// Splits a template into what comes of the statement, and [`CUT_ENDING`] or nothing.
pub fn split_cut_ending(template: &str) -> (&str, &str) {
    template.strip_suffix(CUT_ENDING).map_or((template, ""), |start| (start, CUT_ENDING))
}
