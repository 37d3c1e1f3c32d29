//! The keys of sessions, statements and segments.

use std::{fmt, str::FromStr};

/// The first of the ids and command counts that the agent makes up, far above the server's own. Greenplum gives
/// no id to a connection straight to a segment, and no count to some statements.
pub const UNNUMBERED: i32 = 1 << 30;

/// Names a session. Ordered by id, which is the default order of listings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SessionKey {
    /// The `ssid` of the API.
    pub id: i32,
    /// When the server started, in Unix seconds. It is the `tmid` of the API.
    pub epoch: i32,
}

impl SessionKey {
    pub const fn query(self, ccnt: i32) -> QueryKey {
        QueryKey { session: self, ccnt }
    }
}

/// Names one execution of one statement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct QueryKey {
    pub session: SessionKey,
    /// The command count, which numbers a session's statements.
    pub ccnt: i32,
}

impl fmt::Display for QueryKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.session.epoch, self.session.id, self.ccnt)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("a query key is three numbers, TMID-SSID-CCNT, as `yagpcc sessions` prints it")]
pub struct BadQueryKey;

impl FromStr for QueryKey {
    type Err = BadQueryKey;

    fn from_str(text: &str) -> Result<Self, BadQueryKey> {
        match text.trim().split('-').map(str::parse).collect::<Result<Vec<i32>, _>>().as_deref() {
            Ok(&[epoch, id, ccnt]) => Ok(SessionKey { id, epoch }.query(ccnt)),
            _ => Err(BadQueryKey),
        }
    }
}

/// The values that `gp_command_count` took while a statement ran. The server counts a simple query
/// twice and each nested statement once more, and segments get whichever value is current.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommandRange {
    pub first: i32,
    /// It is below `first` if the server never counted the statement.
    pub last: i32,
}

impl CommandRange {
    pub const NONE: Self = Self { first: 1, last: 0 };
    /// The value of `last` while only the segments can tell it.
    pub const OPEN: i32 = i32::MAX;

    pub const fn contains(self, ccnt: i32) -> bool {
        self.first <= ccnt && ccnt <= self.last
    }
}

/// Names one postmaster of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SegmentKey {
    /// The `content` of `gp_segment_configuration`, which a primary and its mirror share.
    pub index: i32,
    pub dbid: i32,
}

impl SegmentKey {
    /// Greenplum's coordinator. A PostgreSQL server goes by this key too.
    pub const COORDINATOR: Self = Self { index: -1, dbid: 1 };

    pub const fn is_coordinator(self) -> bool {
        self.index < 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_reads_back_and_nothing_else_does() {
        let key = SessionKey { id: 42, epoch: 1_700_000_000 }.query(7);
        assert_eq!(key.to_string(), "1700000000-42-7");
        assert_eq!(" 1700000000-42-7\r\n".parse::<QueryKey>().unwrap(), key);
        for bad in ["", "1-2", "1-2-3-4", "a-2-3", "1--3", "1-2-99999999999"] {
            assert!(bad.parse::<QueryKey>().is_err(), "{bad}");
        }
    }
}
