//! Upstream's own extension, against the client's replies, `EXPLAIN` and the server's log.
//!
//! The tests in `installed` run it, if `GPHOME` has it. The other needs no Greenplum: it replays the frames that
//! `cargo xtask record-frames` has recorded.

use std::{fs, io::Write, os::unix::net::UnixStream, time::UNIX_EPOCH};

use base64::{Engine, prelude::BASE64_STANDARD};
use yagpcc_proto::{
    QueryStat, QueryStatus,
    ext::v1::{ExtensionCounts, GetQuerySlicesRequest},
};
use yagpcc_tests::{
    Agent, Launch, eventually,
    real_extension::{NESTED, RECORDED_FRAMES, RECORDED_WORKLOAD, Witnessed, Workload},
};

use super::figure;
use crate::{
    rig::{Described, Figures},
    turns::together,
    upstream::{listening, socket},
};

const QUERY_CANCELED: &str = "57014";

fn check_outcome(stat: &QueryStat, witnessed: &Witnessed) {
    match &witnessed.error {
        None => assert_eq!(stat.query_status(), QueryStatus::Done, "{stat:?}"),
        Some((sqlstate, _)) if sqlstate == QUERY_CANCELED => {
            assert_eq!(stat.query_status(), QueryStatus::Canceled, "{stat:?}");
        }
        Some((_, message)) => assert_eq!((stat.query_status(), &stat.message), (QueryStatus::Error, message)),
    }
    if witnessed.error.is_none() && witnessed.text.starts_with("select") {
        assert_eq!(stat.rows(), witnessed.rows, "{stat:?}");
    }
}

/// Compares each process's motion figures with the logged ones, and returns how many there were.
fn check_motion(agent: &Agent, stat: &QueryStat, witnessed: &Witnessed) -> usize {
    let request = GetQuerySlicesRequest { query_key: stat.query_key, slice_ids: Vec::new() };
    let slices = agent.call(agent.ext().get_query_slices(request)).unwrap().slices;
    for logged in &witnessed.logged {
        let place = (logged.segment, logged.slice);
        let cell = slices.iter().find(|it| (it.segment_key.unwrap().segindex, it.slice_id) == place);
        let ours = cell.map(|cell| figure(cell.metrics, &logged.name));
        assert_eq!(ours, Some(logged.value), "{logged:?} of `{}` in {slices:?}", witnessed.text);
    }
    witnessed.logged.len()
}

/// Checks that the agent has taken every frame, and has each statement once, whole and from this level.
fn check(agent: &Agent, workload: &Workload, level: &str) {
    let all_taken = ExtensionCounts { messages: workload.frames, dropped: 0, skipped: 0, refused: 0 };
    let counts = eventually("every frame", || {
        agent
            .status()
            .extension
            .filter(|it| it.messages + it.dropped + it.skipped + it.refused >= workload.frames)
    });
    assert_eq!(counts, all_taken);

    // The coordinator's frame of the last statement's end is the last of all.
    let last = &workload.statements.last().unwrap().text;
    let all = eventually("the last statement's end and plan", || {
        let all = agent.statements(workload.session);
        let is_whole = |stat: &QueryStat| stat.completed && stat.info().plan_text.contains("Output: ");
        all.iter().any(|stat| stat.text() == last && is_whole(stat)).then_some(all)
    });
    let named = |text: &str| {
        let [stat] = all.iter().filter(|stat| stat.text() == text).collect::<Vec<_>>()[..] else {
            panic!("`{text}` is not there once: {all:?}")
        };
        stat
    };

    let mut compared = 0;
    for witnessed in &workload.statements {
        let stat = named(&witnessed.text);
        assert_eq!((&*stat.info().user_name, &*stat.quality().collector_level), ("analyst", level));
        assert_eq!(stat.info().plan_text.lines().collect::<Vec<_>>(), witnessed.plan, "{}", witnessed.text);
        check_outcome(stat, witnessed);
        // A process that fails logs no figures of its own, and its peers may stop at any point.
        if witnessed.error.is_none() && level != "lean" {
            compared += check_motion(agent, stat, witnessed);
        }
    }
    assert!(compared >= 50 || level == "lean", "only {compared} figures were logged");
    if level != "lean" {
        let nested = named(NESTED);
        assert_eq!(nested.parent_key, named("select total()").query_key);
        assert!(nested.info().plan_text.contains("Output: avg("), "{nested:?}");
    }
}

#[test]
fn its_recorded_frames_are_all_taken_and_give_what_the_server_said() {
    let _turn = together();
    let read = |name| fs::read_to_string(format!("{}/traces/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let workload: Workload = serde_json::from_str(&read(RECORDED_WORKLOAD)).unwrap();
    // The agent's clock is set to the time of the recording, since it refuses frames from the future.
    let now = UNIX_EPOCH.elapsed().unwrap().as_secs().cast_signed();
    let launch = Launch::watching([], "--collector extension --min-precise-duration 0s");
    let agent = listening(launch.with_clock_ahead(workload.ended - now));
    for line in read(RECORDED_FRAMES).lines() {
        let mut stream = UnixStream::connect(socket(&agent.launch)).unwrap();
        stream.write_all(&BASE64_STANDARD.decode(line).unwrap()).unwrap();
    }
    check(&agent, &workload, "extension");
}

mod installed {
    use yagpcc_tests::{Postgres, real_extension};

    use super::*;
    use crate::rig::seconds;

    fn run_at(level: &str) {
        let _turn = together();
        let mut cluster = Postgres::create_greenplum(&[]);
        let launch = Launch::new(&cluster, &format!("--collector {level} --min-precise-duration 0s"));
        real_extension::launch(&mut cluster, &socket(&launch));
        let agent = listening(launch);
        agent.wait_for_first_poll();
        let (workload, _client) = real_extension::run_workload(&cluster);
        check(&agent, &workload, level);

        let all = agent.statements(workload.session);
        let write = all.iter().find(|stat| stat.text().starts_with("insert")).unwrap();
        let segments = &agent.query(write.key()).unwrap().segment_query_metrics[1..];
        let longest =
            segments.iter().map(|it| seconds(it.end_time) - seconds(it.start_time)).fold(0.0, f64::max);
        let lasted = seconds(write.end_time) - seconds(write.start_time);
        assert!(longest > 0.02 && lasted > longest / 2.0, "it took {lasted} s, and a segment {longest} s");
    }

    #[test]
    #[ignore = "needs upstream's extension in GPHOME"]
    fn alone() {
        run_at("extension");
    }

    #[test]
    #[ignore = "needs upstream's extension in GPHOME"]
    fn beside_ebpf_at_detail() {
        run_at("detail");
    }

    #[test]
    #[ignore = "needs upstream's extension in GPHOME"]
    fn beside_ebpf_at_lean() {
        run_at("lean");
    }
}
