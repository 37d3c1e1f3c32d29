//! Who may call what, tried with grpcurl, which shares no code with us and learns the API by reflection.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    process::Command,
};

use serde_json::{Value, json};
use yagpcc_tests::{Agent, Certificates, Launch, Postgres, eventually, tools, unprivileged_user};

use crate::rig::{Described, Rig, Setup, tests_for};

tests_for! {
    together [a_foreign_client_can_make_every_call]
    detail: 15 Detail, lean: 15 Lean, procfs: 15 Procfs,
}

const LIST: &str = "yagpcc.GetGPInfo/GetGPSessions";
const TERMINATE: &str = "yagpcc.ActionService/TerminateSession";

fn grpcurl(options: &[&str]) -> Command {
    assert!(tools::grpcurl().exists(), "grpcurl is not installed; `cargo xtask test` installs it");
    let mut command = Command::new(tools::grpcurl());
    command.env_clear().current_dir("/").args(["-connect-timeout", "3"]).args(options);
    command
}

/// The reply, or what grpcurl says went wrong.
fn call(mut grpcurl: Command, address: &str, method: &str, request: &Value) -> Result<Value, String> {
    let output = grpcurl.args(["-d", &request.to_string(), address, method]).output().unwrap();
    if output.status.success() {
        Ok(serde_json::from_slice(&output.stdout).unwrap())
    } else {
        Err(String::from_utf8(output.stderr).unwrap())
    }
}

fn bearer(agent: &Agent, name: &str) -> String {
    format!("authorization: Bearer {}", fs::read_to_string(agent.launch.state().join(name)).unwrap().trim())
}

/// How reading and acting fare: "ok", a status code, or "no connection".
fn rights(address: &str, grpcurl: impl Fn() -> Command) -> [&'static str; 2] {
    [(LIST, json!({})), (TERMINATE, json!({"session_key": {"sess_id": 1}}))].map(|(method, request)| {
        let Err(error) = call(grpcurl(), address, method, &request) else { return "ok" };
        ["Unauthenticated", "PermissionDenied"]
            .into_iter()
            .find(|code| error.contains(code))
            .unwrap_or("no connection")
    })
}

fn a_foreign_client_can_make_every_call(setup: Setup) {
    let rig = setup.start_with(&[], "");
    let (mut client, admin) = (rig.server.connect(), bearer(&rig.agent, "admin.token"));
    client.start("select pg_sleep(60)");
    rig.running(&client);
    let try_call = |method: &str, request| {
        call(
            grpcurl(&["-plaintext", "-H", &admin]),
            &rig.agent.address,
            &format!("yagpcc.{method}"),
            &request,
        )
    };
    let call = |method: &str, request| try_call(method, request).unwrap();

    let selected = json!({"field": [{"field_name": "QUERY_QUERY_TEXT"}, {"field_name": "TOTAL_RSS", "order": "SORT_DESC"}]});
    let row = call("GetGPInfo/GetGPQueries", selected)["sessionsState"][0].take();
    assert_eq!(
        (&row["runningQueryInfo"], &row["sessionInfo"]),
        (&json!({"queryText": "select pg_sleep(60)"}), &Value::Null)
    );
    let (query, session) =
        (json!({"query_key": row["runningQuery"]}), json!({"session_key": row["sessionKey"]}));
    assert_eq!(
        call("GetGPInfo/GetGPSessions", json!({}))["sessionsState"][0]["sessionKey"],
        row["sessionKey"]
    );
    assert_eq!(
        call("GetGPInfo/GetGPSession", session.clone())["sessionsState"]["sessionInfo"]["pid"],
        client.pid.to_string()
    );
    assert_eq!(
        call("GetGPInfo/GetGPQuery", query.clone())["queriesData"]["queryStat"]["queryStatus"],
        "QUERY_STATUS_START"
    );
    assert!(
        call("GetGPInfo/GetTotalSessionsStat", json!({}))["sessionsStat"]
            .as_array()
            .unwrap()
            .iter()
            .any(|stat| stat["state"] == "active")
    );

    let moved = try_call(
        "ActionService/MoveQueryToResourceGroup",
        json!({"query_key": row["runningQuery"], "resource_group_name": "g"}),
    );
    assert!(moved.unwrap_err().contains("FailedPrecondition"));
    for (method, request, sqlstate) in [
        ("ActionService/TerminateQuery", query, "57014"),
        ("ActionService/TerminateSession", session, "57P01"),
    ] {
        assert_eq!(call(method, request)["statusCode"], "TERMINATE_RESPONSE_STATUS_CODE_SUCCESS");
        assert_eq!(client.receive().error.unwrap().0, sqlstate);
    }
    assert!(rig.agent.log().contains(" with the admin token: done"));
}

