//! The `match` and the `except` of a rule.

use yagpcc_model::{Owner, Tags, UNKNOWN_LABEL, sql::SqlText};

use super::{nearest, pattern::Pattern};

const MAX_VALUES: usize = 1000;
const MAX_VALUE_BYTES: usize = 1024;

/// What a rule can know of who runs a statement. `None` is a label that could not be seen.
#[derive(Clone, Copy, Debug, Default)]
pub struct Labels<'a> {
    pub user: Option<&'a str>,
    pub database: Option<&'a str>,
    pub application: Option<&'a str>,
    /// The resource group, or else the resource queue.
    pub group: Option<&'a str>,
    pub sql: Option<&'a SqlText>,
    /// The shape, for a record that has only a part of the text.
    pub query_id: Option<u64>,
}

impl<'a> Labels<'a> {
    pub fn known(label: &'a str) -> Option<&'a str> {
        (label != UNKNOWN_LABEL).then_some(label)
    }

    pub fn of(owner: &'a Owner, sql: Option<&'a SqlText>) -> Self {
        let group =
            if owner.resource_group.is_empty() { &owner.resource_queue } else { &owner.resource_group };
        let sql = sql.filter(|sql| !sql.is_missing());
        Self {
            // Every session has a user and a database, so an empty name has not been read yet.
            user: Self::known(&owner.user).filter(|user| !user.is_empty()),
            database: Self::known(&owner.database).filter(|database| !database.is_empty()),
            application: Self::known(&owner.application),
            group: Self::known(group),
            sql,
            query_id: sql.map(|sql| sql.shape.id),
        }
    }
}

/// Whether some labels are among those that a selector names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Selection {
    No,
    Unknown,
    Yes,
}

/// One key of a selector, with the values that it may have.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Criterion {
    User(Vec<Pattern>),
    Database(Vec<Pattern>),
    Application(Vec<Pattern>),
    Group(Vec<Pattern>),
    /// Keys with their values.
    Tag(Vec<(String, Pattern)>),
    /// Tags of which some are not kept, since constants are redacted. One that is not found may have been there.
    RedactedTag(Vec<(String, Pattern)>),
    QueryId(Vec<u64>),
}

impl Criterion {
    fn parse(key: &str, values: &[String]) -> Result<Self, String> {
        let patterns = || values.iter().map(|value| Pattern::new(value)).collect();
        let refuse = |value: &String, why: &str| format!("{key} cannot be {value:?}: {why}");
        Ok(match key {
            "user" => Self::User(patterns()),
            "database" => Self::Database(patterns()),
            "application" => {
                Self::Application(values.iter().flat_map(|name| Pattern::of_application(name)).collect())
            }
            "resource_group" => Self::Group(patterns()),
            "tag" => {
                let tags = values
                    .iter()
                    .map(|tag| parse_tag(tag).ok_or_else(|| refuse(tag, "write it as KEY=VALUE")));
                Self::Tag(tags.collect::<Result<_, _>>()?)
            }
            "query_id" => {
                let why = "it is a number, as `yagpcc history top` prints it";
                let ids = values.iter().map(|id| parse_query_id(id).ok_or_else(|| refuse(id, why)));
                Self::QueryId(ids.collect::<Result<_, _>>()?)
            }
            _ => return Err(format!("{key} is no label; the nearest is {}", nearest(key, Selector::KEYS))),
        })
    }

    #[inline]
    fn test(&self, labels: &Labels) -> Selection {
        let among = |patterns: &[Pattern], label: Option<&str>| {
            let label = label?;
            let is_found = patterns.iter().any(|pattern| pattern.matches(label));
            (is_found || !patterns.iter().any(|pattern| pattern.may_be_meant(label))).then_some(is_found)
        };
        // The end of a text that has been cut may have had a tag, and would have made another shape.
        let is_cut = labels.sql.is_some_and(|sql| sql.cut);
        let unless_cut = |is_found: &bool| *is_found || !is_cut;
        let found = match self {
            Self::User(patterns) => among(patterns, labels.user),
            Self::Database(patterns) => among(patterns, labels.database),
            Self::Application(patterns) => among(patterns, labels.application),
            Self::Group(patterns) => among(patterns, labels.group),
            Self::Tag(tags) | Self::RedactedTag(tags) => {
                let has_tag = |sql: &SqlText| {
                    tags.iter()
                        .any(|(key, pattern)| sql.tags.get(key).is_some_and(|value| pattern.matches(value)))
                };
                labels
                    .sql
                    .map(has_tag)
                    .filter(unless_cut)
                    .filter(|&is_found| is_found || matches!(self, Self::Tag(_)))
            }
            Self::QueryId(ids) => labels.query_id.map(|id| ids.contains(&id)).filter(unless_cut),
        };
        match found {
            Some(true) => Selection::Yes,
            Some(false) => Selection::No,
            None => Selection::Unknown,
        }
    }
}

