//! The texts by which records are filtered and grouped: whom they were for, and where and how a session was active.

use std::{collections::BTreeMap, fmt, ops::Index, str::FromStr};

use yagpcc_model::{Owner, Tags};

/// The application and the client of a row that an earlier version has stored.
pub const NOT_RECORDED: &str = "(not recorded)";

/// Records are grouped by this many things at most.
pub const MAX_DIMENSIONS: usize = 2;

/// One of the texts that describe a record. Their order is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Label {
    User,
    Database,
    Application,
    Client,
    Role,
    /// The resource group, or else the resource queue.
    Group,
    /// All the tags, as a JSON object.
    Tags,
    /// Only a sample of the load has this and the next.
    Host,
    Wait,
}

impl Label {
    pub const COUNT: usize = Self::ALL.len();
    pub const ALL: [Self; 9] = [
        Self::User,
        Self::Database,
        Self::Application,
        Self::Client,
        Self::Role,
        Self::Group,
        Self::Tags,
        Self::Host,
        Self::Wait,
    ];

    /// The SQL for its value in a row of `statements`.
    pub(crate) fn expression(self) -> String {
        match self {
            Self::User => "user_name".into(),
            Self::Database => "database_name".into(),
            Self::Application => format!("coalesce(application, '{NOT_RECORDED}')"),
            Self::Client => format!("coalesce(client_address, '{NOT_RECORDED}')"),
            Self::Role => "coalesce(nullif(role_name, ''), user_name)".into(),
            Self::Group => "coalesce(nullif(resource_group, ''), resource_queue, '')".into(),
            Self::Tags => "coalesce(tags, '')".into(),
            Self::Host | Self::Wait => "cast('' as text)".into(),
        }
    }
}

/// A value for each label.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Labels<'a>(pub [&'a str; Label::COUNT]);

impl<'a> Labels<'a> {
    /// The labels of an owner's statement. `tags` is what [`tags_to_json`] has made.
    pub fn of(owner: &'a Owner, tags: &'a str) -> Self {
        let group =
            if owner.resource_group.is_empty() { &owner.resource_queue } else { &owner.resource_group };
        let Owner { user, database, application, client_address, .. } = owner;
        Self([user, database, application, client_address, owner.role_in_effect(), group, tags, "", ""])
    }

    #[must_use]
    pub const fn with(mut self, label: Label, value: &'a str) -> Self {
        self.0[label as usize] = value;
        self
    }
}

impl<'a> Index<Label> for Labels<'a> {
    type Output = &'a str;

    fn index(&self, label: Label) -> &&'a str {
        &self.0[label as usize]
    }
}

/// Something that records can be grouped by.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    Shape,
    Label(Label),
    /// A wait without its event.
    WaitType,
    /// The value of the tag with this key.
    Tag(String),
}

const NAMED_DIMENSIONS: [(&str, Dimension); 11] = [
    ("shape", Dimension::Shape),
    ("user", Dimension::Label(Label::User)),
    ("database", Dimension::Label(Label::Database)),
    ("application", Dimension::Label(Label::Application)),
    ("client", Dimension::Label(Label::Client)),
    ("role", Dimension::Label(Label::Role)),
    ("group", Dimension::Label(Label::Group)),
    ("queue", Dimension::Label(Label::Group)),
    ("host", Dimension::Label(Label::Host)),
    ("wait", Dimension::Label(Label::Wait)),
    ("wait-type", Dimension::WaitType),
];

impl Dimension {
    /// The label that its values come from.
    pub const fn label(&self) -> Option<Label> {
        match self {
            Self::Shape => None,
            Self::Label(label) => Some(*label),
            Self::WaitType => Some(Label::Wait),
            Self::Tag(_) => Some(Label::Tags),
        }
    }

    /// Whether only samples of the load have it, and statements do not.
    pub const fn is_of_samples(&self) -> bool {
        matches!(self.label(), Some(Label::Host | Label::Wait))
    }
}

#[derive(Debug)]
pub struct UnknownDimension;

impl fmt::Display for UnknownDimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "use one of {}, or tag:KEY", NAMED_DIMENSIONS.map(|(name, _)| name).join(", "))
    }
}

impl FromStr for Dimension {
    type Err = UnknownDimension;

    fn from_str(text: &str) -> Result<Self, UnknownDimension> {
        let text = text.trim();
        if let Some((word, key)) = text.split_once(':')
            && word.eq_ignore_ascii_case("tag")
            && !key.is_empty()
        {
            return Ok(Self::Tag(key.into()));
        }
        let named = NAMED_DIMENSIONS.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        named.map(|(_, dimension)| dimension).ok_or(UnknownDimension)
    }
}

/// Tags as a JSON object, or an empty text for none. The same tags always give the same text.
pub fn tags_to_json(tags: &Tags) -> String {
    if tags.is_empty() {
        return String::new();
    }
    serde_json::to_string(&tags.iter().collect::<BTreeMap<_, _>>()).unwrap_or_default()
}

pub fn tags_from_json(json: &str) -> Tags {
    if json.is_empty() {
        return Tags::default();
    }
    serde_json::from_str::<BTreeMap<String, String>>(json).unwrap_or_default().into_iter().collect()
}

/// Whether sums keep the tag with this key, which they do not if it names a single request.
pub fn is_summed_tag(key: &str) -> bool {
    !Tags::from_iter([(key.to_owned(), String::new())]).for_sums().is_empty()
}
