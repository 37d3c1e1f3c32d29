//! Remembers the words of a statement's credentials, to take them out of its error message.

use std::{ops::Range, sync::Arc};

use xxhash_rust::xxh3::xxh3_64;

use super::{literal::without_escapes, mask::STARS, matching::is_among};

/// The shortest word that is remembered. Shorter ones are common in any message, and tell little.
const MIN_WORD_BYTES: usize = 3;

/// Words that are not remembered: a connection string has them beside its secret, and messages about it
/// need them.
const CONNECTION_WORDS: &str = "dbname host password port user";

/// The hashes of the words that masking took out of a statement. They are never served or stored.
#[derive(Clone, Default)]
pub struct HiddenWords(Option<Arc<[u64]>>);

impl std::fmt::Debug for HiddenWords {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HiddenWords").finish_non_exhaustive()
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric())
}

/// Hashes a word in lower case, since the server folds the case of a name before it complains of it.
fn hash(word: &str) -> u64 {
    xxh3_64(word.to_ascii_lowercase().as_bytes())
}

impl HiddenWords {
    /// The words in the `secrets` of `sql`, both as written and with their escapes decoded.
    #[inline]
    pub(in crate::sql) fn of(sql: &str, secrets: &[Range<usize>]) -> Self {
        if secrets.is_empty() {
            return Self::default();
        }
        let mut hashes = Vec::new();
        for secret in secrets {
            let written = &sql[secret.clone()];
            let decoded = without_escapes(written);
            let distinctive = words(written)
                .chain(words(&decoded))
                .filter(|word| word.len() >= MIN_WORD_BYTES && !is_among(word, CONNECTION_WORDS));
            hashes.extend(distinctive.map(hash));
        }
        Self::from_hashes(hashes)
    }

    fn from_hashes(mut hashes: Vec<u64>) -> Self {
        hashes.sort_unstable();
        hashes.dedup();
        Self(Some(hashes.into()))
    }

    /// Whether anything was taken out, even if it had no word worth keeping.
    pub(crate) const fn has_secrets(&self) -> bool {
        self.0.is_some()
    }

    #[must_use]
    pub fn union(&self, other: &Self) -> Self {
        let (Some(own), Some(others)) = (&self.0, &other.0) else {
            return Self(self.0.clone().or_else(|| other.0.clone()));
        };
        Self::from_hashes([&own[..], &others[..]].concat())
    }

    /// The memory that the hashes take.
    pub fn bytes(&self) -> usize {
        self.0.as_deref().map_or(0, size_of_val)
    }

    /// `message` with stars in place of each of these words.
    pub(super) fn remove_from(&self, message: &str) -> String {
        let Some(hashes) = &self.0 else { return message.into() };
        let mut masked = String::new();
        for piece in message.split_inclusive(|character: char| !character.is_alphanumeric()) {
            let word = words(piece).next().unwrap_or_default();
            let is_hidden = hashes.binary_search(&hash(word)).is_ok();
            masked.extend([if is_hidden { STARS } else { word }, &piece[word.len()..]]);
        }
        masked
    }
}
