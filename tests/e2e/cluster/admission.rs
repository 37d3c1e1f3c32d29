//! Who may join, and what is said to those who may not.

use std::{fs, os::unix::fs::PermissionsExt};

use yagpcc_tests::{
    Certificates, Launch, Rollout, eventually,
    network::{OURS, OtherHost},
};

use super::{JOINED, PORT, idle, join, printed, rollout};
use crate::turns::together;

#[test]
fn only_the_token_or_a_certificate_lets_an_agent_in() {
    let (_turn, [host], rollout, foreign) =
        (together(), OtherHost::connect(), rollout(), Rollout::new(OURS[0], PORT));
    let directory = tempfile::tempdir().unwrap();
    let [ours, theirs] = ["ours", "theirs"].map(|name| Certificates::new(directory.path(), name).unwrap());
    let master = rollout.master(idle(), "mdw").with("--cluster-tls-ca", &ours.authority).start();
    let without_token = |name| {
        let mut launch = rollout.segment(idle(), name);
        launch.environment.retain(|(name, _)| !name.contains("TOKEN"));
        launch
    };
    let certified = |name, it: &Certificates| {
        without_token(name).with("--cluster-tls-cert", &it.certificate).with("--cluster-tls-key", &it.key)
    };

    let edited = directory.path().join("token");
    let token = fs::read_to_string(rollout.directory("segment").join("cluster.token")).unwrap();
    fs::write(&edited, format!("\u{feff}{}\r\n", token.trim())).unwrap();
    let by_token = join(&master, &host, rollout.segment(idle(), "a").with("--cluster-token-file", &edited));
    let _by_certificate = join(&master, &host, certified("b", &ours));
    let listening = host.inside(|| fs::read_to_string("/proc/thread-self/net/tcp").unwrap());
    assert!(
        by_token.address.is_empty()
            && listening.lines().all(|line| line.split_whitespace().nth(3) != Some("0A")),
        "{listening}"
    );

    for (launch, cause) in [
        (
            rollout
                .segment(idle(), "c")
                .with("--cluster-token-file", foreign.directory("segment").join("cluster.token")),
            "token is wrong",
        ),
        (
            rollout
                .segment(idle(), "c")
                .with("--cluster-token-file", master.launch.state().join("admin.token")),
            "token is wrong",
        ),
        (certified("c", &theirs), "10.77.0.1:1434: "),
        (foreign.segment(idle(), "c"), "certificate"),
        (rollout.segment(idle(), "a"), "pass another --hostname"),
        (rollout.segment(idle(), "mdw"), "the master's own name"),
    ] {
        let refused = host.inside(|| launch.start());
        eventually(cause, || refused.log().split_once("no master")?.1.contains(cause).then_some(()));
    }
    assert_eq!(master.cluster().hosts.iter().map(|host| &*host.name).collect::<Vec<_>>(), ["a", "b", "mdw"]);
}

#[test]
fn a_master_with_no_token_file_makes_one() {
    let (_turn, []) = (together(), OtherHost::connect());
    let master = idle().with("--cluster-listen", "127.0.0.1:1434").start();
    let segment = |flags: &str| {
        Launch::watching([], &format!("--collector procfs --role segment --master localhost {flags}"))
    };
    let refused = segment("--insecure --hostname b").start();
    let _joined = segment("--hostname a")
        .with("--cluster-token-file", master.launch.state().join("cluster.token"))
        .start();
    master.host_when("a", JOINED);
    eventually("its refusal", || refused.log().contains("token is wrong or missing").then_some(()));
}

#[test]
fn flags_that_cannot_work_are_refused_with_the_remedy() {
    let (_turn, []) = (together(), OtherHost::connect());
    for (flags, remedy) in [
        ("--role segment", "needs --master"),
        ("--master localhost", "is for --role segment"),
        ("--role segment --master localhost", "--cluster-token-file or a client certificate"),
        ("--role segment --master localhost --cluster-token-file absent", "cannot use absent"),
        ("--role segment --master 10.77.0.1 --cluster-token-file absent", "needs TLS"),
        ("--role segment --master localhost:port --insecure", "is not HOST or HOST:PORT"),
        ("--role segment --master localhost --insecure --cluster-listen 127.0.0.1:1434", "opens no port"),
        ("--role segment --master localhost --insecure --hostname a/b", "another --hostname"),
        ("--cluster-listen 10.77.0.1:1434", "`yagpcc cluster init`"),
        ("--cluster-listen 127.0.0.1:1434 --cluster-tls-ca absent", "needs --cluster-tls-cert"),
    ] {
        let said = printed(
            &Launch::watching([], &format!("--collector procfs {flags}"))
                .subcommand("serve")
                .output()
                .unwrap(),
        )
        .unwrap_err();
        assert!(said.contains(remedy), "{flags}: {said}");
    }
}

#[test]
fn init_keeps_its_secrets_private_and_overwrites_nothing() {
    let launch = idle();
    let init =
        |master| printed(&launch.command().args(["cluster", "init", "--master", master]).output().unwrap());
    assert!(init("mdw:1434").unwrap_err().contains("with no port") && init("mdw; id").is_err());
    assert!(init("mdw,::1").unwrap().contains("gpssh -f hosts"));
    let file = |name| launch.home().join("yagpcc-cluster").join(name);
    let token = fs::read(file("master/cluster.token")).unwrap();
    assert!(
        fs::read_to_string(file("segment/yagpcc.env")).unwrap().contains("=mdw:1434,[::1]:1434\n")
            && !file("segment/master.key").exists()
    );
    assert!(
        ["master", "master/master.key", "segment/cluster.token"].iter().all(|name| file(name)
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            .trailing_zeros()
            >= 6)
    );
    assert!(
        init("mdw").unwrap_err().contains("exists")
            && fs::read(file("segment/cluster.token")).unwrap() == token
    );
}
