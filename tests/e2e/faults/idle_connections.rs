//! Idle connections by the thousand, and the health service that checkers keep one open for.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    time::Duration,
};

use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    signal::Signal,
};
use procfs::net::TcpState;
use tonic::{Request, transport::Endpoint};
use yagpcc_proto::ext::v1::{GetStatusRequest, agent_client::AgentClient};
use yagpcc_tests::{Agent, Certificates, Launch, eventually, free_port, tools};

use crate::{rig::printed, turns::together};

/// More than any listener but the cluster's holds.
const FLOOD: usize = 1200;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const HALF_HEADERS: &[u8] = b"GET /ping HTTP/1.1\r\nHost: loc";
const HALF_HANDSHAKE: &[u8] = b"\x16\x03\x01\x02\x00\x01\x00";
const PING: &[u8] = b"GET /ping HTTP/1.1\r\nHost: localhost\r\n\r\n";
/// The message that answers a health check.
const SERVING: &[u8] = b"\0\0\0\0\x02\x08\x01";

/// The preface, and a health check as a frame of headers and a frame of data.
fn health_check() -> Vec<u8> {
    let headers = b"\x83\x86\x04\x1c/grpc.health.v1.Health/Check\x5f\x10application/grpc";
    let length = u8::try_from(headers.len()).unwrap();
    [PREFACE, &[0, 0, length, 1, 4, 0, 0, 0, 1], headers, &[0, 0, 5, 0, 1, 0, 0, 0, 1], &[0; 5]].concat()
}

fn connect(address: &str, greeting: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(45))).unwrap();
    // The agent may have closed it already.
    let _ = stream.write_all(greeting);
    stream
}

fn flood(address: &str, greetings: &[&[u8]]) -> Vec<TcpStream> {
    greetings.iter().cycle().take(FLOOD).map(|greeting| connect(address, greeting)).collect()
}

/// A process that is ended when this is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn flood_socket_as_another_user(agent: &Agent) -> Running {
    let script = r#"$| = 1; my @held = map { IO::Socket::UNIX->new($ARGV[0]) or die $! } 1 .. $ARGV[1]; print "ready\n"; <STDIN>"#;
    let mut perl = Command::new("perl");
    perl.args(["-MIO::Socket::UNIX", "-e", script])
        .arg(agent.launch.state().join("yagpcc.sock"))
        .arg(FLOOD.to_string());
    perl.env_clear().uid(12_345).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut running = Running(perl.spawn().unwrap());
    let said = BufReader::new(running.0.stdout.take().unwrap()).lines().next();
    assert_eq!(said.unwrap().unwrap(), "ready");
    running
}

fn grpcurl(arguments: &[&str]) -> Command {
    let mut command = Command::new(tools::grpcurl());
    command.env_clear().arg("-plaintext").args(arguments);
    command
}

/// The clients' ports of the connections that the agent holds at an address, as the kernel lists them.
fn clients_of(address: &str) -> BTreeSet<u16> {
    let address: SocketAddr = address.parse().unwrap();
    let all = procfs::net::tcp().unwrap().into_iter();
    all.filter(|entry| entry.local_address == address && entry.state == TcpState::Established)
        .map(|entry| entry.remote_address.port())
        .collect()
}

