//! Loading and listing rules, and their limit.

use yagpcc_tests::{Browser, Hook, eventually, network::isolate};

use super::{CANCELED, NAP, connect, ending, hit_of, hits_on, listed, reload, watch, webhook_line};
use crate::{
    rig::{Level, Setup, printed},
    turns::together,
};

const BAD: &str = "\
rules:
  - name: long
    when: {tme: 1s}
    action: cancel
  - name: all
    action: terminate
";

#[test]
fn a_reload_takes_a_good_file_whole_and_a_bad_one_not_at_all() {
    let _turn = together();
    // The browser can then reach nothing but the agent.
    isolate();
    let hook = Hook::start(None);
    let server = yagpcc_tests::Postgres::start(15, &[]);
    let rig = watch(Setup { major: 15, level: Level::Lean }, server, "--http 127.0.0.1:1433", "");
    let agent = &rig.agent;
    assert!(printed(&agent.cli(&["rules"])).unwrap().starts_with("There are no rules."));
    let file = |dry_run: bool| {
        format!(
            "{}max_actions_per_minute: 2\nrules:\n  - {{name: long, when: {{time: 300ms}}, action: cancel, dry_run: {dry_run}}}\n",
            webhook_line(&hook)
        )
    };

    // A statement that a dry run has hit is hit again once the rule is real.
    let mut first = connect(&rig.server, "<b>first</b>");
    first.start(NAP);
    reload(agent, &file(true));
    assert_eq!(hit_of(agent, &first, "long").outcome, "dry_run");
    reload(agent, &(file(false) + "redact_constants: true\n"));
    assert_eq!(ending(&mut first), CANCELED);
    assert!(agent.log().contains("the change of redact_constants needs a restart"));

    reload(agent, BAD);
    let errors = ["line 3: tme is no condition; the nearest is time", "line 5: terminate needs a condition"];
    let shown = printed(&agent.cli(&["rules"])).unwrap();
    assert!(errors.iter().all(|error| shown.contains(error) && agent.log().contains(error)), "{shown}");
    assert!(agent.http("GET /metrics", &[], "").body.contains("\nyagpcc_rules_reload_failed 1\n"));

    // The old rule goes on, and has one action left in this minute.
    let mut crowd = [(); 3].map(|()| connect(&rig.server, "crowd"));
    for client in &mut crowd {
        client.start(NAP);
    }
    let mut outcomes = crowd.each_ref().map(|client| hit_of(agent, client, "long").outcome);
    outcomes.sort();
    assert_eq!(outcomes, ["done", "limited", "limited"]);
    let running =
        "select count(*) from pg_stat_activity where application_name = 'crowd' and state = 'active'";
    eventually("two to be left", || (rig.server.connect().value::<u32>(running) == 2).then_some(()));
    let told = eventually("the notice", || {
        hook.accepted("long").into_iter().find(|body| body["outcome"] == "limited")
    });
    let why = "did not cancel the statement, since the rules have reached their limit of 2 actions a minute";
    assert!(told["text"].as_str().unwrap().contains(why) && agent.log().contains(why), "{told}");
    assert!(listed(agent).is_limited && hits_on(agent, &first).len() == 2);

    let csv = String::from_utf8(agent.cli(&["rules", "--format", "csv"]).stdout).unwrap();
    assert!(
        csv.lines().nth(1).unwrap().starts_with("long,cancel,5,\"2 done, 1 dry_run, 2 limited\","),
        "{csv}"
    );
    let cut = agent.cli(&["rules", "--hits", "--limit", "4", "--format", "csv"]);
    assert_eq!(String::from_utf8_lossy(&cut.stdout).lines().count(), 5);
    assert!(printed(&cut).unwrap().contains("there are more hits"));

    let mut browser = Browser::start();
    browser.open(&agent.console_link(&[]), &["Running now"]);
    browser.type_keys("7");
    browser.wait_for(&["2 done, 1 dry_run, 2 limited", errors[0], "only notify for now", "<b>first</b>"]);
    browser.photograph("rules");
    browser.click("#hits tbody tr:last-child .sql a");
    browser.wait_for(&[
        "the rule long would have cancelled the statement",
        "the rule long cancelled the statement",
    ]);
    browser.photograph("query-with-hits");

    reload(agent, "");
    assert!(listed(agent).rules.len() == 1 && listed(agent).reload_errors[0].contains("is empty"));
    reload(agent, "rules: []");
    assert!(
        listed(agent).rules.is_empty()
            && listed(agent).reload_errors.is_empty()
            && listed(agent).hits.len() == 5
    );
}
