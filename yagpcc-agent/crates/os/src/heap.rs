//! Keeping glibc from holding on to freed memory.

/// Returns the heap's free pages to the system.
///
/// Reading the kernel's BTF, or a server's symbols, takes tens of megabytes in small pieces, which
/// glibc would keep.
pub fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "it has no safe wrapper")]
    // SAFETY: it takes no pointers, and frees only what is already unused.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Limits how many heaps glibc makes, and how much free memory each keeps. Call it before any thread starts.
pub fn limit_heaps() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [
        // Threads get heaps of their own, and each keeps megabytes of what it has once needed. History
        // is read on threads that come and go, so with no limit the agent would grow for hours.
        (libc::M_ARENA_MAX, 3),
        // Unless these are set, freeing the kernel's BTF raises them to many megabytes. Large buffers
        // then come from the heaps, and the end of a thread's heap stays, since `malloc_trim` leaves
        // that alone. At the default of 128 KiB, each page of a listing would fault its buffers in
        // anew, which doubles its time.
        (libc::M_MMAP_THRESHOLD, 1 << 20),
        (libc::M_TRIM_THRESHOLD, 1 << 20),
    ] {
        #[expect(unsafe_code, reason = "it has no safe wrapper")]
        // SAFETY: it takes no pointers, and no other thread is allocating.
        unsafe {
            libc::mallopt(setting, value);
        }
    }
}
