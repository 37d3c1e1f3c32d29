//! The title of a server's process, such as `postgres: alice sales 10.0.0.1(4242) idle in transaction`.

use std::{io::Read, sync::LazyLock};

use procfs::process::Process;
use regex::Regex;
use yagpcc_model::sql::mask_label;
use yagpcc_target::{Title, c_string};

const MAX_TITLE_BYTES: u64 = 1024;

/// Matches what follows the client's address, with the slice and the activity as its groups. The greedy start
/// makes it the last match, so that a user's or a database's name changes nothing.
static ENDING: LazyLock<Regex> = LazyLock::new(|| {
    let address = r"(?:\[local\]|\([0-9]+\))";
    let greenplum = r"(?: con[0-9]+)?(?: seg-?[0-9]+)?(?: cmd[0-9]+)?(?: slice([0-9]+))?";
    Regex::new(&format!("(?s)^.*{address}{greenplum}(.*)")).expect("it is tested")
});

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ProcessTitle {
    /// The whole title, with its credentials masked.
    pub text: String,
    /// Whether it is a client's process, or one of a Greenplum session.
    pub has_client: bool,
    /// What a client's process says that it is doing. It is empty for any other process.
    pub activity: String,
    /// What a process of a Greenplum session says of that.
    pub greenplum: Option<Title>,
    pub slice: Option<i32>,
    /// For a parallel worker, its leader's pid as the server knows it.
    pub leader: Option<i32>,
}

impl ProcessTitle {
    pub fn read(process: &Process) -> Option<Self> {
        let mut bytes = Vec::new();
        process.open_relative("cmdline").ok()?.take(MAX_TITLE_BYTES).read_to_end(&mut bytes).ok()?;
        // What follows the first NUL is left over from the postmaster's arguments and environment.
        Some(Self::parse(c_string(&bytes)))
    }

    fn parse(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let text = text.trim_end();
        let mut title = Self { text: mask_label(text.into()), ..Self::default() };
        if let Some(ending) = ENDING.captures(text) {
            title.has_client = true;
            title.activity = mask_label(ending[2].trim_start().into());
            title.greenplum = Title::parse(bytes);
            title.slice = ending.get(1).and_then(|slice| slice.as_str().parse().ok());
        } else if let Some((_, leader)) = text.rsplit_once("parallel worker for PID ") {
            title.leader = leader.trim_end_matches("waiting").trim_end().parse().ok();
        }
        title
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(title: &str) -> ProcessTitle {
        ProcessTitle::parse(format!("postgres: {title}").as_bytes())
    }

    #[test]
    fn names_cannot_pass_for_the_ending() {
        for (title, activity, slice, leader) in [
            ("u d [local] idle in transaction (aborted)  ", "idle in transaction (aborted)", None, None),
            ("6000, u d ::1(42) con7 seg3 cmd12 slice2 MPPEXEC SELECT", "MPPEXEC SELECT", Some(2), None),
            ("6000, (1) con1 slice9 d [local] con7 cmd3 SELECT", "SELECT", None, None),
            ("u parallel worker for PID 7 [local] ", "", None, None),
            ("15/main: parallel worker for PID 7  waiting", "", None, Some(7)),
            ("checkpointer ", "", None, None),
        ] {
            let parsed = parse(title);
            assert_eq!(
                (&*parsed.activity, parsed.slice, parsed.leader),
                (activity, slice, leader),
                "{title}"
            );
        }
    }

    #[test]
    fn a_credential_in_a_title_is_masked() {
        let title = parse("walsender u [local] sending backup \"password=hush\"");
        assert!(!format!("{title:?}").contains("hush"), "{title:?}");
    }
}
