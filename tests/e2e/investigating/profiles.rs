//! Profiles of real backends, against what procfs says of them.

use std::{
    fs,
    process::{Command, Stdio},
};

use nix::sys::signal::Signal;
use prost::Message;
use tonic::{Code, Status, transport::Channel};
use yagpcc_present::units;
use yagpcc_proto::{
    SessionKey,
    ext::v1::{
        ExportProfileRequest, ListProfilesRequest, Profile, ProfileFormat, ProfileRequest, ProfileState,
        StartProfileRequest, profiles_client::ProfilesClient, start_profile_request::Target,
    },
};
use yagpcc_tests::{
    Agent, Launch, Postgres, Rollout, cpu_seconds, eventually,
    network::{OURS, OtherHost},
    signal,
};

use crate::{
    cluster::{PORT, join},
    rig::{Described, Level, Rig, Setup, assert_near, printed, tests_for},
    turns::together,
};

tests_for! {
    alone [stacks_are_the_targets_alone_and_whole]
    stripped: 15 Detail, with_symbols: 18 Lean,
}

tests_for! {
    together [a_sleep_is_sampled_where_it_began, system_calls_are_counted_by_file]
    detail: 15 Detail, lean_12: 12 Lean, lean_18: 18 Lean,
}

const HASHES: &str = "select count(md5(g::text)) from (select generate_series(1, 2000000000) g) x";
const ROOTS: &str = "select count(sqrt(g::numeric)) from (select generate_series(1, 2000000000) g) x";

fn profiles(agent: &Agent) -> ProfilesClient<Channel> {
    ProfilesClient::new(agent.channel.clone())
}

pub fn request(target: Target, seconds: u32) -> StartProfileRequest {
    StartProfileRequest { target: Some(target), seconds, ..StartProfileRequest::default() }
}

pub fn begin(agent: &Agent, request: StartProfileRequest) -> Result<u64, Status> {
    agent.call(profiles(agent).start_profile(request)).map(|profile| profile.id)
}

#[track_caller]
pub fn profile_when(agent: &Agent, id: u64, wanted: impl Fn(&Profile) -> bool) -> Profile {
    eventually("the profile to get there", || {
        agent.call(profiles(agent).get_profile(ProfileRequest { id })).ok().filter(&wanted)
    })
}

#[track_caller]
pub fn over(agent: &Agent, id: u64) -> Profile {
    profile_when(agent, id, |it| matches!(it.state(), ProfileState::Done | ProfileState::Failed))
}

#[track_caller]
pub fn stop(agent: &Agent, id: u64) -> Profile {
    agent.call(profiles(agent).stop_profile(ProfileRequest { id })).unwrap();
    over(agent, id)
}

pub fn samples(profile: &Profile) -> u64 {
    profile.hosts.iter().map(|host| host.samples).sum()
}

pub struct Folded(String);

impl Folded {
    pub fn of(agent: &Agent, id: u64, per_segment: bool) -> Self {
        let request = ExportProfileRequest { id, format: ProfileFormat::Folded.into(), per_segment };
        let mut pieces = agent.call(profiles(agent).export_profile(request)).unwrap();
        let pieces = std::iter::from_fn(|| agent.runtime.block_on(pieces.message()).unwrap());
        Self(String::from_utf8(pieces.flat_map(|piece| piece.data).collect()).unwrap())
    }

    /// The samples of the stacks that have all of these.
    pub fn with(&self, parts: &[&str]) -> f64 {
        let stacks = self.0.lines().filter(|line| parts.iter().all(|part| line.contains(part)));
        stacks.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum()
    }

    #[track_caller]
    pub fn assert_share(&self, among: &str, parts: &[&str], least: f64) {
        assert!(
            self.with(&[&[among], parts].concat()) > least * self.with(&[among]),
            "{parts:?} in:\n{:.6000}",
            self.0
        );
    }
}

/// Its rings of samples. The events of uprobes have none.
pub fn samplers(agent: &Agent) -> usize {
    let maps = procfs::process::Process::new(agent.pid()).unwrap().maps().unwrap();
    maps.iter()
        .filter(|map| {
            format!("{:?}", map.pathname).contains("perf_event") && map.address.1 - map.address.0 > 1 << 19
        })
        .count()
}

