//! The framed socket, with senders that misbehave.

use std::{
    fs,
    io::{Read, Write},
    os::unix::{fs::MetadataExt, net::UnixStream},
    time::Duration,
};

use nix::sys::signal::Signal;
use prost::Message;
use yagpcc_proto::{QueryKey, ext::v1::ExtensionCounts};
use yagpcc_tests::{
    Launch, Postgres, eventually,
    extension::{Process, frame},
    unprivileged_user,
};

use super::{KEY, alone, listening, send, socket, stat_when};
use crate::{
    rig::{Described, printed},
    turns::together,
};

#[test]
fn a_bad_frame_harms_no_other_sender() {
    let _turn = together();
    let agent = alone("--max-message-size 2MiB");
    let connect = |bytes: &[u8]| {
        let mut stream = UnixStream::connect(socket(&agent.launch)).unwrap();
        stream
            .set_read_timeout(Some(Duration::from_secs(30)))
            .and_then(|()| stream.write_all(bytes))
            .unwrap();
        stream
    };
    let query = |ssid, text: &str| Process::backend(QueryKey { ssid, ..KEY }, text).events();
    let slow = frame(None, &query(1, "select 'slow'")[0].encode_to_vec());
    let mut split = connect(&slow[..1]);
    drop([connect(&slow[..2]), connect(&slow[..20]), connect(&[])]);
    for refused in [
        u32::MAX.to_le_bytes().to_vec(),
        (3_u32 << 20).to_le_bytes().into(),
        frame(None, &[0xff; 9]),
        frame(Some(2), &[0xff]),
    ] {
        assert_eq!(connect(&refused).read(&mut [0]).unwrap(), 0, "it is closed at once");
    }
    let after_others = frame(None, &query(2, "select 'third'")[0].encode_to_vec());
    connect(&[frame(Some(1), b"nodes"), frame(Some(9), &[]), frame(None, &[]), after_others].concat());
    let long = format!("select '{}'", "é".repeat(400_000));
    send(&agent, &query(3, &long));
    assert!(stat_when(&agent, QueryKey { ssid: 3, ..KEY }, |it| it.completed).text() == long);

    slow[1..].iter().for_each(|&byte| split.write_all(&[byte]).unwrap());
    assert_eq!(
        [1, 2].map(|ssid| stat_when(&agent, QueryKey { ssid, ..KEY }, |_| true).text().to_owned()),
        ["select 'slow'", "select 'third'"]
    );
    assert_eq!(
        agent.status().extension,
        Some(ExtensionCounts { messages: 6, dropped: 0, skipped: 2, refused: 7 })
    );
    assert_eq!(agent.log().matches("is refused").count(), 1);

    let stalled: Vec<_> = (0..400).map(|_| connect(&slow[..9])).collect();
    send(&agent, &query(4, "select 4"));
    stat_when(&agent, QueryKey { ssid: 4, ..KEY }, |it| it.completed);
    assert!(procfs::process::Process::new(agent.pid()).unwrap().fd_count().unwrap() < stalled.len());
    assert!(
        agent
            .http("GET /metrics", &[], "")
            .body
            .contains("yagpcc_extension_messages_total{outcome=\"skipped\"} 2\n")
    );
}

#[test]
fn the_socket_is_the_servers_users_alone_and_replaces_only_a_dead_one() {
    let _turn = together();
    let mut server = Postgres::create(15, &[]);
    let agent = listening(Launch::new(&server, "--collector procfs"));
    let path = socket(&agent.launch);
    let access = || fs::metadata(&path).map(|it| (it.uid(), it.mode() & 0o777)).ok();
    assert_eq!(access(), Some((0, 0o600)));
    server.launch();
    let owners = Some((unprivileged_user().uid.as_raw(), 0o600));
    eventually("it to be given to the server's user", || (access() == owners).then_some(()));

    for (taken, cause) in
        [(path.clone(), "another agent listens"), (agent.launch.home().join("log"), "other than a socket")]
    {
        let second = Launch::watching([], "--collector procfs").with("--extension-socket", taken);
        assert!(printed(&second.subcommand("serve").output().unwrap()).unwrap_err().contains(cause));
    }
    let again = agent.stop(Signal::SIGKILL).start();
    assert_eq!(access(), owners);
    let _home = again.stop(Signal::SIGTERM);
    assert_eq!(access(), None);
}
