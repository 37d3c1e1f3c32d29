//! The states of a client's backend.
//!
//! A statement is `Running` in one of four stages: `Preparing`, `Executing`, `Suspended` (it has returned its
//! row limit) or `Completed`. "Ends" means that its final report is sent. "Same" means with the open
//! statement's text. Input that no row has leaves the phase as it is.
//!
//! | #  | Phase                   | Input                             | Next phase         | Effect                          |
//! |----|-------------------------|-----------------------------------|--------------------|---------------------------------|
//! | 1  | `Idle`                  | `Begin`                           | `Running`          | opens one, `Preparing`          |
//! | 2  | `Running` or `Paused`   | `Begin`, same, while `Preparing`  | `Running`          | goes on, as Bind after Parse    |
//! | 3  | `Running` or `Paused`   | `Begin`, same, while `Executing`  | `Continuing`       | is `Suspended`                  |
//! |    |                         | or `Suspended`                    |                    |                                 |
//! | 4  | `Running` or `Paused`   | any other `Begin`                 | `Running`          | ends, and opens the next        |
//! | 5  | `Running`               | `Execute`                         | `Running`          | is `Executing`                  |
//! | 6  | `Running`               | `Execute` after `Complete`, on    | `Running`          | ends, and opens one whose text  |
//! |    |                         | PostgreSQL                        |                    | was cut off                     |
//! | 7  | `Running`               | `Complete`                        | `Running`          | is `Completed`                  |
//! | 8  | `Running`               | `Complete`, more in its string    | `Running`          | ends, and opens the next        |
//! | 9  | `Running`               | `Idle` with no error, while       | `Paused`           | its clock stops                 |
//! |    |                         | `Preparing` outside a string, or  |                    |                                 |
//! |    |                         | `Suspended` in a transaction      |                    |                                 |
//! | 10 | `Running`               | any other `Idle`                  | `Idle`             | ends, with the error if any     |
//! | 11 | `Continuing`            | `Execute`                         | `Running`          | goes on, as a further fetch     |
//! | 12 | `Continuing`            | any other event, a sample, or the | `Running`, and the | ends, and opens a new run of    |
//! |    |                         | end of a second's pause           | input applies anew | the same text                   |
//! | 13 | `Paused`                | a second passes                   | `Idle`             | ends                            |
//! | 14 | `Idle`                  | untraced input                    | `Running`          | opens one, from the last `Idle` |
//! | 15 | `Paused`                | untraced input, same, and no Bind | `Running`          | goes on                         |
//! |    |                         | unless `Preparing`                |                    |                                 |
//! | 16 | `Paused`                | any other untraced input          | `Running`          | ends, and opens the next        |
//! | 17 | any                     | `Exit`                            | `Idle`             | ends, failed if the process did |
//! | 18 | any                     | top-level records lost, probes    | `Idle`             | ends, with its outcome missing  |
//! |    |                         | away, or the tracker is closed    |                    | unless it was paused            |
//! | 19 | `Idle`                  | a checkpoint is resumed           | `Running`          | opens one under its old key     |
//!
//! Untraced input tells of a statement whose `Begin` no uprobe saw: a sample with a text, `Interrupted`, an
//! `Exit` by a signal after a receive, or an `Idle` that has a round trip or follows an error. After rows 14
//! to 16, an `Idle` or `Exit` goes on to row 9, 10 or 17.
//!
//! A statement that ends while `Preparing` is not reported, unless it has failed, been lost, been slow, or
//! been reported as running. `Error` changes no phase: it is kept for the `Idle` or `Exit` that follows.

use std::mem;

use crate::{open_statement::OpenStatement, snapshot::CounterSnapshot};

/// Where a backend is in its client's statements. The statement is held inline, since a box would cost an
/// allocation for each.
#[derive(Debug, Default)]
pub enum Phase {
    /// No statement is known to be open. At `lean` one may be running all the same.
    #[default]
    Idle,
    /// The backend is working on this statement.
    Running(OpenStatement),
    /// The backend is idle, and the client may go on with a statement that it has prepared or fetched from.
    Paused { open: OpenStatement, since: Box<CounterSnapshot> },
    /// A message has begun for a suspended statement's text. It is a further fetch if execution comes next,
    /// and otherwise the Bind of a new run.
    Continuing {
        open: OpenStatement,
        /// When the statement paused, or `None` if the message is in the same round trip as the last fetch.
        paused_since: Option<Box<CounterSnapshot>>,
        message: Box<CounterSnapshot>,
    },
}

impl Phase {
    /// The open statement, whether or not it is paused.
    pub const fn open(&self) -> Option<&OpenStatement> {
        match self {
            Self::Idle => None,
            Self::Running(open) | Self::Paused { open, .. } | Self::Continuing { open, .. } => Some(open),
        }
    }

    pub const fn open_mut(&mut self) -> Option<&mut OpenStatement> {
        match self {
            Self::Idle => None,
            Self::Running(open) | Self::Paused { open, .. } | Self::Continuing { open, .. } => Some(open),
        }
    }

    /// The open statement, if its clock is running.
    pub const fn running(&self) -> Option<&OpenStatement> {
        match self {
            Self::Running(open) | Self::Continuing { open, paused_since: None, .. } => Some(open),
            _ => None,
        }
    }

    pub const fn running_mut(&mut self) -> Option<&mut OpenStatement> {
        match self {
            Self::Running(open) | Self::Continuing { open, paused_since: None, .. } => Some(open),
            _ => None,
        }
    }

    /// The moment at which the open statement's clock stopped, if it has.
    pub fn paused_since(&self) -> Option<&CounterSnapshot> {
        match self {
            Self::Paused { since, .. } | Self::Continuing { paused_since: Some(since), .. } => Some(since),
            _ => None,
        }
    }

    /// The open statement, with the moment at which its clock stopped if it has.
    pub fn open_and_pause(&mut self) -> Option<(&mut OpenStatement, Option<&CounterSnapshot>)> {
        match self {
            Self::Idle => None,
            Self::Running(open) => Some((open, None)),
            Self::Paused { open, since } => Some((open, Some(since))),
            Self::Continuing { open, paused_since, .. } => Some((open, paused_since.as_deref())),
        }
    }

    /// Whether the backend is known to be working on a message.
    pub const fn is_busy(&self) -> bool {
        matches!(self, Self::Running(_) | Self::Continuing { .. })
    }

    /// Goes from `Running` to `Paused`.
    pub fn pause(&mut self, now: &CounterSnapshot) {
        *self = match mem::take(self) {
            Self::Running(open) => Self::Paused { open, since: Box::new(*now) },
            other => other,
        };
    }

    /// Goes from `Paused` or `Continuing` to `Running`. The statement's clock goes on at the monotonic time
    /// `at`.
    pub fn go_on(&mut self, at: u64) {
        if matches!(self, Self::Running(_)) {
            return;
        }
        let pause = self.paused_since().map_or(0, |since| at.saturating_sub(since.at));
        if let Self::Paused { mut open, .. } | Self::Continuing { mut open, .. } = mem::take(self) {
            open.add_pause(pause);
            *self = Self::Running(open);
        }
    }

    /// Goes from `Running` or `Paused` to `Continuing`, for a message that begins at `now`.
    pub fn begin_continuation(&mut self, now: &CounterSnapshot) {
        let message = Box::new(*now);
        *self = match mem::take(self) {
            Self::Running(open) => Self::Continuing { open, paused_since: None, message },
            Self::Paused { open, since } => Self::Continuing { open, paused_since: Some(since), message },
            other => other,
        };
    }
}
