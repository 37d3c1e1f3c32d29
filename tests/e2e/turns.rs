//! Which tests may run at the same time, in one process or in several.

use std::fs::File;

/// Whoever waits holds the door, so that a stream of tests together cannot starve one alone.
fn enter(lock: fn(&File) -> std::io::Result<()>) -> File {
    assert!(
        nix::unistd::geteuid().is_root(),
        "the end-to-end tests load eBPF programs and need root; run `cargo xtask test`"
    );
    let [door, room] =
        [env!("CARGO_MANIFEST_DIR"), env!("CARGO_MANIFEST_PATH")].map(|path| File::open(path).unwrap());
    door.lock().unwrap();
    lock(&room).unwrap();
    room
}

/// For a test of times or of probe hits: every server that runs the same binary hits an agent's
/// uprobes, and its governor counts those too.
pub fn alone() -> File {
    enter(File::lock)
}

pub fn together() -> File {
    enter(File::lock_shared)
}
