//! The tags that an application puts in a statement's comments, as sqlcommenter and marginalia do.

use std::sync::Arc;

/// A statement's tags, in the order of their keys. A clone shares their memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tags(Option<Arc<Vec<(String, String)>>>);

impl Tags {
    /// Each tag's key and value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().flat_map(|pairs| pairs.iter()).map(|(key, value)| (&**key, &**value))
    }

    pub fn get(&self, wanted: &str) -> Option<&str> {
        self.iter().find(|(key, _)| *key == wanted).map(|(_, value)| value)
    }

    pub const fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The tags by which statements are summed. It leaves out those that name one request, as a trace's id does.
    #[must_use]
    pub fn for_sums(&self) -> Self {
        const PER_REQUEST: [&str; 3] = ["request_id", "traceparent", "tracestate"];
        if !self.iter().any(|(key, _)| PER_REQUEST.contains(&key)) {
            return self.clone();
        }
        let kept = self.iter().filter(|(key, _)| !PER_REQUEST.contains(key));
        kept.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
    }
}

/// Of several values for one key, the first is kept.
impl FromIterator<(String, String)> for Tags {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(pairs: I) -> Self {
        let mut pairs: Vec<_> = pairs.into_iter().collect();
        pairs.sort_by(|(one, _), (other, _)| one.cmp(other));
        pairs.dedup_by(|(later, _), (earlier, _)| later == earlier);
        Self((!pairs.is_empty()).then(|| Arc::new(pairs)))
    }
}
