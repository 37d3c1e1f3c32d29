//! Texts that are longer than the coordinator's status entry holds.

use yagpcc_tests::Postgres;

use super::{cluster_tests, watch};
use crate::rig::{Described, Level};

cluster_tests! {
    together [a_text_that_is_clipped_before_a_wide_character_is_read_whole]
    lean: Lean,
}

/// Greenplum 6 clips the copy between two characters, so it can be up to three bytes short of its limit.
fn a_text_that_is_clipped_before_a_wide_character_is_read_whole(level: Level) {
    let rig = watch(level, Postgres::start_greenplum(&["track_activity_query_size=1024"]), "");
    let mut client = rig.server.connect();
    for padding in 0..4 {
        let sql = format!("select '{}{}' as wide", "x".repeat(padding), "𝄞".repeat(300));
        client.run(&sql);
        let shown = rig.session_when(&client, "its end", |it| {
            it.text().starts_with(&sql[..12 + padding]) && it.info().end_time.is_some()
        });
        assert_eq!(shown.text(), sql, "with {padding} bytes of padding");
    }
}
