//! Finding `static` variables from x86-64 code.

use super::{assemble, open};
use crate::{binary::Statics, layout::Layouts};

/// conda-forge's builds keep their symbols, which say what the code should have led to.
#[test]
fn the_code_leads_where_the_symbol_table_does() {
    let hidden = "MyBEEntry DatabaseEncoding errordata errordata_stack_depth PqRecvPointer PqRecvBuffer PqSendBuffer \
        prepared_queries unnamed_stmt_psrc PqSendPointer";
    for major in [12, 18] {
        let path = yagpcc_tests::tools::postgres_prefix(major).join("bin/postgres");
        let whole = open(&path, &[]);
        let stripped = open(&path, &hidden.split(' ').collect::<Vec<_>>());
        let layouts = Layouts::load(&[]).unwrap();
        let statics =
            Statics { binary: &stripped, layout: layouts.find("postgresql", &major.to_string()).unwrap() };
        let named = |name| whole.address(name).unwrap();

        let found = [
            statics.database_encoding(),
            statics.error_stack(),
            statics.error_depth(),
            statics.receive_pointer(),
            statics.receive_buffer(),
            statics.send_buffer(),
            statics.prepared_queries(),
            statics.unnamed_statement(),
        ];
        assert!(
            found.into_iter().map(Result::unwrap).eq(hidden.split(' ').skip(1).take(8).map(named)),
            "{major}"
        );
        let start = named("PqSendStart").linked;
        let pointer = named("PqSendPointer").linked;
        let (lower, distance) = statics.send_marks().unwrap();
        assert_eq!(
            (lower.linked, lower.linked + u64::from(distance)),
            (start.min(pointer), start.max(pointer))
        );
        // It is exported since PostgreSQL 14.
        assert!(major >= 14 || statics.my_status_entry().unwrap() == named("MyBEEntry"));
    }
}

#[test]
fn inlined_code_leads_to_the_right_variable_or_to_none() {
    let source = r#"
        variable PqSendStart, 8; variable PqRecvBuffer, 8192; variable PqSendPointer, 8
        variable PqSendBuffer, 8; variable PqRecvPointer, 4; variable PqRecvLength, 4; variable other, 8
        .pushsection .rodata; message: .string "unexpected EOF"; .popsection
        exported MemoryContextAlloc; ret; end MemoryContextAlloc
        exported pq_init
            call [rbx]; mov [rip + other], rax
            mov esi, 8192; call [rax]; mov rbx, rax; xor eax, eax; mov [rip + other], rax
            test rbx, rbx; jz 1f; mov [rip + PqSendBuffer], rbx; 1: ret
        end pq_init
        exported pq_is_send_pending
            endbr64; mov rax, [rip + PqSendPointer]; cmp [rip + PqSendStart], rax; setb al; ret
        end pq_is_send_pending
        exported pq_peekbyte; lea rdi, [rip + message]; lea rdx, [rip + PqRecvBuffer]; ret; end pq_peekbyte
        exported pq_getbyte; mov [rip + PqRecvLength], eax; mov [rip + PqRecvPointer], edx; ret; end pq_getbyte"#;
    let whole = assemble(source, &[]);
    let named = |name| whole.address(name).unwrap();
    let stripped = assemble(source, &["PqSendBuffer", "PqSendPointer", "PqRecvBuffer", "PqRecvPointer"]);
    let layouts = Layouts::load(&[]).unwrap();
    let statics = Statics { binary: &stripped, layout: layouts.find("postgresql", "18").unwrap() };

    assert_eq!(statics.send_buffer().unwrap(), named("PqSendBuffer"));
    assert_eq!(statics.send_marks().unwrap(), (named("PqSendStart"), 8200));
    assert_eq!(statics.receive_buffer().unwrap(), named("PqRecvBuffer"));
    assert!(statics.receive_pointer().is_err());
}
