//! The values of labels in a rule.

/// A name in which `*` stands for any characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pattern {
    Exact(String),
    /// The texts before, between and after the stars.
    Parts(Vec<String>),
    /// What a server may have made of a name. Other names come to the same, so this can protect and never select.
    Likeness(Box<Pattern>),
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        if text.contains('*') {
            Self::Parts(text.split('*').map(String::from).collect())
        } else {
            Self::Exact(text.into())
        }
    }

    /// The patterns for an application's name. A server keeps 63 bytes of that, and only ASCII: PostgreSQL 16 and later
    /// write each other byte as `\xNN`, and earlier versions as `?`.
    pub fn of_application(name: &str) -> Vec<Self> {
        const MAX_NAME_BYTES: usize = 63;
        let with = |replace: fn(u8) -> String| -> String {
            let ascii = |byte: u8| if byte.is_ascii() { char::from(byte).into() } else { replace(byte) };
            name.bytes().map(ascii).collect()
        };
        let mut patterns = Vec::new();
        for (is_faithful, kept) in
            [(true, with(|byte| format!("\\x{byte:02x}"))), (name.is_ascii(), with(|_| "?".into()))]
        {
            let pattern = Self::new(&kept[..kept.len().min(MAX_NAME_BYTES)]);
            patterns.push(if is_faithful && kept.len() <= MAX_NAME_BYTES {
                pattern
            } else {
                Self::Likeness(Box::new(pattern))
            });
        }
        patterns.dedup();
        patterns
    }

    #[inline]
    pub fn matches(&self, text: &str) -> bool {
        match self {
            Self::Exact(name) => name == text,
            Self::Parts(parts) => Self::match_parts(parts, text).is_some(),
            Self::Likeness(_) => false,
        }
    }

    /// Whether a name that does not match may yet be the one that was meant. SQL folds `App` to `app`, for one.
    #[inline]
    pub fn may_be_meant(&self, text: &str) -> bool {
        match self {
            Self::Exact(name) => name.eq_ignore_ascii_case(text),
            Self::Parts(_) => false,
            Self::Likeness(pattern) => pattern.matches(text),
        }
    }

    fn match_parts(parts: &[String], text: &str) -> Option<()> {
        let [first, between @ .., last] = parts else { return None };
        let mut rest = text.strip_prefix(first)?.strip_suffix(last)?;
        for part in between {
            (_, rest) = rest.split_once(part)?;
        }
        Some(())
    }
}
