//! Samples one thread while it runs. The timer is the thread's own, so no other process is interrupted.

use std::{io, time::Duration};

use perf_event::{Builder, SampleFlag, Sampler, data::Record, events::Software};

use super::unwind::{MAX_STACK_BYTES, Registers, StackCopy};

/// The registers that a sample has: the frame pointer, the stack pointer and the instruction pointer.
/// On ARM the link register comes second.
const REGISTERS: u64 = if cfg!(target_arch = "aarch64") { 0b1111 << 29 } else { 0b111 << 6 };
/// The stretch of time whose samples the ring holds, for when the agent is kept from a CPU or reads symbols.
const RING_SPAN: Duration = Duration::from_millis(300);
const MAX_RING_BYTES: u128 = 4 << 20;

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
    pub fn open(thread: i32, period: Duration) -> io::Result<Self> {
        let period_nanos = period.as_nanos();
        let ring_samples = RING_SPAN.as_nanos() / period_nanos + 1;
        let ring_bytes = (ring_samples * u128::from(MAX_STACK_BYTES)).min(MAX_RING_BYTES);
        let sampler = Builder::new(Software::CPU_CLOCK)
            .observe_pid(thread)
            .any_cpu()
            .include_kernel()
            .sample_period(period_nanos.try_into().map_err(io::Error::other)?)
            .sample(SampleFlag::CALLCHAIN | SampleFlag::REGS_USER | SampleFlag::STACK_USER)
            .exclude_callchain_user(true)
            .sample_regs_user(REGISTERS)
            .sample_stack_user(MAX_STACK_BYTES)
            .enabled(true)
            .build()?
            .sampled(ring_bytes.try_into().map_err(io::Error::other)?)?;
        let capacity = ring_bytes / u128::from(MAX_STACK_BYTES) * 3 / 4;
        Ok(Self { sampler, period_nanos, capacity, accounted: 0 })
    }

    /// Gives `on_sample` the user stack and the kernel's call chain of every new sample. Returns how many were lost.
    pub fn drain(&mut self, mut on_sample: impl FnMut(StackCopy, &[u64])) -> u64 {
        let before = self.accounted;
        while let Some(record) = self.sampler.next_record() {
            if let Ok(Record::Sample(sample)) = record.parse_record() {
                self.accounted += 1;
                let registers = match sample.regs_user().map(|user| &*user.regs) {
                    Some(&[frame, stack, instruction]) => Registers { instruction, stack, frame, link: 0 },
                    Some(&[frame, link, stack, instruction]) => Registers { instruction, stack, frame, link },
                    _ => Registers::default(),
                };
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
