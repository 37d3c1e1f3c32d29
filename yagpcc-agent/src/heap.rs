//! Giving memory back to the system.

/// Reading the kernel's BTF, or a server's symbols, takes tens of megabytes in small pieces, which glibc would keep.
pub fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "it has no safe wrapper")]
    // SAFETY: it takes no pointers, and frees only what is already unused.
    unsafe {
        libc::malloc_trim(0);
    }
}
