//! Sorts a file's keys into those that count, those with no effect here, and mistakes.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Finding,
    document::{Entry, Node},
    upstream,
};

const TARGETS: &str = "writers.targets";

pub struct Given {
    pub line: usize,
    pub values: Vec<String>,
}

#[derive(Default)]
pub struct Keys {
    known: BTreeSet<String>,
    seen: BTreeMap<String, usize>,
    /// By path, such as `app.logging.level`.
    pub given: BTreeMap<String, Given>,
    pub warnings: Vec<Finding>,
    pub errors: Vec<Finding>,
}

fn texts(node: &Node) -> Option<Vec<String>> {
    let text = |node: &Node| if let Node::Text(text) = node { Some(text.to_string()) } else { None };
    if let Node::List(items) = node {
        items.iter().map(text).collect()
    } else {
        text(node).map(|it| vec![it])
    }
}

impl Keys {
    /// `own` are the keys that are our flags.
    pub fn sort(entries: &[Entry], own: impl Iterator<Item = String>) -> Self {
        let theirs = upstream::TRANSLATED
            .iter()
            .map(|it| it.0)
            .chain(upstream::CONNECTION.map(|it| it.0))
            .chain(upstream::idle().map(|it| it.0));
        let mut keys = Self { known: own.chain(theirs.map(Into::into)).collect(), ..Self::default() };
        keys.walk("", entries);
        keys
    }

    /// The line of a key or a section, even an empty one.
    pub fn line(&self, path: &str) -> Option<usize> {
        self.seen.get(path).copied()
    }

    fn is_section(&self, path: &str) -> bool {
        self.known.iter().any(|known| known.strip_prefix(path).is_some_and(|rest| rest.starts_with('.')))
    }

    /// The last word counts on its own too, since a key is often in the wrong section.
    fn nearest(&self, path: &str) -> &str {
        let last = |path: &str| path.rsplit('.').next().unwrap_or_default().to_owned();
        let sections =
            self.known.iter().flat_map(|known| known.match_indices('.').map(|(end, _)| &known[..end]));
        let distance = |known: &&str| {
            let whole = strsim::damerau_levenshtein(path, known);
            (whole.min(1 + strsim::damerau_levenshtein(&last(path), &last(known))), whole)
        };
        self.known.iter().map(|it| &**it).chain(sections).min_by_key(distance).unwrap_or_default()
    }

    fn walk(&mut self, section: &str, entries: &[Entry]) {
        for Entry { key, line, value } in entries {
            let path = if section.is_empty() { key.clone() } else { format!("{section}.{key}") };
            if self.errors.len() > super::MAX_ERRORS {
                return;
            }
            if let Err(why) = self.take(&path, *line, value) {
                self.errors.push(Finding::at(*line, format!("{path} {why}")));
            }
        }
    }

    fn take(&mut self, path: &str, line: usize, value: &Node) -> Result<(), String> {
        if let Some(first) = self.seen.insert(path.into(), line) {
            return Err(format!("is also on line {first}"));
        }
        if let Some((_, why)) = upstream::idle().find(|idle| idle.0 == path) {
            self.warnings.push(Finding::at(line, format!("{path} has no effect: {why}")));
            return Ok(());
        }
        match (value, self.is_section(path)) {
            (_, false) if !self.known.contains(path) => {
                return Err(format!("is no key; the nearest is {}", self.nearest(path)));
            }
            (Node::Nothing, _) => {}
            (Node::List(targets), _) if path == TARGETS => {
                targets.iter().try_for_each(|target| self.take_target(target))?;
            }
            (_, true) if path == TARGETS => return Err("is a list".into()),
            (Node::Map(entries), true) => self.walk(path, entries),
            (_, true) => return Err("is a section, with its keys indented on the lines below".into()),
            (value, false) => {
                let values = texts(value).ok_or("takes a value, and has keys under it")?;
                if values.iter().any(|value| value.contains(char::REPLACEMENT_CHARACTER)) {
                    return Err("is not in UTF-8; save the file in that encoding".into());
                }
                self.given.insert(path.into(), Given { line, values });
            }
        }
        Ok(())
    }

    /// Upstream writes to a target of the type `file` whether or not it is enabled.
    fn take_target(&mut self, target: &Node) -> Result<(), String> {
        let Node::Map(entries) = target else { return Err("is a list of sections, each with a type".into()) };
        let kind = entries
            .iter()
            .find(|it| it.key == "type")
            .and_then(|it| Some((texts(&it.value)?.concat().to_lowercase(), it.line)));
        match kind {
            Some((kind, line)) if kind == "clickhouse" => self
                .warnings
                .push(Finding::at(line, format!("this target has no effect: {}", upstream::CLICKHOUSE))),
            Some((kind, _)) if !["", "file"].contains(&&*kind) => {
                return Err(format!("has the type {kind:?}, which is neither file nor clickhouse"));
            }
            _ => self.walk(
                TARGETS,
                &entries
                    .iter()
                    .filter(|it| !["type", "enabled"].contains(&&*it.key))
                    .cloned()
                    .collect::<Vec<_>>(),
            ),
        }
        Ok(())
    }
}
