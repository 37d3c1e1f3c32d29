//! Tests of which statements have one shape, and which have two.

use super::*;

fn template(sql: &str) -> String {
    analyze(sql).shape.template.to_string()
}

fn cut_template(sql: &str) -> String {
    Analyzer::default().analyze(sql, TextEnding::Cut).shape.template.to_string()
}

/// Checks that the statements have this template, and that it is its own.
#[track_caller]
fn assert_one_shape(expected: &str, statements: &[&str]) {
    for sql in statements.iter().chain([&expected]) {
        assert_eq!(template(sql), expected, "{sql}");
    }
    assert_eq!(reshape_template(expected).shape, None);
}

/// Ways to write a constant.
const CONSTANTS: [&str; 24] = [
    "1",
    "-2.5e3",
    "'it''s'",
    "$7",
    "- $1",
    "NULL",
    "true",
    "False",
    "DEFAULT",
    "null::int",
    "'2026-01-01'::date",
    "'1'::pg_catalog.\"int4\"::numeric(10, 2)",
    "'x'::timestamp(3) with time zone",
    "'{}'::character varying[]",
    "('7'::int4)",
    "(-1)::double precision",
    "CAST(NULL AS bit varying(3))",
    "date '2026-01-01'",
    "timestamp with time zone 'now'",
    "interval '1' day to second",
    "ARRAY[1, null, 'a'::text]",
    "array[[1], [2]]::int[]",
    "array[]::text[]",
    "$q$ ), ( $q$",
];

#[test]
fn rows_of_values_have_the_shape_of_one() {
    assert_one_shape(
        "insert into t values ($1, $2, $3) on conflict (a) do update set b = $4, c = null",
        &[
            "insert into t values (1, null, true) on conflict (a) do update set b = 1, c = null",
            "INSERT INTO t VALUES(1,'a',false),(-2,NULL,DEFAULT) ON CONFLICT(a) DO UPDATE SET b=1,c=NULL",
        ],
    );
    assert_one_shape(
        "insert into t values ($1, now(), point($2, $3))",
        &[
            "insert into t values (1, now(), point(1, null)), (2, NOW(), point(3, 4))",
            "insert into t values (1, null, null), (2, now(), null), (3, default, point(3, 4))",
        ],
    );
    assert_one_shape(
        "update t set a = v.a from (values ($1, $2)) v(id, a), (values ($3)) w",
        &["update t set a = v.a from (values (1::int, 'a'), (2, null)) v(id, a), (values (1), (2), (3)) w"],
    );
    assert_one_shape("values (f($1)), (g($2))", &["values (f(1)), (g(2)), (f(3)), (null), (g(4))"]);
    assert_one_shape("execute p($1, $2)", &["execute p(null, 'a'::date)", "EXECUTE p (1, true)"]);
}

#[test]
fn lists_of_constants_have_one_shape_at_any_length() {
    assert_one_shape(
        "select d in ($1, ...), $2",
        &[
            "select d in (null), 1",
            "select d in ('2026-01-01'::date), 1",
            "select d in (date '2026-01-01', date '2026-01-02', null), 1",
        ],
    );
    assert_one_shape("select array[$1, ...]::date[]", &["select array['a'::date, null]::date[]"]);
    assert_one_shape(
        "select (a, b) in (($1, $2), ...)",
        &["select (a, b) in ((1, 'a'))", "select (a, b) in ((1, null), (2, 'b'::text), (3, 'c'))"],
    );
    assert_one_shape("select a in (lower($1), ...)", &["select a in (null, lower('A'), LOWER('B'))"]);
    assert_one_shape("select array[row($1, $2), ...]", &["select array[row(1, 2)::p, row(3, null)::p]"]);
    assert_one_shape("select a in (values ($1))", &["select a in (values (1), (2))"]);
}