#[test]
fn tcp_needs_a_token_and_the_socket_knows_its_callers() {
    let _turn = crate::turns::together();
    let Rig { agent, server: _server } = Setup::AUTO.start_with(&[], "");
    let (read, admin) = (bearer(&agent, "read.token"), bearer(&agent, "admin.token"));
    for (header, expected) in [
        ("x: y", ["Unauthenticated"; 2]),
        ("authorization: Bearer ", ["Unauthenticated"; 2]),
        (&admin[..admin.len() - 1], ["Unauthenticated"; 2]),
        (&read, ["ok", "PermissionDenied"]),
        (&admin.replace("Bearer", "bearer"), ["ok"; 2]),
    ] {
        assert_eq!(rights(&agent.address, || grpcurl(&["-plaintext", "-H", header])), expected, "{header}");
    }
    let health =
        call(grpcurl(&["-plaintext"]), &agent.address, "grpc.health.v1.Health/Check", &json!({})).unwrap();
    assert_eq!(health["status"], "SERVING");

    let socket = format!("unix://{}/yagpcc.sock", agent.launch.state().display());
    for (uid, header, expected) in [
        (0, "x: y", ["ok"; 2]),
        (unprivileged_user().uid.as_raw(), "x: y", ["ok"; 2]),
        (12_345, "x: y", ["Unauthenticated"; 2]),
        (12_345, &read, ["ok", "PermissionDenied"]),
    ] {
        let as_user = || {
            let mut command = grpcurl(&["-plaintext", "-H", header]);
            command.uid(uid);
            command
        };
        assert_eq!(rights(&socket, as_user), expected, "{uid}");
    }
    for name in ["read.token", "admin.token"] {
        assert_eq!(
            fs::metadata(agent.launch.state().join(name)).unwrap().permissions().mode() & 0o777,
            0o600
        );
    }

    // Tokens outlive a restart, and may be replaced with an editor.
    let launch = agent.stop(nix::sys::signal::Signal::SIGTERM);
    fs::write(launch.state().join("read.token"), "\u{feff}chosen-by-hand\r\n").unwrap();
    let agent = launch.start();
    assert_eq!(rights(&agent.address, || grpcurl(&["-plaintext", "-H", &admin])), ["ok"; 2]);
    assert_eq!(
        rights(&agent.address, || grpcurl(&["-plaintext", "-H", "authorization: Bearer chosen-by-hand"]))[0],
        "ok"
    );
}

#[test]
fn tls_mutual_tls_and_insecure() {
    let _turn = crate::turns::together();
    let server = Postgres::start(15, &[]);
    let [ours, foreign] =
        ["ours", "foreign"].map(|name| Certificates::new(server.directory(), name).unwrap());
    let [authority, certificate, key] = ours.files().map(|path| path.to_str().unwrap());
    let [_, foreign_certificate, foreign_key] = foreign.files().map(|path| path.to_str().unwrap());
    let with_tls =
        || Launch::new(&server, "--collector procfs").with("--tls-cert", certificate).with("--tls-key", key);

    for (launch, mutual) in [(with_tls(), false), (with_tls().with("--tls-ca", authority), true)] {
        let agent = launch.start();
        let (address, admin) =
            (agent.address.replace("127.0.0.1", "localhost"), bearer(&agent, "admin.token"));
        let fares =
            |options: &[&str]| rights(&address, || grpcurl(&[&["-cacert", authority], options].concat()))[1];
        assert_eq!(fares(&["-H", &admin, "-cert", certificate, "-key", key]), "ok");
        assert_eq!(fares(&["-cert", certificate, "-key", key]), "Unauthenticated");
        for client in
            [&["-H", &admin][..], &["-H", &admin, "-cert", foreign_certificate, "-key", foreign_key]]
        {
            assert_eq!(fares(client), if mutual { "no connection" } else { "ok" });
        }
        assert_eq!(rights(&address, || grpcurl(&["-plaintext", "-H", &admin])), ["no connection"; 2]);
        assert_eq!(agent.log().contains("with certificate sha256:"), mutual);

        let token = agent.launch.state().join("read.token");
        let options = [
            "--addr",
            &address,
            "--tls-ca",
            authority,
            "--tls-cert",
            certificate,
            "--tls-key",
            key,
            "--token-file",
            token.to_str().unwrap(),
        ];
        assert!(agent.cli(&[&["sessions"], &options[..]].concat()).status.success());
    }

    let agent = Launch::new(&server, "--insecure").start();
    assert_eq!(rights(&agent.address, || grpcurl(&["-plaintext"])), ["ok"; 2]);
    let client = server.connect();
    // A poll can find the session before the record of its login has been read.
    eventually("a session at detail", || {
        agent.session(client.pid).filter(|session| session.quality().collector_level == "detail")
    });
}
