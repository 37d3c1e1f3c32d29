//! One request for a page: who makes it, and with what parameters.

use std::collections::BTreeMap;

use tonic::{Request, Status};
use yagpcc_api::{Api, Caller, Right};
use yagpcc_model::BadQueryKey;
use yagpcc_proto::QueryKey;

/// A query string or a form, without its empty values.
#[derive(Clone, Default)]
pub struct UrlParameters(BTreeMap<String, String>);

impl UrlParameters {
    pub fn parse(encoded: &[u8]) -> Self {
        let pairs =
            form_urlencoded::parse(encoded).map(|(name, value)| (name.into_owned(), value.trim().to_owned()));
        Self(pairs.filter(|(_, value)| !value.is_empty()).collect())
    }

    /// The value of a parameter, or an empty string.
    pub fn get(&self, name: &str) -> &str {
        self.optional(name).unwrap_or_default()
    }

    pub fn optional(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// A link to the same list with one parameter changed, starting again from its first page.
    pub fn link_with(&self, name: &str, value: &str) -> String {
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

/// A request whose caller has been identified.
pub struct PageRequest<'a> {
    pub api: &'a Api,
    /// What the caller may do.
    pub right: Right,
    pub caller: Caller,
    /// The form of a POST, and otherwise the query string.
    pub parameters: UrlParameters,
}

impl PageRequest<'_> {
    /// Wraps a message for a call to the API, in the name of the caller.
    pub fn rpc<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.extensions_mut().insert(self.caller.clone());
        request
    }
}

/// Reads the key of a statement from a path.
pub fn parse_query_key(text: &str) -> Result<QueryKey, Status> {
    text.parse()
        .map(yagpcc_wire::key)
        .map_err(|error: BadQueryKey| Status::invalid_argument(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_changes_one_parameter_and_drops_the_page() {
        let parameters = UrlParameters::parse(b"user=+a%26b+&sort=cpu&page=7&state=");
        assert_eq!(parameters.get("user"), "a&b");
        assert!(!parameters.has("state"));
        assert_eq!(parameters.link_with("sort", "read"), "?user=a%26b&sort=read");
    }
}
