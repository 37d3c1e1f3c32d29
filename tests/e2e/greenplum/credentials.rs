//! Credentials in external tables, and in the errors that segments relay.

use yagpcc_tests::Postgres;

use super::cluster_tests;
use crate::{
    rig::{Level, Setup},
    texts::credentials::assert_nothing_leaks,
};

cluster_tests! {
    together [credentials_are_neither_served_nor_stored]
    detail: Detail, lean: Lean, procfs: Procfs,
}

fn credentials_are_neither_served_nor_stored(level: Level) {
    let server = Postgres::start_greenplum(&[]);
    server.connect().run(
        "create external web table failing (a int) execute 'echo refused PASS=canary >&2; exit 3' on all format 'text'",
    );
    let statements = [
        "create external table x (a int) location ('pxf://t?PROFILE=jdbc&USER=u&PASS=canary') format 'text'",
        "create external table y (a int) location ('pxf://b/f?PROFILE=s3:text&secretkey=canary') format 'text'",
        "select * from failing",
        "copy t from program 'API_TOKEN=<SEGID> canary' on segment",
    ];
    assert_nothing_leaks(Setup { major: 0, level }, &server, &statements);
}
