//! Samples one thread while it runs. The timer is the thread's own, so no other process is interrupted.

use std::{io, time::Duration};

use perf_event::{Builder, SampleFlag, Sampler, data::Record, events::Software};

use super::copy::{Registers, StackCopy};

/// The registers that a sample has, as perf numbers them: the preserved ones, and those that unwinding starts from.
const REGISTERS: u64 =
    if cfg!(target_arch = "aarch64") { 0x3fff << 19 } else { 1 << 1 | 0b111 << 6 | 0b1111 << 20 };

#[cfg(target_arch = "x86_64")]
fn registers(sampled: &[u64]) -> Option<Registers> {
    let &[rbx, frame, stack, instruction, r12, r13, r14, r15] = sampled else { return None };
    Some(Registers { instruction, stack, frame, link: 0, preserved: [rbx, frame, r12, r13, r14, r15] })
}

#[cfg(target_arch = "aarch64")]
fn registers(sampled: &[u64]) -> Option<Registers> {
    let &[.., frame, link, stack, instruction] = sampled else { return None };
    Some(Registers { instruction, stack, frame, link, preserved: *sampled.first_chunk()? })
}

/// How a thread is sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SamplerOptions {
    /// The CPU time between two samples.
    pub period: Duration,
    /// How much of the stack each sample copies.
    pub stack_bytes: u32,
    pub ring_bytes: usize,
    pub has_kernel_chain: bool,
}

/// A `cpu-clock` perf event on one thread, and its ring of samples.
pub struct OnCpuSampler {
    sampler: Sampler,
    period_nanos: u128,
    /// How many samples the ring holds, at least.
    capacity: u128,
    /// How many samples have been read or counted as lost.
    accounted: u128,
}

impl OnCpuSampler {
    pub fn open(thread: i32, options: SamplerOptions) -> io::Result<Self> {
        let period_nanos = options.period.as_nanos();
        let chain = if options.has_kernel_chain { SampleFlag::CALLCHAIN } else { SampleFlag::empty() };
        let sampler = Builder::new(Software::CPU_CLOCK)
            .observe_pid(thread)
            .any_cpu()
            .include_kernel()
            .sample_period(period_nanos.try_into().map_err(io::Error::other)?)
            .sample(chain | SampleFlag::REGS_USER | SampleFlag::STACK_USER)
            .exclude_callchain_user(true)
            .sample_regs_user(REGISTERS)
            .sample_stack_user(options.stack_bytes)
            .enabled(true)
            .build()?
            .sampled(options.ring_bytes)?;
        let capacity = options.ring_bytes as u128 / u128::from(options.stack_bytes) * 3 / 4;
        Ok(Self { sampler, period_nanos, capacity, accounted: 0 })
    }

    /// Gives `on_sample` the user stack and the kernel's call chain of every new sample. Returns how many were lost.
    pub fn drain(&mut self, mut on_sample: impl FnMut(StackCopy, &[u64])) -> u64 {
        let before = self.accounted;
        while let Some(record) = self.sampler.next_record() {
            if let Ok(Record::Sample(sample)) = record.parse_record() {
                self.accounted += 1;
                let registers = sample.regs_user().and_then(|user| registers(&user.regs)).unwrap_or_default();
                let bytes = sample.stack_user().unwrap_or_default();
                on_sample(StackCopy { registers, bytes }, sample.callchain().unwrap_or_default());
            }
        }
        if self.accounted - before < self.capacity {
            return 0;
        }
        // The kernel reports a loss only with the next sample, which may never come. The clock knows it now.
        let expected = u128::from(self.sampler.read().unwrap_or(0)) / self.period_nanos;
        let lost = expected.saturating_sub(self.accounted);
        self.accounted += lost;
        lost.try_into().unwrap_or(u64::MAX)
    }
}
