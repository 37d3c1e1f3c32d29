//! Tests that credentials are masked and that ordinary statements are not.

use proptest::{prelude::*, test_runner::RngSeed};

use crate::sql::{
    Analyzer, SqlText, TextEnding, mask_label, mask_plan, mask_stored_message, mask_stored_plan,
    mask_stored_template, mask_stored_text, template,
};

/// Statements with the secret `canary`, one on each line. `↵` stands for a line break.
const LEAKS: &str = include_str!("leaks.sql");
/// Statements with no secret, in the same form.
const ORDINARY: &str = include_str!("ordinary.sql");

fn statements(file: &str) -> impl Iterator<Item = String> {
    file.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(|line| line.replace('↵', "\n"))
}

fn analyze(sql: &str) -> SqlText {
    Analyzer::default().analyze(sql, TextEnding::Whole)
}

fn shows(sql: &SqlText, word: &str) -> bool {
    sql.text.contains(word) || sql.shape.template.contains(word)
}

#[track_caller]
fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
}

#[test]
fn credentials_are_masked_in_texts_and_templates_and_in_what_is_stored() {
    let mut faults = Vec::new();
    for sql in statements(LEAKS) {
        assert!(sql.contains("canary"), "{sql}");
        let masked = analyze(&sql);
        let redacted = Analyzer::redacting().analyze(&sql, TextEnding::Whole);
        let stored = mask_stored_text(&sql);
        if !masked.masked
            || shows(&masked, "canary")
            || shows(&redacted, "canary")
            || stored.contains("canary")
        {
            faults.push(format!("{sql} became {}, stored {stored}", masked.text));
        }
    }
    assert_none(&faults);
}

#[test]
fn credentials_are_masked_in_sql_that_is_quoted_or_commented_out() {
    let mut faults = Vec::new();
    for sql in statements(LEAKS) {
        let doubled = sql.replace('\'', "''");
        for outer in [
            format!("do $outer$ begin {sql}\n; end $outer$"),
            format!("do $outer$ begin execute '{doubled}'; end $outer$"),
            format!("do 'begin execute ''{}''; end'", doubled.replace('\'', "''")),
            format!("select run(E'{}')", sql.replace('\\', "\\\\").replace('\'', "\\'")),
            format!("select 1 /* {sql} */"),
        ] {
            // A shell command is no statement of a function's body.
            if shows(&analyze(&outer), "canary") && !(sql.contains("psql") && outer.contains(&sql)) {
                faults.push(outer);
            }
        }
    }
    assert_none(&faults);
}

#[test]
fn a_text_that_is_cut_in_a_credential_shows_none_of_it() {
    let mut faults = Vec::new();
    // In these, only what follows the secret says that it is one.
    for sql in statements(LEAKS).filter(|sql| !sql.contains("/*later*/")) {
        for (start, _) in sql.match_indices("canary") {
            for end in (start + "cana".len()..sql.len()).filter(|&end| sql.is_char_boundary(end)) {
                let part = Analyzer::default().analyze(&sql[..end], TextEnding::Cut);
                if shows(&part, "cana") {
                    faults.push(format!("{} became {}", &sql[..end], part.text));
                    break;
                }
            }
        }
    }
    assert_none(&faults);
}

#[test]
fn ordinary_statements_stay_as_they_are() {
    let mut faults = Vec::new();
    for sql in statements(ORDINARY) {
        let text = analyze(&sql);
        let template = &*text.shape.template;
        if text.masked || mask_stored_text(&sql) != sql || mask_stored_template(template) != template {
            faults.push(format!("{sql} became {}, with {}", text.text, mask_stored_template(template)));
        }
    }
    assert_none(&faults);
}

#[test]
fn only_the_secret_is_masked_and_the_shape_is_kept() {
    for (sql, expected) in [
        (
            "select pg_sleep(.2), pgp_sym_encrypt('x', 'canary'), crypt('canary', gen_salt('bf'))",
            "select pg_sleep(.2), pgp_sym_encrypt('x', '********'), crypt('********', gen_salt('bf'))",
        ),
        (
            "create user mapping for public server s options (user 'u', pass 'canary', region 'eu')",
            "create user mapping for public server s options (user 'u', pass '********', region 'eu')",
        ),
        (
            "insert into u (name, pwd) values ('a', 'canary'), ('b', md5('canary')) returning 'c'",
            "insert into u (name, pwd) values ('a', '********'), ('b', md5('********')) returning 'c'",
        ),
        (
            "select 'a' from u where token = 'canary' and name = 'b'",
            "select 'a' from u where token = '********' and name = 'b'",
        ),
        (
            "do $$ declare pwd text := 'canary'; begin raise notice 'a'; end $$",
            "do $$ declare pwd text := '********'; begin raise notice 'a'; end $$",
        ),
        ("copy t to program 'TOKEN=canary cat' delimiter ','", "copy t to program '********' delimiter ','"),
    ] {
        let masked = analyze(sql);
        assert_eq!(&*masked.text, expected);
        let mut unmasked_template = String::new();
        template::write(sql, TextEnding::Whole, template::GeneratedNames::Replace, &mut unmasked_template);
        assert_eq!(*masked.shape.template, unmasked_template);
    }
}

