//! What a Greenplum process says of itself in its title, such as
//! `postgres:  6000, alice sales 10.0.0.1(4242) con7 seg0 cmd2 slice1 MPPEXEC SELECT`.

use std::{fs::File, io::Read, sync::LazyLock};

use regex::bytes::Regex;

use super::memory::c_string;

/// Matches the session, segment, command count and slice, and then the activity. The greedy start
/// makes it the last match, so that a user named `con1 seg0` changes nothing.
static TOKENS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"(?s-u)^.*[)\]] con([0-9]+) (?:seg(-?[0-9]+) )?(?:cmd([0-9]+) )?(?:slice([0-9]+) )?([^\x00]*)",
    )
    .expect("it is tested")
});

const MAX_TITLE_BYTES: usize = 1024;

/// The parts of a Greenplum process's title that say whose work it is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Title {
    pub session: i32,
    /// Whether it is a query executor (QE), and not the session's dispatcher.
    pub is_executor: bool,
    /// The command count. An idle executor has none.
    pub ccnt: Option<i32>,
    pub slice: i32,
    pub waits_for_lock: bool,
}

impl Title {
    /// Reads a process's title; `None` unless the process belongs to a session.
    pub fn of(pid: i32) -> Option<Self> {
        let mut bytes = [0; MAX_TITLE_BYTES];
        let len =
            File::open(format!("/proc/{pid}/cmdline")).and_then(|mut file| file.read(&mut bytes)).ok()?;
        Self::parse(c_string(&bytes[..len]))
    }

    pub fn parse(title: &[u8]) -> Option<Self> {
        let tokens = TOKENS.captures(title)?;
        let number = |index| str::from_utf8(tokens.get(index)?.as_bytes()).ok()?.parse().ok();
        Some(Self {
            session: number(1)?,
            is_executor: tokens.get(2).is_some(),
            ccnt: number(3),
            slice: number(4).unwrap_or(0),
            waits_for_lock: tokens[5].trim_ascii_end().ends_with(b" waiting"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_pass_for_tokens() {
        let parse = |text: &str| Title::parse(format!("postgres:  6000, {text}").as_bytes());
        let idle = Title { session: 7, is_executor: true, ccnt: None, slice: 0, waits_for_lock: false };
        assert_eq!(parse("u d ::1(42) con7 seg-1 idle in transaction"), Some(idle));
        assert_eq!(
            parse("u d 10.0.0.1(42) con7 seg3 cmd12 slice2 MPPEXEC UPDATE waiting   "),
            Some(Title { ccnt: Some(12), slice: 2, waits_for_lock: true, ..idle })
        );
        assert_eq!(
            parse("a) con1 seg0 cmd9 x é [local] con7 cmd3 SELECT"),
            Some(Title { is_executor: false, ccnt: Some(3), ..idle })
        );
        assert_eq!(parse("bgworker: ftsprobe process"), None);
    }
}
