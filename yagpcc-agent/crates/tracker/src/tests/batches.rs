//! At `lean`, a round trip of several statements charges none of them with another's cost.

use yagpcc_common::ProbeSet;

use super::{
    harness::{TableSubject, check},
    steps::{DIVISION_BY_ZERO, Step, Step::*},
};

#[track_caller]
fn check_lean(steps: &[Step], expected: &[&str]) {
    let steps = [&[Probes(ProbeSet::Lean), ReadyWithNothing, Receive, Work(8)], steps].concat();
    check(TableSubject::Postgres, &steps, expected);
}

#[test]
fn a_mixed_pipeline_is_a_shape_that_lists_its_statements() {
    check_lean(
        &[
            Request("P,select a,|B,,|E,|P,delete from t,|B,,|E,|P,select a,|B,,|E,|S"),
            Reply("select a", "1 2 CSELECT_3, 1 2 CDELETE_1, 1 2 CSELECT_3,"),
        ],
        &["1 Done 'select a;\ndelete from t' time=8 cpu=8 rows=7 lean batch"],
    );
}

#[test]
fn a_listing_shows_no_credential() {
    check_lean(
        &[
            Request("P,alter role a password 'hush',|B,,|E,|B,a,|E,|S"),
            Reply("select a", "1 2 CALTER_ROLE, 2 CSELECT_1,"),
        ],
        &["1 Done 'alter role a password '********';\nselect a' time=8 cpu=8 rows=1 lean batch"],
    );
}

#[test]
fn a_batch_of_one_statement_has_its_calls_and_rows() {
    check_lean(
        &[
            RequestPart("Ps1,insert into t values ($1),|B,s1,|E,|B,s1,|E,"),
            Flush("1 2 CINSERT_0_2, 2 CINSERT_0_2,"),
            RequestPart("B,s1,|E,|S"),
            Reply("insert into t values ($1)", "2 CINSERT_0_1,"),
        ],
        &["1 Done 'insert into t values ($1)' time=8 cpu=8 rows=5 x3 lean"],
    );
}

#[test]
fn a_leading_begin_is_counted_by_itself() {
    check_lean(
        &[Request("P,BEGIN,|B,,|E,|B,a,|E,|S"), Reply("select a", "1 2 CBEGIN, 2 CSELECT_3,")],
        &["1 Done 'BEGIN' time=? cpu=? rows=0 lean", "2 Done 'select a' time=8 cpu=8 rows=3 lean"],
    );
}

#[test]
fn a_pipeline_that_was_sampled_in_one_statement_ends_under_them_all() {
    check_lean(
        &[
            Sample("select a"),
            Request("B,a,|E,|P,commit,|B,,|E,|S"),
            Reply("commit", "2 CSELECT_3, 1 2 CCOMMIT,"),
        ],
        &[
            "1 Started 'select a' time=8 cpu=8 rows=? lean",
            "1 Done 'select a;\ncommit' time=8 cpu=8 rows=3 lean batch",
        ],
    );
}

#[test]
fn the_calls_before_an_error_have_succeeded_and_those_after_it_never_ran() {
    check_lean(
        &[
            Request("B,a,|E,|B,a,|E,|B,a,|E,|B,b,|E,|S"),
            Error(DIVISION_BY_ZERO),
            Reply("select a", "2 CSELECT_3, 2 CSELECT_4, 2 E"),
        ],
        &[
            "1 Done 'select a' time=? cpu=? rows=7 x2 lean",
            "2 Failed 'select a' time=8 cpu=8 rows=? (22012) lean",
        ],
    );
}

#[test]
fn a_pipeline_in_several_tls_records_is_listed_whole() {
    check_lean(
        &[EncryptedPart("B,a,|E,"), Request("B,b,|E,|S"), Reply("select b", "2 CSELECT_1, 2 CSELECT_1,")],
        &["1 Done 'select a;\nselect b' time=8 cpu=8 rows=2 lean batch"],
    );
}

