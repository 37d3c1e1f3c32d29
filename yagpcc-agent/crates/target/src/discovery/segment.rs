//! A Greenplum postmaster's place in its cluster, from its settings, which its own user can read too.

use std::sync::LazyLock;

use regex::bytes::Regex;
use yagpcc_model::SegmentKey;

/// Matches `gp_dbid` or `gp_contentid` with its value, in a configuration file or an argument.
static SETTING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?im-u)^(?:\xEF\xBB\xBF)?[ \t]*(?:--|-c)?gp_(dbid|contentid)[ \t=]+'?(-?[0-9]+)")
        .expect("it is tested")
});

/// The segment that a server's configuration and arguments name; `None` unless both settings are there.
///
/// As in the server, a later line overrides an earlier one, and an argument overrides the files.
pub fn segment_in(configuration: &str, arguments: &[String]) -> Option<SegmentKey> {
    let mut dbid = None;
    let mut index = None;
    for text in [configuration].into_iter().chain(arguments.iter().map(String::as_str)) {
        for found in SETTING.captures_iter(text.as_bytes()) {
            let setting = if found[1].eq_ignore_ascii_case(b"dbid") { &mut dbid } else { &mut index };
            *setting = String::from_utf8_lossy(&found[2]).parse().ok();
        }
    }
    Some(SegmentKey { index: index?, dbid: dbid? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_as_the_server_reads_them() {
        let file =
            "\u{feff}gp_dbid=4\r\ngp_contentid = 9\n  GP_ContentId '-1' # the coordinator\n#gp_dbid = 7\n";
        assert_eq!(segment_in(file, &[]), Some(SegmentKey { index: -1, dbid: 4 }));
        let arguments = ["postgres", "-c", "gp_dbid=5", "--gp_contentid=3"].map(String::from);
        assert_eq!(segment_in(file, &arguments), Some(SegmentKey { index: 3, dbid: 5 }));
        assert_eq!(segment_in("port = 5432\ngp_dbid = 1", &[]), None);
    }
}
