//! Who gets a page, and who may act.

use std::{fs, net::TcpListener, process::Command};

use nix::sys::signal::Signal;
use yagpcc_present::units;
use yagpcc_tests::{Agent, Certificates, Launch, free_port, network::isolate};

use crate::{
    rig::{Level, Setup, printed},
    turns::together,
};

#[test]
fn a_page_needs_a_right_and_an_action_more() {
    let (_turn, rig) = (
        together(),
        Setup { major: 15, level: Level::Procfs }.start_with(&[], "--http-host Console.Example"),
    );
    let (agent, mut client) = (&rig.agent, rig.server.connect());
    client.start("select pg_sleep(600), 'secret'");
    let page = format!("/query/{}", units::key(rig.running(&client).query_key));
    let (get, cancel, origin) =
        (format!("GET {page}"), format!("POST {page}/cancel"), format!("Origin: http://{}", agent.console()));
    let sign_in =
        |link: &str| agent.http(&format!("GET {}", &link[link.find("/sign-in").unwrap()..]), &[], "");
    let link = agent.console_link(&["--read-only"]);
    let reply = sign_in(&link);
    let cookie = format!(
        "Cookie: a=b; {}",
        reply.headers.split_once("set-cookie: ").unwrap().1.split_once(';').unwrap().0
    );
    assert!(reply.headers.contains("HttpOnly") && sign_in(&link).code == 401, "a link works once");

    let shown = agent.http(&get, &[&cookie], "");
    assert!(
        shown.body.contains("secret")
            && !shown.body.contains("/cancel")
            && shown.headers.contains("default-src 'none'")
    );
    assert!(
        shown.body.contains("class=\"missing\" title") && shown.body.contains("class=\"sampled\" title"),
        "{}",
        shown.body
    );
    let (reader, admin, forged) = (agent.bearer("read"), agent.bearer("admin"), format!("{cookie}A"));
    for (request, headers, code) in [
        (&*get, &[][..], 401),
        (&get, &[&*forged], 401),
        (&get, &["Authorization: Bearer wrong"], 401),
        (&get, &[&cookie, "Host: rebound.example"], 421),
        (&get, &[&reader, "Host: console.example:8"], 200),
        (&cancel, &[&cookie, &origin], 403),
        (&cancel, &[&admin], 403),
        (&cancel, &[&admin, "Origin: http://127.0.0.1:1"], 403),
        (&cancel, &[&origin], 401),
        (&format!("GET {page}/cancel"), &[&admin], 200),
        ("GET /query/nonsense", &[&reader], 400),
        ("GET /history?since=soon", &[&reader], 400),
        ("GET /../admin.token", &[&reader], 404),
        ("DELETE /", &[&admin], 405),
        ("GET /ping", &["Host: any.example"], 200),
        ("GET /metrics", &["Host: any.example"], 421),
    ] {
        let reply = agent.http(request, headers, "");
        assert!(
            reply.code == code && (code == 200 || !reply.body.contains("secret")),
            "{request} with {headers:?}: {reply:?}"
        );
    }
    let form = format!("next=//elsewhere.example&code={}", &admin[admin.rfind(' ').unwrap() + 1..]);
    assert!(
        agent.http("POST /sign-in", &[&origin], &form).headers.contains("location: /\r\n")
            && !rig.running(&client).completed
    );
    assert_eq!(
        (agent.http(&cancel, &[&admin, &origin], "").code, client.receive().error.unwrap().0),
        (303, "57014".into())
    );
    assert_eq!(agent.http(&cancel, &[&admin, &origin], "").code, 409);
}