/// Finds a slip that would leave a value matching nobody, and so as an exception protecting nobody.
fn find_slip(key: &str, value: &str) -> Option<&'static str> {
    if matches!(key, "user" | "database" | "resource_group") && value.contains(',') {
        Some("put a list in brackets, as in [alice, bob]")
    } else if value.starts_with(['“', '”', '„', '‘', '’', '«']) {
        Some("those quotes are a word processor's; use straight ones, or none")
    } else if key != "tag" && (value.starts_with('%') || value.ends_with('%')) {
        Some("it is * that stands for any characters here, and not %")
    } else {
        None
    }
}

/// Reads `KEY=VALUE`. In a statement's text, which people copy from, the value is quoted and percent-encoded.
fn parse_tag(tag: &str) -> Option<(String, Pattern)> {
    let (key, value) = tag.split_once('=').filter(|(key, _)| !key.trim().is_empty())?;
    let value = percent_encoding::percent_decode_str(value.trim().trim_matches('\'')).decode_utf8_lossy();
    Some((key.trim().into(), Pattern::new(&value)))
}

/// History's tables store an id as a signed number, so a negative one is accepted too.
fn parse_query_id(id: &str) -> Option<u64> {
    id.trim().parse().or_else(|_| id.trim().parse().map(i64::cast_unsigned)).ok()
}

/// Some labels, each with the values that it may have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    criteria: Vec<Criterion>,
    /// The keys and their values, as the rule has them.
    pub(crate) given: Vec<(String, Vec<String>)>,
}

impl Selector {
    pub const KEYS: [&str; 6] = ["user", "database", "application", "resource_group", "tag", "query_id"];

    /// Adds one key. An error is a sentence that begins with that.
    pub fn add(&mut self, key: &str, values: Vec<String>) -> Result<(), String> {
        if values.len() > MAX_VALUES || values.iter().any(|value| value.len() > MAX_VALUE_BYTES) {
            return Err(format!(
                "{key} has {MAX_VALUES} values at most, each of up to {MAX_VALUE_BYTES} bytes"
            ));
        }
        let criterion = Criterion::parse(key, &values)?;
        if values.is_empty() {
            return Err(format!("{key} needs a value, or a list of them"));
        }
        if let Some((value, why)) = values.iter().find_map(|value| Some((value, find_slip(key, value)?))) {
            return Err(format!("{key} cannot be {value:?}: {why}"));
        }
        self.criteria.push(criterion);
        self.given.push((key.into(), values));
        Ok(())
    }

    /// Allows for the tags that `--redact-constants` leaves out of statements.
    pub(crate) fn expect_redaction(&mut self) {
        for criterion in &mut self.criteria {
            if let Criterion::Tag(tags) = criterion {
                let named: Tags = tags.iter().map(|(key, _)| (key.clone(), "any".to_owned())).collect();
                if named.without_data() != named {
                    *criterion = Criterion::RedactedTag(std::mem::take(tags));
                }
            }
        }
    }

    pub(crate) fn has_redacted_tag(&self) -> bool {
        self.criteria.iter().any(|criterion| matches!(criterion, Criterion::RedactedTag(_)))
    }

    /// Whether every key has one of its values, as `match` asks.
    #[inline]
    pub(crate) fn all(&self, labels: &Labels) -> Selection {
        let mut selection = Selection::Yes;
        for criterion in &self.criteria {
            selection = selection.min(criterion.test(labels));
            if selection == Selection::No {
                break;
            }
        }
        selection
    }

    /// Whether some key has one of its values, as `except` asks.
    pub(crate) fn any(&self, labels: &Labels) -> Selection {
        self.criteria.iter().map(|criterion| criterion.test(labels)).max().unwrap_or(Selection::No)
    }

    /// The values of a key, if none has a star. A search of history can be narrowed to those.
    pub(crate) fn exact_values(&self, key: &str) -> Vec<String> {
        let is_usable = |values: &[String]| {
            values.len() <= 100 && values.iter().all(|value| value.is_ascii() && !value.contains(['*', '\0']))
        };
        let found = self.given.iter().find(|(own, values)| own == key && is_usable(values));
        found.map(|(_, values)| values.clone()).unwrap_or_default()
    }
}
