/// One value, as people and as programs want it.
#[derive(Clone, Debug, Default)]
pub struct Cell {
    pub readable: String,
    pub exact: String,
    pub is_figure: bool,
    /// In a table it takes the room that is left.
    pub is_elastic: bool,
}

impl Cell {
    pub fn text(text: impl Into<String>) -> Self {
        let text = text.into();
        Self { readable: text.clone(), exact: text, ..Self::default() }
    }

    pub fn figure(readable: impl Into<String>, exact: impl std::fmt::Display) -> Self {
        Self { readable: readable.into(), exact: exact.to_string(), is_figure: true, is_elastic: false }
    }

    pub fn count(count: impl std::fmt::Display) -> Self {
        Self::figure(count.to_string(), count)
    }

    pub fn bytes(bytes: u64) -> Self {
        Self::figure(if bytes == 0 { "0".into() } else { bytesize::ByteSize(bytes).to_string() }, bytes)
    }

    pub fn elastic(text: &str) -> Self {
        Self {
            readable: text.split_whitespace().collect::<Vec<_>>().join(" "),
            is_elastic: true,
            ..Self::text(text)
        }
    }
}