#[test]
fn the_console_has_the_apis_tls_and_gives_way_on_its_default_port() {
    let (_turn, directory) = (together(), tempfile::tempdir().unwrap());
    isolate();
    let (files, launch) = (Certificates::new(directory.path(), "a").unwrap(), |flags: &str| {
        Launch::watching([], &format!("--collector procfs {flags}"))
    });
    assert!(
        printed(&launch("--http 0.0.0.0:1433").subcommand("serve").output().unwrap())
            .unwrap_err()
            .contains("needs TLS")
    );
    let agent = launch("--http 0.0.0.0:1433 --hostname localhost")
        .with("--tls-cert", &files.certificate)
        .with("--tls-key", &files.key)
        .start();
    let mut curl = Command::new("curl");
    curl.env_clear()
        .args(["--silent", "--show-error", "--include", "--cacert"])
        .arg(&files.authority)
        .arg(agent.console_link(&[]));
    assert!(printed(&curl.output().unwrap()).unwrap().contains("; Secure"));
    agent.stop(Signal::SIGTERM);

    let _taken = TcpListener::bind("127.0.0.1:1433").unwrap();
    let agent = launch("").on_default_ports().start();
    assert!(agent.log().contains("there is no console"));
    let said = printed(&agent.cli(&["console"])).unwrap_err();
    assert!(said.contains("127.0.0.1:1433 is in use") && said.contains("--http ADDR"), "{said}");
}

#[test]
fn signing_out_ends_one_cookie_for_good() {
    let _turn = together();
    let launch = Launch::watching([], "--collector procfs --history off");
    let agent = launch.with("--http", format!("127.0.0.1:{}", free_port())).start();
    let origin = format!("Origin: http://{}", agent.console());
    let sign_in = |right: &str, headers: &[&str]| {
        let token = agent.bearer(right).rsplit(' ').next().unwrap().to_owned();
        let reply = agent.http("POST /sign-in", &[&[&*origin], headers].concat(), &format!("code={token}"));
        format!("Cookie: {}", reply.headers.split_once("set-cookie: ").unwrap().1.split_once(';').unwrap().0)
    };
    let [signed_out, replaced, other, reader] =
        ["admin", "admin", "admin", "read"].map(|right| sign_in(right, &[]));
    let codes = |agent: &Agent| {
        [&signed_out, &replaced, &other, &reader]
            .map(|cookie| agent.http("GET /sessions", &[cookie], "").code)
    };
    assert_eq!(codes(&agent), [200; 4]);

    sign_in("admin", &[&replaced]);
    assert_eq!(agent.http("POST /sign-out", &[&origin, &signed_out], "").code, 303);
    assert_eq!(agent.http("POST /session/1/terminate", &[&origin, &signed_out], "").code, 401);
    assert_eq!(codes(&agent), [401, 401, 200, 200]);

    let agent = agent.stop(Signal::SIGKILL).start();
    assert_eq!(codes(&agent), [401, 401, 200, 200]);
    let stored = fs::read_to_string(agent.launch.state().join("console-sessions")).unwrap();
    assert!(!stored.contains(other.split_once('=').unwrap().1));

    let launch = agent.stop(Signal::SIGTERM);
    fs::remove_file(launch.state().join("admin.token")).unwrap();
    assert_eq!(codes(&launch.start()), [401, 401, 401, 200]);
}

#[test]
fn every_port_can_be_turned_off() {
    let _turn = together();
    isolate();
    let idle = |flags: &str| {
        Launch::watching([], &format!("--collector procfs --history off {flags}")).on_default_ports()
    };
    let with_file = |launch: Launch, text: &str| {
        let path = launch.home().join("config.yaml");
        fs::write(&path, text).unwrap();
        launch.with("--config", path)
    };
    let all_off = idle("--listen off --http off --ping off --upstream-listen off --cluster-listen off");
    let by_flags = with_file(
        all_off,
        "http: 127.0.0.1:1\nping: 127.0.0.1:2\nupstream_listen: 127.0.0.1:3\ncluster_listen: 127.0.0.1:4",
    );
    let mut by_variable = idle("--listen off");
    by_variable.environment.push(("YAGPCC_HTTP".into(), "OFF".into()));
    for launch in [by_flags, by_variable, with_file(idle(""), "listen: off\nhttp: off")] {
        let agent = launch.start();
        let sockets = procfs::process::Process::new(agent.pid()).unwrap().tcp().unwrap();
        assert!(sockets.is_empty(), "{sockets:?}");
        let said = printed(&agent.cli(&["console"])).unwrap_err();
        assert!(said.contains("started with --http off"), "{said}");
    }
}
