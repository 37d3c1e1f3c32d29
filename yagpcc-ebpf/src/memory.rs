//! Reads of the current process's memory. None can fault or wait: an absent page is an error.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::{
    bpf_probe_read_kernel,
    generated::{bpf_probe_read_user, bpf_probe_read_user_str},
};
use yagpcc_common::Memory;

pub struct User;

impl User {
    /// Copies `len` bytes, or zeros if they cannot be read.
    ///
    /// # Safety
    ///
    /// `into` must have room for them.
    #[inline(always)]
    pub unsafe fn copy(address: u64, into: *mut u8, len: usize) -> bool {
        // SAFETY: the caller vouches for `into`, and the helper checks `address`.
        unsafe { bpf_probe_read_user(into.cast(), len as u32, address as *const _) == 0 }
    }

    /// Copies a C string, cut to fit with its terminator, and returns its length.
    #[inline(always)]
    pub fn c_string(address: u64, into: &mut [u8]) -> Option<usize> {
        // SAFETY: the helper writes no more than the length given, and checks `address`.
        let copied = unsafe {
            bpf_probe_read_user_str(into.as_mut_ptr().cast(), into.len() as u32, address as *const _)
        };
        usize::try_from(copied - 1).ok()
    }
}

impl Memory for User {
    #[inline(always)]
    fn value<T: Copy>(&self, address: u64) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the copy fills all of `value`, and the trait asks only for plain data.
        unsafe { Self::copy(address, value.as_mut_ptr().cast(), size_of::<T>()).then(|| value.assume_init()) }
    }

    #[inline(always)]
    fn fill(&self, address: u64, into: &mut [u8]) -> bool {
        // SAFETY: the length is that of `into`.
        unsafe { Self::copy(address, into.as_mut_ptr(), into.len()) }
    }

    #[inline(always)]
    fn text(&self, address: u64, into: &mut [u8]) {
        Self::c_string(address, into);
    }
}

/// A field of a kernel struct that the verifier knows nothing of; `None` behind a bad address.
#[inline(always)]
pub fn kernel_field<T: Copy>(base: u64, offset: u32) -> Option<T> {
    // SAFETY: the helper checks the address, and only integers are asked for.
    unsafe { bpf_probe_read_kernel(field(base, offset) as *const T) }.ok()
}

/// The address of a struct's field.
#[inline(always)]
pub fn field(base: u64, offset: u32) -> u64 {
    base.wrapping_add(offset.into())
}

/// `len`, at most `MAX`, in a way that the verifier can follow. The compiler would otherwise drop
/// a check that it can prove, or make it on a copy of the register.
#[inline(always)]
pub fn at_most<const MAX: usize>(mut len: usize) -> usize {
    // SAFETY: touches only the one register.
    unsafe {
        core::arch::asm!("if {0} <= {max} goto +1", "{0} = {max}", inout(reg) len, max = const MAX, options(nomem, nostack));
    }
    len
}
