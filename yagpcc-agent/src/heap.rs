//! Keeping glibc from holding on to freed memory.

/// Reading the kernel's BTF, or a server's symbols, takes tens of megabytes in small pieces, which glibc would keep.
pub fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "it has no safe wrapper")]
    // SAFETY: it takes no pointers, and frees only what is already unused.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// glibc gives threads heaps of their own, and each keeps megabytes of what it has once needed. History is read
/// on threads that come and go, so with no limit the agent would grow for hours. Call it before any thread starts.
pub fn share_heaps() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "it has no safe wrapper")]
    // SAFETY: it takes no pointers, and no other thread is allocating.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 3);
    }
}
