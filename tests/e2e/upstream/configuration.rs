//! Starting from upstream's file, as upstream is started.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
};

use tonic::{Code, transport::Channel};
use yagpcc_proto::{
    GetGpSessionsReq, get_gp_info_client::GetGpInfoClient, set_query_info_client::SetQueryInfoClient,
};
use yagpcc_tests::{Agent, Launch, Postgres, eventually, extension::Process, network::isolate};

use super::KEY;
use crate::{rig::printed, turns::together};

/// Keys that give the test paths of its own, since all tests would share upstream's default ones.
const PATHS: &str = "uds_file: frames.sock\nsocket_file: grpc.sock\nlockfile: upstream.lock\n";

fn write(launch: &Launch, name: &str, text: &str) {
    fs::write(launch.home().join(name), text).unwrap();
}

/// Lists sessions at this address with no token, and returns the client if that is allowed.
fn list(agent: &Agent, address: &str) -> Result<GetGpInfoClient<Channel>, Code> {
    let channel =
        agent.runtime.block_on(Channel::from_shared(format!("http://{address}")).unwrap().connect());
    let mut client = GetGpInfoClient::new(channel.map_err(|_| Code::Unavailable)?);
    agent
        .call(client.get_gp_sessions(GetGpSessionsReq::default()))
        .map(|_| client)
        .map_err(|status| status.code())
}

#[test]
fn upstreams_file_serves_with_no_command_and_opens_its_port_only_when_told_to() {
    let _turn = together();
    isolate();
    let server = Postgres::start(15, &[]);
    let launch = Launch::watching([], "").on_default_ports();
    let port: u16 = server.connect().value("show port");
    let file = format!(
        "\u{feff}# The master\r\nrole: master\r\nlisten_port: \"2432\"\r\nsegment_pull_threads: 2\r\nmaster_connection:\r\n  addrs:\r\n  - 127.0.0.1:{port}\r\n  \
         user: postgres\r\n  sslmode: allow\r\n{PATHS}cluster_id: from-file\r\nhostname: from-file\r\ncollector: lean\r\ndata_dir: {}\r\n",
        server.data().display()
    );
    write(&launch, "yagpcc.yaml", &file);
    let agent = launch.clone().start_as(launch.command().env("YAGPCC_HOSTNAME", "from-variable"));
    let log = agent.log();
    assert!(
        log.contains("line 3: upstream listens on every interface") && log.contains("`insecure: true`"),
        "{log}"
    );
    assert_eq!(log.matches("segment_pull_threads has no effect").count(), 1);
    assert_eq!(
        ["127.0.0.1:2432", "127.0.0.2:2432"].map(|address| list(&agent, address).unwrap_err()),
        [Code::Unauthenticated, Code::Unavailable]
    );
    let client = server.connect();
    let session = eventually("a session, with its row", || {
        agent.session(client.pid).filter(|session| session.data_quality.as_ref().unwrap().stale.is_empty())
    });
    assert_eq!((&*session.cluster_id, &*session.hostname), ("from-file", "from-variable"));
    assert_eq!(
        server.connect().value::<String>(
            "select min(host(client_addr)) from pg_stat_activity where application_name = 'yagpcc'"
        ),
        "127.0.0.1"
    );
    assert!(File::open(launch.home().join("upstream.lock")).unwrap().try_lock().is_err());

    let mut ping = TcpStream::connect("[::1]:1435").unwrap();
    ping.write_all(b"GET /ping HTTP/1.0\r\n\r\n").unwrap();
    let mut reply = String::new();
    ping.read_to_string(&mut reply).unwrap();
    assert!(reply.contains(" 200 ") && reply.contains("\r\n\r\n0; "), "{reply}");
    let socket =
        tonic::transport::Endpoint::from_shared(format!("unix:{}/grpc.sock", launch.home().display()))
            .unwrap();
    let mut events = SetQueryInfoClient::new(agent.runtime.block_on(socket.connect()).unwrap());
    agent.call(events.set_metric_query(Process::backend(KEY, "select 1").events()[0].clone())).unwrap();
    let report = printed(&agent.cli(&["doctor"])).unwrap();
    assert!(
        report.contains("yagpcc.yaml has no errors")
            && report.contains("has sent 1 events")
            && report.contains("no effect"),
        "{report}"
    );

    agent.stop(nix::sys::signal::Signal::SIGTERM);
    write(&launch, "other.yaml", &format!("{file}insecure: yes\n"));
    let agent = launch.clone().start_as(launch.command().args([
        "--config",
        "other.yaml",
        "--cluster-id",
        "from-flag",
    ]));
    list(&agent, "127.0.0.2:2432").unwrap();
    assert_eq!(eventually("the session", || agent.session(client.pid)).cluster_id, "from-flag");
}