#[test]
fn a_request_that_was_not_all_seen_passes_for_a_batch_only_if_its_end_is_one() {
    let unseen = [EncryptedPart(""), Flush("2 CSELECT_1,")];
    let tags = "2 CSELECT_1, 2 CSELECT_1, 2 CSELECT_1, 2 CSELECT_1,";
    check_lean(
        &[&unseen[..], &[Request("B,a,|E,|B,a,|E,|B,a,|E,|B,a,|E,|S"), Reply("select a", tags)]].concat(),
        &["1 Done 'select a' time=8 cpu=8 rows=5 x5 lean batch"],
    );
    check_lean(
        &[&unseen[..], &[Request("B,a,|E,|S"), Reply("select a", "2 CSELECT_1,")]].concat(),
        &["1 Done '...;\nselect a' time=8 cpu=8 rows=2 lean cut batch"],
    );
    check_lean(
        &[&unseen[..], &[Request("B,a,|E,|S"), Error(DIVISION_BY_ZERO), Reply("select a", "2 E")]].concat(),
        &["1 Failed '...;\nselect a' time=8 cpu=8 rows=? (22012) lean cut batch"],
    );
}

#[test]
fn a_statement_whose_name_is_not_found_is_in_no_other_shape() {
    check_lean(
        &[Request("B,gone,|E,|B,a,|E,|S"), Reply("select a", "2 CSELECT_1, 2 CSELECT_1,")],
        &["1 Done '...;\nselect a' time=8 cpu=8 rows=2 lean cut batch"],
    );
}

#[test]
fn a_batch_whose_name_is_not_found_has_the_text_of_its_last_call() {
    let tags = "2 CSELECT_1, 2 CSELECT_1,";
    let in_parts = [RequestPart("B,gone,|E,"), RequestPart("B,gone,|E,|S")];
    check_lean(
        &[&in_parts[..], &[Reply("select a", tags)]].concat(),
        &["1 Done 'select a' time=8 cpu=8 rows=2 x2 lean"],
    );
    check_lean(
        &[&in_parts[..], &[Reply("select a...", tags)]].concat(),
        &["1 Done 'select a' time=8 cpu=8 rows=2 x2 lean cut"],
    );
    check_lean(
        &[Request("B,gone,|E,|P,select b,|B,,|E,|B,gone,|E,|S"), Reply("select a", "2 C1 1 2 C1 2 C1")],
        &["1 Done 'select a;\nselect b' time=8 cpu=8 rows=3 lean batch"],
    );
}

#[test]
fn a_leading_begin_needs_no_name() {
    check_lean(
        &[Request("B,gone,|E,|B,a,|E,|B,a,|E,|S"), Reply("select a", "2 CBEGIN, 2 CSELECT_3, 2 CSELECT_1,")],
        &["1 Done 'BEGIN' time=? cpu=? rows=0 lean", "2 Done 'select a' time=8 cpu=8 rows=4 x2 lean"],
    );
}

#[test]
fn a_receive_may_begin_between_a_bind_and_its_execute() {
    check_lean(
        &[
            Request("E,|B,a,|E,|B,a,|E,|B,a,|E,|B,a,|E,|S"),
            Reply("select a", "2 CSELECT_1, 2 CSELECT_1, 2 CSELECT_1, 2 CSELECT_1, 2 CSELECT_1,"),
        ],
        &["1 Done 'select a' time=8 cpu=8 rows=5 x5 lean batch"],
    );
}

#[test]
fn a_cut_text_is_made_whole_from_the_request_or_the_backend() {
    for request in ["Qselect abc,", "P,select abc,|B,,|E,|S", "B,abc,|E,|S"] {
        check_lean(
            &[Request(request), Reply("select a...", "CSELECT_1,")],
            &["1 Done 'select abc' time=8 cpu=8 rows=1 lean"],
        );
    }
    check_lean(
        &[Request("B,other,|E,|S"), Reply("select a...", "CSELECT_1,")],
        &["1 Done 'select a' time=8 cpu=8 rows=1 lean cut"],
    );
}

#[test]
fn a_statement_that_is_only_prepared_is_not_charged_with_the_one_before() {
    check_lean(
        &[Request("B,a,|E,|Ps2,select b,|S"), Reply("select b", "2 CSELECT_1, 1")],
        &["1 Done 'select a' time=8 cpu=8 rows=1 lean"],
    );
}
