//! The extension's events as the only source, and beside eBPF.

use prost::Message;
use tonic::Code;
use yagpcc_proto::{
    GpMetrics, PlanGenerator, QueryKey, QueryStatus, SetQueryPlanReq, SetQueryReq, SystemStat,
    set_query_info_client::SetQueryInfoClient,
};
use yagpcc_tests::{
    Launch, Postgres, eventually,
    extension::{ANALYSIS, PLAN, PLAN_ID, Process, QUERY_ID, TEMPLATE, frame},
};

use super::{KEY, alone, listening, send, socket, stat_when};
use crate::{
    actions::cancel,
    rig::{Described, Figures, Level, Rig, Setup, assert_near, tests_for},
    turns::together,
};

tests_for! {
    together [beside_ebpf_it_adds_texts_and_no_figure]
    detail: 15 Detail, lean: 15 Lean,
}

#[test]
fn alone_it_gives_each_process_once_and_a_parent_its_nested_statements_segments() {
    let _turn = together();
    let (agent, backend) = (alone(""), Process::backend(KEY, "select f(1)"));
    let nested =
        Process { key: QueryKey { ccnt: 3, ..KEY }, level: 1, text: "select 2".into(), ..backend.clone() };
    let [own, inner] = [&backend, &nested].map(Process::events);
    let executors = [backend.executor(0, 1, 4), backend.executor(1, 1, 12), nested.executor(0, 1, 20)]
        .map(|it| it.events());
    send(&agent, own[..2].iter().chain(&inner[..2]).chain(&executors[0][..2]));
    let running = stat_when(&agent, QueryKey { tmid: 0, ..KEY }, |it| it.slices == 2);
    assert_eq!((running.query_status(), &*running.info().plan_text), (QueryStatus::Start, PLAN));
    assert!(running.quality().partial.contains(&"runningTimeSeconds".into()), "{running:?}");
    assert_eq!(agent.session(KEY.ssid).unwrap().running_queries_stack.len(), 2);

    // One segment is later than the coordinator, and then everything comes again.
    send(
        &agent,
        executors[2]
            .iter()
            .chain(&inner[2..])
            .chain(&executors[0][2..])
            .chain(&own[2..])
            .chain(&executors[1]),
    );
    let last = Process {
        key: QueryKey { ssid: 13, ..KEY },
        text: "update t set password = '4711'".into(),
        ..backend
    };
    send(&agent, own.iter().chain(executors.as_flattened()).chain(&last.events()));
    assert!(!format!("{:?}", stat_when(&agent, last.key, |it| it.completed).info()).contains("= 4711"));
    let data = agent.query(KEY).unwrap();
    let (stat, info) = (data.query_stat.as_ref().unwrap(), data.query_stat.as_ref().unwrap().info());
    let segments: Vec<_> = data
        .segment_query_metrics
        .iter()
        .map(|it| (it.segment_key.unwrap().segindex, it.segment_metrics.system().rchar))
        .collect();
    assert_eq!(segments, [(-1, 2000), (0, 24_000), (1, 12_000)]);
    assert_near("CPU", stat.cpu(), 57.0, 0.0, 1e-9);
    assert_near("elapsed", stat.executor().total, 0.25, 0.0, 1e-9);
    assert_eq!(
        (stat.rows(), stat.spill().total_bytes, stat.executor().interconnect.unwrap().snd_pkt_num),
        (42, 4 * 4096, 28)
    );
    assert_eq!(
        (&*info.query_text, &*info.template_query_text, &*info.rsgname),
        ("select f(1)", "select f($1)", "batch")
    );
    assert_eq!(
        (&*info.plan_text, &*info.template_plan_text, &*info.analyze_text),
        (PLAN, TEMPLATE, ANALYSIS)
    );
    assert_eq!(
        (info.plan_id, info.server_query_id.cast_unsigned(), info.generator()),
        (PLAN_ID, QUERY_ID, PlanGenerator::Optimizer)
    );
    assert!(
        stat.quality().collector_level == "extension"
            && stat.lacks("times.locks")
            && !stat.quality().partial.contains(&"rchar".into()),
        "{stat:?}"
    );
    let inner = stat_when(&agent, nested.key, |_| true);
    assert_eq!((inner.parent_key, inner.system().rchar, agent.status().statements), (Some(KEY), 22_000, 2));
    eventually("the session's total", || {
        (agent.session(KEY.ssid)?.total_metrics.system().rchar == 38_000).then_some(())
    });
}

