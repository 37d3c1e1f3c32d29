//! Samples one thread while it runs. The timer is the thread's own, so no other process is interrupted.

use std::{io, time::Duration};

use perf_event::{Builder, SampleFlag, Sampler, data::Record, events::Software};

use super::{STACK_BYTES, unwind::Registers};

/// The frame pointer, the stack pointer and the instruction pointer; on ARM the link register comes second.
const REGISTERS: u64 = if cfg!(target_arch = "aarch64") { 0b1111 << 29 } else { 0b111 << 6 };
/// The ring holds the samples of this long, for when the agent is kept from a CPU or reads symbols.
const RING_SPAN: Duration = Duration::from_millis(300);
const LARGEST_RING: u128 = 4 << 20;

pub struct OnCpu {
    sampler: Sampler,
    period_nanos: u128,
    /// How many samples the ring holds, at least.
    capacity: u128,
    /// Those that have been read, or counted as lost.
    accounted: u128,
}

impl OnCpu {
    pub fn open(thread: i32, period: Duration) -> io::Result<Self> {
        let ring =
            ((RING_SPAN.as_nanos() / period.as_nanos() + 1) * u128::from(STACK_BYTES)).min(LARGEST_RING);
        Builder::new(Software::CPU_CLOCK)
            .observe_pid(thread)
            .any_cpu()
            .include_kernel()
            .sample_period(period.as_nanos().try_into().map_err(io::Error::other)?)
            .sample(SampleFlag::CALLCHAIN | SampleFlag::REGS_USER | SampleFlag::STACK_USER)
            .exclude_callchain_user(true)
            .sample_regs_user(REGISTERS)
            .sample_stack_user(STACK_BYTES)
            .enabled(true)
            .build()?
            .sampled(ring.try_into().map_err(io::Error::other)?)
            .map(|sampler| Self {
                sampler,
                period_nanos: period.as_nanos(),
                capacity: ring / u128::from(STACK_BYTES) * 3 / 4,
                accounted: 0,
            })
    }

    /// Gives `each` the registers, the stack and the kernel's call chain. Returns how many samples were lost.
    pub fn drain(&mut self, mut each: impl FnMut(Registers, &[u8], &[u64])) -> u64 {
        let before = self.accounted;
        while let Some(record) = self.sampler.next_record() {
            if let Ok(Record::Sample(sample)) = record.parse_record() {
                self.accounted += 1;
                let at = match sample.regs_user().map(|it| &*it.regs) {
                    Some(&[frame, stack, instruction]) => Registers { instruction, stack, frame, link: 0 },
                    Some(&[frame, link, stack, instruction]) => Registers { instruction, stack, frame, link },
                    _ => Registers::default(),
                };
                each(at, sample.stack_user().unwrap_or_default(), sample.callchain().unwrap_or_default());
            }
        }
        if self.accounted - before < self.capacity {
            return 0;
        }
        // The kernel reports a loss only with the next sample, which may never come. The clock knows it now.
        let lost =
            (u128::from(self.sampler.read().unwrap_or(0)) / self.period_nanos).saturating_sub(self.accounted);
        self.accounted += lost;
        lost.try_into().unwrap_or(u64::MAX)
    }
}
