//! Tests of an `EXECUTE` and the SQL that it runs.

use super::*;

fn executing(mut analyzer: Analyzer, execute: &str, source: &str) -> SqlText {
    let execute = analyzer.analyze(execute, TextEnding::Whole);
    let source = analyzer.analyze(source, TextEnding::Whole);
    analyzer.executing(&execute, &source)
}

#[test]
fn an_execute_names_its_statement_as_the_server_does() {
    let long = "é".repeat(40);
    for (sql, name) in [
        ("EXECUTE Plan_17(1, 'a')", Some("plan_17")),
        ("/* c */ execute \"S_1\"\"\";", Some("S_1\"")),
        ("explain analyze verbose execute p", Some("p")),
        ("explain (analyze, format json) execute p(1)", Some("p")),
        ("create temp table t (a) with (fillfactor = 50) as execute p with no data", Some("p")),
        ("explain create table t as execute p", Some("p")),
        (&format!("execute {long}"), Some(&long[..62])),
        ("create table t as select 1 as execute from u", None),
        ("create trigger t after insert on u execute function f()", None),
        ("explain select 1 as execute from u", None),
        ("execute p; execute q", None),
        ("execute 'p'", None),
    ] {
        for mut analyzer in [Analyzer::default(), Analyzer::redacting()] {
            assert_eq!(analyzer.analyze(sql, TextEnding::Whole).executed_name().as_deref(), name, "{sql}");
        }
    }
    assert_eq!(Analyzer::default().analyze("execute pla", TextEnding::Cut).executed_name(), None);
}

#[test]
fn an_execute_has_the_sql_that_it_runs() {
    for source in [
        "SELECT * FROM t WHERE a = $1 AND b = 7",
        "PREPARE p(numeric(4)) AS SELECT * FROM t WHERE a = $1 AND b = 7;",
        "prepare p as select 1; deallocate p; prepare P as SELECT * FROM t WHERE a = $1 AND b = 7; prepare q as table u",
    ] {
        let sql = executing(Analyzer::default(), "EXECUTE p(5)", source);
        assert_eq!(&*sql.text, "EXECUTE p(5) /* SELECT * FROM t WHERE a = $1 AND b = 7 */");
        assert_eq!(&*sql.shape.template, "execute p($1) /* select * from t where a = $1 and b = $2 */");
        assert!(sql.matches(&analyze("EXECUTE p(5)")) && !sql.matches(&analyze("EXECUTE p(6)")));

        let redacted = executing(Analyzer::redacting(), "EXECUTE p(5)", source);
        assert_eq!((&*redacted.text, &redacted.shape), (&*sql.shape.template, &sql.shape));
    }
    let numbered =
        |name: &str| executing(Analyzer::default(), &format!("execute {name}(null)"), "table t").shape;
    assert_eq!(&*numbered("S_1").template, "execute s_$n($1) /* table t */");
    assert_eq!(numbered("S_1"), numbered("S_2000"));
    let id = |source| executing(Analyzer::default(), "execute p", source).shape.id;
    assert_ne!(id("prepare p as table t"), id("prepare p as table u"));
    assert_eq!(id("prepare q as table t"), analyze("execute p").shape.id);
    assert_eq!(
        &*executing(Analyzer::default(), "execute p -- a", "select '*/*'").text,
        "execute p -- a\n/* select '* / *' */"
    );
}

#[test]
fn an_execute_shows_no_credential_of_its_sql_or_its_arguments() {
    for (execute, source) in [
        ("execute p", "prepare p as update u set password = 'hunter2'"),
        ("execute p(1, 'hunter2')", "prepare p as update u set password = $2 where id = $1"),
        ("execute p('hunter2')", "select pgp_sym_encrypt(a, $1) from t"),
    ] {
        let sql = executing(Analyzer::default(), execute, source);
        assert!(sql.masked && !format!("{sql:?}").contains("hunter2"), "{sql:?}");
        assert!(!sql.censor("hunter2 is too short", false).contains("hunter2"));
        assert!(sql.matches(&analyze(execute)));
    }
}
