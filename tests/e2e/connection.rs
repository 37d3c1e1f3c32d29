//! The agent's own SQL connection: libpq's conventions, and the least role that is enough.

use std::{fs, os::unix::fs::PermissionsExt};

use tonic::Code;
use yagpcc_tests::{Agent, Certificates, Launch, Postgres, eventually};

use crate::{
    actions::{cancel, try_cancel},
    command_line::refusal,
    rig::{Described, Rig},
};

/// Its `monitor` role needs a password, over TLS, and its `postgres` role a certificate.
fn guarded_server() -> (Postgres, Certificates) {
    let tls = ["ssl = on", "ssl_cert_file = 'own.crt'", "ssl_key_file = 'own.key'", "ssl_ca_file = 'own.ca'"];
    let mut server = Postgres::create(15, &tls);
    let certificates = Certificates::new(&server.data(), "own").unwrap();
    certificates.files().iter().for_each(|file| yagpcc_tests::give_away(file));
    let rules = "local all all trust\nhostssl all monitor 127.0.0.1/32 scram-sha-256\nhostssl all postgres 127.0.0.1/32 cert\n";
    fs::write(server.data().join("pg_hba.conf"), rules).unwrap();
    server.launch();
    server.connect().run("create role monitor login password 'hun:ter2' in role pg_monitor, pg_signal_backend; create role app login");
    (server, certificates)
}

/// As whom the agent is connected, once all three of its connections are up, and whether over TLS.
fn connected_as(server: &Postgres, agent: Agent) -> Vec<String> {
    let mut observer = server.connect();
    let own = "from pg_stat_activity join pg_stat_ssl using (pid) where application_name = 'yagpcc'";
    let row = eventually("three connections", || {
        observer.run(&format!("select usename, ssl {own} group by 1, 2 having count(*) = 3")).rows.pop()
    });
    assert!(!agent.log().contains("ter2"));
    drop(agent);
    eventually("them to close", || {
        (observer.value::<u32>(&format!("select count(*) {own}")) == 0).then_some(())
    });
    row
}

#[test]
fn libpqs_conventions_hold() {
    let _turn = crate::turns::together();
    let ((server, certificates), other) = (guarded_server(), Postgres::start(15, &[]));
    let (port, [authority, certificate, key]) =
        (server.port, certificates.files().map(|path| path.display().to_string()));
    let with_dsn = |dsn: &str| Launch::new(&server, "").with("--dsn", dsn);

    assert_eq!(connected_as(&server, Launch::new(&server, "").start()), ["postgres", "f"]);
    for (dsn, user) in [
        (format!("postgres://monitor:hun%3Ater2@127.0.0.1:{port}/postgres"), "monitor"),
        (format!("host=127.0.0.1 port={port} user=monitor password=hun:ter2 sslmode=allow"), "monitor"),
        (
            format!(
                "host=127.0.0.1 port={port} user=postgres sslmode=verify-ca sslrootcert={authority} sslcert={certificate} sslkey={key}"
            ),
            "postgres",
        ),
        (
            format!(
                "host=localhost hostaddr=127.0.0.1 port={port} user=monitor password=hun:ter2 sslmode=verify-full sslrootcert={authority}"
            ),
            "monitor",
        ),
        // The first is not there, and the second is a server that the agent does not watch.
        (
            format!(
                "host={},127.0.0.1,127.0.0.1 port={port},{},{port} user=postgres sslcert={certificate} sslkey={key}",
                other.directory().display(),
                other.port
            ),
            "postgres",
        ),
    ] {
        assert_eq!(connected_as(&server, with_dsn(&dsn).start()), [user, "t"], "{dsn}");
    }

    let mut launch = Launch::new(&server, "");
    let passfile = launch.home().join(".pgpass");
    fs::write(&passfile, format!("*:1:*:monitor:wrong\r\n127.0.0.1:{port}:*:monitor:hun\\:ter2\r\n"))
        .unwrap();
    fs::set_permissions(&passfile, fs::Permissions::from_mode(0o600)).unwrap();
    launch.environment = [("PGHOST", "127.0.0.1"), ("PGPORT", &port.to_string()), ("PGUSER", "monitor")]
        .map(|(k, v)| (k.into(), v.into()))
        .into();
    assert_eq!(connected_as(&server, launch.start()), ["monitor", "t"]);

    let foreign = Certificates::new(server.directory(), "foreign").unwrap().authority.display().to_string();
    let base = format!("host=127.0.0.1 port={port} user=monitor password=hun:ter2");
    for (dsn, says) in [
        (format!("{base}x"), "password authentication failed"),
        (format!("{base} dbname=absent"), "\"absent\" does not exist"),
        (format!("{base} sslmode=disable"), "pg_hba.conf"),
        (format!("{base} sslmode=verify-ca"), "needs sslrootcert"),
        (format!("{base} sslmode=verify-ca sslrootcert={foreign}"), "UnknownIssuer"),
        (format!("{base} sslmode=verify-full sslrootcert={authority}"), "not valid for name"),
        (format!("host={} port={port}", other.directory().display()), "No such file"),
        (format!("host=127.0.0.1 port={} user=postgres", other.port), "no server that this agent watches"),
        ("hun:ter2".into(), "neither"),
    ] {
        let line = refusal(&mut with_dsn(&dsn).subcommand("serve"));
        assert!(line.contains(says) && !line.contains("ter2"), "{dsn}: {line}");
    }
}

#[test]
fn pg_monitor_and_pg_signal_backend_are_enough() {
    let _turn = crate::turns::together();
    let (server, _) = guarded_server();
    let dsn = format!("host=127.0.0.1 port={} user=monitor password=hun:ter2", server.port);
    let rig = Rig { agent: Launch::new(&server, "").with("--dsn", dsn).start(), server };
    let (mut superuser, mut app) = (rig.server.connect(), rig.server.try_connect("app", "postgres").unwrap());
    superuser.run("create table t (); grant select on t to app");
    superuser.start("begin; lock t; select pg_sleep(60)");
    let guarded = rig.running(&superuser).key();
    app.start("table t");

    let blocked = rig.session_when(&app, "its blocker", |session| {
        session.blocked_session_level == 1 && session.running_query_level == 1
    });
    assert_eq!(blocked.session_info.as_ref().unwrap().locked_item, "t");
    cancel(&rig.agent, blocked.key()).unwrap();
    assert_eq!(app.receive().error.unwrap().0, "57014");
    assert_eq!(try_cancel(&rig.agent, guarded).unwrap_err().code(), Code::PermissionDenied);
}
