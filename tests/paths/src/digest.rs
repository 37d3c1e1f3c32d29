//! The digest that shows whether the committed eBPF objects are up to date.

use std::{fs, io, path::Path};

use xxhash_rust::xxh3::Xxh3;

/// A hash of everything of ours that the eBPF objects are compiled from.
pub fn ebpf_sources_digest() -> io::Result<String> {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mut hash = Xxh3::new();
    for directory in ["yagpcc-common/src", "yagpcc-ebpf/src"] {
        let mut files = fs::read_dir(workspace.join(directory))?.collect::<io::Result<Vec<_>>>()?;
        files.sort_by_key(fs::DirEntry::file_name);
        for file in files.iter().filter(|file| file.path().extension().is_some_and(|ending| ending == "rs")) {
            hash.update(file.file_name().as_encoded_bytes());
            hash.update(&fs::read(file.path())?);
        }
    }
    Ok(format!("{:032x}\n", hash.digest128()))
}