#[test]
fn a_number_is_masked_though_its_shape_was_seen_with_another() {
    let mut analyzer = Analyzer::default();
    assert!(!analyzer.analyze("update u set pwd = 1", TextEnding::Whole).masked);
    assert_eq!(
        &*analyzer.analyze("update u set pwd = 271828", TextEnding::Whole).text,
        "update u set pwd = '********'"
    );
}

#[test]
fn a_backslash_before_a_quote_is_read_as_the_session_must_have_read_it() {
    for (sql, cut, template) in [
        // With standard_conforming_strings off.
        (r"select pg_sleep(.2), 'it\'s canary'", false, "select pg_sleep($1), $2"),
        (r"select 'a \'canary\' b', 'canary' from t", false, "select $1, $2 from t"),
        (r"select N'dogs\' canary' from t", false, "select $1 from t"),
        (r"select 'it\'s canary", true, "select $1 /* cut */"),
        // With it on.
        (r"select 'C:\' from t", false, "select $1 from t"),
        (
            r"select replace(a, '\', '/'), replace(b, '\', '') from t",
            false,
            "select replace(a, $1, $2), replace(b, $3, $4) from t",
        ),
        (
            r"select a like $1 escape '\' and b like 'x' escape '\' from t",
            true,
            "select a like $1 escape $2 and b like $3 escape $4 from t /* cut */",
        ),
        // With either.
        (r"select 1, 'dogs\' canary", true, "select $1, $2 /* cut */"),
        (r"select 'a\' canary --', 2", false, "select $1"),
    ] {
        assert_eq!(
            &*Analyzer::default().analyze(sql, TextEnding::from_cut(cut)).shape.template,
            template,
            "{sql}"
        );
        assert_eq!(&*Analyzer::redacting().analyze(sql, TextEnding::from_cut(cut)).text, template, "{sql}");
    }
    assert!(!analyze(r"select 'it\'s; canary'").several);
}

#[test]
fn a_cut_text_matches_its_whole_wherever_the_cut_falls() {
    let sql = "select 1, 'http://host/a', 'host=h password=canary' from t where token = 'canary' limit 1";
    for end in 0..sql.len() {
        assert!(
            Analyzer::default().analyze(&sql[..end], TextEnding::Cut).matches(&analyze(sql)),
            "{}",
            &sql[..end]
        );
    }
    assert!(!Analyzer::default().analyze("select 2, 'password=can", TextEnding::Cut).matches(&analyze(sql)));
}

#[test]
fn messages_lose_credentials_however_they_quote_them() {
    let origin = "  (seg0 slice1 127.0.0.1:6000 pid=42)";
    for (sql, message, expected) in [
        (
            "select * from ext",
            "could not reach pxf://t?USER=u&PASS=canary&X=1",
            "could not reach pxf://t?USER=u&PASS=********",
        ),
        (
            "select * from ext",
            "command ended with error. Command: STORAGE_KEY=canary get",
            "command ended with error. Command: STORAGE_KEY=********",
        ),
        ("select f()", "program \"curl -u a:canary h\" failed", "program \"********"),
        ("select f()", "cannot open https://u:canary@h/", "cannot open ********"),
        ("select f()", "bad reply {\"token\": \"canary\"}", "bad reply {\"token\":********"),
        (
            "select f()",
            "couldn't run: alter role r password 'canary'",
            "couldn't run: alter role r password ********",
        ),
        ("select f()", "failed: select crypt('canary', s)", "failed: select crypt(********"),
        ("select f()", "no such page: /a?x=%26pass%3Dcanary", "no such page: /a?x=********"),
        ("copy t to program 'PASS=x canary'", "sh: 1: canary: not found", "sh: 1: ********: not found"),
        (
            "set app.secret = 'canary'",
            "bad value CANARY for \"app.secret\"",
            "bad value ******** for \"********\"",
        ),
        (
            "select 1 from u where token = $1",
            "invalid input syntax for type uuid: \"canary\"",
            "invalid input syntax for type uuid: \"********\"",
        ),
    ] {
        let message = [message, origin].concat();
        let expected = [expected, origin].concat();
        assert_eq!(analyze(sql).censor(&message, false), expected);
        assert_eq!(mask_stored_message(sql, &message), expected);
        assert_eq!(mask_stored_message(&mask_stored_text(sql), &expected), expected);
    }
    for message in [
        "column \"password\" of relation \"users\" does not exist",
        "password authentication failed for user \"bob\"",
        "null value in column \"token\" violates not-null constraint",
        "duplicate key value violates unique constraint \"users_api_key\"  (seg1 10.0.0.1:6001 pid=12345)",
        "connection with gpfdist failed for \"gpfdist://etl:8081/a.csv\", effective url: \"http://10.0.0.1:8081/a.csv\"",
        "function crypt(unknown, integer) does not exist",
    ] {
        assert_eq!(analyze("select f(token) from u where id = $1").censor(message, false), message);
        assert_eq!(mask_stored_message("", message), message);
    }
}

