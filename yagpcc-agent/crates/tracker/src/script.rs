//! A simple query's string of several statements, which are reported one by one.

use std::{collections::VecDeque, ops::Range};

use yagpcc_model::sql::{SqlText, statement_ranges};

use crate::output::Reporter;

/// A string of statements, and how far the backend has got in it.
#[derive(Debug)]
pub struct QueryScript {
    pub whole: SqlText,
    /// Where in the string the present statement is.
    current: Range<usize>,
    remaining: VecDeque<Range<usize>>,
}

impl QueryScript {
    /// A script that stands before its first statement.
    pub fn new(whole: SqlText) -> Self {
        let remaining = statement_ranges(&whole.text).into();
        Self { whole, current: 0..0, remaining }
    }

    pub fn has_more(&self) -> bool {
        !self.remaining.is_empty()
    }

    /// Moves on to the next statement, and returns its text.
    pub fn advance(&mut self, out: &mut Reporter) -> SqlText {
        self.current = self.remaining.pop_front().unwrap_or_default();
        out.analyzer.statement_in(&self.whole, self.current.clone())
    }

    /// The text from the start of the present statement to the end of the string.
    pub fn rest(&self, out: &mut Reporter) -> SqlText {
        out.analyzer.statement_in(&self.whole, self.current.start..self.whole.text.len())
    }
}
