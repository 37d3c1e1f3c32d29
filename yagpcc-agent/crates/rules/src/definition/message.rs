//! A rule as the API's message.

use yagpcc_proto::ext::v1 as ext;

use super::{Condition, Rule, Selector};

const MAX_ENTRIES: usize = 100;

fn to_labels(selector: &Selector) -> Vec<ext::RuleLabel> {
    let given = selector.given.iter().cloned();
    given.map(|(name, values)| ext::RuleLabel { name, values }).collect()
}

fn from_labels(labels: Vec<ext::RuleLabel>) -> Result<Selector, String> {
    let mut selector = Selector::default();
    for label in labels {
        selector.add(&label.name, label.values)?;
    }
    Ok(selector)
}

impl From<&Rule> for ext::Rule {
    fn from(rule: &Rule) -> Self {
        let condition =
            |it: &Condition| ext::RuleCondition { name: it.name.clone(), threshold: it.text.clone() };
        Self {
            name: rule.name.clone(),
            r#match: to_labels(&rule.matching),
            except: to_labels(&rule.except),
            when: rule.conditions.iter().map(condition).collect(),
            action: rule.action.to_string(),
            dry_run: rule.dry_run,
        }
    }
}

impl TryFrom<ext::Rule> for Rule {
    /// The first thing that is wrong with the rule.
    type Error = String;

    fn try_from(given: ext::Rule) -> Result<Self, String> {
        Self::check_name(&given.name).map_err(|why| format!("a rule has a bad name: {why}"))?;
        if given.r#match.len() + given.except.len() + given.when.len() > MAX_ENTRIES {
            return Err(format!("a rule has {MAX_ENTRIES} labels and conditions at most"));
        }
        let conditions =
            given.when.iter().map(|condition| Condition::parse(&condition.name, &condition.threshold));
        let rule = Self {
            name: given.name,
            matching: from_labels(given.r#match)?,
            except: from_labels(given.except)?,
            conditions: conditions.collect::<Result<_, _>>()?,
            action: given
                .action
                .parse()
                .map_err(|why| format!("action cannot be {:?}: {why}", given.action))?,
            dry_run: given.dry_run,
        };
        match rule.conflicts().into_iter().next() {
            Some(conflict) => Err(conflict),
            None => Ok(rule),
        }
    }
}
