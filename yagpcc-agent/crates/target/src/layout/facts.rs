//! One layout file.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use foldhash::HashMap;
use serde::Deserialize;

use super::build::Build;

/// The largest layout file that is accepted: six times a generated one.
const MAX_FILE_BYTES: u64 = 128 << 10;

/// Why a layout file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum LayoutError {
    #[error("cannot read the layout file {0}: {1}")]
    Unreadable(PathBuf, io::Error),
    #[error("{0} is no layout file: it is larger than 128 KiB")]
    TooLarge(PathBuf),
    #[error("{path} is no layout file: line {line}: {problem}; make one with `yagpcc layout PG_CONFIG`")]
    Invalid { path: PathBuf, line: usize, problem: String },
}

/// The facts about one product and major version, by their names in C.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layout {
    product: String,
    major: String,
    /// The `PG_VERSION_STR` of the one build that it is for; `None` if it is for any.
    build: Option<String>,
    facts: HashMap<String, u32>,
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

    pub(crate) fn has(&self, fact: &str) -> bool {
        self.facts.contains_key(fact)
    }

    /// The facts whose names start with `prefix`, without it.
    pub(crate) fn starting_with<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, u32)> {
        self.facts.iter().filter_map(move |(name, value)| Some((name.strip_prefix(prefix)?, *value)))
    }

    /// Like [`Self::get`], for a fact that the caller cannot do without.
    pub fn need(&self, fact: &str) -> Result<u32, Lacking> {
        self.get(fact).ok_or_else(|| Lacking(format!("the layout has no {fact}")))
    }

    pub(super) fn is_for_version(&self, product: &str, major: &str) -> bool {
        self.product.eq_ignore_ascii_case(product) && self.major == major
    }

    pub(super) fn is_for_build(&self, build: &Build) -> bool {
        self.build.as_ref().is_none_or(|own| *own == build.0)
    }

    pub(super) fn load(path: &Path) -> Result<Self, LayoutError> {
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