fn session(pid: i32) -> Target {
    Target::SessionKey(SessionKey { sess_id: pid.into(), tm_id: 0 })
}

fn stacks_are_the_targets_alone_and_whole(setup: Setup) {
    let rig = setup.start(&[]);
    let (mut target, mut neighbour) = (rig.server.connect(), rig.server.connect());
    rig.session_when(&target, "the session", |_| true);
    let id = begin(&rig.agent, request(session(target.pid), 60)).unwrap();
    eventually("it to be sampled", || (samplers(&rig.agent) == 1).then_some(()));
    let before = cpu_seconds(target.pid);
    neighbour.start(ROOTS);
    target.start(HASHES);
    eventually("a second of work", || (cpu_seconds(target.pid) > before + 1.0).then_some(()));
    rig.server
        .connect()
        .run(&format!("select pg_cancel_backend({}), pg_cancel_backend({})", target.pid, neighbour.pid));
    target.receive();
    let seen = samples(&profile_when(&rig.agent, id, |_| true));
    let waited = profile_when(&rig.agent, id, |_| true).elapsed_seconds + 0.5;
    profile_when(&rig.agent, id, |it| it.elapsed_seconds > waited && samples(it) >= seen);

    let (profile, folded) = (stop(&rig.agent, id), Folded::of(&rig.agent, id, false));
    assert_near(
        "samples",
        (profile.on_cpu_samples + profile.lost) as f64,
        99.0 * (cpu_seconds(target.pid) - before),
        0.25,
        0.0,
    );
    folded.assert_share(
        "on CPU",
        &[";main;PostmasterMain;", ";PostgresMain;", ";PortalRun;", ";standard_ExecutorRun;"],
        0.9,
    );
    folded.assert_share("on CPU", &[";md5_text"], 0.3);
    assert!(folded.with(&["numeric_sqrt"]) < 1.0);
    // `PortalRunSelect` is static, and follows an exported function in the file.
    let callers = folded
        .0
        .lines()
        .filter_map(|line| line.split_once(";standard_ExecutorRun;")?.0.split_once(";PortalRun;"));
    for (_, inner) in callers {
        let between = inner.split(';').next().unwrap();
        assert!(between == "PortalRunSelect" || between.starts_with("postgres+0x"), "{between}");
    }
    // So is this, which only the C library's debug symbols name.
    folded.assert_share("on CPU", &[";__libc_start_call_main;"], 0.9);
    eventually("the sampling to end", || (samplers(&rig.agent) == 0).then_some(()));
}

fn a_sleep_is_sampled_where_it_began(setup: Setup) {
    let rig = setup.start(&[]);
    let (mut holder, mut waiter) = (rig.server.connect(), rig.server.connect());
    holder.run("select pg_advisory_lock(1)");
    waiter.start("select pg_advisory_lock(1)");
    let stat = rig.running(&waiter);
    for target in [Target::QueryKey(stat.key()), Target::QueryId(stat.info().query_id)] {
        let profile = over(&rig.agent, begin(&rig.agent, request(target, 2)).unwrap());
        assert!((100..=260).contains(&profile.off_cpu_samples) && profile.on_cpu_samples < 5, "{profile:?}");
        Folded::of(&rig.agent, profile.id, false).assert_share("off CPU", &[";ProcSleep;", "_[k]"], 0.9);
    }

    let id = begin(&rig.agent, request(Target::QueryKey(stat.key()), 300)).unwrap();
    profile_when(&rig.agent, id, |it| samples(it) > 0);
    waiter.start("select pg_sleep(600)");
    drop(holder);
    assert_eq!(over(&rig.agent, id).state(), ProfileState::Done, "it ends with its statement");
    assert!(Folded::of(&rig.agent, id, false).with(&["pg_sleep"]) < 1.0);
    assert_eq!(
        begin(&rig.agent, request(Target::QueryKey(stat.key()), 1)).unwrap_err().code(),
        Code::FailedPrecondition
    );
}

