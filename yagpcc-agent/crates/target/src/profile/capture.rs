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
use yagpcc_proto::cluster::v1::Finding;

use super::{
    Located, ON_CPU, Subject,
    calls::Tracer,
    findings::Findings,
    off_cpu::OffCpu,
    on_cpu::OnCpu,
    unwind::{Libraries, Space},
};

const LOCATE_EVERY: Duration = Duration::from_millis(100);
/// Each has a ring of a megabyte for each of its threads.
const MAX_PROCESSES: usize = 256;

/// Finds some sessions' processes, or says why it cannot.
pub type Locate = Arc<dyn Fn(Vec<SessionRef>) -> Result<Located, String> + Send + Sync>;

struct Process {
    subject: Subject,
    space: Space,
    threads: HashMap<i32, OnCpu>,
    off_cpu: OffCpu,
    pending: HashMap<String, u64>,
}

pub struct Capture {
    period: Duration,
    traces_calls: bool,
    tracer: Option<Tracer>,
    libraries: Libraries,
    processes: HashMap<i32, Process>,
    findings: Findings,
    sampled_until: Option<Instant>,
}

impl Capture {
    pub fn new(hertz: u32, traces_calls: bool) -> Self {
        Self {
            period: Duration::from_secs(1) / hertz.clamp(1, 1000),
            traces_calls,
            tracer: None,
            libraries: Libraries::default(),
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
        let began = Instant::now();
        while let Some(until) = self.sampled_until.filter(|_| began.elapsed() < LOCATE_EVERY) {
            sleep((until + self.period).min(began + LOCATE_EVERY).saturating_duration_since(Instant::now()));
            // After a delay, one look stands for all that were due.
            let due = u32::try_from(until.elapsed().as_nanos() / self.period.as_nanos())?;
            self.sampled_until = Some(until + self.period * due);
            self.sample(due.into());
        }
        let calls = self.tracer.as_mut().map(Tracer::read).unwrap_or_default();
        let located = locate(sessions).map_err(|why| anyhow!(why))?;
        let mut subjects: HashMap<_, _> = located.subjects.iter().map(|it| (it.pid, *it)).collect();
        let mut gone = Vec::new();
        for (&pid, process) in &mut self.processes {
            match subjects.remove(&pid).filter(|now| now.born == process.subject.born) {
                // An executor that has finished no longer says which slice it ran.
                Some(now) if now.tag.ccnt == process.subject.tag.ccnt => {
                    process.subject.tag.slice = process.subject.tag.slice.max(now.tag.slice);
                    process.subject.is_busy = now.is_busy;
                }
                Some(now) => process.subject = now,
                None => gone.push(pid),
            }
            let queued = process.off_cpu.queued(self.period);
            for (stack, samples) in process.pending.drain().chain(queued) {
                self.findings.add_stack(process.subject.tag, stack, samples);
            }
        }
        for (thread, calls) in calls {
            if let Some(process) = self.processes.values().find(|it| it.threads.contains_key(&thread)) {
                self.findings.add_calls(process.subject.tag, calls);
            }
        }
        for pid in gone {
            self.release(pid);
        }
        self.follow(subjects.into_values(), &located)?;
        self.sampled_until.get_or_insert_with(Instant::now);
        Ok(())
    }

    fn sample(&mut self, asleep_for: u64) {
        let (kernel, libraries) = (Rc::clone(&self.libraries.kernel), &mut self.libraries);
        for Process { subject, space, threads, off_cpu, pending } in self.processes.values_mut() {
            if subject.is_busy
                && asleep_for != 0
                && let Some(stack) = off_cpu.sample(space, libraries)
            {
                *pending.entry(stack.into()).or_default() += asleep_for;
            }
            for thread in threads.values_mut() {
                self.findings.lost += thread.drain(|at, stack, chain| {
                    *pending
                        .entry(space.fold(ON_CPU, (at, stack), kernel.of(chain), libraries))
                        .or_default() += 1;
                });
            }
        }
    }

    fn release(&mut self, pid: i32) {
        let threads = self.processes.remove(&pid).into_iter().flat_map(|process| process.threads.into_keys());
        if let Some(tracer) = &mut self.tracer {
            self.findings.lost += threads.map(|thread| tracer.leave(thread)).sum::<u64>();
        }
    }

    /// Takes on new processes, and the new threads of all.
    fn follow(&mut self, new: impl Iterator<Item = Subject>, located: &Located) -> Result<()> {
        for subject in new {
            anyhow::ensure!(
                self.processes.len() < MAX_PROCESSES,
                "the target has over {MAX_PROCESSES} processes here, which is more than a host samples"
            );
            let (space, off_cpu) = (Space::new(subject.pid, &mut self.libraries), OffCpu::new(subject.pid));
            self.processes.insert(
                subject.pid,
                Process { subject, space, threads: HashMap::default(), off_cpu, pending: HashMap::default() },
            );
        }
        if self.traces_calls && self.tracer.is_none() && !self.processes.is_empty() {
            let layout =
                located.files.context("this kernel's BTF does not lead from a system call to its file")?;
            self.tracer = Some(
                Tracer::attach(&layout)
                    .map_err(|error| anyhow!("cannot trace system calls: {}", error.root_cause()))?,
            );
        }
        for (pid, process) in &mut self.processes {
            let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            for thread in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
                if process.threads.contains_key(&thread) {
                    continue;
                }
                match OnCpu::open(thread, self.period) {
                    Ok(sampler) => _ = process.threads.insert(thread, sampler),
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => continue,
                    Err(error) => anyhow::bail!("cannot sample a process with perf_event_open: {error}"),
                }
                self.tracer.iter_mut().try_for_each(|tracer| tracer.follow(thread))?;
            }
        }
        Ok(())
    }

    /// With the count of what was lost.
    pub fn finish(mut self) -> (Vec<Finding>, u64) {
        self.processes.keys().copied().collect::<Vec<_>>().into_iter().for_each(|pid| self.release(pid));
        let lost = self.findings.lost;
        (self.findings.into_messages(), lost)
    }
}
