//! One request for a page.

use std::collections::BTreeMap;

use tonic::Request;
use yagpcc_api::{Api, Caller, Right};

/// A query string or a form, without its empty values.
#[derive(Clone, Default)]
pub struct Parameters(BTreeMap<String, String>);

impl Parameters {
    pub fn parse(encoded: &[u8]) -> Self {
        let pairs =
            form_urlencoded::parse(encoded).map(|(name, value)| (name.into_owned(), value.trim().to_owned()));
        Self(pairs.filter(|(_, value)| !value.is_empty()).collect())
    }

    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    /// A link to the first page of the same, with one value changed.
    pub fn with(&self, name: &str, value: &str) -> String {
        let others = self.0.iter().filter(|(other, _)| *other != name && *other != "page");
        format!(
            "?{}",
            form_urlencoded::Serializer::new(String::new())
                .extend_pairs(others)
                .append_pair(name, value)
                .finish()
        )
    }
}

pub struct Visit<'a> {
    pub api: &'a Api,
    pub right: Right,
    pub caller: Caller,
    pub parameters: Parameters,
}

impl Visit<'_> {
    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.extensions_mut().insert(self.caller.clone());
        request
    }
}
