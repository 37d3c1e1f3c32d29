//! The console in a real browser.

use nix::sys::signal::Signal;
use yagpcc_tests::{Browser, eventually, network::isolate};

use crate::{
    history::wait_for,
    rig::{Level, Setup},
    turns::together,
};

const HOSTILE: &str = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>";

#[test]
fn the_guilty_query_is_found_and_cancelled_by_click() {
    let _turn = together();
    // The browser can then reach nothing but the agent.
    isolate();
    let mut rig = Setup { major: 15, level: Level::Detail }.start_with(&[], "--http 127.0.0.1:1433");
    let mut admin = rig.server.connect();
    admin.run(&format!("create role \"{HOSTILE}\" login superuser; create table orders ()"));
    admin.run("create function nap() returns void language plpgsql as $$ begin lock orders; perform pg_sleep(600); end $$");
    let (mut guilty, mut victim) =
        (rig.server.try_connect(HOSTILE, "postgres").unwrap(), rig.server.connect());
    guilty.run(&format!("set application_name = '\">{HOSTILE}'"));
    guilty.start(&format!("select nap(), '{HOSTILE}'"));
    rig.session_when(&guilty, "its nested statement", |it| {
        it.running_queries_stack.len() == 2 && it.query_metrics.is_some()
    });
    victim.start("select count(*) from orders");

    let (mut browser, url) = (Browser::start(), |path: &str| format!("http://127.0.0.1:1433{path}"));
    browser.open(&url("/blocking"), &["Sign in"]);
    browser.photograph("sign-in");
    browser.open(&rig.agent.console_link(&[]), &["Running now", HOSTILE, "blocked"]);
    browser.photograph("overview");
    browser.type_keys("3");
    browser.wait_for(&["RUNNING OR LAST", "create function"]);
    browser.photograph("sessions");
    browser.type_keys("/postgres\r");
    eventually("the filter", || {
        (browser.evaluate(
            "location.search.includes('user=postgres') && document.querySelectorAll('tbody tr').length",
        ) == 2)
            .then_some(())
    });
    browser.open(&url("/blocking"), &["AccessShare on orders", &format!("└─ {}", victim.pid)]);
    browser.photograph("blocking");

    browser.click("tr.root .sql a");
    browser.wait_for(&["Nested statements", "pg_sleep(600)", HOSTILE]);
    browser.click("#theme");
    browser.photograph("query-dark");
    browser.click("#stack tbody tr:last-child a");
    browser.wait_for(&["INSIDE"]);
    browser.click("#cancel");
    browser.wait_for(&["the whole of that is cancelled"]);
    browser.click("a.button");
    browser.wait_for(&["Nested statements"]);
    let time = |browser: &mut Browser| browser.evaluate("document.querySelector('.tile strong').innerText");
    let launch = rig.agent.stop(Signal::SIGKILL);
    browser.wait_for(&["The agent does not answer"]);
    rig.agent = launch.start();
    let key = yagpcc_present::units::key(rig.running(&guilty).query_key);
    browser.open(&url(&format!("/query/{key}")), &[HOSTILE, "running"]);
    browser.evaluate("getSelection().selectAllChildren(document.querySelector('pre')); document.body.style.height = '3000px'; scrollTo(0, 120)");
    let before = time(&mut browser);
    eventually("an update", || (time(&mut browser) != before).then_some(()));
    assert_eq!(
        browser.evaluate("[scrollY, getSelection().toString(), document.documentElement.dataset.theme]"),
        serde_json::json!([120, format!("select nap(), '{HOSTILE}'"), "dark"])
    );

    browser.click("#cancel");
    browser.wait_for(&["Cancel query", HOSTILE]);
    browser.photograph("confirm");
    browser.click("#confirm");
    browser.wait_for(&["canceled", "due to user request"]);
    assert!(guilty.receive().error.unwrap().0 == "57014" && victim.receive().error.is_none());
    browser.open(&url(&format!("/query/{key}/cancel")), &["It has ended already"]);
    assert_eq!(browser.evaluate("document.querySelectorAll('#confirm').length"), 0);
    assert!(rig.agent.log().contains("through the console"));

    wait_for(&rig.agent, "select nap()", 1);
    browser.click("#theme");
    browser.open(&url("/history"), &["Top shapes", "select nap(), $1", HOSTILE]);
    browser.photograph("history");
    browser.click(".sql a");
    browser.wait_for(&["of one shape"]);
    browser.type_keys("6");
    browser.wait_for(&["Hosts and overhead", "PostgreSQL 15"]);
    browser.photograph("hosts");
    browser.open(&url("/sessions"), &[HOSTILE]);
    browser.click(&format!("#s{} .act", guilty.pid));
    browser.click("#confirm");
    eventually("the session to end", || rig.agent.session(guilty.pid).is_none().then_some(()));
    browser.wait_for(&["RUNNING OR LAST"]);
    browser.click("form[action='/sign-out'] button");
    browser.wait_for(&["Sign in"]);
    assert!(browser.complaints.is_empty(), "{:?}", browser.complaints);
}

#[test]
fn a_running_plan_is_a_tree_with_its_costly_node_and_its_finding() {
    let _turn = together();
    isolate();
    let rig = Setup { major: 15, level: Level::Lean }
        .start_with(&["work_mem = 64kB"], "--http 127.0.0.1:1433 --plan-after 0s");
    let mut client = rig.server.connect();
    client.run(&format!(
        "create table \"{HOSTILE}\" as select n, md5(n::text) as s from generate_series(1, 20000) n"
    ));
    client.start(&format!(
        "select * from \"{HOSTILE}\" where s <> '{HOSTILE}' and \
         case when n < 10000 then md5(repeat(s, 1000)) > '' else pg_sleep(600) is null end order by s"
    ));
    let key = yagpcc_present::units::key(rig.running(&client).query_key);

    let mut browser = Browser::start();
    browser.open(&rig.agent.console_link(&[]), &["Running now"]);
    let filter = format!("(s <> '{HOSTILE}'::text)");
    browser.open(
        &format!("http://127.0.0.1:1433/query/{key}"),
        &["1. Spill", "SET work_mem", &filter, "10,000 rows read"],
    );
    browser.photograph("plan");
    let costly = "[...document.querySelectorAll('#plan tr.costly b')].map(title => title.innerText).join()";
    assert_eq!(browser.evaluate(costly), format!("Seq Scan on \"{HOSTILE}\""));
    browser.click("#finding1 a");
    eventually("the sort", || (browser.evaluate("location.hash") == "#node0").then_some(()));
    assert_eq!(browser.evaluate("document.querySelectorAll('#plan img, #plan script').length"), 0);
}
