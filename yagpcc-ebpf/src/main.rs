//! The eBPF programs. Each file of hooks opens with what it attaches to and what that yields.
//!
//! They only read: no return probes, no writes to a server's memory, and bounded work per hit.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]
#![expect(unsafe_code, reason = "every kernel helper is an unsafe function")]
#![expect(
    clippy::inline_always,
    reason = "the verifier follows bounds only within a function, and each call costs a mitigated return"
)]
#![expect(clippy::needless_pass_by_value, reason = "aya's macros pass the context by value")]
#![expect(clippy::cast_possible_truncation, reason = "registers and lengths narrow to their C types")]

mod backend;
mod clock;
mod emit;
mod errors;
mod executors;
mod focus;
mod handover;
mod interconnect;
mod labels;
mod lifecycle;
mod loadable;
mod maps;
mod memory;
mod nested;
mod packets;
mod requests;
mod round_trip;
mod sampled;
mod sockets;
mod spill;
mod statements;
mod task;
mod wire;
