//! Who gets a page, and who may act.

use std::{net::TcpListener, process::Command};

use yagpcc_agent::present::units;
use yagpcc_tests::{Certificates, Launch, network::isolate};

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
    let (reader, admin, later) = (agent.bearer("read"), agent.bearer("admin"), cookie.replace("=1", "=2"));
    for (request, headers, code) in [
        (&*get, &[][..], 401),
        (&get, &[&*later], 401),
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
    agent.stop(nix::sys::signal::Signal::SIGTERM);

    let _taken = TcpListener::bind("127.0.0.1:1433").unwrap();
    let agent = launch("").on_default_ports().start();
    assert!(
        agent.log().contains("there is no console")
            && printed(&agent.cli(&["console"])).unwrap_err().contains("--http ADDR")
    );
}