fn system_calls_are_counted_by_file(setup: Setup) {
    let synchronous = if setup.major >= 18 { "io_method = sync" } else { "" };
    let rig = setup.start(&["shared_buffers = 1MB", "max_parallel_workers_per_gather = 0", synchronous]);
    let mut client = rig.server.connect();
    client.run("create table t as select generate_series(1, 300000) n");
    client.run("vacuum t");
    client.run("select count(*) from t");
    let file: String = client.value("select pg_relation_filepath('t')");
    rig.last(&mut client);
    let id = begin(&rig.agent, StartProfileRequest { syscalls: true, ..request(session(client.pid), 60) })
        .unwrap();
    profile_when(&rig.agent, id, |it| it.hosts[0].processes == 1);
    let pid = client.pid;
    let io = || procfs::process::Process::new(pid).unwrap().io().unwrap();
    let before = io();
    client.run("select count(*) from t");
    let (after, waited) = (io(), profile_when(&rig.agent, id, |_| true).elapsed_seconds + 1.0);
    profile_when(&rig.agent, id, |it| it.elapsed_seconds > waited);

    let profile = stop(&rig.agent, id);
    let reads: Vec<_> = profile.files.iter().filter(|it| it.name.contains("read")).collect();
    let sums = reads.iter().fold((0, 0), |sums, it| (sums.0 + it.count, sums.1 + it.bytes));
    assert_eq!(sums, (after.syscr - before.syscr, after.rchar - before.rchar), "{profile:?}");
    let most = reads.iter().max_by_key(|it| it.bytes).unwrap();
    assert!(
        most.file == file
            && most.bytes > 8 << 20
            && most.longest_seconds > 0.0
            && most.longest_seconds <= most.seconds,
        "{most:?}"
    );
    assert!(profile.calls.iter().any(|it| it.name == "sendto" && it.bytes > 0), "{profile:?}");
}

/// What any reader of pprof needs first.
#[derive(Message)]
struct Pprof {
    #[prost(bytes, repeated, tag = "2")]
    samples: Vec<Vec<u8>>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
}

fn sleeping(level: Level) -> (Rig, yagpcc_tests::Client, String) {
    let rig = Setup { major: 15, level }.start(&[]);
    let mut client = rig.server.connect();
    client.start("select pg_sleep(600)");
    let key = units::key(rig.running(&client).query_key);
    (rig, client, key)
}