#[test]
fn idle_connections_lock_nobody_out_and_are_closed() {
    let _turn = together();
    let (_, max_open_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, max_open_files, max_open_files).unwrap();
    let [ping, upstream] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    let cluster_port = free_port();
    let cluster = format!("127.0.0.1:{cluster_port}");
    let launch = Launch::watching([], "--collector procfs --history off");
    let tls = Certificates::new(launch.home(), "cluster").unwrap();
    let agent = launch
        .with("--ping", &ping)
        .with("--upstream-listen", &upstream)
        .with("--cluster-listen", &cluster)
        .with("--cluster-tls-cert", &tls.certificate)
        .with("--cluster-tls-key", &tls.key)
        .start();
    let token_file = agent.launch.state().join("read.token");

    // Two clients that stay idle throughout: one has shown a token, and one watches the agent's health.
    let endpoint = Endpoint::from_shared(format!("http://{}", agent.address)).unwrap();
    let mut with_token = AgentClient::new(agent.runtime.block_on(endpoint.connect()).unwrap());
    let mut request = Request::new(GetStatusRequest {});
    let bearer = format!("Bearer {}", fs::read_to_string(&token_file).unwrap().trim());
    request.metadata_mut().insert("authorization", bearer.parse().unwrap());
    agent.call(with_token.get_status(request)).unwrap();
    let watched = agent.launch.home().join("watched");
    let mut watch = grpcurl(&[&agent.address, "grpc.health.v1.Health/Watch"]);
    let _watcher =
        Running(watch.stdout(File::create(&watched).unwrap()).stderr(Stdio::null()).spawn().unwrap());
    let wait_for_status = |status: &str| {
        eventually(status, || {
            fs::read_to_string(&watched).ok()?.contains(&format!("\"{status}\"")).then_some(())
        });
    };
    wait_for_status("SERVING");
    let established = clients_of(&agent.address);
    assert_eq!(established.len(), 2);

    let health_check = health_check();
    let mut checker = connect(&agent.address, &health_check);
    let mut reply = Vec::new();
    while !reply.ends_with(SERVING) {
        let mut byte = [0];
        checker.read_exact(&mut byte).unwrap();
        reply.extend(byte);
    }
    let _on_cluster = flood(&cluster, &[b"", HALF_HANDSHAKE]);
    let _on_upstream = flood(&upstream, &[b"", PREFACE]);
    let _on_ping = flood(&ping, &[b"", HALF_HEADERS, PING]);
    let _on_console = flood(&agent.console(), &[b"", HALF_HEADERS, PING]);
    let _on_api = flood(&agent.address, &[b"", PREFACE, &health_check]);
    let _on_socket = flood_socket_as_another_user(&agent);
    let late = [connect(&agent.address, b""), connect(&agent.console(), b""), connect(&ping, HALF_HEADERS)];

    printed(&agent.cli(&["sessions"])).unwrap();
    printed(&agent.cli(&[
        "sessions",
        "--addr",
        &agent.address,
        "--token-file",
        token_file.to_str().unwrap(),
    ]))
    .unwrap();
    assert_eq!([agent.http("GET /metrics", &[], "").code, agent.http("GET /ping", &[], "").code], [200; 2]);
    let reply = BufReader::new(connect(&ping, PING)).lines().next();
    assert_eq!(reply.unwrap().unwrap(), "HTTP/1.1 200 OK");
    let segment = Launch::watching([], "--collector procfs --role segment --hostname joiner")
        .on_default_ports()
        .with("--master", format!("localhost:{cluster_port}"))
        .with("--cluster-tls-ca", &tls.authority)
        .with("--cluster-token-file", agent.launch.state().join("cluster.token"))
        .start();
    agent.host_when("joiner", crate::cluster::JOINED);

    for mut stream in late {
        let outcome = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(outcome, Ok(_) | Err(ErrorKind::ConnectionReset)), "{outcome:?}");
    }
    eventually("only the joiner to be left", || (clients_of(&cluster).len() == 2).then_some(()));
    assert!(clients_of(&agent.address).is_superset(&established));
    drop(segment);

    // Thousands were closed, and the log has a line or two for each listener.
    let log = agent.log();
    for listener in ["--http", "--ping", "--upstream-listen", "yagpcc.sock"] {
        assert_eq!(log.matches(&format!("{listener} is at its limit")).count(), 1, "{listener}");
    }
    assert_eq!(log.matches("--listen closed a connection").count(), 1);

    let _launch = agent.stop(Signal::SIGTERM);
    wait_for_status("NOT_SERVING");
}

#[test]
fn health_knows_every_service_that_reflection_lists() {
    let _turn = together();
    let agent = Launch::watching([], "--collector procfs --history off").start();
    let listed = printed(&grpcurl(&[&agent.address, "list"]).output().unwrap()).unwrap();
    assert!(listed.lines().count() > 10, "{listed}");
    let check = |service: &str| {
        let request = format!(r#"{{"service": "{service}"}}"#);
        printed(&grpcurl(&["-d", &request, &agent.address, "grpc.health.v1.Health/Check"]).output().unwrap())
    };
    for service in listed.lines() {
        assert!(check(service).is_ok_and(|reply| reply.contains("\"SERVING\"")), "{service}");
    }
    assert!(check("yagpcc.Absent").unwrap_err().contains("NotFound"));
}
