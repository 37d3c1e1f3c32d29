//! Statements' texts: long, cut, in other encodings, and secret.

pub mod credentials;
pub mod prepared;
mod shapes;

use yagpcc_tests::{eventually, message::query};

use crate::rig::{Described, Level, Setup, tests_for};

tests_for! {
    together [long_texts_are_cut_and_marked, texts_are_decoded_by_their_databases_encoding, passwords_and_on_request_all_constants_are_hidden]
    detail: 15 Detail, lean: 15 Lean, procfs: 15 Procfs, lean_12: 12 Lean,
}

const LIMIT: usize = 64 << 10;

fn long_texts_are_cut_and_marked(setup: Setup) {
    let rig = setup.start(&[]);
    let mut client = rig.server.connect();
    // Three-byte characters, placed so that both limits fall inside one.
    let megabyte = |start: &str| format!("{start:<22}'{}'", "€".repeat(350_000));
    let exactly_the_limit = format!("select '{}'", "x".repeat(LIMIT - 9));
    let brief_limit = if setup.is_detail() { LIMIT } else { 1023 };
    for (sql, limit) in [
        (megabyte("select 1,"), brief_limit),
        (megabyte("select pg_sleep(2),"), LIMIT),
        (exactly_the_limit, brief_limit),
    ] {
        client.run(&sql);
        let session = rig.session_when(&client, "its end", |s| {
            s.info().end_time.is_some() && s.text().starts_with(&sql[..18])
        });
        let (info, cut) = (session.info(), sql.len() > limit);
        // A short statement is read whole too, if a sample happens to catch it.
        assert!(
            [limit, LIMIT].map(|limit| &sql[..sql.floor_char_boundary(limit)]).contains(&session.text()),
            "{} bytes",
            session.text().len()
        );
        assert!(
            info.query_text_cut == info.query_id_from_cut_text
                && (info.query_text_cut == cut || session.text() == sql)
        );
    }
}

fn texts_are_decoded_by_their_databases_encoding(setup: Setup) {
    let rig = setup.start(&[]);
    let cases: [(&str, &[u8], &str); 4] = [
        ("WIN1251", b"\xdf\xe1", "Яб"),
        ("LATIN1", b"\xe9", "é"),
        ("EUC_JP", b"\xa4\xa2", "あ"),
        ("SQL_ASCII", b"a\xff\xfe", "a\u{fffd}\u{fffd}"),
    ];
    for (encoding, bytes, decoded) in cases {
        rig.server
            .connect()
            .run(&format!("create database \"{encoding}\" encoding '{encoding}' template template0"));
        let mut client = rig.server.try_connect("postgres", encoding).unwrap();
        assert!(client.exchange(&[query([b"select '", bytes, b"'::int"].concat())]).error.is_some());
        let session = rig.session_when(&client, "its statement", |session| session.info().end_time.is_some());
        assert_eq!(
            (session.text(), &*session.info().database_name),
            (&*format!("select '{decoded}'::int"), encoding)
        );
        assert!(
            setup.level == Level::Procfs || session.running_query_error.contains(decoded),
            "{}",
            session.running_query_error
        );
    }
}

fn passwords_and_on_request_all_constants_are_hidden(setup: Setup) {
    for (arguments, sql, served) in [
        ("", "alter role postgres password 'hunter2'", "alter role postgres password '********'"),
        (
            "",
            "alter role postgres password 'a' 'hunter2'",
            "alter role postgres password '********' '********'",
        ),
        ("--redact-constants", "SELECT 'hunter2'::int", "select $1::int"),
    ] {
        let rig = setup.start_with(&[], arguments);
        let mut client = rig.server.connect();
        eventually("the session", || rig.agent.session(client.pid));
        client.exchange(&[query(sql)]);
        let session = rig.session_when(&client, "its statement", |session| session.info().end_time.is_some());
        assert_eq!(session.text(), served);
        assert!(!format!("{session:?}{:?}{}", rig.stat(session.key()), rig.agent.log()).contains("hunter2"));
    }
}
