//! The collector's loop: what it does, and how often.

use std::{io, os::fd::AsFd, sync::mpsc::Receiver, thread, time::Duration};

use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
    eventfd::EventFd,
};
use tokio::sync::{oneshot, watch};
use yagpcc_common::Tier;

use super::{
    Choice, Command, Settings, Sink, StartError,
    ebpf::{Kernel, Source, trace::Recorder},
    ledger::Ledger,
    output::{Output, WallClock, monotonic},
    servers::Servers,
};
use crate::model::{CollectorStatus, Level, Report, ServerInfo, sql::Analyzer};

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;

/// The ring is read at least this often too, so it is how old a finished statement's news can be.
const SAMPLE_EVERY: u64 = 200 * MILLISECOND;
const SAMPLE_EVERY_WHILE_QUIET: u64 = 500 * MILLISECOND;
/// A server that has sent no snapshot for this long is polled through `/proc` alone.
const SILENT_AFTER: u64 = 2500 * MILLISECOND;
const WHILE_STARTING: u64 = 2 * MILLISECOND;
/// With eBPF a hook tells of new servers, and searching is only a safety net.
const SEARCH_EVERY: u64 = 30 * SECOND;
const SEARCH_EVERY_WHILE_BLIND: u64 = SECOND;

/// Something to do at an interval.
#[derive(Default)]
struct Timer {
    last: u64,
}

impl Timer {
    fn is_due(&mut self, now: u64, interval: u64) -> bool {
        let due = now - self.last >= interval;
        if due {
            self.last = now;
        }
        due
    }
}

pub struct Run {
    /// Without it, why not.
    source: Result<Source, String>,
    wakeups: Epoll,
    servers: Servers,
    out: Output,
    announce: watch::Sender<Vec<ServerInfo>>,
    budget: f64,
    sampling: Timer,
    chores: Timer,
    searching: Timer,
}

