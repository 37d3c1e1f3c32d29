//! No credential reaches anything that an agent serves or stores.

use std::{fs, path::Path};

use nix::sys::signal::Signal;
use yagpcc_tests::{Agent, Client, Postgres, eventually};

use crate::{
    history::calls,
    rig::{Described, Setup, printed, tests_for},
};

tests_for! {
    together [credentials_are_neither_served_nor_stored]
    detail: 15 Detail, lean: 15 Lean, procfs: 15 Procfs,
}

/// Every credential is this word.
const CANARY: &str = "canary";

/// A constant that is no credential, so that only `--redact-constants` hides it.
const CONSTANT: &str = "sparrow";

/// The server and the table that the statements need.
const OBJECTS: &str = "\
    create extension pgcrypto; create table t as select 1 as a; \
    create foreign data wrapper w; create server s foreign data wrapper w; \
    create function relay() returns void language plpgsql as $$ begin \
        raise exception 'cannot read %', 'https://u:' || reverse('yranac') || '@h/'; end $$";

/// They run with `standard_conforming_strings` off. Those that fail have the credential in their message.
const STATEMENTS: [&str; 8] = [
    "create user mapping for public server s options (secret_access_key 'canary', pass 'canary')",
    "copy t to program 'sleep .2; AWS_SECRET_ACCESS_KEY=canary cat >/dev/null'",
    "copy t from program 'API_TOKEN=canary false'",
    "select pg_sleep(.2), pgp_sym_encrypt('x', 'canary'), crypt('canary', gen_salt('bf'))",
    r"select pg_sleep(.2), 'it\'s sparrow', hmac('x', 'it\'s canary', 'md5')",
    "do $$ begin execute 'select pg_sleep(.2) from t where hmac(a::text, ''canary'', ''md5'') > '''''; end $$",
    "do $$ declare pwd text := 'canary'; begin perform (pwd || a)::int from t; end $$",
    "select relay()",
];

fn credentials_are_neither_served_nor_stored(setup: Setup) {
    assert_nothing_leaks(setup, &Postgres::start(setup.major, &[]), &[]);
}

/// Runs the common statements and `more` under two agents, of which one has `--redact-constants`.
pub fn assert_nothing_leaks(setup: Setup, server: &Postgres, more: &[&str]) {
    server.connect().run(OBJECTS);
    let plain = start_agent(setup, server, "");
    let redacting = start_agent(setup, server, "--redact-constants");

    // Each statement has a session of its own, since polling sees only a session's last.
    let statements = [&STATEMENTS[..], more].concat();
    let mut clients: Vec<Client> = statements.iter().map(|_| server.connect()).collect();
    for client in &mut clients {
        client.run("set standard_conforming_strings = off");
    }
    clients[0].run("set application_name = 'etl token=canary'");
    for agent in [&plain, &redacting] {
        for client in &clients {
            eventually("the session", || agent.session(client.session));
        }
        eventually("the application's name", || {
            agent
                .session(clients[0].session)?
                .session_info
                .filter(|it| it.application_name.starts_with("etl"))
        });
    }
    for (client, sql) in clients.iter_mut().zip(&statements) {
        client.start(sql);
    }
    let errors: Vec<_> = clients.iter_mut().filter_map(|client| client.receive().error).collect();
    assert!(errors.iter().filter(|(_, message)| message.contains(CANARY)).count() >= 2, "{errors:?}");

    let mut leaks = Vec::new();
    for (agent, secrets) in [(plain, &[CANARY][..]), (redacting, &[CANARY, CONSTANT])] {
        let mut places = vec![("replies".to_owned(), served(&agent, &clients, &statements))];
        eventually("the archive", || {
            fs::read_to_string(agent.launch.home().join("queries.json"))
                .ok()
                .filter(|it| it.contains("relay"))
        });
        let launch = agent.stop(Signal::SIGTERM);
        read_files(launch.home(), &mut places);
        for place in ["replies", "history.db", "queries.json"] {
            let has = |word| places.iter().any(|(name, text)| name.contains(place) && text.contains(word));
            let shows_the_rest = has("pgp_sym_encrypt") && (has(CONSTANT) || secrets.contains(&CONSTANT));
            assert!(shows_the_rest, "{place} lacks what is no secret");
        }
        for (name, text) in &places {
            for (at, _) in secrets.iter().flat_map(|secret| text.match_indices(secret)) {
                let before = &text[text.floor_char_boundary(at.saturating_sub(80))..at];
                leaks.push(format!("{name}, after {before:?}"));
            }
        }
    }
    assert!(leaks.is_empty(), "{leaks:#?}");
}

fn start_agent(setup: Setup, server: &Postgres, arguments: &str) -> Agent {
    let launch = setup
        .launch(server, &format!("--config a.yaml --min-precise-duration 0s --plan-after 0s {arguments}"));
    let archive = "arch_config:\nminimum_query_duration_sec: 0\nsession_send_metric_interval: 1s\nsegment_get_timeout_sec: 0.5";
    fs::write(launch.home().join("a.yaml"), archive).unwrap();
    let agent = launch.start();
    agent.wait_for_first_poll();
    agent
}

/// What the API and the commands say of the sessions, once each one's statement has ended and is stored.
fn served(agent: &Agent, clients: &[Client], statements: &[&str]) -> String {
    let mut replies = Vec::new();
    for (client, sql) in clients.iter().zip(statements) {
        let session = eventually(sql, || {
            let session = agent.session(client.session)?;
            let info = session.running_query_info.as_ref()?;
            (info.end_time.is_some() && info.query_text.get(..2) == sql.get(..2)).then_some(session)
        });
        replies.push(format!(
            "{session:?}{:?}{:?}",
            agent.query(session.key()),
            agent.statements(client.session)
        ));
    }
    eventually("history", || {
        (calls(agent, "relay") > 0 && calls(agent, "pgp_sym_encrypt") > 0).then_some(())
    });
    for command in [&["sessions", "--all", "--format", "json"][..], &["history", "top", "--format", "json"]] {
        replies.push(printed(&agent.cli(command)).unwrap());
    }
    replies.join("\n")
}

/// The name and content of every file under a directory, the agent's log among them.
fn read_files(directory: &Path, files: &mut Vec<(String, String)>) {
    for entry in fs::read_dir(directory).unwrap() {
        let entry = entry.unwrap();
        let path = entry.path();
        let kind = entry.file_type().unwrap();
        if kind.is_dir() {
            read_files(&path, files);
        } else if kind.is_file() && entry.file_name() != "yagpcc" {
            files.push((
                path.display().to_string(),
                String::from_utf8_lossy(&fs::read(&path).unwrap()).into(),
            ));
        }
    }
}
