//! Prepared statements' texts, read from a backend's memory and compared with `pg_prepared_statements`.

use std::{fs, path::PathBuf, thread};

use yagpcc_target::{Inspector, Layouts, Postmaster, PreparedStatements, ProcessMemory, Target};
use yagpcc_tests::{
    Client, Postgres, eventually,
    message::{parse, sync},
};

use crate::rig::{Setup, tests_for};

tests_for! {
    together [texts_match_the_servers_view, texts_match_the_servers_view_without_symbols]
    lean: 15 Lean, lean_12: 12 Lean, lean_18: 18 Lean,
}

const LIMIT: usize = 64 << 10;

/// How many statements are prepared in each of the two ways. Together they fill several of the table's segments.
const STATEMENTS: usize = 600;

pub fn inspect(server: &Postgres, layout_files: &[PathBuf]) -> Target {
    let postmaster = Postmaster::at(server.pid(), &[server.data()]).unwrap().unwrap();
    let inspector = Inspector::new(&postmaster, &Layouts::load(layout_files).unwrap(), &[]).unwrap();
    eventually("the inspection", || inspector.finish(&postmaster, false).ok())
}

/// Prepares a statement through the protocol.
#[track_caller]
fn prepare(client: &mut Client, name: &str, sql: &str) {
    assert_eq!(client.exchange(&[parse(name, sql), sync()]).error, None);
}

fn whole_text(statements: PreparedStatements, pid: i32, name: &str) -> Option<String> {
    let (text, is_cut) = statements.text(ProcessMemory(pid), name.as_bytes(), LIMIT)?;
    assert!(!is_cut, "{name}");
    Some(String::from_utf8(text).unwrap())
}

#[track_caller]
fn assert_matches_view(statements: PreparedStatements, client: &mut Client, count: usize) {
    let rows = client.run("select name, statement from pg_prepared_statements").rows;
    assert_eq!(rows.len(), count);
    for row in rows {
        assert_eq!(whole_text(statements, client.pid, &row[0]).as_ref(), Some(&row[1]), "{}", row[0]);
    }
}

/// Prepares and deallocates statements in a new session of this server, and checks what is read of them.
pub fn check_prepared_texts(server: &Postgres) {
    let mut client = server.connect();
    let pid = client.pid;
    let statements = inspect(server, &[]).prepared_statements;
    let text = |name: &str| whole_text(statements, pid, name);
    assert_eq!((text("first"), text("")), (None, None));

    let long = |number: usize| format!("select {number}, '{}'", "€".repeat(400 + 5 * number));
    prepare(&mut client, "first", &long(0));
    assert_matches_view(statements, &mut client, 1);
    for number in 0..STATEMENTS {
        // The hash takes a name in blocks, so names have every length.
        prepare(&mut client, &format!("{number:_<width$}", width = number % 64), &long(number));
        client.run(&format!("prepare \"sql_é{number}\" as {}", long(number)));
    }
    assert_matches_view(statements, &mut client, 2 * STATEMENTS + 1);
    assert_eq!((text("firs"), text("first_"), text("first\0")), (None, None, None));

    let sql = long(0).into_bytes();
    let cut_at = |limit| statements.text(ProcessMemory(pid), b"first", limit).unwrap();
    assert_eq!(cut_at(sql.len()), (sql.clone(), false));
    assert_eq!(cut_at(sql.len() - 1), (sql[..sql.len() - 1].to_vec(), true));

    for number in (0..STATEMENTS).step_by(2) {
        client.run(&format!("deallocate \"sql_é{number}\""));
        assert_eq!(text(&format!("sql_é{number}")), None);
    }
    prepare(&mut client, "sql_é0", "select 'again'");
    assert_matches_view(statements, &mut client, STATEMENTS + STATEMENTS / 2 + 2);

    // The server keeps the first 63 bytes of a name.
    let overlong = "n".repeat(100);
    prepare(&mut client, &overlong, "select 'overlong'");
    assert_eq!(text(&overlong).unwrap(), "select 'overlong'");

    for number in [1, 2] {
        prepare(&mut client, "", &long(number));
        assert_eq!(text(""), Some(long(number)));
    }
    // A simple query drops the unnamed statement too.
    client.run("deallocate all");
    assert_eq!((text("first"), text("")), (None, None));
}

fn texts_match_the_servers_view(setup: Setup) {
    check_prepared_texts(&Postgres::start(setup.major, &[]));
}

fn texts_match_the_servers_view_without_symbols(setup: Setup) {
    let mut server = Postgres::create(setup.major, &[]);
    server.strip_executable();
    server.launch();
    check_prepared_texts(&server);
}

#[test]
fn a_statement_that_comes_and_goes_never_has_anothers_text() {
    let _turn = crate::turns::together();
    let server = Postgres::start(15, &[]);
    let statements = inspect(&server, &[]).prepared_statements;
    let mut client = server.connect();
    let pid = client.pid;
    // The texts have the same size, so each gets the memory of the one before.
    let sql = |name: &str| format!("select '{}'", name.repeat(20_000));
    thread::scope(|scope| {
        let churn = scope.spawn(|| {
            for name in ["a", "b"].repeat(1000) {
                client.run("deallocate all");
                prepare(&mut client, name, &sql(name));
            }
        });
        let expected = sql("a");
        while !churn.is_finished() {
            assert!(whole_text(statements, pid, "a").is_none_or(|text| text == expected));
        }
    });
    assert_eq!(whole_text(statements, pid, "b"), Some(sql("b")));
}

#[test]
fn a_layout_without_their_facts_loses_only_these_texts() {
    let _turn = crate::turns::together();
    let server = Postgres::start(15, &[]);
    let mut client = server.connect();
    prepare(&mut client, "one", "select 1");
    let built_in = include_str!("../../../yagpcc-agent/crates/target/layouts/postgresql-15.toml");
    let is_theirs = |line: &str| {
        ["\"CachedPlanSource.", "\"PreparedStatement.", "\"CACHEDPLANSOURCE_"]
            .iter()
            .any(|prefix| line.starts_with(prefix))
    };
    let file = server.directory().join("layout.toml");
    fs::write(&file, built_in.lines().filter(|line| !is_theirs(line)).collect::<Vec<_>>().join("\n"))
        .unwrap();

    let current = inspect(&server, &[]);
    let older = inspect(&server, &[file]);
    assert_eq!(whole_text(current.prepared_statements, client.pid, "one").unwrap(), "select 1");
    assert_eq!(whole_text(older.prepared_statements, client.pid, "one"), None);
    let lost = older.limitations.iter().filter(|limitation| !current.limitations.contains(limitation));
    let lost: Vec<_> = lost.map(|limitation| &limitation.what).collect();
    assert_eq!(lost, ["the SQL of an EXECUTE, and whole texts of prepared statements at lean"]);
}