#[test]
fn a_stored_message_goes_whole_if_its_statements_password_is_no_longer_known() {
    for (statement, message, expected) in [
        ("do $$ declare password text := '********'; begin end $$", "bad \"********\": canary", "********"),
        ("select login(password => '********')", "bad canary", "********"),
        (
            "create role r password '********'",
            "role \"********\" already exists",
            "role \"********\" already exists",
        ),
    ] {
        assert_eq!(mask_stored_message(statement, message), expected);
    }
}

#[test]
fn nested_statements_do_not_show_what_their_function_was_given() {
    let with_secret = analyze("do $$ declare pwd text := 'canary'; begin perform f(pwd || 'a'); end $$");
    let nested = analyze("SELECT f(pwd || 'a')").inside(&with_secret);
    assert_eq!(&*nested.text, "SELECT f(pwd || '********')");
    assert_eq!(nested.censor("bad value canary", false), "bad value ********");

    let plain = analyze("select f()");
    assert_eq!(&*analyze("SELECT 'canary'::text").inside(&plain).text, "SELECT '********'::text");
    for sql in ["SELECT 1", "SELECT 'a'::text FROM t", "SELECT 'a', b"] {
        let nested = analyze(sql).inside(&plain);
        assert!(*nested.text == *sql && !nested.masked, "{sql}");
    }
}

#[test]
fn plans_lose_credentials_and_keep_their_other_constants() {
    let plan = |secret: &str, program: &str| {
        format!(
            "Hash Join  (cost=0.00..431.00 rows=1000 width=8)\n  \
               Output: pgp_sym_encrypt(u.a, {secret}::text), 'kept'::text\n  \
               Hash Key: u.token\n  \
               ->  Foreign Scan on public.f  (cost=0.00..1234.00 rows=1000 width=8)\n        \
                     Foreign Program: {program}\n  \
               ->  Seq Scan on public.u  (cost=0.00..1234.00 rows=1000 width=8)\n        \
                     Filter: (((u.password)::text = {secret}::text) AND (u.n = 4711) AND (u.s = 'kept'::text))\n\
             Nested: select 'cut in a stri\n  Result\n\
             Nested: select hmac(a, {secret}, 'md5')\n  Result\n"
        )
    };
    let leaky = plan("'canary'", "echo it\\'s; curl https://u:canary@h");
    assert_eq!(mask_plan(&leaky), plan("'********'", "'********'"));
    assert_eq!(mask_stored_plan("select * from v", &leaky), plan("'********'", "'********'"));
    let bare = "Insert on public.u\n  ->  Result\n        Output: 'canary'::text";
    assert_eq!(
        mask_stored_plan("insert into u (pwd) values ('canary')", bare),
        bare.replace("canary", "********")
    );
}

#[test]
fn application_names_lose_credentials() {
    assert_eq!(mask_label("etl password=canary".into()), "etl password=********");
    for name in ["token-service", "DBeaver 23.1 - SQLEditor <passwords.sql>", "psql"] {
        assert_eq!(mask_label(name.into()), name);
    }
}

#[test]
fn templates_that_took_a_string_for_sql_are_cut_short() {
    for (template, expected) in [
        ("select pg_sleep($1), $2 s canary $3", "select pg_sleep($1"),
        ("select $1 canary $2", "select $1"),
        ("select $1 canary\\ $2 from t", "select $1"),
        ("insert into t values ($1 s, canary! $2", "insert into t values ($1"),
        ("select $1 and canary $2", "select $1"),
        ("set app.secret = canary", "set app.secret = '********'"),
    ] {
        assert_eq!(mask_stored_template(template), expected);
        assert_eq!(mask_stored_template(expected), expected);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_string_shows_in_a_template_with_escapes_on(
        strings in prop::collection::vec(r#"(\\'|\\\\|''|canary|--|/\*|\$\$|and|[ ,;()"])*"#, 1..4),
        cut_off in 0..12_usize,
    ) {
        let sql = format!("select '{}' from t", strings.join("', '"));
        let text = Analyzer::redacting().analyze(&sql[..sql.len() - cut_off], TextEnding::from_cut(cut_off > 0));
        prop_assert!(!text.text.contains("can"), "{sql} became {}", text.text);
    }

    #[test]
    fn a_secret_may_hold_anything(secret in "[ -~é\n]{0,12}", form in 0..4_usize, place in 0..4_usize) {
        let secret = format!("canary{secret}canary");
        let value = if place == 0 { format!("host=h pwd={secret}") } else { secret };
        let escaped = value.replace('\\', "\\\\").replace('\'', "\\'");
        let string = [
            format!("'{}'", value.replace('\'', "''")),
            format!("E'{escaped}'"),
            format!("'{escaped}'"),
            format!("$q${value}$q$"),
        ];
        let places = ["select dblink(?, 'x')", "select hmac(a, ?, 'md5')", "set a.token to ?", "alter role r password ? login"];
        let sql = places[place].replace('?', &string[form]);
        prop_assert!(!shows(&analyze(&sql), "canary"), "{sql}");
    }
}