#[test]
fn the_command_writes_each_format_and_ends_on_ctrl_c() {
    let _turn = together();
    let (rig, _client, key) = sleeping(Level::Lean);
    let (agent, home) = (&rig.agent, rig.agent.launch.home());
    let spawn = |arguments: &[&str]| {
        agent
            .launch
            .command()
            .args(["profile", &key])
            .args(arguments)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    for child in ["a.SVG", "a.folded", "a.pb.gz"].map(|name| spawn(&["--seconds", "2", "--output", name])) {
        let shown = printed(&child.wait_with_output().unwrap()).unwrap();
        assert!(
            shown.contains("pg_sleep") && shown.contains("hosts: 1 ") && shown.contains("Wrote a."),
            "{shown}"
        );
    }
    let text = |name| fs::read_to_string(home.join(name)).unwrap();
    assert!(
        text("a.SVG").contains("<title>pg_sleep (")
            && text("a.SVG").contains(&key)
            && text("a.folded").starts_with("off CPU;")
    );
    let pprof =
        Pprof::decode(&*Command::new("gzip").arg("-dc").arg(home.join("a.pb.gz")).output().unwrap().stdout)
            .unwrap();
    assert!(
        !pprof.samples.is_empty()
            && pprof.strings[0].is_empty()
            && pprof.strings.contains(&"pg_sleep".into())
    );

    let child = spawn(&["--seconds", "300", "--output", "cut.folded"]);
    let id = eventually("a fourth profile", || {
        agent
            .call(profiles(agent).list_profiles(ListProfilesRequest {}))
            .ok()?
            .profiles
            .into_iter()
            .rev()
            .nth(3)
    })
    .id;
    profile_when(agent, id, |it| samples(it) > 0);
    signal(child.id().cast_signed(), Signal::SIGINT);
    printed(&child.wait_with_output().unwrap()).unwrap();
    assert!(text("cut.folded").contains("pg_sleep"));
    eventually("the sampling to end", || (samplers(agent) == 0).then_some(()));

    let token = agent.launch.state().join("read.token");
    for (arguments, cause) in [
        (&[&*key, "--output", "a.png"][..], ".svg, .folded or .pb.gz"),
        (&[&key, "--output", "nowhere/a.svg"], "cannot write"),
        (&[&key, "--seconds", "301"], "1..=300"),
        (&[&key, "--group", "nobody"], "no host is in that group"),
        (&["--session", "1"], "no such session"),
        (&["--query-id", "7", "--seconds", "1"], "no samples"),
        (&[&key, "--addr", &agent.address, "--token-file", token.to_str().unwrap()], "admin"),
    ] {
        let said = printed(&agent.cli(&[&["profile"], arguments].concat())).unwrap_err();
        assert!(said.contains(cause), "{arguments:?}: {said}");
    }
}

#[test]
fn the_console_takes_a_profile_for_an_admin_alone() {
    let _turn = together();
    let (rig, _client, key) = sleeping(Level::Lean);
    let (agent, [reader, admin]) = (&rig.agent, ["read", "admin"].map(|right| rig.agent.bearer(right)));
    let page = |token: &str| agent.http(&format!("GET /query/{key}"), &[token], "").body;
    let post = |token: &str| {
        agent
            .http(
                &format!("POST /query/{key}/profile"),
                &[
                    token,
                    "Content-Type: application/x-www-form-urlencoded",
                    &format!("Origin: http://{}", agent.console()),
                ],
                "seconds=1",
            )
            .code
    };
    assert!(page(&admin).contains("Take a profile") && !page(&reader).contains("Take a profile"));
    assert_eq!((post(&reader), post(&admin)), (403, 303));
    let shown = eventually("the flame graph and the plan", || {
        Some(page(&admin)).filter(|it| it.contains("Flame graph") && it.contains("<table class=\"tree\">"))
    });
    assert!(shown.contains("Where the time went"));
    let file =
        format!("GET /profile/{}", shown.split("src=\"/profile/").nth(1).unwrap().split('"').next().unwrap());
    let graph = agent.http(&file, &[&admin], "");
    assert!(graph.body.contains("pg_sleep") && graph.headers.contains("sandbox"), "{}", graph.headers);
    assert_eq!(agent.http(&file, &[&reader], "").code, 403);
}

#[test]
fn without_ebpf_it_says_why_not() {
    let _turn = together();
    let (rig, _client, key) = sleeping(Level::Procfs);
    assert!(printed(&rig.agent.cli(&["profile", &key])).unwrap_err().contains("profiles need eBPF"));
}

#[test]
fn a_host_that_is_killed_is_blacklisted_and_the_others_go_on_under_the_same_handle() {
    let _turn = together();
    let ([host], rollout) = (OtherHost::connect(), Rollout::new(OURS[0], PORT));
    let server = Postgres::start(15, &[]);
    let rig = Rig { agent: rollout.master(Launch::new(&server, "--collector lean"), "mdw").start(), server };
    let other = join(&rig.agent, &host, rollout.segment(Launch::watching([], "--collector lean"), "sdw"));
    rig.agent.host_when("sdw", &["alive", "probation"]);
    let mut client = rig.server.connect();
    client.start("select pg_sleep(600)");
    let id = begin(&rig.agent, request(Target::QueryKey(rig.running(&client).key()), 300)).unwrap();
    profile_when(&rig.agent, id, |it| {
        it.hosts.iter().filter(|host| host.state() == ProfileState::Running).count() == 2
    });
    other.stop(Signal::SIGKILL);

    let retried = samples(&profile_when(&rig.agent, id, |it| it.attempts == 2));
    profile_when(&rig.agent, id, |it| samples(it) > retried + 50);
    let profile = stop(&rig.agent, id);
    assert_eq!((profile.state(), &profile.missing_hosts[..]), (ProfileState::Done, &["sdw".to_owned()][..]));
    assert!(profile.off_cpu_samples > retried + 50 && retried > 99, "{profile:?}");
    assert!(
        rig.agent.log().contains("sdw has stopped answering in the middle of a profile, and is blacklisted")
    );
}
