//! Tests of templates, splitting, decoding and the cache of shapes.

mod prepared;
mod shapes;
mod tags;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::sql::TextEnding;

fn analyze(sql: &str) -> SqlText {
    Analyzer::default().analyze(sql, TextEnding::Whole)
}

#[test]
fn templates_drop_constants_and_layout() {
    for (sql, template) in [
        ("SELECT  a,b\nFROM t WHERE id=42;", "select a, b from t where id = $1"),
        ("select /* a /* nested */ one */ 'it''s', E'\\'', $x$ $$ $x$ -- why", "select $1, $2, $3"),
        (
            "select x - 1, -2, a<-3.5e-1, f(- 4), - y, 0xFF, .5",
            "select x - $1, $2, a < $3, f($4), - y, $5, $6",
        ),
        ("select \"Mixed\".\"a b\"::INT [ 1 ] from \"é\"", "select \"Mixed\".\"a b\"::int[$1] from \"é\""),
        (
            "select 1 where a in (1, -2, '3') and b = ANY(ARRAY[$4]) or c=5",
            "select $1 where a in ($2, ...) and b = any (array[$3, ...]) or c = $4",
        ),
        ("select a in (1, b)", "select a in ($1, b)"),
        ("insert into t(a) values(U&'x', b'01', 'one'\n'two')", "insert into t(a) values ($1, $2, $3)"),
        (";; begin ;; commit ;", "begin; commit"),
        ("select 'cut in the mid", "select $1"),
        ("select 1,2,3,4,5,6,7,8,9,10", "select $1, $2, $3, $4, $5, $6, $7, $8, $9, $10"),
    ] {
        assert_eq!(&*analyze(sql).shape.template, template, "{sql}");
    }
}

#[test]
fn a_cut_text_never_has_the_shape_of_a_whole_one() {
    let mut analyzer = Analyzer::default();
    // The second round comes from the cache.
    for _ in 0..2 {
        for (sql, ending, template) in [
            ("select a from t", TextEnding::Whole, "select a from t"),
            ("select a from t", TextEnding::Cut, "select a from t /* cut */"),
            ("select a from t /* cut */", TextEnding::Whole, "select a from t"),
            ("select \"a", TextEnding::Cut, "select \"a /* cut */"),
            ("select \"a /* cut */", TextEnding::Whole, "select \"a /* cut */ "),
            ("/* a long comment", TextEnding::Cut, " /* cut */"),
            ("", TextEnding::Cut, ""),
        ] {
            assert_eq!(&*analyzer.analyze(sql, ending).shape.template, template, "{sql}");
        }
    }
}

#[test]
fn the_ending_of_a_cut_template_changes_neither_matching_nor_masking() {
    let mut redacting = Analyzer::redacting();
    let start = redacting.analyze("select a, 1", TextEnding::Cut);
    assert!(start.matches(&redacting.analyze("select a, 1, b from t", TextEnding::Whole)));
    assert!(!start.matches(&redacting.analyze("select b, 1", TextEnding::Whole)));

    let nested =
        Analyzer::default().analyze("select 'hunter2", TextEnding::Cut).inside(&analyze("select f()"));
    assert!(!nested.text.contains("ter2"), "{}", nested.text);
}

#[test]
fn one_shape_has_one_id_in_every_protocol_and_release() {
    let id = |sql| analyze(sql).shape.id;
    assert_eq!(id("SELECT * FROM t WHERE a = 7"), id("select *from t where a=$1;"));
    assert_ne!(id("select * from t where a = 7"), id("select * from t where b = 7"));
    assert_eq!(id("SELECT 1"), 10_595_300_439_517_054_826);
}

#[test]
fn a_string_splits_where_the_server_splits_it() {
    let split =
        |sql: &'static str| statement_ranges(sql).into_iter().map(|range| &sql[range]).collect::<Vec<_>>();
    assert_eq!(split("select ';' ; ;/* c */ select $$;$$; -- end"), ["select ';'", "/* c */ select $$;$$"]);
    assert_eq!(split("create rule r as on insert to t do (select 1; select 2); end").len(), 2);
    assert_eq!(
        split("create function f() begin atomic select case when a then 1 end; select 2; end; begin; end")
            .len(),
        3
    );
    assert!(analyze("select 1; select 2").several);
    assert!(!analyze("select 1; -- done").several);
}

