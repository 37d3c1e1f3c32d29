//! Reads a YAML file as a tree of texts with their lines.
//!
//! Nothing is typed here, so `1432` and `"1432"` are alike, and a password of digits keeps its zeros.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::Read,
    os::unix::fs::MetadataExt,
    path::Path,
    rc::Rc,
};

use saphyr_parser::{Event, Parser, ScalarStyle, Span};

use super::diagnostics::Diagnostic;

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The most values in a file. An alias counts in full each time, so a small file cannot expand without end.
const MAX_NODES: usize = 50_000;
const MAX_DEPTH: usize = 16;
const MAX_KEY_BYTES: usize = 256;
/// The parser's anchor id for a value that has no anchor.
const NO_ANCHOR: usize = 0;

#[derive(Clone)]
pub enum YamlValue {
    Null,
    Text(Rc<str>),
    List(Vec<YamlValue>),
    Map(Vec<YamlEntry>),
}

impl YamlValue {
    /// The texts of a scalar or of a list of scalars, and `None` for any other value.
    pub fn texts(&self) -> Option<Vec<String>> {
        match self {
            Self::List(items) => items.iter().map(Self::text).collect(),
            _ => Some(vec![self.text()?]),
        }
    }

    pub fn text(&self) -> Option<String> {
        if let Self::Text(text) = self { Some(text.to_string()) } else { None }
    }
}

/// A key of a map, with its value.
#[derive(Clone)]
pub struct YamlEntry {
    /// The key in lower case, with `_` for `-`.
    pub key: String,
    pub line: usize,
    pub value: YamlValue,
}

pub struct YamlFile {
    /// The top-level entries of all the file's documents.
    pub entries: Vec<YamlEntry>,
    pub owner_uid: u32,
    /// Whether every user can read it.
    pub is_public: bool,
}

impl YamlFile {
    pub fn read(path: &Path) -> Result<Self, Diagnostic> {
        let unreadable = |error| Diagnostic::of_file(format!("it cannot be read: {error}"));
        let file = File::open(path).map_err(unreadable)?;
        let mut bytes = Vec::new();
        (&file).take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)?;
        let metadata = file.metadata().map_err(unreadable)?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(Diagnostic::of_file("it is over 1 MiB"));
        }
        if metadata.is_file() && metadata.mode() & libc::S_IWOTH != 0 {
            return Err(Diagnostic::of_file(
                "every user can change it, and so steer the agent; chmod it to 0600",
            ));
        }
        // This follows a byte order mark, so it reads UTF-16 too.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        // A rule's action is often written so, though YAML allows no second colon there.
        let text = text.replace("action: move: ", "action: move ");
        let is_public = metadata.mode() & libc::S_IROTH != 0;
        Ok(Self { entries: parse(&text)?, owner_uid: metadata.uid(), is_public })
    }
}

fn parse(text: &str) -> Result<Vec<YamlEntry>, Diagnostic> {
    let events = Parser::new_from_str(text)
        .filter(|event| {
            !matches!(event, Ok((Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _)))
        })
        .map(|event| {
            event.map_err(|error| {
                let hint = if error.info().contains("anchor") {
                    "; put quotes around a value that begins with *"
                } else {
                    ""
                };
                Diagnostic::at(error.marker().line(), format!("this is not YAML: {}{hint}", error.info()))
            })
        });
    let mut builder = YamlBuilder { events, anchors: BTreeMap::new(), node_count: 0 };
    let mut entries = Vec::new();
    while let Some(document) = builder.next_node(0)? {
        match document.value {
            YamlValue::Null => {}
            YamlValue::Map(more) => entries.extend(more),
            _ => {
                return Err(Diagnostic::at(
                    document.line,
                    "the file is made of lines such as `role: master`",
                ));
            }
        }
    }
    Ok(entries)
}

/// A value, and the line on which it begins.
struct YamlNode {
    value: YamlValue,
    line: usize,
}

