//! A YAML file as a tree of texts with their lines. Nothing is typed here, so `1432` and `"1432"` are
//! alike, and a password of digits keeps its zeros.

use std::{collections::BTreeMap, fs::File, io::Read, os::unix::fs::MetadataExt, path::Path};

use saphyr_parser::{Event, Parser, ScalarStyle, Span};

use super::Finding;

const MAX_BYTES: u64 = 1 << 20;
/// Aliases count each time that they are used.
const MAX_NODES: usize = 50_000;
const MAX_DEPTH: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    Nothing,
    Text(std::rc::Rc<str>),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// In lower case, with `_` for `-`.
    pub key: String,
    pub line: usize,
    pub value: Node,
}

struct Builder<I> {
    events: I,
    /// Each with how many nodes it has.
    anchors: BTreeMap<usize, (Node, usize)>,
    nodes: usize,
}

impl<'a, I: Iterator<Item = Result<(Event<'a>, Span), Finding>>> Builder<I> {
    /// With its line. `None` at the end of a list, a map or the file.
    fn node(&mut self, depth: usize) -> Result<Option<(Node, usize)>, Finding> {
        let Some((event, span)) = self.events.next().transpose()? else { return Ok(None) };
        let (line, before) = (span.start.line(), self.nodes);
        self.nodes += 1;
        if depth > MAX_DEPTH || self.nodes > MAX_NODES {
            return Err(Finding::at(
                line,
                format!("a file has at most {MAX_NODES} values, {MAX_DEPTH} levels deep"),
            ));
        }
        let (node, anchor) = match event {
            Event::Scalar(text, ScalarStyle::Plain, anchor, _)
                if ["", "~", "null"].contains(&&*text.to_lowercase()) =>
            {
                (Node::Nothing, anchor)
            }
            Event::Scalar(text, _, anchor, _) => (Node::Text(text.into()), anchor),
            Event::Alias(anchor) => {
                let (node, size) = self
                    .anchors
                    .get(&anchor)
                    .cloned()
                    .ok_or_else(|| Finding::at(line, "an alias is inside its own anchor"))?;
                self.nodes += size;
                (node, 0)
            }
            Event::SequenceStart(anchor, _) => {
                let items = std::iter::from_fn(|| self.node(depth + 1).transpose());
                (Node::List(items.map(|item| item.map(|(node, _)| node)).collect::<Result<_, _>>()?), anchor)
            }
            Event::MappingStart(anchor, _) => (Node::Map(self.entries(depth + 1)?), anchor),
            _ => return Ok(None),
        };
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), self.nodes - before));
        }
        Ok(Some((node, line)))
    }

    fn entries(&mut self, depth: usize) -> Result<Vec<Entry>, Finding> {
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        while let Some((key, line)) = self.node(depth)? {
            match (key, self.node(depth)?.map_or(Node::Nothing, |(value, _)| value)) {
                (Node::Text(key), Node::Map(more)) if &*key == "<<" => merged.extend(more),
                (Node::Text(key), value) if key.len() <= 256 => {
                    entries.push(Entry { key: key.trim().to_lowercase().replace('-', "_"), line, value });
                }
                _ => return Err(Finding::at(line, "a key is one word")),
            }
        }
        let own: std::collections::BTreeSet<_> = entries.iter().map(|entry| entry.key.clone()).collect();
        entries.extend(merged.into_iter().filter(|entry| !own.contains(&entry.key)));
        Ok(entries)
    }
}

pub fn parse(text: &str) -> Result<Vec<Entry>, Finding> {
    let events = Parser::new_from_str(text).map(|event| {
        event.map_err(|error| {
            Finding::at(error.marker().line(), format!("this is not YAML: {}", error.info()))
        })
    });
    let events = events.filter(|event| {
        !matches!(event, Ok((Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _)))
    });
    let (mut builder, mut entries) = (Builder { events, anchors: BTreeMap::new(), nodes: 0 }, Vec::new());
    while let Some((document, line)) = builder.node(0)? {
        match document {
            Node::Nothing => {}
            Node::Map(more) => entries.extend(more),
            _ => return Err(Finding::at(line, "the file is made of lines such as `role: master`")),
        }
    }
    Ok(entries)
}

/// Also returns the file's owner.
pub fn read(path: &Path) -> Result<(Vec<Entry>, u32), Finding> {
    let mut bytes = Vec::new();
    let metadata = File::open(path)
        .and_then(|file| (&file).take(MAX_BYTES + 1).read_to_end(&mut bytes).and_then(|_| file.metadata()))
        .map_err(|error| Finding::at(0, format!("it cannot be read: {error}")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Finding::at(0, "it is over 1 MiB"));
    }
    if metadata.is_file() && metadata.mode() & 0o002 != 0 {
        return Err(Finding::at(0, "every user can change it, and so steer the agent; chmod it to 0600"));
    }
    Ok((parse(&encoding_rs::UTF_8.decode(&bytes).0)?, metadata.uid()))
}
