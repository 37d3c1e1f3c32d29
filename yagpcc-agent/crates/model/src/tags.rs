//! The tags that an application puts in a statement's comments, as sqlcommenter and marginalia do.

use std::sync::Arc;

use smallvec::SmallVec;

/// The most tags that a statement has.
pub const MAX_TAGS: usize = 16;

/// Keys whose value is new for each request, trace, run of a job or process.
const PER_REQUEST_KEYS: [&str; 25] = [
    "b3",
    "baggage",
    "correlationid",
    "ddtraceid",
    "ddspanid",
    "jid",
    "jobid",
    "parentid",
    "pid",
    "reqid",
    "requestid",
    "rid",
    "runid",
    "sentrytrace",
    "sessionid",
    "spanid",
    "timestamp",
    "traceid",
    "traceparent",
    "tracestate",
    "transactionid",
    "uuid",
    "xamzntraceid",
    "xcorrelationid",
    "xrequestid",
];

/// Keys under which the tagging libraries name an application, or a place in its code.
const CODE_KEYS: [&str; 20] = [
    "action",
    "app",
    "application",
    "appname",
    "controller",
    "controllerwithnamespace",
    "dbdriver",
    "ddps",
    "driver",
    "endpoint",
    "endpointid",
    "file",
    "framework",
    "job",
    "line",
    "namespacedcontroller",
    "route",
    "service",
    "sidekiqjob",
    "sourcelocation",
];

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

    /// The memory that the keys and values take.
    pub fn bytes(&self) -> usize {
        self.iter().map(|(key, value)| size_of::<(String, String)>() + key.len() + value.len()).sum()
    }

    /// These tags, and those of `others` whose keys are not among them.
    #[must_use]
    pub fn or(&self, others: &Self) -> Self {
        if self.is_empty() {
            return others.clone();
        }
        if others.iter().all(|(key, _)| self.get(key).is_some()) {
            return self.clone();
        }
        self.iter().chain(others.iter()).take(MAX_TAGS).map(owned).collect()
    }

    /// The tags by which statements are summed. It leaves out those that name one request, as a trace's id does.
    #[must_use]
    pub fn for_sums(&self) -> Self {
        self.keeping(|key, value| !is_among(key, &PER_REQUEST_KEYS) && !is_random_id(value))
    }

    /// The tags that are known to hold none of an application's data: those that name its code, and a trace's ids.
    #[must_use]
    pub fn without_data(&self) -> Self {
        self.keeping(|key, value| {
            is_among(key, &CODE_KEYS) || (key == "traceparent" && is_traceparent(value))
        })
    }

    fn keeping(&self, is_kept: impl Fn(&str, &str) -> bool) -> Self {
        if self.iter().all(|(key, value)| is_kept(key, value)) {
            return self.clone();
        }
        self.iter().filter(|(key, value)| is_kept(key, value)).map(owned).collect()
    }
}

fn owned((key, value): (&str, &str)) -> (String, String) {
    (key.to_owned(), value.to_owned())
}

/// Whether a key is in a list, whatever its case and separators. So `X-Request-Id` is `xrequestid`.
fn is_among(key: &str, list: &[&str]) -> bool {
    let letters = key.bytes().filter(u8::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase());
    let letters: SmallVec<[u8; 64]> = letters.collect();
    list.iter().any(|listed| listed.as_bytes() == &letters[..])
}

/// Whether a value is a UUID, with or without its hyphens.
fn is_random_id(value: &str) -> bool {
    let mut digits = value.bytes().filter(|&byte| byte != b'-');
    matches!(value.len(), 32 | 36)
        && digits.clone().count() == 32
        && digits.all(|digit| digit.is_ascii_hexdigit())
}

/// Whether a value is the four hexadecimal fields of a W3C `traceparent`, and nothing else.
fn is_traceparent(value: &str) -> bool {
    value.split('-').map(str::len).eq([2, 32, 16, 2])
        && value.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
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
