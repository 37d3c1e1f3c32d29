//! The webhook: what it is sent, and what happens when it fails.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;
use yagpcc_present::units;
use yagpcc_tests::{Certificates, Hook, HookAnswer, Postgres, eventually};

use super::{CANCELED, NAP, connect, ending, hit_of, listed, reload, with_file};
use crate::{
    rig::{Level, Rig, Setup, printed},
    turns::together,
};

const SECRET: &str = "s3cr3t";
const RULES: &str = "rules:\n  - {name: slow, when: {time: 300ms}, action: cancel}\n";

fn cancel_one(rig: &Rig) {
    let mut client = rig.server.connect();
    client.start(NAP);
    assert_eq!(ending(&mut client), CANCELED);
}

#[track_caller]
fn wait_for_error(rig: &Rig, wanted: &str) {
    eventually(wanted, || listed(&rig.agent).webhook.filter(|webhook| webhook.error.contains(wanted)));
}

/// Nothing that the agent serves, logs or stores may have the URL's secret.
fn assert_no_secret(rig: &Rig) {
    let agent = &rig.agent;
    let mut texts = vec![agent.log(), agent.http("GET /metrics", &[], "").body];
    texts.push(agent.http("GET /rules", &[&agent.bearer("admin")], "").body);
    texts
        .extend(["table", "json"].map(|format| printed(&agent.cli(&["rules", "--format", format])).unwrap()));
    let files = fs::read_dir(agent.launch.state()).unwrap().flatten();
    let files =
        files.filter(|file| file.file_name() != "running").filter_map(|file| fs::read(file.path()).ok());
    texts.extend(files.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()));
    assert!(
        texts.iter().all(|text| !text.contains(SECRET)),
        "{:?}",
        texts.iter().position(|text| text.contains(SECRET))
    );
}

#[test]
fn a_hit_is_posted_and_a_failing_webhook_delays_no_rule() {
    let _turn = together();
    let server = Postgres::start(15, &[]);
    let mut launch =
        Setup { major: 15, level: Level::Lean }.launch(&server, "--cluster-id shop --hostname db1");
    let certificates = Certificates::new(launch.home(), "hook").unwrap();
    launch.environment.push(("SSL_CERT_FILE".into(), certificates.authority.display().to_string()));
    launch.environment.push(("YAGPCC_LOG".into(), "info,ureq=trace,ureq_proto=trace,ureq::run=trace".into()));
    let hook = Hook::start(Some(&certificates));
    let file = |host: &str| {
        format!("webhook: https://me:{SECRET}@{host}:{}/T1/{SECRET}?key={SECRET}\n{RULES}", hook.port)
    };
    let rig = Rig { agent: with_file(launch, &file("localhost")).start(), server };
    rig.agent.wait_for_first_poll();

    let mut client = connect(&rig.server, "<!channel>");
    client.start("select pg_sleep(60), 'host=h password=hunter2', '<!here> ```'");
    assert_eq!(ending(&mut client), CANCELED);
    let hit = hit_of(&rig.agent, &client, "slow");
    let key = units::key(hit.statement.clone().unwrap().query_key);
    let body = hook.first_accepted("slow");
    let expected = json!({
        "action": "cancel", "outcome": "done", "key": key, "pid": client.pid, "user": "postgres", "database": "postgres",
        "application": "<!channel>", "cluster_id": "shop", "host": "db1",
        "query_text": hit.statement.unwrap().query_text,
        "figures": {"time": {"value": hit.figures[0].value, "threshold": 0.3, "unit": "seconds", "bound": "exact"}},
        "url": format!("http://{}/query/{key}", rig.agent.console()),
    });
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&body[name], value, "{name} in {body:#}");
    }
    let chat = body["text"].as_str().unwrap();
    assert!(
        chat.starts_with("Rule `slow` on `db1` cancelled the statement.") && chat.contains(&key),
        "{chat}"
    );
    assert!(
        !chat.contains("<!") && chat.matches("```").count() == 2 && !body.to_string().contains("hunter2"),
        "{body}"
    );
    let head = hook.requests()[0].head.clone();
    assert!(head.starts_with(&format!("POST /T1/{SECRET}?key={SECRET} ")), "{head}");
    assert!(head.contains("application/json") && head.contains("Basic bWU6czNjcjN0"), "{head}");
    let page = rig.agent.http(&format!("GET /query/{key}"), &[&rig.agent.bearer("read")], "");
    assert!(page.code == 200 && page.body.contains("the rule slow cancelled the statement"), "{page:?}");

    // One that is refused for good is not sent again.
    hook.answer_with(HookAnswer::Status(404));
    cancel_one(&rig);
    wait_for_error(&rig, "404");

    hook.answer_with(HookAnswer::Status(503));
    cancel_one(&rig);
    wait_for_error(&rig, "503");
    assert!(printed(&rig.agent.cli(&["rules"])).unwrap().contains("The webhook fails: it answers 503"));
    hook.answer_with(HookAnswer::Status(200));
    eventually("the retry", || listed(&rig.agent).webhook.filter(|it| it.sent == 2 && it.error.is_empty()));
    let metrics = rig.agent.http("GET /metrics", &[], "").body;
    for line in [
        "{outcome=\"sent\"} 2",
        "{outcome=\"failed\"} 1",
        "{action=\"cancel\",outcome=\"done\",rule=\"slow\"} 3",
    ] {
        let has_labels =
            |sample: &str| line.trim_start_matches('{').split([',', '}']).all(|part| sample.contains(part));
        assert!(metrics.lines().any(has_labels), "{line} in {metrics}");
    }

    // The certificate is not for this name.
    reload(&rig.agent, &file("127.0.0.1"));
    cancel_one(&rig);
    wait_for_error(&rig, "certificate");
    hook.answer_with(HookAnswer::Silence);
    reload(&rig.agent, &file("localhost"));
    eventually("an attempt that hangs", || {
        hook.requests().into_iter().find(|it| it.answer == HookAnswer::Silence)
    });
    cancel_one(&rig);
    eventually("both to wait", || listed(&rig.agent).webhook.filter(|webhook| webhook.waiting == 2));
    assert_no_secret(&rig);

    // What waits is left for the next agent.
    let Rig { agent, server } = rig;
    let launch = agent.stop(Signal::SIGTERM);
    hook.answer_with(HookAnswer::Status(200));
    let rig = Rig { agent: launch.start(), server };
    eventually("the rest", || (hook.accepted("slow").len() == 4).then_some(()));
    let ids: std::collections::BTreeSet<_> =
        hook.accepted("slow").iter().map(|body| body["id"].to_string()).collect();
    assert_eq!(ids.len(), 4);
    assert_no_secret(&rig);
}
