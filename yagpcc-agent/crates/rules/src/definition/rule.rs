//! A whole rule, and all that the configuration file says of rules.

use super::{Action, Condition, Labels, Measure, Selection, Selector};
use crate::webhook::WebhookUrl;

const MAX_NAME_BYTES: usize = 63;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub name: String,
    pub matching: Selector,
    pub except: Selector,
    pub conditions: Vec<Condition>,
    pub action: Action,
    pub dry_run: bool,
}

impl Rule {
    pub const MAX_RULES: usize = 200;

    /// Checks a rule's name, which goes into the log, into notifications and into the labels of metrics.
    pub fn check_name(name: &str) -> Result<(), &'static str> {
        let is_plain =
            |character: char| character.is_alphanumeric() || matches!(character, '-' | '_' | '.' | ' ');
        if name.is_empty() || name.len() > MAX_NAME_BYTES || !name.chars().all(is_plain) {
            return Err("it is up to 63 bytes of letters, digits, spaces, `-`, `_` and `.`");
        }
        Ok(())
    }

    /// Says what is wrong with its parts together.
    pub fn conflicts(&self) -> Vec<String> {
        let action = self.action.name();
        let mut conflicts = Vec::new();
        if self.action.is_destructive() && self.conditions.is_empty() {
            conflicts.push(format!("{action} needs a condition in `when`, such as `time: 10min`"));
        }
        if self.has(Measure::IdleInTransaction) {
            if self.action.needs_statement() {
                conflicts.push(format!(
                    "a session that is idle has no statement to {action}; use terminate or notify"
                ));
            }
            if let Some(other) = self.conditions.iter().find(|condition| condition.measure.is_of_statement())
            {
                conflicts.push(format!(
                    "{} is of a running statement, and so never holds with idle_in_transaction",
                    other.name
                ));
            }
        }
        if self.has(Measure::Waiting) && self.is_about_blockers() {
            conflicts
                .push("a session that waits is never taken for a blocker, so this would never hold".into());
        }
        for (index, later) in self.conditions.iter().enumerate() {
            if let Some(earlier) =
                self.conditions[..index].iter().find(|earlier| earlier.measure == later.measure)
            {
                conflicts.push(format!("{} and {} are the same figure", earlier.name, later.name));
            }
        }
        conflicts
    }

    pub(crate) fn has(&self, measure: Measure) -> bool {
        self.threshold(measure).is_some()
    }

    pub(crate) fn threshold(&self, measure: Measure) -> Option<u64> {
        self.conditions
            .iter()
            .find(|condition| condition.measure == measure)
            .map(|condition| condition.threshold)
    }

    pub(crate) fn is_about_blockers(&self) -> bool {
        self.conditions.iter().any(|condition| condition.measure.is_of_blocker())
    }

    /// Whether it holds of a running statement, and so hits once for each. Otherwise it hits once for each transaction.
    pub(crate) fn is_about_statements(&self) -> bool {
        self.action.needs_statement()
            || self.conditions.is_empty()
            || self.conditions.iter().any(|condition| condition.measure.is_of_statement())
    }

    /// Whether it applies to someone with these labels.
    #[inline]
    pub(crate) fn selects(&self, labels: &Labels) -> Selection {
        let matched = self.matching.all(labels);
        if matched == Selection::No {
            return matched;
        }
        match self.except.any(labels) {
            Selection::No => matched,
            Selection::Unknown => Selection::Unknown,
            Selection::Yes => Selection::No,
        }
    }

    /// What tells this rule from others, also after a reload or a restart. A dry run that is made real is a new rule.
    pub(crate) fn identity(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(format!("{}\n{}\n{}", self.name, self.action, self.dry_run).as_bytes())
    }
}

/// The keys of the configuration file that SIGHUP reloads.
#[derive(Clone, Debug)]
pub struct RuleSettings {
    pub rules: Vec<Rule>,
    pub webhook: Option<WebhookUrl>,
    /// What links in notifications begin with, if not the console's own address.
    pub console_url: Option<String>,
    pub max_actions_per_minute: u32,
}

impl Default for RuleSettings {
    fn default() -> Self {
        Self { rules: Vec::new(), webhook: None, console_url: None, max_actions_per_minute: 10 }
    }
}
