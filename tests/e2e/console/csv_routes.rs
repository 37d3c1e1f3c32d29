//! The routes under `/csv/`, against the API's own replies.

use std::collections::BTreeMap;

use yagpcc_tests::{Agent, HttpReply};

use crate::{
    rig::{Described, Figures, Level, Setup, burn},
    turns::together,
};

const ROUTES: [&str; 6] = ["sessions", "session", "queries", "query", "total_sessions_stat", "extensions"];

fn get(agent: &Agent, route: &str) -> HttpReply {
    agent.http(&format!("GET /csv/{route}"), &[&agent.bearer("read")], "")
}

fn rows(reply: &HttpReply) -> Vec<BTreeMap<String, String>> {
    assert!(reply.code == 200 && reply.headers.contains("content-type: text/csv"), "{reply:?}");
    let mut reader = csv::Reader::from_reader(reply.body.as_bytes());
    let header = reader.headers().unwrap().clone();
    let named =
        |row: csv::StringRecord| header.iter().map(Into::into).zip(row.iter().map(Into::into)).collect();
    reader.records().map(|row| named(row.unwrap())).collect()
}

fn check_refusals(agent: &Agent) {
    for route in ROUTES {
        let path = format!("/csv/{route}?sess_id=1&ssid=1&ccnt=1");
        for headers in [&[][..], &["Authorization: Bearer wrong"]] {
            let reply = agent.http(&format!("GET {path}"), headers, "");
            assert!(reply.code == 401 && reply.body.lines().count() == 1, "{reply:?}");
        }
        assert_eq!(agent.http(&format!("POST {path}"), &[&agent.bearer("admin")], "").code, 405);
    }
    assert_eq!(
        agent.http("GET /csv/sessions", &[&agent.bearer("read"), "Host: other.invalid"], "").code,
        421
    );
    for (route, code, word) in [
        ("session", 400, "sess_id"),
        ("query?ssid=1&ccnt=x", 400, "ccnt"),
        ("sessions?sort=NOTHING", 400, "sort"),
        ("sessions?filter_colour=red", 400, "filter_"),
        ("sessions?show_system=maybe", 400, "show_system"),
        ("queries?page_size=-1", 400, "page_size"),
        ("sessions?page_token=7", 400, "token"),
        ("session?sess_id=1", 404, "session"),
        ("other", 404, "total_sessions_stat"),
    ] {
        let reply = get(agent, route);
        assert!(reply.code == code && reply.body.contains(word), "{route}: {reply:?}");
    }
}

#[test]
fn csv_has_the_apis_figures_as_text_and_needs_a_token() {
    const TEXT: &str = "-- =1+1\nselect pg_sleep(600), 'a,\"b\"', 'password=hush'";
    let _turn = together();
    let rig = Setup { major: 15, level: Level::Lean }.start(&[]);
    let agent = &rig.agent;
    let mut worker = rig.server.connect();
    worker.run("create role \"=cmd()\" login");
    worker.run(&burn(1_000_000));
    let finished = rig.last(&mut worker);
    let mut sleeper = rig.server.try_connect("=cmd()", "postgres").unwrap();
    sleeper.start(TEXT);
    rig.running(&sleeper);

    let [running] = &rows(&get(agent, "queries"))[..] else { panic!("one statement is running") };
    assert_eq!(running.len(), 175);
    assert_eq!(running["session_info.user"], "'=cmd()");
    assert_eq!(
        running["running_query_info.query_text"],
        format!("'{}", TEXT.replace("password=hush", "********"))
    );
    assert_eq!(running["session_info.client_port"], "-1");
    assert_eq!(running["query_metrics.instrumentation.startup_time"], "", "`lean` does not measure it");

    let by_cpu = "sessions?page_size=1&sort=TOTAL_RUNNINGTIMESECONDS:desc&filter_database=postgres";
    let first = get(agent, by_cpu);
    let token = first.headers.lines().find_map(|line| line.strip_prefix("x-next-page-token: ")).unwrap();
    let second = get(agent, &format!("{by_cpu}&page_token={token}"));
    let pids = [&first, &second].map(|page| rows(page)[0]["session_info.pid"].clone());
    assert_eq!(pids, [worker.pid, sleeper.pid].map(|pid| pid.to_string()));
    assert!(!second.headers.contains("x-next-page-token"));
    assert_eq!(rows(&get(agent, "sessions?filter_user=%3Dcmd()")).len(), 1);
    assert!(rows(&get(agent, "sessions?show_system=1")).len() > 2);

    let session = rows(&get(agent, &format!("session?sess_id={}&data_quality=true", worker.pid))).remove(0);
    assert_eq!((session.len(), &*session["data_quality.collector_level"]), (180, "lean"));
    assert!(session["data_quality.sampled"].contains("userTimeSeconds"), "{session:?}");

    let query =
        rows(&get(agent, &format!("query?ssid={}&ccnt={}", worker.pid, finished.key().ccnt))).remove(0);
    assert_eq!(query["query_stat.query_info.query_text"], finished.text());
    assert_eq!(query["query_stat.query_status"], "QUERY_STATUS_DONE");
    assert_eq!(
        query["query_stat.total_query_metrics.system_stat.running_time_seconds"].parse(),
        Ok(finished.cpu())
    );

    let states = rows(&get(agent, "total_sessions_stat"));
    assert!(states.iter().any(|row| row["state"] == "active" && row["count"] != "0"), "{states:?}");
    assert_eq!(
        get(agent, "extensions").body,
        "database_name,ext_name,ext_owner,ext_namespace,ext_relocatable,ext_version,error\n\
         postgres,plpgsql,postgres,pg_catalog,false,1.0,\n"
    );
    check_refusals(agent);
}
