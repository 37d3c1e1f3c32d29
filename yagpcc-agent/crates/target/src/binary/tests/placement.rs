//! Where the uprobes go.

use std::{fs::File, sync::Arc};

use yagpcc_common::{Probe, ProbeSet, SiteKind};

use super::assemble;
use crate::{
    binary::{
        Binary,
        probe_points::{PROBE_POINTS, ProbedServers},
    },
    product::Family,
};

#[track_caller]
fn assert_sites(binary: &Binary, probe: Probe, kind: SiteKind, labels: &[&str]) {
    let offset = |label: &&str| binary.files[0].file_offset(binary.address(label).unwrap().linked).unwrap();
    let expected: Vec<_> = labels.iter().map(|label| (kind, offset(label))).collect();
    let found: Vec<_> = binary.sites(probe).iter().map(|site| (site.kind, site.offset)).collect();
    assert_eq!(found, expected);
}

/// A main loop that ends a simple query as `simple` does, and an Execute message as `extended` does.
fn with_main_loop(simple: &str, extended: &str, rest: &str) -> Binary {
    let source = format!(
        "variable PqCommMethods, 8
         exported PostgresMain; call exec_simple_query; {extended}; ret; end PostgresMain
         private exec_simple_query; {simple}; ret; end exec_simple_query
         {rest}"
    );
    assemble(&source, &[])
}

/// Sends a tag, with `label` on the last instruction before the call.
fn send_tag(label: &str) -> String {
    format!(
        "mov rsi, rsp; mov edi, 67; .type {label}, @object; {label}: mov rax, [rip + PqCommMethods]; call [rax + 32]"
    )
}

#[test]
fn ordinary_builds_are_probed_at_their_functions_entries() {
    let postgres = [12, 15, 18].map(|major| (yagpcc_tests::tools::postgres_prefix(major), 13));
    // Greenplum has a probe for its interconnect, and version 6 has none for parallel workers.
    let greenplum =
        yagpcc_tests::greenplum::home().map(|home| (home, yagpcc_tests::greenplum::by_version(13, 14)));
    for (prefix, probes) in postgres.into_iter().chain(greenplum) {
        let files =
            [File::open(prefix.join("bin/postgres")).expect("`cargo xtask test` installs this server")];
        let binary = Binary::shared(&files, |_| false, None).unwrap();
        assert_eq!(binary.limitations().collect::<Vec<_>>(), [], "{}", prefix.display());
        assert_eq!(binary.probes.len(), probes);
        assert_eq!(binary.sites(Probe::UtilityReturn).len(), 2, "one in SPI, and one for SQL functions");
        for point in binary
            .probes
            .iter()
            .map(|placed| placed.point)
            .filter(|point| point.probe != Probe::UtilityReturn)
        {
            assert_sites(&binary, point.probe, SiteKind::Entry, &[point.function]);
        }
        assert!(Arc::ptr_eq(&binary, &Binary::shared(&files, |_| false, None).unwrap()), "it was read twice");
    }
}

#[test]
fn a_utility_commands_return_is_probed_only_in_functions_and_never_on_a_call() {
    let binary = assemble(
        "exported standard_ProcessUtility; ret; end standard_ProcessUtility
         exported ProcessUtility; jmp standard_ProcessUtility; end ProcessUtility
         exported PortalRun; call ProcessUtility; nop; ret; end PortalRun
         exported SPI_execute; call execute_plan; ret; end SPI_execute
         exported SPI_execute_plan_with_paramlist; jmp execute_plan; end SPI_execute_plan_with_paramlist
         private execute_plan; call ProcessUtility; .type wrapped, @object; wrapped: pop rax
             call ProcessUtility; call PortalRun; ret; end execute_plan
         exported fmgr_sql; call standard_ProcessUtility; .type inlined, @object; inlined: pop rax; ret; end fmgr_sql",
        &[],
    );
    assert_sites(&binary, Probe::UtilityReturn, SiteKind::AfterCall, &["wrapped", "inlined"]);
}

#[test]
fn a_probe_moves_past_endbr64_only_to_a_push() {
    let binary = assemble(
        "exported PortalRun; endbr64; .type pushes, @object; pushes: push r15; pop r15; ret; end PortalRun
         exported EndCommand; endbr64; 1: dec esi; jnz 1b; ret; end EndCommand",
        &[],
    );
    assert_sites(&binary, Probe::Execute, SiteKind::Entry, &["pushes"]);
    assert_sites(&binary, Probe::Complete, SiteKind::Entry, &["EndCommand"]);
    assert!(!binary.sites(Probe::Execute)[0].is_single_stepped);
    assert!(binary.sites(Probe::Complete)[0].is_single_stepped);
}

