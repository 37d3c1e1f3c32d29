//! The statements that a round trip's messages ask for.

use yagpcc_common::limit;
use yagpcc_model::sql::SqlText;

use super::{
    messages::{
        BIND, CLOSE, DESCRIBE, EXECUTE, PARSE, QUERY, REQUEST_TYPES, SYNC, backwards, first_message,
        split_string,
    },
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
    /// How many executions of any shape come before the first.
    pub place: u64,
    pub executions: u64,
}

/// What the messages of one round trip have asked for so far.
#[derive(Debug, Default)]
pub struct Requests {
    /// In the order of their first executions.
    pub shapes: Vec<RequestedShape>,
    pub executions: u64,
    /// The place of the first execution that is in none of `shapes`.
    pub first_unlisted: Option<u64>,
    /// The statement of the last Query, Parse or Bind, which is the one that the status entry shows.
    pub last_named: Option<SqlText>,
    /// The request is a Query message, which can hold several statements.
    pub is_simple: bool,
    /// The start of the request has not been seen, so it may have held other statements.
    pub is_partial: bool,
    /// The id of each execution's shape, for the first [`MAX_IN_ORDER`].
    pub order: Vec<Option<u64>>,
    portals: Vec<(Box<[u8]>, Option<SqlText>)>,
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
            // The first Execute may have lost its Bind.
            let whole = messages.iter().position(|&(kind, _)| !matches!(kind, DESCRIBE | EXECUTE));
            messages.drain(..whole.unwrap_or(0));
        }
        let earlier = &messages[..messages.len().saturating_sub(1)];
        let start =
            earlier.iter().rposition(|&(kind, _)| matches!(kind, SYNC | QUERY)).map_or(0, |end| end + 1);
        let messages = &messages[start..];
        if let Some(shown) = shown
            && !messages.iter().any(|&(kind, _)| matches!(kind, PARSE | QUERY))
            && let [.., (BIND, bind), (EXECUTE, _), (SYNC, _)]
            | [.., (BIND, bind), (DESCRIBE, _), (EXECUTE, _), (SYNC, _)] = messages
            && let Some((name, _)) = split_string(bind).and_then(|(_, rest)| split_string(rest))
        {
            prepared.insert(name, Some(shown.clone()));
        }
        let mut requests = Self::default();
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
                self.last_named = Some(statement(body, texts));
                self.add_execution(self.last_named.clone());
            }
            PARSE => {
                self.last_named = Some(statement(rest, texts));
                prepared.insert(name, self.last_named.clone());
            }
            BIND => {
                self.last_named =
                    split_string(rest).and_then(|(statement, _)| prepared.get(statement, texts));
                self.portals.retain(|(portal, _)| **portal != *name);
                if self.portals.len() == MAX_PORTALS {
                    self.portals.remove(0);
                }
                self.portals.push((name.into(), self.last_named.clone()));
            }
            EXECUTE => {
                let bound = self.portals.iter().find(|(portal, _)| **portal == *name);
                self.add_execution(bound.and_then(|(_, sql)| sql.clone()));
            }
            CLOSE => {
                if let [b'S', statement @ ..] = name {
                    prepared.remove(statement);
                }
            }
            _ => {}
        }
    }

    fn add_execution(&mut self, sql: Option<SqlText>) {
        let place = self.executions;
        self.executions += 1;
        let id = sql.as_ref().map(|sql| sql.shape.id);
        if self.order.len() < MAX_IN_ORDER {
            self.order.push(id);
        }
        if let Some(shape) = self.shapes.iter_mut().find(|shape| Some(shape.sql.shape.id) == id) {
            shape.executions += 1;
        } else if let Some(sql) = sql.filter(|_| self.shapes.len() < MAX_SHAPES) {
            self.shapes.push(RequestedShape { sql, place, executions: 1 });
        } else {
            self.first_unlisted.get_or_insert(place);
        }
    }
}