#[test]
fn generated_names_have_one_shape() {
    for (pattern, general, names) in [
        ("savepoint @", "sp_$n", &["sp_1", "SP_2000", "sp_k3j2h4", "sp_1a"][..]),
        ("release savepoint @", "\"s$n_x$n\"", &["\"s140_x1\"", "\"s139872364_x27\""]),
        ("rollback to @", "active_record_$n", &["active_record_1", "active_record_12"]),
        ("release @", "\"_pg$n\"", &["\"_pg3_0\"", "\"_pg3_17\""]),
        ("savepoint @", "sp$n", &["sp1", "sp0xc000123abc", "sp8f31c207aa90"]),
        ("savepoint @", "__asyncpg_savepoint_$n__", &["__asyncpg_savepoint_9__", "__asyncpg_savepoint_a__"]),
        ("savepoint @", "\"$n-sp-$n\"", &["\"123e4567-e89b-12d3-a456-426614174000-sp-1\""]),
        ("declare @ cursor for table t1", "c_$n", &["C_2", "c_7f3a91c0_1f", "c_7f3a91c0_a"]),
        ("fetch forward $1 from @", "\"<unnamed portal $n>\"", &["\"<unnamed portal 3>\""]),
        ("delete from t1 where current of @", "c$n", &["c1", "c22"]),
        ("prepare @ as table t1", "s_$n", &["S_1", "s_2"]),
        ("deallocate @", "pdo_stmt_$n", &["pdo_stmt_00000001", "pdo_stmt_0000000a"]),
        ("create temp table @(a1 int)", "batch_$n", &["batch_1", "batch_8f31c207aa90"]),
        ("create temporary table if not exists @(a int)", "batch_$n", &["batch_1"]),
        (
            "insert into @ table u",
            "stage_$n",
            &["stage_7", "stage_8f31", "stage_x7k2p9qa", "stage_123456789012"],
        ),
        ("select @.a from s.@", "tmp_$n_orders", &["tmp_1_orders", "tmp_4711_2_orders"]),
        ("table @.t", "pg_temp_$n", &["pg_temp_3", "pg_temp_41"]),
        (
            "drop table a, @",
            "load_$n",
            &[
                "load_8f31c207aa90",
                "load_a3f9c1",
                "load_1798268992123",
                "load_31337",
                "load_abcdefab_e89b_abcd_a456_426614174000",
                "load_v1stgxr8z5jdhi6b",
            ],
        ),
        ("table @", "t$n", &["t8f31c207aa90", "tc207aa908f31", "t1798268992"]),
        ("table @", "_$n", &["a8f31c207aa90"]),
        (
            "vacuum @",
            "events_$n",
            &["events_20260101", "events_2026_01", "events_2026_01_31", "events_202601"],
        ),
        ("vacuum @", "events_y$n", &["events_y2026m01", "events_y2027m12d31"]),
        ("vacuum @", "события_p$n_old", &["события_p2026_01_old", "события_p20260101_old"]),
    ] {
        let statements: Vec<_> = names.iter().map(|name| pattern.replace('@', name)).collect();
        let statements: Vec<_> = statements.iter().map(String::as_str).collect();
        assert_one_shape(&pattern.replace('@', general), &statements);
    }
    assert_one_shape("commit prepared $1", &["commit prepared '1_abc'"]);
}

/// Each of these is what every release has made of its statements, so its id has never changed.
#[test]
fn what_people_tell_apart_keeps_its_template() {
    for sql in [
        "select * from sales_eu join sales_us on t1.address1 = t2.address2",
        "select sha256(a), b::int8, iso_8859_5, temp_1, stage_2, col_1_0_, date_added1, ipv4toipv6 from sales_2025",
        "select * from shard_17, sales_1_prt_2 join stg_b2b_orders using (a) join stg_address1 using (a)",
        "create temp table t1(a int)",
        "select a is null, a is true, a is not false, coalesce(a, null), $1::date from t",
        "update t set a = null, b = default",
        "insert into t(a, b) values ($1, current_timestamp)",
        "insert into t values ($1 + $2, (select coalesce(a, null) from u where b is null))",
        "insert into t default values",
        "select a in ($1, b), a in (select $2), a in (b + $3), a in (f($4), g($5)), array[]::int[]",
        "select a in ($1, ...) and b = any (array[$2, ...])",
        "savepoint before_import",
        "execute q1",
        "create function f() returns int as $1 language sql",
    ] {
        assert_one_shape(sql, &[]);
    }
}

#[test]
fn a_block_has_the_shape_of_its_code() {
    assert_one_shape(
        "do $$ declare v1 int := $1; begin insert into t values ($2); raise notice $3, v1; end $$",
        &[
            "DO $x$DECLARE v1 int:=-1; BEGIN -- why\n INSERT INTO t VALUES (1), (null); RAISE NOTICE $$a$$, v1; END;$x$;",
            "do 'declare v1 int := 2; begin insert into t values (''a''); raise notice ''b'', v1; end'",
        ],
    );
    assert_one_shape(
        "begin; do language plpgsql $$ << l >> begin perform $1; end $$; select $2",
        &["begin; do language plpgsql $$<<l>> begin perform 1; end$$; select 'a'"],
    );
    assert_one_shape("do $$ begin null; end $$ language $1", &["do $$begin null; end$$ language 'plpgsql'"]);
    assert_eq!(cut_template("do $$begin perform 'a"), "do $$ begin perform $1 /* cut */");

    let block = analyze("do $$ begin null; declare a int; begin null; end; end $$");
    assert!(!block.several && !block.declares_cursor());
    assert!(analyze("begin; declare c cursor for select 1").declares_cursor());
}

#[test]
fn code_that_the_lexer_cannot_read_shows_only_as_a_digest() {
    let python = |code: &str| template(&format!("do $${code}$$ language plpython3u"));
    assert_eq!(python("f(\"a\", 1)"), python("f( 'b', 22 )"));
    assert_ne!(python("f(1)"), python("g(1)"));
    assert_one_shape(&python("f(1)"), &[]);
    for sql in [
        "do $$ x = \"private\" # private\n$$ language plpython3u",
        "do language plperl $$ begin x; q{private} $$",
        "do $$ BEGIN { $x = \"private\"",
        "do E'begin -- \\n perform \\'a\n private\\'; end'",
    ] {
        let template = cut_template(sql);
        assert!(template.contains("$$#") && !template.contains("private"), "{template}");
    }
}

