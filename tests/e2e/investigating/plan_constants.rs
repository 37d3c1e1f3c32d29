//! A plan's constants are users' data, and are no part of its id.

use nix::sys::signal::Signal;
use yagpcc_tests::{Client, message};

use super::{
    plans::{AT_ONCE, NAP, TABLES, with_plan},
    progress::begin,
};
use crate::{
    history::wait_for,
    rig::{Described, Level, Rig, Setup, printed},
    turns::together,
};

const LEAN: Setup = Setup { major: 15, level: Level::Lean };

/// All that the agent shows of a running statement's plan.
fn everything_shown(rig: &Rig, client: &Client) -> String {
    let stat = with_plan(rig, client, "Filter");
    let key = yagpcc_present::units::key(stat.query_key);
    let formats = ["table", "json", "csv", "explain-json"];
    let commands = formats.map(|format| {
        printed(&rig.agent.cli(&["plan", &key, "--format", format]))
            .unwrap_or_else(|error| panic!("{error} {stat:?}"))
    });
    let page = rig.agent.http(&format!("GET /query/{key}"), &[&rig.agent.bearer("read")], "").body;
    format!("{stat:?} {} {page}", commands.concat())
}

#[test]
fn constants_obey_masking_and_redaction_and_leave_the_id_alone() {
    let _turn = together();
    let mut rig = LEAN.start_with(&[], AT_ONCE);
    let mut admin = rig.server.connect();
    admin.run(&format!(
        "{TABLES} alter table b add password text; create function pgp_sym_decrypt(int, text) returns text \
         language plpgsql as 'begin return $1; end'; create view opened as select pgp_sym_decrypt(n, 'hush3') as plain from b"
    ));
    let [plain, other] = ["shown", "another"]
        .map(|text| begin(&rig, &format!("select * from a x where s <> '{text}' and NAP")));
    let masked = begin(&rig, "select * from b where password = 'hush1' or NAP");
    let viewed = begin(&rig, "select * from opened where plain > '' and NAP");
    let in_function = begin(&rig, "do $$ begin perform from b where password = 'hush4' or NAP;end $$");
    let mut bound = rig.server.connect();
    bound.send(&message::parse("", &format!("select * from a where s <> $1 and {NAP}")));
    bound.send(&[message::bind_text("", "hush2"), message::execute(0), message::sync()].concat());

    assert!(everything_shown(&rig, &plain).contains("(s <> 'shown'::text)"));
    assert!(everything_shown(&rig, &bound).contains("(s <> ?::text)"));
    for client in [&masked, &viewed, &bound] {
        let shown = everything_shown(&rig, client);
        assert!(!shown.contains("hush"), "{shown}");
    }
    assert!(!format!("{:?}", with_plan(&rig, &in_function, "Filter")).contains("hush"));

    let ids = [&plain, &other].map(|client| with_plan(&rig, client, "Filter").info().plan_id);
    // It is what earlier releases have given this plan.
    assert_eq!(ids, [4_184_023_137_086_486_585; 2]);

    admin.run(&format!(
        "select pg_cancel_backend(pid) from pg_stat_activity where pid not in ({}, {})",
        plain.pid, admin.pid
    ));
    wait_for(&rig.agent, "from opened where", 1);
    let mut launch = rig.agent.stop(Signal::SIGTERM);
    for file in std::fs::read_dir(launch.state()).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&bytes).contains("hush"));
    }

    launch.arguments.push("--redact-constants".into());
    rig.agent = launch.start();
    let shown = everything_shown(&rig, &plain);
    assert!(
        shown.contains("(s <> ?::text)") && !shown.contains("'shown'") && !shown.contains("'600'"),
        "{shown}"
    );
}
