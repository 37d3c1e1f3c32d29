//! Tests of the tags in comments.

use super::*;
use crate::Tags;

fn listed(tags: &Tags) -> String {
    tags.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" | ")
}

#[test]
fn tags_are_read_in_both_forms() {
    let mut analyzer = Analyzer::default();
    for (sql, tags) in [
        ("select 1 /*route='%2Fx%2F%3Cid%3E',action='show'*/", "action=show | route=/x/<id>"),
        ("/* a%20b='it\\'s, %D0%AF', n=7 */ select 1", "a b=it's, Я | n=7"),
        ("select 1; /*framework='django%%3A4.2',empty=''*/", "framework=django:4.2"),
        (
            "select 1 /*application:BCX,controller:a/b,action:show*/;",
            "action=show | application=BCX | controller=a/b",
        ),
        ("/*job:Mail::Send,line:/a.rb:7:in `b, c'*/ select 1", "job=Mail::Send | line=/a.rb:7:in `b, c'"),
        ("/*+ SeqScan(t) */ /*a:1*/ select /*a='2',b='x%0Ay'*/ 1", "a=1 | b=x y"),
        ("select 1 /*shard='1'*/", "shard=1"),
        ("select 1 /*shard='2'*/", "shard=2"),
        ("/*+ Set(a='b') */ select 1 /* note: slow */ /*TODO:index*/ /* https://example.org */", ""),
        ("select /* a=1 */ /* a = 'b' */ /* a='b' and c='d' */ /* a::int */ /* 10:30 */ /**/ 1 -- a:b", ""),
        ("select '/*a:b*/', $$/*a:b*/$$, \"/*a:b*/\"", ""),
        ("select 1 /*route='cut", ""),
    ] {
        // The second round comes from the cache.
        for _ in 0..2 {
            assert_eq!(listed(&analyzer.analyze(sql, TextEnding::Whole).tags), tags, "{sql}");
        }
    }
}

#[test]
fn tags_are_bounded_in_number_and_length() {
    let many: Vec<_> = (0..100).map(|key| format!("k{key}='{}'", "€".repeat(100))).collect();
    let tags = analyze(&format!("select 1 /*{}*/", many.join(","))).tags;
    assert_eq!(tags.iter().map(|(_, value)| value.len()).collect::<Vec<_>>(), [126; 16]);
    assert!(analyze(&format!("select 1 /*{}:v*/", "k".repeat(65))).tags.is_empty());
}

#[test]
fn a_credential_in_a_tag_is_masked_and_the_other_tags_stay() {
    for comment in [
        "route='a',api_key='hunter2'",
        "route='a',%70assword='hunter2'",
        "route='a',url='%2Fx%3Ftoken%3Dhunter2'",
        "route:a,db:postgres://u:hunter2@h/d",
        "route:a,db:postgres://u:hunter2,hunter2:x@h/d",
        "route:a,password:x,hunter2",
        "route:a,authorization:hunter2",
    ] {
        let sql = analyze(&format!("select 1 /*{comment}*/"));
        assert!(!format!("{sql:?}").contains("hunter2"), "{sql:?}");
        assert_eq!(sql.tags.get("route"), Some("a"));
    }
}

#[test]
fn with_constants_redacted_only_tags_that_name_code_are_kept() {
    let sql = "select 1 /*controller='users',email='a%40b',db_driver='pg',user_id='7'*/";
    let tags = Analyzer::redacting().analyze(sql, TextEnding::Whole).tags;
    assert_eq!(listed(&tags), "controller=users | db_driver=pg");
}

const TRACEPARENT: &str = "00-5e0c63257de34c92bf9efcd03927272e-7a2d1f09c4b8e365-01";

#[test]
fn with_constants_redacted_a_traceparent_is_kept_if_it_holds_only_ids() {
    for (value, is_kept) in [(TRACEPARENT, true), ("alice", false), (&format!("{TRACEPARENT}-bob"), false)] {
        let sql = format!("select 1 /*traceparent='{value}',tracestate='a%3Db'*/");
        let tags = Analyzer::redacting().analyze(&sql, TextEnding::Whole).tags;
        assert_eq!(listed(&tags), if is_kept { format!("traceparent={value}") } else { String::new() });
    }
}

#[test]
fn an_execute_has_the_tags_of_its_prepare_except_those_of_that_request() {
    let prepare = analyze(&format!("prepare p as select /*route='a',traceparent='{TRACEPARENT}'*/ 1"));
    let tags = Analyzer::default().executing(&analyze("execute p"), &prepare).tags;
    assert_eq!(listed(&tags), "route=a");
}

#[test]
fn sums_leave_out_what_names_one_request() {
    let sql = analyze(
        "select 1 /*route='a',traceparent='00-1-2-01',X-Request-Id='r',jid='j',traceId='t',\
         order='123e4567-e89b-12d3-a456-426614174000',tenant='17'*/",
    );
    assert_eq!(listed(&sql.tags.for_sums()), "route=a | tenant=17");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn setting_comments_apart_changes_no_result(
        sql in r#"(/\*a:1\*/)?(/\*|\*/|--|\$\$|\$1|pwd=|b='c'|[ \n'"\\;x/*]){0,6}(/\*(d:2|pwd='e')\*/)?;?"#,
    ) {
        let mut analyzer = Analyzer::default();
        let in_one = format!("{:?}", analyzer.analyze_in_one(&sql, TextEnding::Whole));
        for _ in 0..2 {
            prop_assert_eq!(&format!("{:?}", analyzer.analyze(&sql, TextEnding::Whole)), &in_one);
        }
    }
}

#[test]
fn a_statement_of_a_string_has_its_own_tags_before_the_strings() {
    let mut analyzer = Analyzer::default();
    let whole = analyze("/*step:a*/ select 1; select 2 /*step:b*/; select 3; /*job:j*/");
    let parts = statement_ranges(&whole.text).into_iter().map(|range| analyzer.statement_in(&whole, range));
    let tags: Vec<_> = parts.map(|part| listed(&part.tags)).collect();
    assert_eq!(tags, ["job=j | step=a", "job=j | step=b", "job=j | step=a"]);
}