impl Run {
    pub fn start(
        settings: Settings,
        sink: Sink,
        wake: &EventFd,
        announce: watch::Sender<Vec<ServerInfo>>,
    ) -> Result<Self, StartError> {
        let load = |tier| Source::start(tier, settings.budget, settings.portable);
        let mut source = match settings.choice {
            Choice::Detail => Ok(load(Some(Tier::Nested))?),
            Choice::Lean => Ok(load(Some(Tier::Lean))?),
            Choice::Procfs => Err("set with --collector".to_owned()),
            Choice::Auto => load(None).map_err(|error| {
                tracing::warn!("falling back to procfs, whose figures are sampled: {error}");
                error.to_string()
            }),
        };
        if let Ok(source) = &mut source {
            source.recorder = settings.trace.as_deref().map(Recorder::create).transpose()?;
        }
        // Edge-triggered, so that records can gather in the ring until a program asks for a wake-up.
        let wakeups = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(io::Error::from)?;
        for fd in source.as_ref().ok().map(Source::ring).into_iter().chain([wake.as_fd()]) {
            wakeups
                .add(fd, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))
                .map_err(io::Error::from)?;
        }
        let ledger =
            settings.ledger_directory.as_deref().map_or_else(|| Ok(Ledger::default()), Ledger::open)?;
        let now = monotonic();
        let mut run = Self {
            servers: Servers::new(settings.data_directories, settings.layouts, settings.count_packets),
            out: Output::new(Analyzer::new(settings.redact_constants), ledger, sink),
            source,
            wakeups,
            announce,
            budget: settings.budget,
            sampling: Timer::default(),
            chores: Timer::default(),
            searching: Timer { last: now },
        };
        run.servers.search(run.source.is_ok(), now);
        run.turn(false);
        while run.servers.is_any_starting(monotonic()) && monotonic() - now < SECOND {
            thread::sleep(Duration::from_nanos(WHILE_STARTING));
            run.turn(false);
        }
        release_start_up_memory();
        Ok(run)
    }

    pub fn kernel(&self) -> Option<Kernel> {
        self.source.as_ref().ok().map(|source| source.kernel)
    }

    pub fn run(mut self, inbox: &Receiver<Command>) {
        loop {
            self.wait();
            let (mut waiting, mut forwarded) = (Vec::new(), Vec::new());
            for command in inbox.try_iter() {
                match command {
                    Command::Forward(report) => forwarded.push(report),
                    Command::Refresh(done) => waiting.push(done),
                    Command::Suspend(done, until) => self.suspend(done, until),
                    Command::Stop => return self.close(),
                }
            }
            self.turn(!waiting.is_empty());
            for report in forwarded {
                if let Report::Activity(snapshot) = &report {
                    self.servers.poll(snapshot, self.source.as_mut().ok(), monotonic(), &mut self.out);
                }
                self.out.send(report);
            }
            self.publish();
            // Whoever asked may have given up.
            for done in waiting {
                let _ = done.send(());
            }
        }
    }

    fn suspend(&mut self, done: oneshot::Sender<()>, until: oneshot::Receiver<()>) {
        let Ok(source) = &mut self.source else { return };
        source.suspend(&mut self.out);
        drop(done);
        let _ = until.blocking_recv();
        source.resume(&mut self.out);
    }

    fn wait(&self) {
        let now = monotonic();
        let until = match &self.source {
            Ok(_) if self.servers.is_any_starting(now) => now + WHILE_STARTING,
            Ok(source) if source.is_quiet() => self.sampling.last + SAMPLE_EVERY_WHILE_QUIET,
            Ok(_) => self.sampling.last + SAMPLE_EVERY,
            Err(_) => self.chores.last + SECOND,
        };
        let timeout = EpollTimeout::try_from(until.saturating_sub(now).div_ceil(MILLISECOND))
            .unwrap_or(EpollTimeout::ZERO);
        // An interrupted wait means only that it is time to look.
        let _ = self.wakeups.wait(&mut [EpollEvent::empty(); 2], timeout);
    }

    /// Does whatever is due; with `at_once`, brings every figure up to date.
    fn turn(&mut self, at_once: bool) {
        let (now, out) = (monotonic(), &mut self.out);
        let chores = self.chores.is_due(now, SECOND);
        if chores {
            out.clock = WallClock::now();
            self.servers.prune(self.source.as_mut().ok(), out);
            self.servers.review(self.source.as_ref().ok(), now);
            self.servers.poll_silent(now.saturating_sub(SILENT_AFTER), out);
        }
        let blind = self.source.is_err() && self.servers.is_empty();
        let search = self.searching.is_due(now, if blind { SEARCH_EVERY_WHILE_BLIND } else { SEARCH_EVERY });
        if search {
            self.servers.search(self.source.is_ok(), now);
        }
        let status = match &mut self.source {
            Ok(source) => {
                // First, because it does not need the records and a burst of them takes a while.
                let changed = source.govern(now);
                source.drain(out);
                self.servers.advance(source, now, out);
                if search {
                    source.adopt(out);
                }
                if self.sampling.is_due(now, SAMPLE_EVERY) || at_once {
                    source.sample(at_once, out);
                }
                if chores {
                    source.maintain(now);
                }
                (chores || changed || at_once).then(|| source.status())
            }
            Err(reason) => chores.then(|| CollectorStatus {
                level: Level::Procfs,
                reason: reason.clone(),
                budget: self.budget,
                ..CollectorStatus::default()
            }),
        };
        if let Some(status) = status {
            out.send(Report::Collector(Box::new(status)));
        }
        self.publish();
    }

    fn publish(&mut self) {
        let changes = self.servers.take_changes();
        if let Some(servers) = &changes {
            self.out.send(Report::Servers(servers.clone()));
        }
        self.out.flush();
        if let Some(servers) = changes {
            self.announce.send_replace(servers);
        }
    }

    fn close(mut self) {
        if let Ok(source) = &mut self.source {
            source.close(&mut self.out);
        }
        self.servers.close(&mut self.out);
        self.out.flush();
    }
}

/// Reading the kernel's BTF takes tens of megabytes in small pieces, which glibc would keep.
fn release_start_up_memory() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "it has no safe wrapper")]
    // SAFETY: it takes no pointers, and frees only what is already unused.
    unsafe {
        libc::malloc_trim(0);
    }
}