#[test]
fn a_segments_file_needs_no_master_and_says_how_to_get_one() {
    let _turn = together();
    isolate();
    let launch = Launch::watching([], "").on_default_ports();
    write(
        &launch,
        "yagpcc.yaml",
        &format!("{PATHS}collector: procfs\ndata_dir: .\napp:\n  logging:\n    file: log\n"),
    );
    let agent = launch.clone().start_as(&mut launch.command());
    assert!(agent.log().contains("no master gets this host's figures"), "{}", agent.log());
    agent.stop(nix::sys::signal::Signal::SIGTERM);
}

#[test]
fn doctor_refuses_what_would_stop_the_agent_at_its_start() {
    let _turn = together();
    let launch = Launch::watching([], "");
    write(&launch, "junk.pem", "junk");
    for (file, cause) in [
        ("tls_cert: absent.pem\ntls_key: junk.pem", "absent.pem"),
        ("tls_cert: junk.pem\ntls_key: junk.pem", "no matching PEM"),
        ("master: mdw", "--master is for --role segment"),
        ("cluster_listen: 0.0.0.0:0", "needs TLS"),
        ("cluster_listen: 127.0.0.1:0\ncluster_token_file: absent.token", "absent.token"),
        ("cluster_listen: 127.0.0.1:0\ncluster_tls_ca: junk.pem", "needs --cluster-tls-cert"),
        (
            "cluster_listen: 127.0.0.1:0\ncluster_tls_cert: junk.pem\ncluster_tls_key: junk.pem",
            "no matching PEM",
        ),
        ("cluster_listen: 127.0.0.1:0\nhostname: a/b c", "pass another --hostname"),
    ] {
        write(&launch, "ours.yaml", &format!("role: master\ndata_dir: .\n{file}\n"));
        let report = printed(&launch.command().args(["doctor", "--config", "ours.yaml"]).output().unwrap());
        assert!(report.as_ref().is_err_and(|said| said.contains(cause)), "{file}: {report:?}");
        let said = crate::command_line::refusal(launch.command().args(["serve", "--config", "ours.yaml"]));
        assert!(said.contains(cause), "{file}: {said}");
    }
    assert!(!launch.state().exists());
}

#[test]
fn a_bad_file_starts_nothing_and_both_commands_list_its_errors() {
    let _turn = together();
    let launch = Launch::watching([], "");
    let run = |arguments: &[&str]| printed(&launch.command().args(arguments).output().unwrap()).unwrap_err();
    assert!(
        run(&[]).contains("Usage:")
            && run(&["--config", "none.yaml"]).contains("none.yaml: it cannot be read")
    );
    write(&launch, "yagpcc.yaml", "rol: master\n\nping_port: \"\\e[2J\"\n");
    for arguments in [&[][..], &["serve", "--config", "yagpcc.yaml"], &["doctor"]] {
        let said = run(arguments);
        assert!(
            said.contains("line 1: rol is no key; the nearest is role")
                && said.contains("line 3: ping_port")
                && !said.contains('\x1b'),
            "{said}"
        );
    }
    write(&launch, "yagpcc.yaml", "arch_config: {queries_file: nowhere/q.json}");
    assert!(run(&["doctor"]).contains("is in no directory that exists"));
    fs::set_permissions(
        launch.home().join("yagpcc.yaml"),
        std::os::unix::fs::PermissionsExt::from_mode(0o666),
    )
    .unwrap();
    assert!(run(&[]).contains("every user can change it") && !launch.state().exists());
}

#[test]
fn a_bad_variable_is_refused_even_if_the_file_has_its_key() {
    let _turn = together();
    let launch = Launch::watching([], "");
    write(&launch, "ours.yaml", "collector: procfs\ninsecure: true\n");
    for (variable, flag) in [("YAGPCC_COLLECTOR", "--collector"), ("YAGPCC_INSECURE", "--insecure")] {
        let mut serve = launch.command();
        // The missing directory stops an agent that gets past the variable.
        serve.args(["serve", "--config", "ours.yaml", "--data-dir", "absent"]).env(variable, "flase");
        let said = printed(&serve.output().unwrap()).unwrap_err();
        assert!(said.contains(&format!("invalid value 'flase' for '{flag}")), "{said}");
    }
}
