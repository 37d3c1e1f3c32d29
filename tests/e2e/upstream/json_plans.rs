//! The plans that the extension sends in JSON.

use serde_json::{Value, json};
use yagpcc_proto::{QueryInfo, QueryKey};
use yagpcc_tests::{Agent, extension::Process};

use super::{KEY, alone, send, stat_when};
use crate::{rig::Described, turns::together};

/// Sends a statement with these two plans, and returns what the agent serves of it.
fn served(agent: &Agent, ccnt: i32, text: &str, [plan, analysis]: [&str; 2]) -> QueryInfo {
    let backend = Process::backend(QueryKey { ccnt, ..KEY }, text);
    let mut events = backend.events();
    events[1].query_info.as_mut().unwrap().plan_json = plan.into();
    events[3].query_info.as_mut().unwrap().analyze_json = analysis.into();
    send(agent, &events);
    stat_when(agent, backend.key, |it| it.completed).info().clone()
}

fn top_node(json: &str) -> Value {
    json.parse::<Value>().unwrap()[0]["Plan"].take()
}

#[test]
fn json_is_passed_on_masked_or_else_made_from_the_text() {
    const PLAN: &str = r#"[{"Plan": {"Node Type": "Sent", "Filter": "(password = 'hush' and n = 4711)"}}]"#;
    const ANALYSIS: &str = r#"[{"Plan": {"Node Type": "Sent", "Actual Rows": 4711}}]"#;
    let _turn = together();
    let agent = alone("--min-precise-duration 0s");

    let info = served(&agent, 2, "select 1", [PLAN, ANALYSIS]);
    assert_eq!(
        top_node(&info.plan_json),
        json!({"Node Type": "Sent", "Filter": "(password = '********' and n = 4711)"})
    );
    assert_eq!(top_node(&info.analyze_json), top_node(ANALYSIS));

    let info = served(&agent, 4, "select 1", [&PLAN[..60], ""]);
    assert_eq!(top_node(&info.plan_json)["Plans"][0]["Filter"], "(t.n = 4711)");
    assert_eq!(top_node(&info.analyze_json)["Actual Rows"], 42);

    let redacting = alone("--min-precise-duration 0s --redact-constants");
    for (agent, text) in [(&agent, "update t set password = '4711'"), (&redacting, "select 1")] {
        let info = served(agent, 6, text, [PLAN, ANALYSIS]);
        assert_eq!(top_node(&info.plan_json)["Plans"][0]["Filter"], "(t.n = $4)");
        assert!(!info.plan_json.contains("4711") && info.analyze_json.is_empty(), "{info:?}");
    }
}
