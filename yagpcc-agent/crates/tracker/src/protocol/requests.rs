//! The statements that a round trip's messages ask for.

use std::ops::Range;

use yagpcc_common::limit;
use yagpcc_model::sql::SqlText;

use super::{
    messages::{
        BIND, CLOSE, DESCRIBE, EXECUTE, PARSE, QUERY, REQUEST_TYPES, SYNC, backwards, first_message,
        split_string,
    },
    places::Places,
    prepared::PreparedTexts,
};
use crate::{event::EncodedText, texts::TextReader};

/// A pipeline's text lists no more shapes than this.
const MAX_SHAPES: usize = 32;
/// The rows of a pipeline's statements are told apart if it has no more executions than this.
pub const MAX_IN_ORDER: usize = 256;
/// A driver binds a portal just before it executes it, so only the last few are remembered.
const MAX_PORTALS: usize = 8;

/// The executions of one shape in a request.
#[derive(Debug)]
pub struct RequestedShape {
    /// The text of the first of them.
    pub sql: SqlText,
    pub places: Places,
}

/// What a message runs.
#[derive(Clone, Debug)]
enum Statement {
    Known(SqlText),
    /// A prepared statement of which only the name is known. That happens when its session ends before the agent
    /// has read the text from the backend.
    Named(Box<[u8]>),
    Unknown,
}

/// Executions that are in no shape.
#[derive(Debug)]
struct Unlisted {
    /// The name of their statement. `None` stands for all those that have no entry of their own.
    name: Option<Box<[u8]>>,
    places: Places,
}

/// What the messages of one round trip have asked for so far.
#[derive(Debug, Default)]
pub struct Requests {
    /// In the order of their first executions.
    pub shapes: Vec<RequestedShape>,
    pub executions: u64,
    /// The statement of the last Query, Parse or Bind, which is the one that the status entry shows.
    pub last_named: Option<SqlText>,
    /// The request is a Query message, which can hold several statements.
    pub is_simple: bool,
    /// The start of the request has not been seen, so it may have held other statements.
    pub is_partial: bool,
    /// How many executions have come before these, and were counted by other means.
    pub reported: u64,
    /// The id of each execution's shape, for the first [`MAX_IN_ORDER`].
    pub order: Vec<Option<u64>>,
    portals: Vec<(Box<[u8]>, Statement)>,
    unlisted: Vec<Unlisted>,
    /// The name of the last message's statement, if its text is not known.
    shown_name: Option<Box<[u8]>>,
}

/// The statement at the start of `bytes`.
fn statement(bytes: &[u8], texts: &mut TextReader) -> SqlText {
    let text = split_string(bytes).map(|(text, _)| text).filter(|text| text.len() <= limit::TEXT);
    let cut = text.is_none();
    texts.read(EncodedText { bytes: text.unwrap_or(&bytes[..bytes.len().min(limit::TEXT)]), cut })
}

impl Requests {
    /// Reads the last round trip in a receive buffer, which may begin in the middle of a message.
    ///
    /// `shown` is the whole text in the status entry. If nothing in the buffer is parsed, that is the statement of its
    /// last Bind.
    pub fn of_buffer(
        buffer: &[u8],
        shown: Option<&SqlText>,
        prepared: &mut PreparedTexts,
        texts: &mut TextReader,
    ) -> Self {
        let mut messages = smallvec::SmallVec::<[_; 8]>::new();
        let mut rest = buffer;
        while let Some((message, after)) =
            first_message(rest).filter(|((kind, _), _)| REQUEST_TYPES.contains(kind))
        {
            messages.push(message);
            rest = after;
        }
        if !rest.is_empty() {
            messages = backwards(buffer, REQUEST_TYPES).collect();
            messages.reverse();
        }
        let earlier = &messages[..messages.len().saturating_sub(1)];
        let start =
            earlier.iter().rposition(|&(kind, _)| matches!(kind, SYNC | QUERY)).map_or(0, |end| end + 1);
        let mut messages = &messages[start..];
        let mut requests = Self::default();
        if start == 0 && (!rest.is_empty() || messages.iter().any(|&(kind, _)| kind == BIND)) {
            // The first Execute may have left its Bind in an earlier receive.
            let whole = messages.iter().position(|&(kind, _)| !matches!(kind, DESCRIBE | EXECUTE));
            let orphans;
            (orphans, messages) = messages.split_at(whole.unwrap_or(0));
            requests.is_partial = orphans.iter().any(|&(kind, _)| kind == EXECUTE);
        }
        if let Some(shown) = shown
            && !messages.iter().any(|&(kind, _)| matches!(kind, PARSE | QUERY))
            && let [.., (BIND, bind), (EXECUTE, _), (SYNC, _)]
            | [.., (BIND, bind), (DESCRIBE, _), (EXECUTE, _), (SYNC, _)] = messages
            && let Some((name, _)) = split_string(bind).and_then(|(_, rest)| split_string(rest))
        {
            prepared.insert(name, Some(shown.clone()));
        }
        for &(kind, body) in messages {
            requests.on_message(kind, body, prepared, texts);
        }
        requests
    }

