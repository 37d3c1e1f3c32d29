//! Holds the compiled programs to what Linux 5.8 has. No kernel that old is run.

use object::{Object, ObjectSection, SectionKind};

/// `bpf_csum_level`.
const LAST_HELPER: i32 = 135;
/// `bpf_get_current_task_btf`. The agent tries it, and where that fails, the verifier never reaches it.
const TRIED_HELPER: i32 = 158;

/// What is newer about the instruction, if anything.
fn novelty([opcode, registers, low, high, immediate @ ..]: [u8; 8]) -> Option<&'static str> {
    let source = registers >> 4;
    let offset = [low, high] != [0, 0];
    let immediate = i32::from_le_bytes(immediate);
    match (opcode & 7, opcode) {
        (_, 0x85) if source == 2 => Some("a call of a kernel function"),
        (_, 0x85) if source == 0 && immediate > LAST_HELPER && immediate != TRIED_HELPER => Some("a helper"),
        (_, 0xc3 | 0xdb) if immediate != 0 => Some("an atomic other than add"),
        (_, 0x81 | 0x89 | 0x91) => Some("a sign-extending load"),
        (_, 0x06 | 0xe5) => Some("a long or a conditional goto"),
        (_, 0xd7) => Some("a byte swap"),
        (4 | 7, _) if offset => Some("signed arithmetic"),
        _ => None,
    }
}

#[test]
fn no_helper_or_instruction_is_newer_than_linux_5_8() {
    assert_eq!(novelty([0x85, 0, 0, 0, 181, 0, 0, 0]), Some("a helper"));
    for name in ["x86_64.o", "aarch64.o", "syscalls.o"] {
        let bytes = std::fs::read(format!("{}/../../bpf/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let object = object::File::parse(&*bytes).unwrap();
        let code = object.sections().filter(|section| section.kind() == SectionKind::Text);
        let instructions: Vec<[u8; 8]> =
            code.flat_map(|section| section.data().unwrap().as_chunks().0).copied().collect();
        assert!(instructions.iter().any(|instruction| instruction[0] == 0x85), "{name} calls nothing");
        assert_eq!(instructions.into_iter().find_map(novelty), None, "{name}");
    }
}
