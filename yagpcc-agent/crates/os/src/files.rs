//! Files and sockets at paths that a configuration names.
//!
//! The agent runs as root, and other users can often write to the directories that hold these.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::AsRawFd,
        unix::{
            fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
            net::{UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
};

use nix::{
    fcntl::AtFlags,
    sys::{
        socket::{AddressFamily, Backlog, SockFlag, SockType, UnixAddr, bind, listen, socket},
        stat::{Mode, fchmod},
    },
    unistd::{Uid, fchownat},
};

/// Opens a log for reading and appending, never through a symbolic link. A new one can be read by its
/// owner and group.
pub fn open_log(path: &Path) -> io::Result<File> {
    let opened = File::options()
        .read(true)
        .append(true)
        .create(true)
        .mode(0o640)
        .custom_flags(libc::O_NOFOLLOW)
        .open(path);
    opened.map_err(|error| match error.raw_os_error() {
        Some(libc::ELOOP) => io::Error::other("it is a symbolic link; name the file itself"),
        _ => error,
    })
}

/// Replaces a file's contents atomically, so that a crash leaves the old or the new. Only its owner can
/// read it.
pub fn write_whole(path: &Path, contents: &str) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(contents.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

/// A Unix socket's file, which only its owner can connect to. It is removed when this is dropped.
pub struct SocketFile {
    path: PathBuf,
    /// A handle on the file, so that it is this one that is given away, whatever has its name by then.
    inode: File,
}

impl SocketFile {
    /// Listens at a path, in place of any socket there that nothing listens on.
    pub fn bind(path: &Path) -> io::Result<(Self, UnixListener)> {
        remove_stale_socket(path)?;
        let listener = socket(
            AddressFamily::Unix,
            SockType::Stream,
            SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
            None,
        )?;
        // The file gets the socket's mode, and so is never open to anyone else.
        fchmod(&listener, Mode::S_IRUSR | Mode::S_IWUSR)?;
        bind(listener.as_raw_fd(), &UnixAddr::new(path)?)?;
        listen(&listener, Backlog::MAXALLOWABLE)?;
        let inode = File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)?;
        if !inode.metadata()?.file_type().is_socket() {
            return Err(io::Error::other("something has replaced the socket"));
        }
        Ok((Self { path: path.into(), inode }, listener.into()))
    }

    /// Makes a user the socket's owner, so that a server run by that user can connect. A failure is logged.
    pub fn give_to(&self, uid: u32) {
        if let Err(error) = fchownat(&self.inode, "", Some(Uid::from_raw(uid)), None, AtFlags::AT_EMPTY_PATH)
        {
            tracing::warn!(
                "the server cannot write to {}, which cannot be given to it: {error}",
                self.path.display()
            );
        }
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // Another agent may have put its own socket at the path since.
        let inode_number = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|metadata| metadata.ino());
        if inode_number(fs::symlink_metadata(&self.path)) == inode_number(self.inode.metadata()) {
            // One that stays is replaced at the next start.
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Removes a socket that nothing listens on. Fails if anything else is at the path.
fn remove_stale_socket(path: &Path) -> io::Result<()> {
    let Ok(existing) = fs::symlink_metadata(path) else { return Ok(()) };
    if !existing.file_type().is_socket() {
        return Err(io::Error::other("something other than a socket is there"));
    }
    match UnixStream::connect(path) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(path),
        Err(error) => Err(error),
        Ok(_) => Err(io::Error::other("another agent listens there")),
    }
}
