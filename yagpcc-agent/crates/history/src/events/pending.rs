//! The events that history has yet to store.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    EventTable,
    listings::{Listings, Unfinished},
};
use crate::{
    sql::{Sql, Value, comma_list},
    tables::Columns,
};

/// While history is stuck, further events are dropped to stay within this.
const MAX_BYTES: usize = 16 << 20;
const ROWS_PER_STATEMENT: usize = 25;

/// A row of a table of events.
pub struct Event {
    table: &'static EventTable,
    values: Vec<Value<'static>>,
}

impl Event {
    pub fn new(table: &'static EventTable, row: impl Columns<'static>) -> Self {
        Self { table, values: table.table.values(row) }
    }

    fn key(&self) -> impl Iterator<Item = (&'static str, &Value<'static>)> {
        let table = self.table.table;
        table.column_names().zip(&self.values).filter(|(name, _)| table.key.contains(name))
    }

    fn bytes(&self) -> usize {
        let contents = self.values.iter().map(|value| match value {
            Value::Text(text) => text.len(),
            Value::Blob(bytes) => bytes.len(),
            _ => 0,
        });
        size_of_val(&self.values[..]) + contents.sum::<usize>()
    }

    /// The statements that store these events in place of any with their keys.
    pub(crate) fn changes(events: &[Self]) -> Vec<Sql> {
        let mut changes = Vec::new();
        let of_tables = events.chunk_by(|one, other| one.table.table.name == other.table.table.name);
        for chunk in of_tables.flat_map(|events| events.chunks(ROWS_PER_STATEMENT)) {
            let table = chunk[0].table.table;
            changes.push(Sql::build(|sql| {
                let keys = chunk.iter().map(|event| {
                    let parts =
                        event.key().map(|(name, value)| format!("{name} = {}", sql.bind(value.clone())));
                    format!("({})", parts.collect::<Vec<_>>().join(" and "))
                });
                format!("delete from {} where {}", table.name, keys.collect::<Vec<_>>().join(" or "))
            }));
            changes.push(Sql::build(|sql| {
                let rows =
                    chunk.iter().map(|event| format!("({})", sql.bind_all(event.values.iter().cloned())));
                format!("insert into {} ({}) values {}", table.name, table.column_list(), comma_list(rows))
            }));
        }
        changes
    }
}

#[derive(Default)]
pub struct PendingEvents {
    /// The events that wait to be written, by their table's name and their key.
    waiting: BTreeMap<(&'static str, String), Event>,
    bytes: usize,
    dropped: u64,
    /// The records that have yet to be made into events.
    pub(super) listings: Listings,
    /// `None` until the writer has read it.
    pub(super) unfinished: Option<Arc<Unfinished>>,
}

impl PendingEvents {
    /// Adds an event, in place of any with its key.
    pub fn push(&mut self, event: Event) {
        let key = Self::key_of(&event);
        if let Some(earlier) = self.waiting.remove(&key) {
            self.bytes -= earlier.bytes();
        } else if self.bytes >= MAX_BYTES {
            self.dropped += 1;
            return;
        }
        self.bytes += event.bytes();
        self.waiting.insert(key, event);
    }

    fn key_of(event: &Event) -> (&'static str, String) {
        (event.table.table.name, format!("{:?}", event.key().map(|(_, value)| value).collect::<Vec<_>>()))
    }

    /// Removes and returns up to this many events, with those of one table together.
    pub(crate) fn take(&mut self, count: usize) -> Vec<Event> {
        let taken: Vec<_> = std::iter::from_fn(|| Some(self.waiting.pop_first()?.1)).take(count).collect();
        self.bytes -= taken.iter().map(Event::bytes).sum::<usize>();
        taken
    }

    /// Takes back events that could not be stored, unless they have changed meanwhile.
    pub(crate) fn put_back(&mut self, events: Vec<Event>) {
        for event in events {
            if !self.waiting.contains_key(&Self::key_of(&event)) {
                self.push(event);
            }
        }
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub(super) const fn count_dropped(&mut self) {
        self.dropped += 1;
    }

    /// How many events have been lost because too many waited.
    pub(crate) const fn dropped(&self) -> u64 {
        self.dropped
    }
}
