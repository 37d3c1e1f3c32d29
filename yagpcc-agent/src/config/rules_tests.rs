//! What the keys that are about rules resolve to, in good files and in bad ones.

use yagpcc_present::rules::{action, applies_to, conditions};
use yagpcc_proto::ext::v1 as ext;
use yagpcc_rules::Rule;

use super::tests::read;

const EXAMPLE: &str = "\
webhook: https://alerts.example/hook
rules:
  - name: runaway-spill
    match: {database: [sales], application: [adhoc]}
    except: {user: [gpadmin]}
    when: {spill: 50GiB, time: 10min}    # all must hold
    action: cancel
    dry_run: true
";

#[track_caller]
fn rules_of(text: impl AsRef<[u8]>) -> Vec<Rule> {
    let file = read(text);
    assert_eq!(file.errors(), [""; 0]);
    file.rule_settings.rules
}

#[test]
fn a_rule_is_read_however_its_file_was_saved() {
    let rules = rules_of(EXAMPLE);
    let message = ext::Rule::from(&rules[0]);
    assert_eq!(
        [applies_to(&message), conditions(&message), action(&message)],
        [
            "database sales, application adhoc; except user gpadmin",
            "spill 50GiB, time 10min",
            "cancel (dry run)"
        ]
    );
    assert_eq!(Rule::try_from(message).as_ref(), Ok(&rules[0]));

    let from_windows = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
    let in_utf16: Vec<u8> = from_windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let in_other_case = EXAMPLE
        .replace("cancel", "Cancel")
        .replace("dry_run: true", "Dry-Run: Yes")
        .replace("[sales]", "sales");
    for saved in [from_windows.into_bytes(), in_utf16, in_other_case.into_bytes()] {
        assert_eq!(rules_of(saved), rules);
    }
}

#[test]
fn a_move_is_read_in_each_way_that_people_write_it() {
    for written in
        ["move: Slow", "{move: Slow}", "\"move: Slow\"", "move Slow", "\n      move: Slow", "move: \"Slow\""]
    {
        let rules = rules_of(EXAMPLE.replace("cancel", written));
        assert_eq!(rules[0].action.to_string(), "move: Slow", "{written}");
    }
}

#[test]
fn every_mistake_is_told_with_its_line_and_the_file_gives_no_rule() {
    let text = "\
webhook: alerts.example/s3cr3t
max_actions_per_minute: 0
rules:
  - name: a
    match: {databse: [x], user: []}
    except:
      user: alice, bob
      tag: nightly
      query_id: twelve
    when:
      spill: 50
      time: 10M
      cpu: '>10s'
      skew: 2
      slices: 1
      rows: 0
      spil: 1GiB
    action: kill
    dryrun: true
  - name: a
    action: cancel
  - {name: b, when: {idle_in_transaction: 1min}, action: cancel}
  - {name: c, when: {idle_in_transaction: 1min, cpu: 1s}, action: notify, dry_run: }
  - {name: d, when: {waiting: 1s, blocks: 1}, action: notify, action: cancel}
  - {when: {time: 1s, elapsed_ns: 2s}}
  - {name: e, except: , when: {time: 1s}, action: move}
  - {name: f, when: {rows: 1,000,000, time:2s}, action: notify}
  - {name: g, match: {user: dba, app}, except: {user: [“app”], application: slow%}, action: notify}
  - {name: fine, when: {time: 1s}, action: notify}
dry_run: true
";
    let expected = [
        (1, "webhook is not a URL"),
        (2, "max_actions_per_minute cannot be \"0\""),
        (5, "databse is no label; the nearest is database"),
        (5, "user needs a value"),
        (7, "user cannot be \"alice, bob\": put a list in brackets"),
        (8, "tag cannot be \"nightly\""),
        (9, "query_id cannot be \"twelve\""),
        (11, "spill cannot be \"50\": write a number and its unit"),
        (12, "time cannot be \"10M\": 10M could mean minutes or months"),
        (13, "cpu cannot be \">10s\": a condition holds from its value up"),
        (14, "skew cannot be \"2\""),
        (15, "slices cannot be \"1\": that would always hold"),
        (16, "rows cannot be \"0\": that would always hold"),
        (17, "spil is no condition; the nearest is spill"),
        (18, "action cannot be \"kill\""),
        (19, "dryrun is no key of a rule; the nearest is dry_run"),
        (20, "cancel needs a condition"),
        (20, "the rule on line 4 is named a too"),
        (22, "a session that is idle has no statement to cancel"),
        (23, "cpu is of a running statement"),
        (23, "dry_run takes one value"),
        (24, "a session that waits is never taken for a blocker"),
        (24, "action is also on line 24"),
        (25, "this rule has no action"),
        (25, "this rule has no name"),
        (25, "time and elapsed_ns are the same figure"),
        (26, "action cannot be \"move\": it needs a resource group"),
        (26, "except has keys with values"),
        (27, "a comma ends a value here"),
        (27, "time:2s needs a space after its colon"),
        (28, "app is no label; if it is one of several values"),
        (28, "application cannot be \"slow%\": it is * that stands for any"),
        (28, "user cannot be \"“app”\": those quotes"),
        (30, "dry_run is a key of a rule"),
    ];
    let file = read(text);
    let errors = file.errors();
    assert_eq!(errors.len(), expected.len(), "{errors:#?}");
    for (error, (line, start)) in errors.iter().zip(expected) {
        assert!(error.starts_with(&format!("f, line {line}: {start}")), "{error}");
    }
    assert!(file.rule_settings.rules.is_empty() && !errors.concat().contains("s3cr3t"));
    assert_eq!(read("webhook https://alerts.example/s3cr3t: x").errors(), ["f, line 1: a key is one word"]);
}

#[test]
fn the_rules_of_the_manual_are_valid() {
    let manual = include_str!("../../../docs/rules.md");
    let examples: Vec<_> =
        manual.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    assert!(examples.len() >= 2 && examples.iter().all(|example| !rules_of(example).is_empty()));
}