#[test]
fn a_redacted_text_keeps_its_names() {
    let sql =
        Analyzer::redacting().analyze("insert into stage_8f31c207aa90 values (1), (2)", TextEnding::Whole);
    assert_eq!(&*sql.text, "insert into stage_8f31c207aa90 values ($1)");
    assert_eq!(&*sql.shape.template, "insert into stage_$n values ($1)");
}

#[test]
fn a_stored_template_gets_the_shape_that_its_statement_has_now() {
    for (stored, sql) in [
        ("insert into t values ($1, null), ($2, $3::date)", "insert into t values (1, 2)"),
        ("select d in (date $1, date $2) and a in ($3, ...)", "select d in (1) and a in (1)"),
        ("savepoint sp_17", "savepoint sp_1"),
    ] {
        let expected = Reshaped { shape: Some(Shape::of(&template(sql))), text_ending: None };
        assert_eq!(reshape_template(stored), expected);
    }
    let cut = reshape_template("insert into t values ($1), ($2), ( /* cut */").shape.unwrap();
    assert_eq!(&*cut.template, "insert into t values ($1) /* cut */");
    for (block, ending) in
        [("do $1", TextEnding::Whole), ("begin; do language plpgsql $1 /* cut */", TextEnding::Cut)]
    {
        assert_eq!(reshape_template(block), Reshaped { shape: None, text_ending: Some(ending) });
    }
    assert_eq!(reshape_template("execute p /* table t */").shape, None);
}

#[test]
fn brackets_may_nest_without_end() {
    for opening in ["(", "values (", "array[", "in (", "in (1, f(", "cast(", "- ", "values (f("] {
        let sql = format!("values ({}x", opening.repeat(20_000));
        assert!(template(&sql).ends_with('x'), "{opening}");
    }
}

fn constant() -> impl Strategy<Value = &'static str> {
    prop::sample::select(&CONSTANTS[..])
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_rows_of_any_constants_are_one_shape_wherever_they_are_cut(
        rows in prop::collection::vec((constant(), constant()), 1..6),
        cut: prop::sample::Index,
    ) {
        let rows: Vec<_> = rows.iter().map(|(one, other)| format!("({one}, {other})")).collect();
        for (start, expected) in [("insert into t values ", "($1, $2)"), ("select (a, b) in (", "($1, $2), ...")] {
            let sql = format!("{start}{}", rows.join(", "));
            prop_assert_eq!(template(&format!("{sql})")), format!("{start}{expected})"));
            let later_rows = start.len() + rows[0].len() + 1;
            if let Some(rest) = sql.get(later_rows..).filter(|rest| !rest.is_empty()) {
                let sql = &sql[..later_rows + cut.index(rest.len())];
                prop_assert_eq!(cut_template(sql), format!("{start}{expected}{CUT_ENDING}"), "{}", sql);
            }
        }
    }

    #[test]
    fn any_list_of_any_constants_is_one_shape_wherever_it_is_cut(
        list in prop::collection::vec(constant(), 1..6),
        cut: prop::sample::Index,
    ) {
        let list = list.join(", ");
        prop_assert_eq!(template(&format!("select a in ({list}), array[{list}]")), "select a in ($1, ...), array[$2, ...]");
        let sql = format!("select a in (0, {}", &list[..cut.index(list.len())]);
        prop_assert_eq!(cut_template(&sql), "select a in ($1, ... /* cut */", "{}", sql);
    }

    #[test]
    fn any_random_suffix_is_one_shape(
        suffix in "[0-9a-f]{4,20}[0-9][0-9a-f]{3}|[0-9]{5,19}|[0-9a-f]{8}(_[0-9a-f]{4}){3}_[0-9a-f]{11}[0-9]",
    ) {
        let sql = format!("create temp table stage_{suffix}(a int); drop table job_{suffix}; savepoint s_{suffix}");
        prop_assert_eq!(template(&sql), "create temp table stage_$n(a int); drop table job_$n; savepoint s_$n");
    }

    #[test]
    fn no_constant_of_a_block_reaches_the_template(secret in "[ -~]{0,12}", cut: prop::sample::Index) {
        let code = format!("begin perform 'Z{}Z', 987; /* Z */ end", secret.replace('\'', "''"));
        for sql in [format!("do $body${code}$body$"), format!("do '{}'", code.replace('\'', "''"))] {
            for template in [template(&sql), cut_template(&sql[..cut.index(sql.len())])] {
                prop_assert!(template.contains("$$#") || !template.contains(['z', 'Z', '9']), "{} has {}", sql, template);
            }
        }
    }
}
