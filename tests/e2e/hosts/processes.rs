//! `GetPidProcStat` and `GetGpPidProcInfo`.

use std::{collections::BTreeSet, fs};

use tonic::Code;
use yagpcc_proto::{
    GetGpHostRunningQueriesReq, GetGpPidProcInfoReq, GetPidProcInfoReq, ProcInfoFieldEnum,
    ProcInfoFieldWrapper, QueryKey, SegmentProcess, SortOrder, get_query_info_client::GetQueryInfoClient,
};
use yagpcc_tests::eventually;

use super::{Scene, proc_figure};
use crate::upstream::pulling::open_port;

fn of_session(ssid: i32, ccnt: i32) -> GetGpPidProcInfoReq {
    let query_key = Some(QueryKey { tmid: 0, ssid, ccnt });
    GetGpPidProcInfoReq { query_key, segindex: Some(-1), ..GetGpPidProcInfoReq::default() }
}

/// Asks on the port that needs no token, for one backend and for processes that are none of the server's children.
pub fn check_named(scene: &Scene) {
    let Scene { rig, busy, .. } = scene;
    let others = [1, std::process::id().cast_signed(), rig.agent.pid(), rig.server.pid(), i32::MAX, 0, -1];
    let pids = others.into_iter().chain([busy.pid, busy.pid]).map(i64::from).chain([i64::MAX]);
    let process = |pid| SegmentProcess { gp_segment_id: -1, sess_id: 7, pid, postmaster_pid: 0 };
    let request = GetPidProcInfoReq { segment_process: pids.map(process).collect() };
    let reply = rig.agent.call(GetQueryInfoClient::new(open_port(&rig.agent)).get_pid_proc_stat(request));
    let [info] = &reply.unwrap().pid_proc_data[..] else { panic!("only the backend may be described") };

    assert_eq!((info.pid, info.sess_id, info.ccnt, info.slice_id), (busy.pid.into(), 7, -1, -1));
    assert_eq!((&*info.cmdline, &*info.state), ("postgres: postgres postgres [local] SELECT", "SELECT"));
    assert_eq!(info.proc_spill.unwrap().size, scene.spill_bytes);

    // The backend is asleep, so its counters stand still.
    let text = fs::read_to_string(format!("/proc/{}/stat", busy.pid)).unwrap();
    let column = |number: usize| text.split(' ').nth(number - 1).unwrap().parse::<i64>().unwrap();
    let stat = info.proc_stat.as_ref().unwrap();
    assert_eq!(
        [stat.ppid, stat.min_flt, stat.utime, stat.stime, stat.starttime, stat.vsize],
        [4, 10, 14, 15, 22, 23].map(column)
    );
    assert_eq!((&*stat.comm, &*stat.state, stat.start_stack), ("postgres", "S", 0));
    let status = info.proc_status.as_ref().unwrap();
    assert_eq!(
        [status.vm_peak, status.vm_size, status.vm_data, status.vm_stk, status.uids[0]],
        [
            proc_figure(&format!("{}/status", busy.pid), "VmPeak"),
            proc_figure(&format!("{}/status", busy.pid), "VmSize"),
            proc_figure(&format!("{}/status", busy.pid), "VmData"),
            proc_figure(&format!("{}/status", busy.pid), "VmStk"),
            yagpcc_tests::unprivileged_user().uid.as_raw().into(),
        ]
    );
    let io = info.proc_io.unwrap();
    assert_eq!(
        [io.rchar, io.wchar, io.syscr, io.syscw, io.write_bytes],
        ["rchar", "wchar", "syscr", "syscw", "write_bytes"]
            .map(|name| proc_figure(&format!("{}/io", busy.pid), name))
    );
}

pub fn check_bad_requests(scene: &Scene) {
    let agent = &scene.rig.agent;
    let good = || of_session(scene.busy.pid, 0);
    for (request, code) in [
        (GetGpPidProcInfoReq::default(), Code::InvalidArgument),
        (of_session(0, 0), Code::InvalidArgument),
        (GetGpPidProcInfoReq { segindex: None, ..good() }, Code::InvalidArgument),
        (GetGpPidProcInfoReq { page_size: -1, ..good() }, Code::InvalidArgument),
        (GetGpPidProcInfoReq { page_token: "-1".into(), ..good() }, Code::InvalidArgument),
        (
            GetGpPidProcInfoReq { field: vec![ProcInfoFieldWrapper { field: 10, order: 1 }], ..good() },
            Code::InvalidArgument,
        ),
        (GetGpPidProcInfoReq { hostname: "db2".into(), ..good() }, Code::NotFound),
    ] {
        let refusal = agent.call(agent.info().get_gp_pid_proc_info(request.clone())).unwrap_err();
        assert_eq!(refusal.code(), code, "{request:?}");
    }
    let nameless =
        agent.call(agent.info().get_gp_host_running_queries(GetGpHostRunningQueriesReq::default()));
    assert_eq!(nameless.unwrap_err().code(), Code::InvalidArgument);

    for request in [
        of_session(1, 0),
        of_session(scene.busy.pid, 999),
        GetGpPidProcInfoReq { segindex: Some(0), ..good() },
    ] {
        assert_eq!(agent.call(agent.info().get_gp_pid_proc_info(request)).unwrap().pid_proc_data, []);
    }
}

/// A parallel query's processes are its leader and its workers, as `pg_stat_activity` has them.
pub fn check_workers(scene: &mut Scene) {
    let mut leader = scene.rig.server.connect();
    leader.run(
        "create table t with (parallel_workers = 2) as select generate_series(1, 20000) n; \
         set parallel_setup_cost = 0; set parallel_tuple_cost = 0",
    );
    leader.start("select count(*) from t where pg_sleep(600 + n) is not null");
    let its_pids = format!(
        "select pid from pg_stat_activity where {} in (pid, leader_pid) and wait_event = 'PgSleep'",
        leader.pid
    );
    let pids: BTreeSet<i64> = eventually("its workers", || {
        let rows = scene.idle.run(&its_pids).rows;
        (rows.len() == 3).then(|| rows.iter().map(|row| row[0].parse().unwrap()).collect())
    });
    let running = scene.rig.session_when(&leader, "its statement", |session| {
        session.running_query_info.as_ref().is_some_and(|info| info.query_text.contains("pg_sleep"))
    });

    let agent = &scene.rig.agent;
    let by_pid = ProcInfoFieldWrapper {
        field: ProcInfoFieldEnum::ProcInfoFieldPid.into(),
        order: SortOrder::SortDesc.into(),
    };
    let mut request = of_session(leader.pid, running.running_query.unwrap().ccnt);
    request.field.push(by_pid);
    request.page_size = 2;
    let first = agent.call(agent.info().get_gp_pid_proc_info(request.clone())).unwrap();
    request.page_token = first.next_page_token;
    let second = agent.call(agent.info().get_gp_pid_proc_info(request)).unwrap();
    let listed: Vec<_> = first.pid_proc_data.iter().chain(&second.pid_proc_data).map(|it| it.pid).collect();
    assert_eq!(listed, pids.into_iter().rev().collect::<Vec<_>>());
    assert!(second.next_page_token.is_empty() && !second.data_quality.unwrap().is_partial);
}
