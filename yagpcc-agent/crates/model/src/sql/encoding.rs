//! Decodes text from a database's encoding.

use std::borrow::Cow;

use super::ending::TextEnding;

/// A database's declared encoding.
#[derive(Clone, Copy, Debug)]
pub struct Encoding(&'static encoding_rs::Encoding);

impl Default for Encoding {
    fn default() -> Self {
        Self(encoding_rs::UTF_8)
    }
}

impl Encoding {
    /// The encoding that PostgreSQL calls `name`.
    ///
    /// `SQL_ASCII` declares nothing, and `EUC_TW` and `MULE_INTERNAL`
    /// have no decoder: those are read as UTF-8.
    pub fn named(name: &str) -> Self {
        let label = match name {
            "UTF8" => return Self::default(),
            "LATIN7" => "iso-8859-13".to_owned(),
            "LATIN8" => "iso-8859-14".to_owned(),
            "LATIN9" => "iso-8859-15".to_owned(),
            "LATIN10" => "iso-8859-16".to_owned(),
            "EUC_CN" => "gbk".to_owned(),
            "EUC_JIS_2004" => "euc-jp".to_owned(),
            "WIN866" => "ibm866".to_owned(),
            _ => name.replace('_', "-").replace("WIN", "windows-").replace("KOI8", "koi8-"),
        };
        encoding_rs::Encoding::for_label(label.as_bytes()).map_or_else(Self::default, Self)
    }

    /// A name as the database holds it.
    pub fn encode(self, name: &str) -> Cow<'_, [u8]> {
        self.0.encode(name).0
    }

    /// Decodes `bytes` to UTF-8.
    ///
    /// Invalid bytes become U+FFFD. If the text was cut, a last incomplete character is dropped.
    pub fn decode(self, bytes: &[u8], ending: TextEnding) -> Cow<'_, str> {
        if ending == TextEnding::Whole {
            return self.0.decode_without_bom_handling(bytes).0;
        }
        let mut decoder = self.0.new_decoder_without_bom_handling();
        let mut text = String::with_capacity(decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        let _ = decoder.decode_to_string(bytes, &mut text, false);
        text.into()
    }
}