#[test]
fn a_split_function_is_probed_in_its_body_if_the_arguments_get_there() {
    let split = |header: &str, extended: &str| {
        let rest = format!(
            "exported EndCommand; cmp esi, 2; jb 1f; {header}; 1: ret; end EndCommand
             private body; {}; ret; end body",
            send_tag("sends")
        );
        with_main_loop("call body", extended, &rest)
    };
    for header in ["mov esi, edx; jmp body", "push rax; call body; pop rax"] {
        for extended in ["call body", "call EndCommand"] {
            assert_sites(&split(header, extended), Probe::Complete, SiteKind::Entry, &["body"]);
        }
    }
    for header in ["mov edi, [rdi]; jmp body", "mov [rdx], esi; jmp body"] {
        assert_sites(&split(header, "call body"), Probe::Complete, SiteKind::CommandTag, &["sends"]);
    }
}

#[test]
fn every_copy_of_end_command_is_probed_where_it_sends_the_tag() {
    let rest = format!(
        "exported EndCommand; {}; ret; end EndCommand
         private clone; {}; ret; end clone",
        send_tag("original"),
        send_tag("cloned")
    );
    let partly_inlined = with_main_loop(&send_tag("inlined"), "call EndCommand", &rest);
    assert_sites(&partly_inlined, Probe::Complete, SiteKind::CommandTag, &["inlined", "original"]);
    let cloned = with_main_loop("jmp clone", "call clone", &rest);
    assert_sites(&cloned, Probe::Complete, SiteKind::CommandTag, &["cloned"]);

    let sets_tag_last = "mov rax, [rip + PqCommMethods]; mov edi, 67; mov rsi, rsp; call [rax + 32]";
    let shares_call = "jz 1f; mov edi, 67; 1: mov rax, [rip + PqCommMethods]; call [rax + 32]";
    for unsafe_copy in [sets_tag_last, shares_call] {
        assert!(with_main_loop(unsafe_copy, "call EndCommand", &rest).cannot_fire(Probe::Complete));
    }
}

#[test]
fn a_probe_that_one_caller_goes_round_is_named_and_limits_the_probe_set() {
    let binary = |in_functions: &str| {
        let called = PROBE_POINTS
            .iter()
            .filter(|point| ![Probe::NestedStart, Probe::UtilityReturn].contains(&point.probe));
        let others: Vec<_> = called
            .filter(|point| {
                matches!(point.servers, ProbedServers::All | ProbedServers::Only(Family::Postgres))
            })
            .map(|point| format!("exported {0}; ret; end {0}", point.function))
            .collect();
        let source = format!(
            "{}
             exported standard_ExecutorStart; push rbx; call other; pop rbx; jmp clone; end standard_ExecutorStart
             exported ExecutorStart; jmp standard_ExecutorStart; end ExecutorStart
             exported other; ret; end other
             private clone; ret; end clone
             exported PortalStart; call ExecutorStart; ret; end PortalStart
             exported fmgr_sql; call standard_ExecutorEnd; call standard_ProcessUtility; call {in_functions}; ret
             end fmgr_sql",
            others.join("\n")
        );
        assemble(&source, &[])
    };
    for sound in ["ExecutorStart", "standard_ExecutorStart"] {
        assert_eq!(binary(sound).max_probe_set(), ProbeSet::Nested);
    }
    let cloned = binary("clone");
    assert_eq!(cloned.max_probe_set(), ProbeSet::Statements);
    let [limitation] = &cloned.limitations().collect::<Vec<_>>()[..] else { panic!("one probe cannot fire") };
    assert_eq!(limitation.what, "nested statements");
    assert!(
        limitation.why.contains("standard_ExecutorStart") && limitation.why.contains("fmgr_sql"),
        "{limitation:?}"
    );
}

#[test]
fn spill_is_taken_from_calls_into_libc_only_where_they_go_through_plt_stubs() {
    let binary = |calls: &str| {
        let source = format!(
            "exported pgstat_report_tempfile; ret; end pgstat_report_tempfile
             exported elsewhere; call stat@PLT; call unlink@PLT; ret; end elsewhere
             exported FileClose; {calls}; ret; end FileClose"
        );
        assemble(&source, &[])
    };
    for stat in ["stat", "__xstat"] {
        let binary = binary(&format!("call {stat}@PLT; call unlink@PLT"));
        let mut kinds: Vec<_> = binary.sites(Probe::TempFile).iter().map(|site| site.kind).collect();
        kinds.dedup();
        assert_eq!(kinds, [SiteKind::Stat, SiteKind::Unlink]);
    }
    let without_stubs = binary("call [rip + stat@GOTPCREL]; call [rip + unlink@GOTPCREL]");
    assert!(without_stubs.cannot_fire(Probe::TempFile));
}
