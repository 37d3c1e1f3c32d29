//! The action `profile`, with history in a warehouse.

use nix::sys::signal::Signal;
use yagpcc_present::{profile::is_over, units};
use yagpcc_proto::ext::v1::{ProfileRequest, profiles_client::ProfilesClient};
use yagpcc_tests::{Agent, Postgres, eventually};

use super::{NAP, hit_of, hits_on, start, watch};
use crate::{
    rig::{Level, Rig, Setup, printed},
    turns::together,
};

fn folded(agent: &Agent, id: u64) -> String {
    let file = agent.launch.home().join("kept.folded");
    printed(&agent.cli(&[
        "profile",
        "--id",
        &id.to_string(),
        "--per-segment",
        "--output",
        file.to_str().unwrap(),
    ]))
    .unwrap();
    std::fs::read_to_string(file).unwrap()
}

#[test]
fn a_profile_lasts_while_the_trouble_does_and_is_kept() {
    let _turn = together();
    let server = Postgres::start(15, &[]);
    let history = format!("--history {}", server.url());
    let rules = "rules: [{name: stuck, when: {waiting: 1s}, action: profile}]";
    let Rig { agent, server } = watch(Setup { major: 15, level: Level::Lean }, server, &history, rules);
    let (mut holder, mut waiter) = (server.connect(), server.connect());
    holder.run("select pg_advisory_lock(1)");
    waiter.start("select pg_sleep(60) from pg_advisory_lock(1)");
    let hit = hit_of(&agent, &waiter, "stuck");
    assert_eq!(hit.outcome, "done", "{hit:?}");
    let status = || {
        agent
            .call(
                ProfilesClient::new(agent.channel.clone()).get_profile(ProfileRequest { id: hit.profile_id }),
            )
            .unwrap()
    };
    eventually("some samples", || (status().hosts[0].samples >= 5).then_some(()));

    // The wait ends, and the statement goes on.
    holder.run("select pg_advisory_unlock(1)");
    eventually("the profile's end", || is_over(&status()).then_some(()));
    let stacks = folded(&agent, hit.profile_id);
    assert!(stacks.contains("ProcSleep") && stacks.starts_with("backend;"), "{stacks}");
    let count = "select count(*) from yagpcc.rule_profiles join yagpcc.rule_hits using (profile_id, tmid, ssid, ccnt)";
    eventually("its row", || (holder.value::<u32>(count) == 1).then_some(()));

    let agent = agent.stop(Signal::SIGTERM).start();
    assert_eq!(folded(&agent, hit.profile_id), stacks);
    assert_eq!(hits_on(&agent, &waiter), std::slice::from_ref(&hit));
    let key = units::key(hit.statement.unwrap().query_key);
    let shown = eventually("the statement", || printed(&agent.cli(&["query", &key])).ok());
    assert!(shown.contains(&format!("`yagpcc profile --id {}`", hit.profile_id)), "{shown}");
    let graph = format!("/profile/{}.svg", hit.profile_id);
    assert!(agent.http(&format!("GET /query/{key}"), &[&agent.bearer("admin")], "").body.contains(&graph));
    let codes =
        ["admin", "read"].map(|right| agent.http(&format!("GET {graph}"), &[&agent.bearer(right)], "").code);
    assert_eq!(codes, [200, 403]);
}

#[test]
fn an_action_that_cannot_be_done_says_why_once() {
    let _turn = together();
    let rules = "\
rules:
  - {name: look, when: {time: 300ms}, action: profile}
  - name: demote
    when: {time: 300ms}
    action: move: slow
  - {name: later, when: {time: 2s}, action: notify}
  - {name: idle, match: {user: [postgres, Postgres]}, when: {rows: 1}, action: notify}
";
    let rig = start(Setup { major: 15, level: Level::Procfs }, rules);
    let mut client = rig.server.connect();
    client.start(NAP);
    for (rule, reason) in [("look", "profiles need eBPF"), ("demote", "no resource groups")] {
        let hit = hit_of(&rig.agent, &client, rule);
        assert!(hit.outcome == "failed" && hit.reason.contains(reason) && hit.profile_id == 0, "{hit:?}");
    }
    hit_of(&rig.agent, &client, "later");
    assert_eq!(hits_on(&rig.agent, &client).len(), 3);
    let shown = printed(&rig.agent.cli(&["rules"])).unwrap();
    let warnings = [
        "look, profile needs eBPF",
        "demote, move needs Greenplum",
        "idle, there is no user \"Postgres\"",
        "idle, rows is not measured",
    ];
    assert!(
        warnings.iter().all(|warning| shown.contains(warning)) && shown.matches("In the rule").count() == 4,
        "{shown}"
    );
}
