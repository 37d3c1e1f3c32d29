use std::{fmt, str::FromStr};

/// Greenplum gives no id to a connection straight to a segment, and no count to some statements. Ours
/// for those start here, far above the server's own.
pub const UNNUMBERED: i32 = 1 << 30;

/// Names a session. Ordered by id, which is the default order of listings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SessionKey {
    pub id: i32,
    /// When the server started, in Unix seconds.
    pub epoch: i32,
}

impl SessionKey {
    pub const fn query(self, ccnt: i32) -> QueryKey {
        QueryKey { session: self, ccnt }
    }
}

/// Names one execution of one statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct QueryKey {
    pub session: SessionKey,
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

/// One postmaster of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SegmentKey {
    pub index: i32,
    pub dbid: i32,
}

impl SegmentKey {
    /// Also the only segment of PostgreSQL.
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
