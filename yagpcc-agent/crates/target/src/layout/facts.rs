//! Layout files: the built-in ones, and those that `--layout` names.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use serde::Deserialize;

const BUILT_IN: [&str; 8] = [
    include_str!("../../layouts/greenplum-9.4.toml"),
    include_str!("../../layouts/postgresql-12.toml"),
    include_str!("../../layouts/postgresql-13.toml"),
    include_str!("../../layouts/postgresql-14.toml"),
    include_str!("../../layouts/postgresql-15.toml"),
    include_str!("../../layouts/postgresql-16.toml"),
    include_str!("../../layouts/postgresql-17.toml"),
    include_str!("../../layouts/postgresql-18.toml"),
];

/// The largest layout file that is accepted: fifteen times a generated one.
const MAX_FILE_BYTES: u64 = 128 << 10;

/// Why a layout file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum LayoutError {
    #[error("cannot read the layout file {0}: {1}")]
    Unreadable(PathBuf, io::Error),
    #[error("{0} is no layout file: it is larger than 128 KiB")]
    TooLarge(PathBuf),
    #[error("{path} is no layout file: line {line}: {problem}; make one with `cargo xtask layout PG_CONFIG`")]
    Invalid { path: PathBuf, line: usize, problem: String },
}

/// The facts about one product and major version, by their names in C.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layout {
    product: String,
    major: String,
    facts: BTreeMap<String, u32>,
}

/// A fact or symbol that something needs and the server lacks.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Lacking(pub String);

impl Layout {
    /// A field's offset, a struct's size or a constant's value, if this server has it.
    pub fn get(&self, fact: &str) -> Option<u32> {
        self.facts.get(fact).copied()
    }

    /// The facts whose names start with `prefix`, without it.
    pub(crate) fn starting_with<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, u32)> {
        self.facts.iter().filter_map(move |(name, value)| Some((name.strip_prefix(prefix)?, *value)))
    }

    /// Like [`Self::get`], for a fact that the caller cannot do without.
    pub fn need(&self, fact: &str) -> Result<u32, Lacking> {
        self.get(fact).ok_or_else(|| Lacking(format!("the layout has no {fact}")))
    }

    fn load(path: &Path) -> Result<Self, LayoutError> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|cause| LayoutError::Unreadable(path.into(), cause))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(LayoutError::TooLarge(path.into()));
        }
        let text = encoding_rs::UTF_8.decode(&bytes).0;
        toml::from_str(&text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let lines_before = text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            LayoutError::Invalid {
                path: path.into(),
                line: lines_before + 1,
                problem: error.message().to_owned(),
            }
        })
    }
}

/// Every known layout. The user's come first, and so override the built-in ones.
#[derive(Clone, Debug)]
pub struct Layouts(Vec<Layout>);

impl Layouts {
    pub fn load(files: &[PathBuf]) -> Result<Self, LayoutError> {
        let mut layouts = Vec::new();
        for path in files {
            layouts.push(Layout::load(path)?);
        }
        for text in BUILT_IN {
            layouts.push(toml::from_str(text).expect("built-in layouts are tested"));
        }
        Ok(Self(layouts))
    }

    pub fn find(&self, product: &str, major: &str) -> Option<&Layout> {
        self.0.iter().find(|layout| layout.product.eq_ignore_ascii_case(product) && layout.major == major)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(contents: impl AsRef<[u8]>) -> Result<Layouts, LayoutError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, contents).unwrap();
        Layouts::load(&[file.path().into()])
    }

    #[test]
    fn a_file_saved_on_windows_overrides_the_built_in_one() {
        let text = "\u{feff}product = \"PostgreSQL\"\r\nmajor = \"15\"\r\n[facts]\r\nERROR = 99\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for layouts in [load(text).unwrap(), load(utf16).unwrap()] {
            assert_eq!(layouts.find("postgresql", "15").unwrap().get("ERROR"), Some(99));
            assert_eq!(layouts.find("postgresql", "12").unwrap().get("ERROR"), Some(20));
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_its_line() {
        let error = load("product = \"x\"\nmajor = \"1\"\n[facts]\nERROR = -1\n").unwrap_err().to_string();
        assert!(error.contains("line 4"), "{error}");
        assert!(matches!(Layouts::load(&["/dev/zero".into()]), Err(LayoutError::TooLarge(_))));
    }
}
