//! What a rule does.

use std::{fmt, str::FromStr};

/// The server's longest name.
const MAX_GROUP_NAME_BYTES: usize = 63;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Action {
    #[default]
    Notify,
    Cancel,
    Terminate,
    /// Moves the statement to the resource group of this name.
    Move(String),
    Profile,
}

impl Action {
    /// The action's name. For `move` it leaves out the resource group.
    pub const fn name(&self) -> &'static str {
        match self {
            Self::Notify => "notify",
            Self::Cancel => "cancel",
            Self::Terminate => "terminate",
            Self::Move(_) => "move",
            Self::Profile => "profile",
        }
    }

    /// Whether it takes something from its target. Such an action needs a condition, and counts towards the limit.
    pub const fn is_destructive(&self) -> bool {
        matches!(self, Self::Cancel | Self::Terminate | Self::Move(_))
    }

    /// Whether it is done to a running statement.
    pub const fn needs_statement(&self) -> bool {
        matches!(self, Self::Cancel | Self::Move(_) | Self::Profile)
    }

    /// Checks the name of a resource group that a statement is to be moved to.
    pub fn is_group_name(name: &str) -> bool {
        let is_forbidden = |character: char| character.is_control() || matches!(character, '\'' | '"' | ';');
        !name.is_empty() && name.len() <= MAX_GROUP_NAME_BYTES && !name.contains(is_forbidden)
    }
}

/// In `action: move: "slow"` the quotes are a part of YAML's value.
fn unquoted(name: &str) -> &str {
    let inside = ['"', '\''].into_iter().find_map(|quote| name.strip_prefix(quote)?.strip_suffix(quote));
    inside.unwrap_or(name)
}

impl FromStr for Action {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (verb, group) = text.trim().split_once([':', ' ']).unwrap_or((text.trim(), ""));
        match (&*verb.to_lowercase(), unquoted(group.trim())) {
            ("notify", "") => Ok(Self::Notify),
            ("cancel", "") => Ok(Self::Cancel),
            ("terminate", "") => Ok(Self::Terminate),
            ("profile", "") => Ok(Self::Profile),
            ("move", "") => Err("it needs a resource group, as in `move: slow`"),
            ("move", group) if Self::is_group_name(group) => Ok(Self::Move(group.into())),
            ("move", _) => {
                Err("a group's name is up to 63 bytes, without quotes, semicolons or control characters")
            }
            _ => Err("it is one of notify, cancel, terminate, profile and `move: GROUP`"),
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Move(group) => write!(f, "move: {group}"),
            _ => f.write_str(self.name()),
        }
    }
}
