//! Finding `static` variables from aarch64 code.

use std::{collections::HashSet, fs, process::Command};

use proptest::{collection::vec, prelude::*};

use super::{assemble_with, libraries::LAYOUT, open};
use crate::{
    binary::{Address, Binary, Statics, code, object_file::Symbol},
    layout::{Lacking, Layout, Layouts},
};

const TOOLS: &str = "aarch64-linux-gnu-";

fn assemble(source: &str, hidden: &str) -> Binary {
    let link =
        format!("{TOOLS}as -o server.o server.s && {TOOLS}ld -shared --eh-frame-hdr -o server server.o");
    assemble_with(&link, source, &hidden.split_whitespace().collect::<Vec<_>>())
}

fn layout(product: &str, major: &str) -> Layout {
    Layouts::load(&[]).unwrap().find(product, major).unwrap().clone()
}

fn linked(found: Result<Address, Lacking>) -> u64 {
    found.unwrap().linked
}

#[test]
fn the_statics_of_debians_stripped_postgresql_13_are_found() {
    let path = yagpcc_tests::tools::arm64_postgres();
    let binary = open(&path, &[]);
    let layout = layout("postgresql", "13");
    let statics = Statics { binary: &binary, layout: &layout };
    let (lower_mark, distance) = statics.send_marks().unwrap();
    let found = [
        ("MyBEEntry", linked(statics.my_status_entry())),
        ("DatabaseEncoding", linked(statics.database_encoding())),
        ("errordata_stack_depth", linked(statics.error_depth())),
        ("errordata", linked(statics.error_stack())),
        ("PqRecvPointer", linked(statics.receive_pointer())),
        ("PqRecvBuffer", linked(statics.receive_buffer())),
        ("PqSendBuffer", linked(statics.send_buffer())),
        ("PqSendStart", lower_mark.linked),
        ("PqSendPointer", lower_mark.linked + u64::from(distance)),
        ("prepared_queries", linked(statics.prepared_queries())),
        ("unnamed_stmt_psrc", linked(statics.unnamed_statement())),
    ];
    assert!(found.iter().all(|(name, _)| !binary.exports(name)), "it is not stripped");

    let known = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/src/binary/tests/debian-arm64.txt"))
        .unwrap();
    let mut known = known.lines().filter(|line| !line.starts_with('#'));
    let notes = Command::new(format!("{TOOLS}readelf")).arg("--notes").arg(&path).output().unwrap().stdout;
    assert!(String::from_utf8_lossy(&notes).contains(known.next().unwrap()), "it is another build");
    assert_eq!(found.map(|(name, address)| format!("{name} {address:#x}"))[..], known.collect::<Vec<_>>());

    let fields = ["st_state", "st_activity_raw", "st_activity_start_timestamp"];
    let offsets = fields.map(|field| layout.get(&format!("PgBackendStatus.{field}")).unwrap());
    assert_eq!(statics.uses_fields("pgstat_report_activity", &offsets), Some(true));
    assert_eq!(statics.uses_fields("pgstat_report_activity", &[offsets[0] + 400]), Some(false));
    let wait_event = layout.get("PGPROC.wait_event_info").unwrap();
    assert_eq!(statics.uses_fields("WaitEventSetWait", &[wait_event]), Some(true));
}

#[test]
fn an_index_scans_two_ways_to_fetch_a_row_are_found() {
    let binary = open(&yagpcc_tests::tools::arm64_postgres(), &[]);
    let file = &binary.files[0];
    let setup = code::decode(file, file.symbol("ExecInitIndexScan").unwrap()).unwrap();
    // Its first act is to note the node's function, whose name has been stripped.
    let scan = setup.addresses_taken()[0];
    let fetchers = code::second_arguments(file.architecture, scan, &file.bytes(scan, 128).unwrap());
    let fetch_row = file.symbol("index_getnext_slot").unwrap().address;
    let fetches = |&&address: &&u64| {
        code::decode(file, Symbol { address, size: 768 }).unwrap().callees().contains(&fetch_row)
    };
    assert_eq!(fetchers.iter().filter(fetches).collect::<HashSet<_>>().len(), 2, "{fetchers:x?}");
}