    pub fn on_message(
        &mut self,
        kind: u8,
        body: &[u8],
        prepared: &mut PreparedTexts,
        texts: &mut TextReader,
    ) {
        let (name, rest) = split_string(body).unwrap_or_default();
        match kind {
            QUERY => {
                prepared.forget_unnamed();
                self.is_simple = self.executions == 0;
                let sql = statement(body, texts);
                self.last_named = Some(sql.clone());
                self.add_execution(Statement::Known(sql));
            }
            PARSE => {
                self.last_named = Some(statement(rest, texts));
                self.shown_name = None;
                prepared.insert(name, self.last_named.clone());
            }
            BIND => self.on_bind(name, split_string(rest).unwrap_or_default().0, prepared, texts),
            EXECUTE => {
                let portal = self.portals.iter().find(|(portal, _)| **portal == *name);
                self.add_execution(portal.map_or(Statement::Unknown, |(_, statement)| statement.clone()));
            }
            CLOSE => {
                if let [b'S', statement @ ..] = name {
                    prepared.remove(statement);
                }
            }
            _ => {}
        }
    }

    fn on_bind(&mut self, portal: &[u8], name: &[u8], prepared: &mut PreparedTexts, texts: &mut TextReader) {
        self.last_named = prepared.get(name, texts);
        self.shown_name = self.last_named.is_none().then(|| name.into());
        self.portals.retain(|(earlier, _)| **earlier != *portal);
        if self.portals.len() == MAX_PORTALS {
            self.portals.remove(0);
        }
        let statement =
            self.last_named.clone().map_or_else(|| Statement::Named(name.into()), Statement::Known);
        self.portals.push((portal.into(), statement));
    }

    fn add_execution(&mut self, statement: Statement) {
        let places = Places::only(self.executions);
        self.executions += 1;
        if self.order.len() < MAX_IN_ORDER {
            self.order.push(if let Statement::Known(sql) = &statement { Some(sql.shape.id) } else { None });
        }
        self.shown_name = if let Statement::Named(name) = &statement { Some(name.clone()) } else { None };
        match statement {
            Statement::Known(sql) => self.list(sql, places),
            Statement::Named(name) => self.leave_unlisted(Some(name), places),
            Statement::Unknown => self.leave_unlisted(None, places),
        }
    }

    fn list(&mut self, sql: SqlText, places: Places) {
        if let Some(shape) = self.shapes.iter_mut().find(|shape| shape.sql.shape.id == sql.shape.id) {
            shape.places.add(places);
        } else if self.shapes.len() < MAX_SHAPES {
            self.shapes.push(RequestedShape { sql, places });
        } else {
            self.leave_unlisted(None, places);
        }
    }

    fn leave_unlisted(&mut self, name: Option<Box<[u8]>>, places: Places) {
        if let Some(unlisted) = self.unlisted.iter_mut().find(|unlisted| unlisted.name == name) {
            unlisted.places.add(places);
        } else if self.unlisted.len() < MAX_SHAPES || name.is_none() {
            self.unlisted.push(Unlisted { name, places });
        } else {
            self.leave_unlisted(None, places);
        }
    }

    /// Whether every execution at those places is in one of `shapes`.
    pub fn lists_all_in(&self, range: Range<u64>) -> bool {
        self.unlisted.iter().all(|it| it.places.last < range.start || it.places.first >= range.end)
    }

    /// Gives the last message's statement its text, if only its name is known. `shown` is the text in the status
    /// entry at the request's end, which is that statement's.
    pub fn name_last(&mut self, shown: &SqlText, prepared: &mut PreparedTexts) {
        let Some(name) = self.shown_name.take() else { return };
        if !shown.cut {
            prepared.insert(&name, Some(shown.clone()));
        }
        let Some(index) = self.unlisted.iter().position(|it| it.name.as_ref() == Some(&name)) else { return };
        let Unlisted { places, .. } = self.unlisted.remove(index);
        self.list(shown.clone(), places);
        self.forget_order();
    }

    /// Forgets all but the last `count` executions, of which there must be that many.
    pub fn keep_last(&mut self, count: u64) {
        let cut = self.executions - count;
        self.shapes.retain_mut(|shape| shape.places.cut(cut));
        self.unlisted.retain_mut(|unlisted| unlisted.places.cut(cut));
        self.executions = count;
        self.forget_order();
    }

    /// Puts an execution of that statement before the others.
    pub fn prepend(&mut self, sql: SqlText) {
        self.shapes.iter_mut().for_each(|shape| shape.places.shift());
        self.unlisted.iter_mut().for_each(|unlisted| unlisted.places.shift());
        self.executions += 1;
        self.list(sql, Places::only(0));
        self.forget_order();
    }

    /// Gives up the place of each execution, and sorts the shapes again, after their places have changed.
    fn forget_order(&mut self) {
        self.order.clear();
        self.shapes.sort_by_key(|shape| shape.places.first);
    }
}