#[test]
fn calls_do_as_frames_and_figures_that_mean_nothing_are_marked() {
    let _turn = together();
    let (agent, backend) = (alone("--redact-constants"), Process::backend(KEY, "select 'private'"));
    let call = |event: &SetQueryReq| {
        agent.call(SetQueryInfoClient::new(agent.channel.clone()).set_metric_query(event.clone()))
    };
    let [submit, start, _, mut failed] = backend.events();
    failed.query_status = QueryStatus::Error.into();
    failed.add_info.as_mut().unwrap().error_message = "invalid input: \"private\"".into();
    for event in [&submit, &start, &failed] {
        assert_eq!(call(event).unwrap().error_text, "Ok");
    }
    let stat = agent.query(KEY).unwrap().query_stat.unwrap();
    assert_eq!(
        (stat.query_status(), &*stat.message, &*stat.info().plan_text),
        (QueryStatus::Error, "invalid input: \"********\"", TEMPLATE)
    );
    assert!(!format!("{stat:?}").contains("4711") && stat.text() == "select $1");

    // A utility statement has no baseline, and so reports its process's whole life.
    let key = QueryKey { ccnt: 4, ..KEY };
    let [submit, ..] = Process { key, ..backend }.events();
    let system_stat =
        Some(SystemStat { running_time_seconds: 1.7e9, user_time_seconds: 500.0, ..SystemStat::default() });
    let done = SetQueryReq {
        query_status: QueryStatus::Done.into(),
        query_metrics: Some(GpMetrics { system_stat, ..GpMetrics::default() }),
        ..submit.clone()
    };
    call(&submit).and(call(&done)).unwrap();
    let stat = agent.query(key).unwrap().query_stat.unwrap();
    assert!(
        stat.completed
            && stat.lacks("runningTimeSeconds")
            && stat.cpu() == 0.0
            && stat.executor().total >= 0.25,
        "{stat:?}"
    );

    let stray = SetQueryReq { query_key: Some(QueryKey { ccnt: 6, ..KEY }), query_info: None, ..done };
    call(&stray).unwrap();
    assert_eq!(agent.query(stray.query_key.unwrap()).unwrap_err().code(), Code::NotFound);
    assert_eq!(call(&SetQueryReq { query_key: None, ..stray }).unwrap_err().code(), Code::InvalidArgument);
}

#[test]
fn without_ebpf_it_takes_over_and_the_servers_view_names_and_ends_its_sessions() {
    let _turn = together();
    let server = Postgres::start(15, &[]);
    let rig = Rig { agent: listening(Launch::new(&server, "").unprivileged()), server };
    assert_eq!(rig.agent.status().collector_level, "procfs");
    let mut client = rig.server.connect();
    client.start("select pg_sleep(600)");
    let key = QueryKey { ccnt: 100, ..rig.running(&client).key() };
    let backend =
        Process { submitted: std::time::SystemTime::now(), ..Process::backend(key, "select pg_sleep(600)") };
    send(&rig.agent, &backend.events()[..2]);
    let session = rig.session_when(&client, "its login", |it| {
        it.key() == key && it.session_info.as_ref().unwrap().pid == i64::from(client.pid)
    });
    assert_eq!((&*session.quality().collector_level, session.running_query_level), ("extension", 1));

    cancel(&rig.agent, key).unwrap();
    assert_eq!(client.receive().error.unwrap().0, "57014");
    let stat = rig.stat_when(key, "the end that no message tells of", |it| it.completed);
    assert!(stat.lacks("status") && stat.query_status() == QueryStatus::Canceled);
    let pid = client.pid;
    drop(client);
    eventually("the session to go", || rig.agent.session(pid).is_none().then_some(()));
}

fn beside_ebpf_it_adds_texts_and_no_figure(setup: Setup) {
    assert_ne!(setup.level, Level::Procfs);
    let server = Postgres::start(15, &[]);
    let rig = Rig { agent: listening(setup.launch(&server, "--min-precise-duration 0s")), server };
    let (mut client, mut gate) = (rig.server.connect(), rig.server.connect());
    gate.run("select pg_advisory_lock(1)");
    client.start("select pg_advisory_lock(1)");
    let key = rig.running(&client).key();
    let backend = Process::backend(key, "select pg_advisory_lock(1)");
    let events = backend.events();
    send(&rig.agent, events[..2].iter().chain(&backend.executor(0, 1, 4).events()));
    rig.stat_when(key, "the extension's plan, for good", |it| {
        it.info().plan_text == PLAN && it.executor().total > 1.5
    });

    let plan = SetQueryPlanReq {
        datetime: None,
        query_key: Some(key),
        plan_doc: "Result  password='hush'".into(),
        format: 0,
    };
    let mut stream = std::os::unix::net::UnixStream::connect(socket(&rig.agent.launch)).unwrap();
    std::io::Write::write_all(&mut stream, &frame(Some(2), &plan.encode_to_vec())).unwrap();
    rig.stat_when(key, "the later plan", |it| {
        it.info().plan_text == "Result  password='********'" && it.info().plan_id == PLAN_ID
    });
    drop(gate);
    client.receive();
    let before = rig.stat_when(key, "its end", |it| it.completed);
    send(&rig.agent, &events[2..]);
    let after = rig.stat_when(key, "the analysis", |it| it.info().analyze_text == ANALYSIS);
    assert_eq!(
        (after.system(), after.spill(), after.rows(), after.slices),
        (before.system(), before.spill(), 1, 1)
    );
    assert!(
        after.executor().tuplecount == 42
            && !after.lacks("tuplecount")
            && after.info().plan_text == before.info().plan_text
    );
    assert_eq!(rig.since(&mut client).len(), 1);
}