/// Greenplum 6 as GCC compiles it, with all of a file's variables reached from one anchor.
const GREENPLUM: &str = "
    variable anchor, 24; variable MyBEEntry, 8; variable open_interconnect_handles, 8
    variable PqSendBuffer, 8; variable PqSendStart, 4; variable PqSendPointer, 4
    variable gap, 8000; variable ic_statistics, 96
    .globl pgstat_track_activities; variable pgstat_track_activities, 8
    .globl __stack_chk_guard; .hidden __stack_chk_guard; variable __stack_chk_guard, 8
    .macro address register, name
        adrp \\register, \\name; add \\register, \\register, :lo12:\\name
    .endm
    exported pgstat_report_xact_timestamp
        adrp x1, :got:pgstat_track_activities; address x2, anchor
        ldr x1, [x1, :got_lo12:pgstat_track_activities]; ldrb w1, [x1]; ldr x1, [x2, MyBEEntry - anchor]; ret
    end pgstat_report_xact_timestamp
    exported TeardownInterconnect
        paciasp; stp x29, x30, [sp, -32]!; adrp x3, __stack_chk_guard; ldr x3, [x3, :lo12:__stack_chk_guard]
        adrp x20, open_interconnect_handles; ldr x19, [x20, :lo12:open_interconnect_handles]; ret
    end TeardownInterconnect
    exported getActiveMotionConns
        address x0, anchor; add x0, x0, 1, lsl 12; ldr w0, [x0, ic_statistics + 48 - anchor - 4096]; ret
    end getActiveMotionConns
    exported MemoryContextAlloc; ret; end MemoryContextAlloc
    exported pq_init
        address x19, anchor; bl MemoryContextAlloc
        mov x2, x0; mov x0, 0; stp x0, x2, [x19, PqSendBuffer - 8 - anchor]; ret
    end pq_init
    exported pq_is_send_pending
        address x0, anchor; ldp w1, w0, [x0, PqSendStart - anchor]; cmp w1, w0; cset w0, lt; ret
    end pq_is_send_pending
    exported pq_putmessage; address x0, anchor; ldr w0, [x0]; .fill 8, 4, 0xd503201f; ret; end pq_putmessage";

#[test]
fn greenplums_statics_are_found_behind_an_anchor_and_past_the_got_and_the_stacks_guard() {
    let hidden = "MyBEEntry open_interconnect_handles ic_statistics PqSendBuffer PqSendPointer";
    let whole = assemble(GREENPLUM, "");
    let named = |name| whole.address(name).unwrap();
    let statics = Statics { binary: &assemble(GREENPLUM, hidden), layout: &layout("greenplum", "9.4") };
    assert_eq!(statics.my_status_entry().unwrap(), named("MyBEEntry"));
    assert_eq!(statics.open_interconnects().unwrap().head, named("open_interconnect_handles"));
    assert_eq!(statics.interconnect_statistics().unwrap(), named("ic_statistics"));
    assert_eq!(statics.send_buffer().unwrap(), named("PqSendBuffer"));
    assert_eq!(statics.send_marks().unwrap(), (named("PqSendStart"), 4));
}

