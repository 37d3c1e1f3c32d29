//! One host's part in a profile.
//!
//! What is found of a process waits until the collector next says whose work it is doing. If a
//! statement has begun meanwhile, all of it goes to that one, so no statement gets a later one's samples.

use std::{
    fs,
    rc::Rc,
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use foldhash::HashMap;
use yagpcc_model::SessionRef;
use yagpcc_proto::{cluster::v1::Finding, ext::v1::SystemCalls};

use super::{
    findings::Findings,
    folder::{MAX_STACK_BYTES, StackFolder},
    frames::ON_CPU,
    off_cpu::OffCpuSampler,
    subject::{Located, Subject},
    syscalls::SyscallTracer,
};
use crate::stack::{AddressSpace, OnCpuSampler, SamplerOptions};

/// How long it samples before it asks again whose work each process is doing.
const LOCATE_INTERVAL: Duration = Duration::from_millis(100);
/// The most processes that a host samples. Each has a ring of a megabyte for each of its threads.
const MAX_PROCESSES: usize = 256;
/// The stretch of time whose samples a ring holds, for when the agent is kept from a CPU or reads symbols.
const RING_SPAN: Duration = Duration::from_millis(300);
const MAX_RING_BYTES: usize = 4 << 20;

fn sampler_options(period: Duration) -> SamplerOptions {
    let ring_samples = usize::try_from(RING_SPAN.as_nanos() / period.as_nanos() + 1).unwrap_or(usize::MAX);
    let ring_bytes = ring_samples.saturating_mul(MAX_STACK_BYTES as usize).min(MAX_RING_BYTES);
    SamplerOptions { period, stack_bytes: MAX_STACK_BYTES, ring_bytes, has_kernel_chain: true }
}

/// Finds some sessions' processes, or says why it cannot.
pub type Locate = Arc<dyn Fn(Vec<SessionRef>) -> Result<Located, String> + Send + Sync>;

struct SampledProcess {
    subject: Subject,
    space: AddressSpace,
    /// The sampler of each of its threads, by thread id.
    threads: HashMap<i32, OnCpuSampler>,
    off_cpu: OffCpuSampler,
    /// The samples of each stack that have not been charged to a statement yet.
    pending: HashMap<String, u64>,
}

impl SampledProcess {
    /// Applies the collector's latest word on whose work it is doing.
    fn update(&mut self, now: Subject) {
        if now.tag.ccnt == self.subject.tag.ccnt {
            // An executor that has finished no longer says which slice it ran.
            self.subject.tag.slice = self.subject.tag.slice.max(now.tag.slice);
            self.subject.is_busy = now.is_busy;
        } else {
            self.subject = now;
        }
    }
}

/// The sampling of some sessions' processes on this host. Its owner calls [`Self::step`] until it is over.
pub struct Capture {
    /// The time between two samples of one thread.
    period: Duration,
    traces_calls: bool,
    /// The tracer of system calls, which is attached once there is a process to trace.
    tracer: Option<SyscallTracer>,
    folder: StackFolder,
    processes: HashMap<i32, SampledProcess>,
    findings: Findings,
    /// The time up to which sleeps have been counted; `None` before the first step.
    sampled_until: Option<Instant>,
}

impl Capture {
    pub fn new(hertz: u32, traces_calls: bool) -> Self {
        Self {
            period: Duration::from_secs(1) / hertz.clamp(1, 1000),
            traces_calls,
            tracer: None,
            folder: StackFolder::default(),
            processes: HashMap::default(),
            findings: Findings::default(),
            sampled_until: None,
        }
    }

    /// How many processes it has now, and how many samples so far.
    pub fn progress(&self) -> (usize, u64) {
        (self.processes.len(), self.findings.samples)
    }

    /// Samples for a tenth of a second, and then catches up with the `sessions`' processes.
    pub fn step(&mut self, locate: &Locate, sessions: Vec<SessionRef>) -> Result<()> {
        self.sample_for_interval()?;
        // The calls are read first, so that none is later than the collector's answer.
        let calls = self.tracer.as_mut().map(SyscallTracer::read).unwrap_or_default();
        let located = locate(sessions).map_err(|why| anyhow!(why))?;

        let mut subjects: HashMap<_, _> =
            located.subjects.iter().map(|subject| (subject.pid, *subject)).collect();
        let mut gone = Vec::new();
        for (&pid, process) in &mut self.processes {
            match subjects.remove(&pid) {
                Some(now) if now.born == process.subject.born => process.update(now),
                _ => gone.push(pid),
            }
        }
        self.charge(calls);
        for pid in gone {
            self.remove_process(pid);
        }
        for subject in subjects.into_values() {
            self.add_process(subject)?;
        }
        self.attach_tracer(&located)?;
        self.add_new_threads()?;
        self.sampled_until.get_or_insert_with(Instant::now);
        Ok(())
    }

    /// Samples once in each period until [`LOCATE_INTERVAL`] has passed. In the first step, which has
    /// no processes yet, it returns at once.
    fn sample_for_interval(&mut self) -> Result<()> {
        let deadline = Instant::now() + LOCATE_INTERVAL;
        while let Some(until) = self.sampled_until
            && Instant::now() < deadline
        {
            let next = (until + self.period).min(deadline);
            sleep(next.saturating_duration_since(Instant::now()));
            // After a delay, one look stands for all that were due.
            let due = u32::try_from(until.elapsed().as_nanos() / self.period.as_nanos())?;
            self.sampled_until = Some(until + self.period * due);
            self.sample(due.into());
        }
        Ok(())
    }

    /// Reads every thread's samples on CPU, and counts `periods` samples for each busy process that sleeps.
    fn sample(&mut self, periods: u64) {
        let kernel = Rc::clone(&self.folder.kernel);
        let folder = &mut self.folder;
        for SampledProcess { subject, space, threads, off_cpu, pending } in self.processes.values_mut() {
            if subject.is_busy
                && periods != 0
                && let Some(stack) = off_cpu.sample(space, folder)
            {
                *pending.entry(stack.into()).or_default() += periods;
            }
            for thread in threads.values_mut() {
                self.findings.lost += thread.drain(|stack, kernel_chain| {
                    let folded = folder.fold(space, ON_CPU, stack, kernel.names(kernel_chain));
                    *pending.entry(folded).or_default() += 1;
                });
            }
        }
    }

    /// Charges the pending samples, and these threads' system calls, to their processes' statements.
    fn charge(&mut self, calls: Vec<(i32, SystemCalls)>) {
        for process in self.processes.values_mut() {
            let queued = process.off_cpu.queued(self.period);
            for (stack, samples) in process.pending.drain().chain(queued) {
                self.findings.add_stack(process.subject.tag, stack, samples);
            }
        }
        for (thread, calls) in calls {
            if let Some(process) =
                self.processes.values().find(|process| process.threads.contains_key(&thread))
            {
                self.findings.add_calls(process.subject.tag, calls);
            }
        }
    }

    fn add_process(&mut self, subject: Subject) -> Result<()> {
        anyhow::ensure!(
            self.processes.len() < MAX_PROCESSES,
            "the target has over {MAX_PROCESSES} processes here, which is more than a host samples"
        );
        let mut space = AddressSpace::new(subject.pid);
        space.read_all(&mut self.folder.cache);
        let process = SampledProcess {
            subject,
            space,
            threads: HashMap::default(),
            off_cpu: OffCpuSampler::new(subject.pid),
            pending: HashMap::default(),
        };
        self.processes.insert(subject.pid, process);
        Ok(())
    }

    fn remove_process(&mut self, pid: i32) {
        let Some(process) = self.processes.remove(&pid) else { return };
        if let Some(tracer) = &mut self.tracer {
            for thread in process.threads.into_keys() {
                self.findings.lost += tracer.untrace(thread);
            }
        }
    }

    /// Attaches the tracer of system calls, if one is wanted and there is a process to trace.
    fn attach_tracer(&mut self, located: &Located) -> Result<()> {
        if !self.traces_calls || self.tracer.is_some() || self.processes.is_empty() {
            return Ok(());
        }
        let layout =
            located.files.context("this kernel's BTF does not lead from a system call to its file")?;
        let tracer = SyscallTracer::attach(&layout)
            .map_err(|error| anyhow!("cannot trace system calls: {}", error.root_cause()))?;
        self.tracer = Some(tracer);
        Ok(())
    }

    /// Starts sampling and tracing the threads that have appeared since the last step.
    fn add_new_threads(&mut self) -> Result<()> {
        for (pid, process) in &mut self.processes {
            let Ok(entries) = fs::read_dir(format!("/proc/{pid}/task")) else { continue };
            for thread in entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
                if process.threads.contains_key(&thread) {
                    continue;
                }
                let sampler = match OnCpuSampler::open(thread, sampler_options(self.period)) {
                    Ok(sampler) => sampler,
                    // The thread has already ended.
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => continue,
                    Err(error) => anyhow::bail!("cannot sample a process with perf_event_open: {error}"),
                };
                process.threads.insert(thread, sampler);
                if let Some(tracer) = &mut self.tracer {
                    tracer.trace(thread)?;
                }
            }
        }
        Ok(())
    }

    /// Ends the capture. Returns what it found, and how many samples and system calls were lost.
    pub fn finish(mut self) -> (Vec<Finding>, u64) {
        let pids: Vec<_> = self.processes.keys().copied().collect();
        for pid in pids {
            self.remove_process(pid);
        }
        let lost = self.findings.lost;
        (self.findings.into_messages(), lost)
    }
}
