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

/// Call it before any thread starts.
pub fn limit_heaps() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [
        // Threads get heaps of their own, and each keeps megabytes of what it has once needed. History is read
        // on threads that come and go, so with no limit the agent would grow for hours.
        (libc::M_ARENA_MAX, 3),
        // This is the default, but unless it is set, freeing the kernel's BTF raises it to megabytes. Large buffers
        // then come from the heaps, and the end of a thread's heap stays, since `malloc_trim` leaves that alone.
        (libc::M_MMAP_THRESHOLD, 128 << 10),
    ] {
        #[expect(unsafe_code, reason = "it has no safe wrapper")]
        // SAFETY: it takes no pointers, and no other thread is allocating.
        unsafe {
            libc::mallopt(setting, value);
        }
    }
}
