//! The files that hold a running server's code, and where each is loaded.
//!
//! Most servers are one executable. Cloudberry has its interconnect in `interconnect.so`, and may have all
//! of its backend but `main` in `libpostgres.so`. No other library is opened.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::Path,
};

use procfs::{
    FromBufRead,
    process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps, Process},
};

use super::probed::Binary;

/// The libraries that are part of a server, in the order in which the loader searches them.
pub const LIBRARIES: [&str; 2] = ["libpostgres.so", "interconnect.so"];

/// A process's executable, and those of [`LIBRARIES`] that it has loaded.
pub struct MappedFiles {
    /// The executable comes first.
    pub files: Vec<File>,
    /// The executable's entry point in the process.
    entry: Option<u64>,
    /// Where each library's code is mapped.
    mappings: Vec<MemoryMap>,
}

/// Whether this is the code of a library with that name, which may have a version after it or have been deleted.
fn is_code_of(mapping: &MemoryMap, library: &str) -> bool {
    let MMapPath::Path(path) = &mapping.pathname else { return false };
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let rest = name.trim_end_matches(" (deleted)").strip_prefix(library);
    mapping.perms.contains(MMPermissions::EXECUTE)
        && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn open_regular(path: &Path) -> io::Result<File> {
    // Opening a device can have effects.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("one of its libraries is no regular file"));
    }
    File::open(path)
}

/// Opens a library by its name, as the process sees that. It is `None` if another file has the name by now.
fn open_by_name(pid: i32, mapping: &MemoryMap) -> Option<File> {
    let MMapPath::Path(path) = &mapping.pathname else { return None };
    let root = format!("/proc/{pid}/root");
    let file = open_regular(&Path::new(&root).join(path.strip_prefix("/").ok()?)).ok()?;
    (file.metadata().ok()?.ino() == mapping.inode).then_some(file)
}

fn open_library(pid: i32, mapping: &MemoryMap) -> io::Result<File> {
    let (start, end) = mapping.address;
    // It leads to the very file that is mapped, even if that is deleted or in a container.
    match open_regular(format!("/proc/{pid}/map_files/{start:x}-{end:x}").as_ref()) {
        // Following it takes a capability that an agent lacks if it runs as the server's owner.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            open_by_name(pid, mapping).ok_or(error)
        }
        opened => opened,
    }
}

impl MappedFiles {
    /// Opens the files of the process `pid`, whose owner must have been admitted.
    pub fn of(pid: i32) -> io::Result<Self> {
        let mut files = vec![File::open(format!("/proc/{pid}/exe"))?];
        let auxiliary_vector =
            Process::new(pid).and_then(|process| process.auxv()).map_err(io::Error::other)?;
        // The parser refuses a path that is not UTF-8.
        let listed = fs::read(format!("/proc/{pid}/maps"))?;
        let maps = MemoryMaps::from_buf_read(String::from_utf8_lossy(&listed).as_bytes())
            .map_err(io::Error::other)?;
        let mut mappings = Vec::new();
        for library in LIBRARIES {
            if let Some(mapping) = maps.iter().find(|mapping| is_code_of(mapping, library)) {
                files.push(open_library(pid, mapping)?);
                mappings.push(mapping.clone());
            }
        }
        Ok(Self { files, entry: auxiliary_vector.get(&libc::AT_ENTRY).copied(), mappings })
    }

    /// What the loader has added to the linked addresses of each file. `binary` was read from these files.
    pub fn load_addresses(&self, binary: &Binary) -> io::Result<Vec<u64>> {
        let mut addresses = vec![self.entry.map_or(0, |entry| entry.wrapping_sub(binary.files[0].entry))];
        for (library, mapping) in binary.files[1..].iter().zip(&self.mappings) {
            let address = library.load_address(mapping.address.0, mapping.offset);
            addresses.push(address.ok_or_else(|| io::Error::other("one of its libraries has no code"))?);
        }
        Ok(addresses)
    }
}
