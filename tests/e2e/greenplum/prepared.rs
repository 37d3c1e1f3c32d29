//! Prepared statements' texts, read from the coordinator's memory.

use yagpcc_tests::Postgres;

use super::cluster_tests;
use crate::{rig::Level, texts::prepared::check_prepared_texts};

cluster_tests! {
    together [texts_match_the_servers_view, texts_match_the_servers_view_without_symbols]
    lean: Lean,
}

fn texts_match_the_servers_view(_: Level) {
    check_prepared_texts(&Postgres::start_greenplum(&[]));
}

fn texts_match_the_servers_view_without_symbols(_: Level) {
    let mut server = Postgres::create_greenplum(&[]);
    server.strip_executable();
    server.launch_cluster();
    check_prepared_texts(&server);
}