#[test]
fn passwords_are_masked_wherever_they_stand() {
    for sql in [
        "ALTER ROLE r PASSWORD 'hunter2'",
        "create user r with encrypted password/* c */E'hun\\'ter2' login",
        "alter role r password $p$hunter2$p$",
        "alter role r password 'x'\n'hunter2'",
        "alter role r password 'x\\'hunter2'",
        "alter role r password \"hunter2\"",
        "alter role r password 'hunter2",
        "create user mapping for r server s options (user 'u', \"password\" 'hunter2')",
        "alter server s options (sslpassword 'hunter2')",
        "create subscription s connection 'host=h password = hunter2' publication p",
        "select dblink_connect($$host=h password=hunter2$$)",
        "select dblink_connect('postgres://u:hunter2@h/db')",
        "do $$ begin alter role r password 'hunter2'; end $$",
        "do $$ begin execute 'alter role r password ''hunter2'''; end $$",
        "select 1 -- alter role r password 'hunter2'",
        "do $$ begin execute format('alter role %I password %L', 'r', 'hunter2'); end $$",
        "select dblink_connect('host=h password=' || 'hunter2')",
        "copy t from program $$curl https://u:hunter2@h$$",
        "update accounts set password = 'hunter2'",
    ] {
        let masked = analyze(sql);
        assert!(masked.masked && !masked.text.contains("ter2"), "{sql} became {}", masked.text);
        assert!(!masked.shape.template.contains("ter2"), "{sql} has the template {}", masked.shape.template);
    }
    assert_eq!(
        &*analyze("ALTER ROLE r PASSWORD 'a' VALID UNTIL 'b'").text,
        "ALTER ROLE r PASSWORD '********' VALID UNTIL 'b'"
    );
    assert!(
        !Analyzer::default().analyze("select 'postgres://u:hunter2", TextEnding::Cut).text.contains("ter2")
    );
    for harmless in [
        "select password, 'x' from t",
        "select 'http://example.org/a@b'",
        "select 'forgot my password again'",
    ] {
        assert_eq!(&*analyze(harmless).text, harmless);
    }
}

#[test]
fn messages_hide_what_the_text_hides() {
    let message = "syntax error at or near \"'hun\"ter2'\" here";
    assert_eq!(
        analyze("alter role password 'x'").censor(message, false),
        "syntax error at or near \"********\" here"
    );
    assert_eq!(analyze("select 1").censor(message, false), message);
    assert_eq!(analyze("select 'hun\"ter2'").censor(message, true), message);
    assert!(!analyze("select build_sql($1)").censor(message, true).contains("ter2"));
    let redacted = Analyzer::redacting().analyze("SELECT 'private' /* too */", TextEnding::Whole);
    assert_eq!((&*redacted.text, redacted.masked), ("select $1", true));
}

#[test]
fn every_server_encoding_with_a_decoder_is_decoded() {
    let cases: [(&str, &[u8], &str); 14] = [
        ("UTF8", b"\xd0\xaf\xff", "Я\u{fffd}"),
        ("SQL_ASCII", b"\xd0\xaf", "Я"),
        ("LATIN1", b"\xe9", "é"),
        ("LATIN2", b"\xb3", "ł"),
        ("LATIN5", b"\xf0", "ğ"),
        ("LATIN9", b"\xa4", "€"),
        ("ISO_8859_5", b"\xcf", "Я"),
        ("WIN1251", b"\xdf", "Я"),
        ("WIN866", b"\x9f", "Я"),
        ("WIN874", b"\xa1", "ก"),
        ("KOI8R", b"\xf1", "Я"),
        ("EUC_JP", b"\xa4\xa2", "あ"),
        ("EUC_KR", b"\xb0\xa1", "가"),
        ("EUC_CN", b"\xd6\xd0", "中"),
    ];
    for (name, bytes, text) in cases {
        assert_eq!(Encoding::named(name).decode(bytes, TextEnding::Whole), text, "{name}");
    }
    assert_eq!(Encoding::named("UTF8").decode(b"a\xe2\x82", TextEnding::Cut), "a");
    assert_eq!(Encoding::named("EUC_JP").decode(b"\xa4\xa2\xa4", TextEnding::Cut), "あ");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_text_is_analysed_and_splits_in_order(
        sql in r#"(password|in|e|u&|é|\$a\$|\$\$|--|/\*|\*/|://|[ \n'"\\$;(),.=<+\-0-9x]){0,24}"#,
        cut: bool,
    ) {
        let text = Analyzer::default().analyze(&sql, TextEnding::from_cut(cut));
        prop_assert!(text.masked || *text.text == sql);
        let ranges = statement_ranges(&sql);
        prop_assert!(ranges.iter().all(|range| sql.get(range.clone()).is_some_and(|piece| !piece.is_empty())));
        prop_assert!(ranges.windows(2).all(|pair| pair[0].end < pair[1].start));
    }

    #[test]
    fn what_was_analysed_before_changes_no_template(
        pieces in prop::collection::vec((r#"(in|t|e|x|_|\$|--|[ '"\\;(),.=-]){0,3}"#, "[0-9]{0,2}", "[0-9]{0,2}"), 0..6),
    ) {
        let first: String = pieces.iter().flat_map(|(text, digits, _)| [&**text, digits]).collect();
        let second: String = pieces.iter().flat_map(|(text, _, digits)| [&**text, digits]).collect();
        let mut analyzer = Analyzer::default();
        analyzer.analyze(&first, TextEnding::Whole);
        let (warm, cold) = (analyzer.analyze(&second, TextEnding::Whole), analyze(&second));
        prop_assert_eq!((warm.shape, warm.several, warm.text), (cold.shape, cold.several, cold.text));
    }

    #[test]
    fn no_constant_reaches_the_template(secret in "[ -~]{0,12}") {
        let sql = format!("select '{}' from t", secret.replace('\'', "''"));
        prop_assert_eq!(&*analyze(&sql).shape.template, "select $1 from t");
    }
}
