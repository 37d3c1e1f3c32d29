//! The agent's own SQL connection: libpq's conventions, and the least role that is enough.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use nix::sys::signal::Signal;
use tonic::Code;
use yagpcc_pgconn::{Dsn, connect_anywhere};
use yagpcc_tests::{Agent, Certificates, Launch, Postgres, eventually, tools, unprivileged_user};

use crate::{
    actions::{cancel, try_cancel},
    command_line::refusal,
    history::wait_for,
    rig::{Described, Rig, printed},
};

/// Its `monitor` role needs a password, over TLS, and its `postgres` role a certificate.
fn guarded_server(major: u32) -> (Postgres, Certificates) {
    let tls = ["ssl = on", "ssl_cert_file = 'own.crt'", "ssl_key_file = 'own.key'", "ssl_ca_file = 'own.ca'"];
    let mut server = Postgres::create(major, &tls);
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
    let ((server, certificates), other) = (guarded_server(15), Postgres::start(15, &[]));
    let (port, [authority, certificate, key]) =
        (server.port, certificates.files().map(|path| path.display().to_string()));
    let plain = || Launch::new(&server, "--collector procfs");
    let with_dsn = |dsn: &str| plain().with("--dsn", dsn);

    assert_eq!(connected_as(&server, plain().start()), ["postgres", "f"]);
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

    let mut launch = plain();
    let passfile = launch.home().join(".pgpass");
    fs::write(&passfile, format!("*:1:*:monitor:wrong\r\n127.0.0.1:{port}:*:monitor:hun\\:ter2\r\n"))
        .unwrap();
    fs::set_permissions(&passfile, fs::Permissions::from_mode(0o600)).unwrap();
    launch.environment = [("PGHOST", "127.0.0.1"), ("PGPORT", &port.to_string()), ("PGUSER", "monitor")]
        .map(|(k, v)| (k.into(), v.into()))
        .into();
    assert_eq!(connected_as(&server, launch.start()), ["monitor", "t"]);

    let launch = plain();
    let service = format!(
        "[watched]\nhost=localhost\nhostaddr=127.0.0.1\nport={port}\nuser=monitor\npassword=hun:ter2\n"
    );
    fs::write(launch.home().join(".pg_service.conf"), service).unwrap();
    let variables = [("PGSERVICE", "watched"), ("PGSSLROOTCERT", "system"), ("SSL_CERT_FILE", &authority)];
    let mut serve = launch.subcommand("serve");
    assert_eq!(connected_as(&server, launch.start_as(serve.envs(variables))), ["monitor", "t"]);
    let on_socket = with_dsn(&format!("host={} port={port} user=postgres", server.directory().display()));
    let line = refusal(on_socket.subcommand("serve").env("PGCHANNELBINDING", "require"));
    assert!(line.contains("channel binding"), "{line}");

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
    let (server, _) = guarded_server(15);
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

/// Logs in with the DSN as the warehouse would, and checks that libpq 18 fares the same.
/// Returns the server's port and the version of TLS, or else the reason for failing.
fn log_in_like_libpq(dsn: &str) -> Result<String, String> {
    const SESSION: &str = "select concat_ws(' ', current_setting('port'), version) from pg_stat_ssl where pid = pg_backend_pid()";
    let ours = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let settings = Dsn::for_warehouse(dsn, |_| None).map_err(|error| error.to_string())?;
        let client = connect_anywhere(&settings, "", |_, _| {}).await?;
        Ok(client.query_one(SESSION, &[]).await.unwrap().get::<_, String>(0))
    });
    let mut psql = Command::new(tools::postgres_prefix(18).join("bin/psql"));
    let theirs = printed(&psql.env_clear().args(["-XAtwc", SESSION, dsn]).output().unwrap());
    assert_eq!(ours.as_deref().ok(), theirs.as_deref().map(str::trim).ok(), "{dsn}: {ours:?}, {theirs:?}");
    ours
}