/// A value that aliases may refer to.
struct YamlAnchor {
    value: YamlValue,
    node_count: usize,
}

/// Builds values from the parser's events.
struct YamlBuilder<I> {
    events: I,
    anchors: BTreeMap<usize, YamlAnchor>,
    node_count: usize,
}

impl<'a, I: Iterator<Item = Result<(Event<'a>, Span), Diagnostic>>> YamlBuilder<I> {
    /// Reads one value. Returns `None` at the end of a list, a map or the file.
    fn next_node(&mut self, depth: usize) -> Result<Option<YamlNode>, Diagnostic> {
        let Some((event, span)) = self.events.next().transpose()? else { return Ok(None) };
        let line = span.start.line();
        let count_before = self.node_count;
        self.node_count += 1;
        if depth > MAX_DEPTH || self.node_count > MAX_NODES {
            let text = format!("a file has at most {MAX_NODES} values, {MAX_DEPTH} levels deep");
            return Err(Diagnostic::at(line, text));
        }
        let (value, anchor_id) = match event {
            Event::Scalar(text, ScalarStyle::Plain, anchor_id, _) if is_null(&text) => {
                (YamlValue::Null, anchor_id)
            }
            Event::Scalar(text, _, anchor_id, _) => (YamlValue::Text(text.into()), anchor_id),
            Event::Alias(target_id) => (self.expand_alias(target_id, line)?, NO_ANCHOR),
            Event::SequenceStart(anchor_id, _) => (YamlValue::List(self.list_items(depth + 1)?), anchor_id),
            Event::MappingStart(anchor_id, _) => (YamlValue::Map(self.map_entries(depth + 1)?), anchor_id),
            _ => return Ok(None),
        };
        if anchor_id != NO_ANCHOR {
            let node_count = self.node_count - count_before;
            self.anchors.insert(anchor_id, YamlAnchor { value: value.clone(), node_count });
        }
        Ok(Some(YamlNode { value, line }))
    }

    fn expand_alias(&mut self, anchor_id: usize, line: usize) -> Result<YamlValue, Diagnostic> {
        let Some(anchor) = self.anchors.get(&anchor_id) else {
            return Err(Diagnostic::at(line, "an alias is inside its own anchor"));
        };
        self.node_count += anchor.node_count;
        Ok(anchor.value.clone())
    }

    fn list_items(&mut self, depth: usize) -> Result<Vec<YamlValue>, Diagnostic> {
        let mut items = Vec::new();
        while let Some(item) = self.next_node(depth)? {
            items.push(item.value);
        }
        Ok(items)
    }

    /// Reads a map. Its own keys override those that the merge key `<<` brings in.
    fn map_entries(&mut self, depth: usize) -> Result<Vec<YamlEntry>, Diagnostic> {
        let mut entries = Vec::new();
        let mut merged = Vec::new();
        while let Some(YamlNode { value: key, line }) = self.next_node(depth)? {
            let value = self.next_node(depth)?.map_or(YamlValue::Null, |node| node.value);
            match (key, value) {
                (YamlValue::Text(key), YamlValue::Map(more)) if &*key == "<<" => merged.extend(more),
                // An error would quote the key, and a URL that has slipped into one may be a secret.
                (YamlValue::Text(key), value) if key.len() <= MAX_KEY_BYTES && !key.contains("://") => {
                    let key = key.trim().to_lowercase().replace('-', "_");
                    entries.push(YamlEntry { key, line, value });
                }
                _ => return Err(Diagnostic::at(line, "a key is one word")),
            }
        }
        let own_keys: BTreeSet<_> = entries.iter().map(|entry| entry.key.clone()).collect();
        entries.extend(merged.into_iter().filter(|entry| !own_keys.contains(&entry.key)));
        Ok(entries)
    }
}

fn is_null(plain_scalar: &str) -> bool {
    matches!(&*plain_scalar.to_lowercase(), "" | "~" | "null")
}
