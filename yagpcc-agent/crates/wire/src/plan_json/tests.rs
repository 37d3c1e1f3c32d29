use serde_json::{Value, json};

use super::plan_json;

fn read(text: &str) -> Value {
    serde_json::from_str(&plan_json(text)).unwrap()
}

#[test]
fn notices_and_nested_plans_are_kept() {
    let text = "\
Append  (cost=0.00..9.50 rows=3 width=4)
  ->  Seq Scan on \"a \"\"b\"\" on c\" p  (cost=0.00..1.00e30 rows=1 width=4) (so far rows=1.5 loops=2)
  ... and 9997 more scans like it ...
... (the rest of the plan is left out)
Nested: select 1
  Result  (cost=0.00..0.01 rows=1 width=4) (no rows yet)
";
    let plans = read(text);
    assert_eq!(plans[0]["Notices"], json!(["... (the rest of the plan is left out)"]));
    assert_eq!(plans[0]["Plan"]["Notices"], json!(["... and 9997 more scans like it ..."]));
    assert_eq!(
        plans[0]["Plan"]["Plans"],
        json!([{
            "Node Type": "Seq Scan", "Parallel Aware": false, "Parent Relationship": "Member",
            "Relation Name": "a \"b\" on c", "Alias": "p",
            "Startup Cost": 0.0, "Total Cost": 1e30, "Plan Rows": 1, "Plan Width": 4,
            "Actual Rows": 1.5, "Actual Loops": 2, "Rows So Far": 3,
        }])
    );
    assert_eq!((&plans[1]["Query Text"], &plans[1]["Nested"]), (&json!("select 1"), &json!(true)));
    assert_eq!(plans[1]["Plan"]["Actual Loops"], 0);
}

#[test]
fn an_extensions_verbose_text_gives_details_and_slices() {
    let text = "\
Gather Motion 2:1  (slice2; segments: 2)  (cost=0.00..431.00 rows=1 width=8) (actual time=1.5..2.5 rows=42 loops=1)
  Output: n, f(n, 'a, b'), \"x, y\"
  InitPlan 1 (returns $0)  (slice3)
    ->  Result  (cost=0.00..0.01 rows=1 width=0) (never executed)
  ->  Seq Scan on public.t  (cost=0.00..431.00 rows=1 width=8)
        Filter: (t.n = 4711)
        Rows Removed by Filter: 7
        Plans: not a list of nodes
Optimizer: Pivotal Optimizer (GPORCA)
";
    let plans = read(text);
    let motion = &plans[0]["Plan"];
    let fields =
        |node: &Value, names: &[&str]| names.iter().map(|name| node[name].clone()).collect::<Value>();
    assert_eq!(plans[0]["Optimizer"], "Pivotal Optimizer (GPORCA)");
    assert_eq!(
        fields(motion, &["Node Type", "Senders", "Receivers", "Slice", "Actual Total Time", "Output"]),
        json!(["Gather Motion", 2, 1, 2, 2.5, ["n", "f(n, 'a, b')", "\"x, y\""]])
    );
    assert_eq!(
        fields(&motion["Plans"][0], &["Parent Relationship", "Subplan Name", "Slice", "Segments"]),
        json!(["InitPlan", "InitPlan 1 (returns $0)", 3, null])
    );
    assert_eq!(
        fields(&motion["Plans"][1], &["Schema", "Slice", "Filter", "Rows Removed by Filter", "Details"]),
        json!(["public", 2, "(t.n = 4711)", 7, ["Plans: not a list of nodes"]])
    );
    // Wherever the text is cut, the result is JSON.
    for end in 1..text.len() {
        assert!(read(&text[..end])[0]["Plan"]["Node Type"].is_string(), "{}", &text[..end]);
    }
}

#[test]
fn a_template_has_no_numbers_and_no_plan_has_no_json() {
    let plans = read("Gather Motion $1:$2  (slice1; segments: $3)  (cost=$4..$5 rows=$6 width=$7)");
    assert_eq!(plans, json!([{"Plan": {"Node Type": "Gather Motion", "Parallel Aware": false, "Slice": 1}}]));
    assert_eq!(plan_json(" \n"), "");
}

#[test]
fn a_plan_of_any_depth_keeps_its_last_node() {
    let lines = (1..2000).map(|depth| format!("{:depth$}->  Limit {depth}\n", ""));
    let json = plan_json(&std::iter::once("Result\n".to_owned()).chain(lines).collect::<String>());
    assert!(json.contains("\"->  Limit 1999\""));
}