#[test]
fn security_settings_let_in_and_refuse_what_libpq_does() {
    let _turn = crate::turns::together();
    let (server, certificates) = guarded_server(18);
    let rules = "local all all trust\nhostssl all monitor all scram-sha-256\nhostssl all postgres all cert\nhost all app all password\n";
    fs::write(server.data().join("pg_hba.conf"), rules).unwrap();
    server.connect().run("alter role app password 'hun:ter2'; select pg_reload_conf()");
    let port = server.port;
    let base = format!("host=127.0.0.1 port={port} dbname=postgres user=monitor password=hun:ter2");
    let socket = format!("host={}", server.directory().display());
    let owner = unprivileged_user().name;
    let [authority, certificate, key] = certificates.files().map(|path| path.display().to_string());
    let [revoked, not_revoked] =
        [&certificates.revoked, &certificates.not_revoked].map(|path| path.display());
    let verified = format!("sslmode=verify-ca sslrootcert={authority}");
    let certified = format!("user=postgres sslcert={certificate} sslkey={key}");
    let foreign = Certificates::new(server.directory(), "foreign").unwrap().not_revoked;
    let lists = server.directory().join("lists");
    fs::create_dir(&lists).unwrap();
    fs::copy(&certificates.revoked, lists.join("0a1b2c3d.r0")).unwrap();
    eventually("the new rules", || server.log().contains("SIGHUP").then_some(()));

    for (settings, expected) in [
        ("channel_binding=require require_auth=scram-sha-256".into(), Ok("TLSv1.3")),
        ("user=app channel_binding=require".into(), Err("channel binding")),
        ("user=app sslmode=disable require_auth=password".into(), Ok("")),
        ("user=app sslmode=disable require_auth=scram-sha-256".into(), Err("method is password")),
        ("user=app require_auth=!password".into(), Err("method is password")),
        (format!("{socket} require_auth=!none"), Err("method is none")),
        (format!("{socket} requirepeer={owner} sslmode=verify-full"), Ok("")),
        (format!("{socket} requirepeer=root"), Err("requirepeer")),
        // A directory for a host must not turn TLS off when an address is what is dialled.
        (format!("{socket} hostaddr=127.0.0.1 user=app sslmode=require"), Ok("TLSv1.3")),
        ("user=app sslrootcert=system".into(), Err("UnknownIssuer")),
        ("user=app sslrootcert=system sslmode=prefer".into(), Err("verify-full")),
        ("ssl_max_protocol_version=TLSv1.2".into(), Ok("TLSv1.2")),
        ("sslmode=require sslnegotiation=direct sslsni=0".into(), Ok("TLSv1.3")),
        (format!("{verified} sslcrl={not_revoked}"), Ok("TLSv1.3")),
        (format!("{verified} sslcrl={not_revoked} sslmode=verify-full"), Err("not valid for name")),
        (format!("{verified} sslcrl={revoked}"), Err("Revoked")),
        (format!("{verified} sslcrl={}", foreign.display()), Err("UnknownRevocationStatus")),
        (format!("{verified} sslcrldir={}", lists.display()), Err("Revoked")),
        (format!("{certified} require_auth=none"), Ok("TLSv1.3")),
        (format!("{certified} sslcertmode=disable"), Err("client certificate")),
        ("gssencmode=require".into(), Err("gssencmode")),
    ] {
        match (log_in_like_libpq(&format!("{base} {settings}")), expected) {
            (Ok(session), Ok(tls)) => assert_eq!(session, format!("{port} {tls}").trim(), "{settings}"),
            (Err(why), Err(cause)) => {
                assert!(why.contains(cause) && !why.contains("ter2"), "{settings}: {why}");
            }
            (outcome, _) => panic!("{settings}: {outcome:?}"),
        }
    }

    server.connect().run("alter system set ssl_max_protocol_version = 'TLSv1.2'");
    server.connect().run("select pg_reload_conf()");
    eventually("the lower version", || server.log().contains("changed to \"TLSv1.2\"").then_some(()));
    let refused = log_in_like_libpq(&format!("{base} sslmode=require ssl_min_protocol_version=TLSv1.3"));
    assert!(refused.unwrap_err().contains("ProtocolVersion"));
}

/// A server that streams from `primary`, and takes read-only sessions.
fn standby_of(primary: &Postgres) -> Postgres {
    let mut standby = Postgres::create(15, &[]);
    let own_settings = fs::read(standby.data().join("postgresql.conf")).unwrap();
    fs::remove_dir_all(standby.data()).unwrap();
    let mut backup = standby.tool("pg_basebackup");
    backup.args([
        "--write-recovery-conf",
        "--no-sync",
        "--checkpoint=fast",
        "--dbname",
        &primary.url(),
        "--pgdata",
    ]);
    printed(&backup.arg(standby.data()).output().unwrap()).unwrap();
    fs::write(standby.data().join("postgresql.conf"), own_settings).unwrap();
    standby.launch();
    standby
}

#[test]
fn the_warehouse_is_the_host_that_target_session_attrs_asks_for() {
    let _turn = crate::turns::together();
    let mut primary = Postgres::start(15, &[]);
    let standby = standby_of(&primary);
    let url = |ports: [u16; 2], wanted: &str| {
        let [first, second] = ports;
        format!(
            "postgres://postgres@127.0.0.1:{first},127.0.0.1:{second}/postgres?target_session_attrs={wanted}"
        )
    };
    let standby_first = [standby.port, primary.port];
    let primary_first = [primary.port, standby.port];
    for (ports, wanted, expected) in [
        (standby_first, "any", Some(standby.port)),
        (standby_first, "read-write", Some(primary.port)),
        (standby_first, "primary", Some(primary.port)),
        (primary_first, "read-only", Some(standby.port)),
        (primary_first, "standby", Some(standby.port)),
        (primary_first, "prefer-standby", Some(standby.port)),
        ([primary.port; 2], "prefer-standby", Some(primary.port)),
        ([standby.port; 2], "read-write", None),
    ] {
        let reached = log_in_like_libpq(&url(ports, wanted));
        assert_eq!(reached.ok(), expected.map(|port| port.to_string()), "{wanted}");
    }

    let server = Postgres::start(15, &[]);
    let launch = Launch::new(&server, "--collector detail --min-precise-duration 0s");
    let agent = launch.with("--history", url(standby_first, "read-write")).start();
    let mut client = server.connect();
    client.run("select 1 as before_failover");
    wait_for(&agent, "before_failover", 1);

    // A clean stop sends the standby everything.
    primary.stop(Signal::SIGINT);
    client.run("select 1 as during_failover");
    eventually("the standby to be ruled out", || {
        agent.history_status().error.contains("it is read-only").then_some(())
    });
    standby.connect().run("select pg_promote()");
    eventually("history to recover", || agent.history_status().error.is_empty().then_some(()));
    wait_for(&agent, "during_failover", 1);
    wait_for(&agent, "before_failover", 1);
    assert!(!agent.log().contains("no effect"), "{}", agent.log());
}