#[test]
fn an_address_counts_only_if_it_is_certain() {
    let layout = layout("postgresql", "13");
    let field = u64::from(layout.get("ErrorData.sqlerrcode").unwrap());
    let find = |between: &str| {
        let source = format!(
            "variable errordata, 1000; variable other, 8
             private callee; ret; end callee
             exported geterrcode
                 adrp x1, errordata; add x1, x1, :lo12:errordata; {between}
                 1: mov w2, 192; smaddl x0, w0, w2, x1; ldr w0, [x0, {field}]; ret
             end geterrcode"
        );
        let found = Statics { binary: &assemble(&source, "errordata"), layout: &layout }.error_stack();
        found.ok().map(|address| address == assemble(&source, "").address("errordata").unwrap())
    };
    let spilled = "mov x19, x1; str x19, [sp, 16]; mov x19, x3; bl callee; ldr x1, [sp, 16]";
    for sound in [
        "nop",
        "br x3; nop; hint 36",
        "br x3; nop",
        spilled,
        "cbz w0, 1f; bl callee",
        "mov x19, x1; bl callee; mov x1, x19",
        "cbz w0, 1f; mov x1, 0; ret",
    ] {
        assert_eq!(find(sound), Some(true), "{sound}");
    }
    let other_path = "cbz w0, 1f; adrp x1, other; add x1, x1, :lo12:other";
    let overwritten = spilled.replace("bl callee", "str w3, [sp, 20]");
    for unsound in [
        "bl callee",
        other_path,
        &overwritten,
        "ldaxr x1, [x3]",
        "eor x1, x1, x3",
        "add w0, w0, 2",
        ".inst 0x04a00000",
    ] {
        assert_eq!(find(unsound), None, "{unsound}");
    }
}

#[test]
fn an_interconnects_hidden_functions_are_found_through_its_tables() {
    let source = "
        .globl gp_session_id; variable gp_session_id, 8
        variable handles, 8; variable statistics, 96
        .pushsection .data; .balign 8
            tcp: .quad 0, 0, idle, idle, idle, idle, idle, idle, idle; .zero 80
            udp: .quad 1, 0, chunk, idle, idle, idle, idle, idle, teardown; .zero 72; .quad active
        .popsection
        private idle; ret; end idle
        private chunk; ldr w0, [x1]; sub w0, w0, 92; ret; end chunk
        private active; adrp x0, statistics + 48; ldr w0, [x0, :lo12:statistics + 48]; ret; end active
        private search
            adrp x1, handles; ldr x1, [x1, :lo12:handles]
            1: ldr x2, [x1]; cmp x2, x0; b.eq 2f; ldr x1, [x1, 24]; cbnz x1, 1b; 2: mov x0, x1; ret
        end search
        private teardown; stp x29, x30, [sp, -16]!; bl search; bl idle; ret; end teardown
        exported _PG_init
            adrp x19, tcp; add x19, x19, :lo12:tcp; mov x0, x19; bl idle; add x0, x19, udp - tcp; b idle
        end _PG_init";
    let binary = assemble(source, "");
    let file = fs::File::open(binary.files[0].path()).unwrap();
    let named = |name| binary.address(name).unwrap().linked;
    let read = Binary::open(&[file], |name| name == "gp_session_id", Some(&toml::from_str(LAYOUT).unwrap()))
        .unwrap();
    let module = read.interconnect_module().unwrap().unwrap();
    assert_eq!(module.teardowns, [named("idle"), named("teardown")]);
    assert_eq!((module.statistics, module.header_size), (Some(named("statistics")), Some(88)));
    assert_eq!(module.handles.map(|list| (list.head, list.next)), Some((named("handles"), 24)));
}

#[test]
fn any_bytes_can_be_asked_about() {
    let binary = assemble("variable data, 8; exported nothing; ret; end nothing", "");
    proptest!(|(start: u64, bytes in vec(any::<u8>(), 0..1024))| {
        let function = code::aarch64::Function::new(&binary.files[0], start, &bytes);
        let code: &dyn code::Code = &function;
        // An instruction moves two registers at most.
        prop_assert!(code.reads().len() + code.writes().len() <= bytes.len() / 2);
        prop_assert!(code.callees().len() + code.addresses_taken().len() <= bytes.len() / 4);
        let _ = (code.field_offsets(), code.subtrahends(), code.indexed_bytes());
        let _ = (code.variable_handed_to(0), code.allocation_stored_in(0, 0));
    });
}
