//! Real servers, and files that are built to look as other compilers and versions make them.

mod aarch64;
mod libraries;
mod node_tags;
mod placement;
mod statics;

use std::{
    fs::{self, File},
    path::Path,
    process::Command,
};

use super::probed::Binary;

const MACROS: &str = "
    .macro private name
        .type \\name, @function
        \\name: .cfi_startproc
    .endm
    .macro exported name
        .globl \\name
        private \\name
    .endm
    .macro end name
        .cfi_endproc
        .size \\name, . - \\name
    .endm
    .macro variable name, bytes
        .pushsection .bss
        .type \\name, @object
        \\name: .zero \\bytes
        .popsection
    .endm
";

/// Assembles and links x86-64 `source`. Its labels stay as symbols, unless `hidden` names them.
fn assemble(source: &str, hidden: &[&str]) -> Binary {
    let link = "cc -shared -nostdlib -Wl,-Bsymbolic,--eh-frame-hdr -o server server.s";
    assemble_with(link, &format!(".intel_syntax noprefix\n{source}"), hidden)
}

/// Like [`assemble`], with the shell command that makes `server` from `server.s`.
fn assemble_with(link: &str, source: &str, hidden: &[&str]) -> Binary {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("server.s"), format!("{MACROS}{source}\n")).unwrap();
    let linked = Command::new("sh").args(["-c", link]).current_dir(&directory).output().unwrap();
    assert!(linked.status.success(), "{}", String::from_utf8_lossy(&linked.stderr));
    open(&directory.path().join("server"), hidden)
}

/// Reads a server of one file as if it had none of the `hidden` symbols.
fn open(path: &Path, hidden: &[&str]) -> Binary {
    let file = File::open(path).expect("`cargo xtask test` installs this server");
    Binary::open(&[file], |name| !hidden.contains(&name), None).unwrap()
}
