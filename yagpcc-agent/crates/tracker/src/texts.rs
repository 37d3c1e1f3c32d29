//! The analysis of one backend's texts.

use yagpcc_model::sql::{Analyzer, Encoding, SqlText, TextEnding};

use crate::event::EncodedText;

/// Analyses texts in a backend's encoding.
pub struct TextReader<'a> {
    pub analyzer: &'a mut Analyzer,
    pub encoding: Encoding,
    /// The text analysed last. Most backends repeat it, which saves the work.
    pub last: &'a mut SqlText,
}

impl TextReader<'_> {
    #[inline]
    pub fn read(&mut self, raw: EncodedText) -> SqlText {
        let last = &*self.last;
        let is_repeated = raw.bytes == last.text.as_bytes() && raw.cut == last.cut && !last.masked;
        if !is_repeated {
            *self.last = self.analyzer.analyze_bytes(raw.bytes, self.encoding, TextEnding::from_cut(raw.cut));
        }
        self.last.clone()
    }
}
