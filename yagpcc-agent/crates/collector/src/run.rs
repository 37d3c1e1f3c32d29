//! The collector's loop: what it does, and how often.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    thread,
    time::Duration,
};

use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
    eventfd::EventFd,
};
use tokio::sync::{oneshot, watch};
use yagpcc_model::{
    CollectorProgress, CollectorStatus, Level, Report, ServerInfo, SessionRef, sql::Analyzer,
};
use yagpcc_os::heap::release_freed_memory;
use yagpcc_target::profile::Located;
use yagpcc_tracker::attribution::Attribution;
use yagpcc_tracker::{
    checkpoints::Checkpoints,
    ledger::Ledger,
    output::{Output, UnfinishedWork, WallClock, monotonic},
};

use crate::{
    Bounds, CollectorSettings, Command, CommandQueue, RequestedLevel, SET_BY_HAND, Sink, StartError,
    ebpf::{EbpfError, Kernel, Source, trace::Recorder},
    extension::Extension,
    servers::Servers,
};

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;

/// The ring is read at least this often too, so it is how old a finished statement's news can be.
const SAMPLE_EVERY: u64 = 200 * MILLISECOND;
const SAMPLE_EVERY_WHILE_QUIET: u64 = 500 * MILLISECOND;
/// A server that has sent no snapshot for this long is polled through `/proc` alone.
const SILENT_AFTER: u64 = 2500 * MILLISECOND;
const WHILE_EXTENSION_SENDS: u64 = 10 * MILLISECOND;
const WHILE_STARTING: u64 = 2 * MILLISECOND;
/// With eBPF a hook tells of new servers, and searching is only a safety net.
const SEARCH_EVERY: u64 = 30 * SECOND;
const SEARCH_EVERY_WHILE_BLIND: u64 = SECOND;

/// A running statement must have been sampled in each round, whose reports are checked in the next.
const AUDIT_EVERY: u64 = 2 * SECOND;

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
    extension: Extension,
    /// It was `auto` that chose the extension.
    has_switched: bool,
    wakeups: Epoll,
    servers: Servers,
    out: Output,
    announce: watch::Sender<Vec<ServerInfo>>,
    bounds: Bounds,
    settings: CollectorSettings,
    /// When the ring was last found empty.
    through: u64,
    /// Since when work has gone unseen that no report has owned up to yet.
    blind_since: Option<u64>,
    dropped: u64,
    sampling: Timer,
    chores: Timer,
    searching: Timer,
    auditing: Timer,
}

/// `None` if no eBPF was asked for.
fn load(bounds: &Bounds, settings: &CollectorSettings) -> Result<Option<Source>, EbpfError> {
    if !settings.requested_level.wants_ebpf() {
        return Ok(None);
    }
    let mut source = Source::with_room_for(
        bounds.most_processes,
        settings.requested_level.tier(),
        settings.budget,
        settings.portable,
    )?;
    source.plans_after = settings.plans_after.and_then(|after| after.as_nanos().try_into().ok());
    Ok(Some(source))
}

fn or_procfs(loaded: Result<Option<Source>, EbpfError>) -> Result<Source, String> {
    let loaded = loaded
        .inspect_err(|error| tracing::warn!("falling back to procfs, whose figures are sampled: {error}"));
    loaded.map_err(|error| error.to_string())?.ok_or_else(|| SET_BY_HAND.into())
}

/// Edge-triggered, so that records can gather in the ring until a program asks for a wake-up.
fn wake_on(wakeups: &Epoll, fd: BorrowedFd) -> io::Result<()> {
    Ok(wakeups.add(fd, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?)
}

impl Run {
    pub fn start(
        bounds: Bounds,
        settings: CollectorSettings,
        sink: Sink,
        wake: &EventFd,
        announce: watch::Sender<Vec<ServerInfo>>,
        extension: Extension,
    ) -> Result<Self, StartError> {
        let source = match load(&bounds, &settings) {
            Err(error) if settings.requested_level != RequestedLevel::Auto && !settings.may_fall_back => {
                return Err(error.into());
            }
            loaded => or_procfs(loaded),
        };
        let wakeups = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(io::Error::from)?;
        wake_on(&wakeups, wake.as_fd())?;
        let mut out = Output::new(Analyzer::new(settings.redact_constants), Ledger::default(), sink);
        if let Some(directory) = &settings.state_directory {
            out.ledger = Ledger::open(&directory.join("keys"))?;
            out.checkpoints = Checkpoints::open(&directory.join("running"))?;
        }
        let mut run = Self {
            servers: Servers::new(&bounds, &settings),
            out,
            source,
            extension,
            has_switched: false,
            wakeups,
            announce,
            bounds,
            settings,
            through: monotonic(),
            blind_since: None,
            dropped: 0,
            sampling: Timer::default(),
            chores: Timer::default(),
            searching: Timer::default(),
            auditing: Timer::default(),
        };
        if let Ok(source) = &mut run.source {
            source.recorder = run.settings.trace.as_deref().map(Recorder::create).transpose()?;
        }
        run.begin()?;
        Ok(run)
    }

    /// Finds the servers for a new source.
    fn begin(&mut self) -> io::Result<()> {
        let now = monotonic();
        self.source.iter().try_for_each(|source| wake_on(&self.wakeups, source.ring()))?;
        (self.searching.last, self.chores.last, self.dropped) = (now, 0, 0);
        // Polling misses short statements by its nature, so only eBPF can be held to the kernel's count.
        self.out.attribution = self.source.is_ok().then(Attribution::default);
        self.servers.search(self.source.is_ok(), now);
        self.turn(false);
        while self.servers.is_any_starting(monotonic()) && monotonic() - now < SECOND {
            thread::sleep(Duration::from_nanos(WHILE_STARTING));
            self.turn(false);
        }
        release_freed_memory();
        Ok(())
    }

    /// A change between eBPF, procfs and an extension starts over, as a restart of the agent would.
    fn configure(&mut self, choice: RequestedLevel, budget: f64) {
        self.has_switched &= choice == RequestedLevel::Auto;
        let choice = if self.has_switched { RequestedLevel::Extension } else { choice };
        let was = std::mem::replace(&mut self.settings.requested_level, choice);
        self.settings.budget = budget;
        self.chores.last = 0;
        match &mut self.source {
            Ok(source) if choice.wants_ebpf() => return source.configure(choice.tier(), budget),
            Err(_) if choice == was => return,
            _ => {}
        }
        self.close(UnfinishedWork::Delivered);
        (self.source, self.servers) =
            (or_procfs(load(&self.bounds, &self.settings)), Servers::new(&self.bounds, &self.settings));
        self.publish();
        if let Err(error) = self.begin() {
            tracing::error!("collecting has stopped: {error}");
        }
    }

    /// Returns what to drop once the store has the events.
    fn take_events(&mut self) -> Vec<oneshot::Sender<()>> {
        let delivery = self.extension.inbox.take();
        let may_switch = !delivery.events.is_empty() && self.settings.requested_level == RequestedLevel::Auto;
        if may_switch && !self.servers.may_be_probed() {
            // The sender may be a standby that has just been promoted.
            self.servers.review(self.source.as_ref().ok(), monotonic());
        }
        if may_switch && !self.servers.may_be_probed() {
            tracing::info!("collecting at extension, since one reports and eBPF follows no server");
            self.configure(RequestedLevel::Extension, self.settings.budget);
            (self.source, self.has_switched) =
                (Err("an extension reports, and eBPF follows no server".into()), true);
        }
        let servers = self.announce.borrow();
        for event in delivery.events {
            if self.settings.requested_level == RequestedLevel::Extension {
                self.extension.follow(event, &servers, &mut self.out);
            } else {
                self.extension.annotate(&event, &servers, &mut self.out);
            }
        }
        delivery.receipts
    }

    pub fn kernel(&self) -> Option<Kernel> {
        self.source.as_ref().ok().map(|source| source.kernel)
    }

    pub fn run(mut self, inbox: &CommandQueue) {
        loop {
            self.wait();
            let (mut waiting, mut forwarded) = (Vec::new(), Vec::new());
            let mut commands = inbox.drain().into_iter();
            while let Some(command) = commands.next() {
                match command {
                    Command::Forward(report) => forwarded.push(report),
                    Command::Refresh(done) => waiting.push(done),
                    Command::Suspend(done, until) => self.suspend(done, until),
                    Command::Configure(choice, budget) => self.configure(choice, budget),
                    Command::ReinspectGreenplum => {
                        if let Ok(source) = &mut self.source {
                            self.servers.reinspect_greenplum(source, monotonic(), &mut self.out);
                        }
                    }
                    // Whoever asked may have given up.
                    Command::Locate(sessions, answer) => _ = answer.send(self.locate(&sessions)),
                    Command::Finish(done) => {
                        self.take_events();
                        self.forward(forwarded);
                        self.close(self.settings.work_at_exit);
                        drop(done);
                        return self.await_stop(commands.collect(), inbox);
                    }
                    Command::Stop => return self.close(self.settings.work_at_exit),
                }
            }
            let receipts = self.take_events();
            self.turn(!waiting.is_empty());
            self.forward(forwarded);
            self.publish();
            drop(receipts);
            // Whoever asked may have given up.
            for done in waiting {
                let _ = done.send(());
            }
        }
    }

    /// Passes on what the catalog has read, after the pollers have had it.
    fn forward(&mut self, reports: Vec<Report>) {
        for report in reports {
            if let Report::Activity(snapshot) = &report {
                self.servers.audit.on_activity(snapshot);
                self.servers.poll(snapshot, self.source.as_mut().ok(), monotonic(), &mut self.out);
                if self.settings.requested_level == RequestedLevel::Extension {
                    self.extension.take_snapshot(snapshot, &mut self.out);
                }
            }
            self.out.send(report);
        }
    }

    /// Detaches the probes, and ignores every command but the last.
    fn await_stop(mut self, mut commands: Vec<Command>, inbox: &CommandQueue) {
        self.source = Err(String::new());
        while !commands.into_iter().any(|command| matches!(command, Command::Stop)) {
            // An interrupted wait means only that it is time to look.
            let _ = self.wakeups.wait(&mut [EpollEvent::empty(); 2], EpollTimeout::NONE);
            commands = inbox.drain();
        }
    }

    fn locate(&mut self, sessions: &[SessionRef]) -> Result<Located, String> {
        let source = self
            .source
            .as_mut()
            .map_err(|why| format!("it has loaded no programs, and profiles need eBPF: {why}"))?;
        source.drain(&mut self.out);
        Ok(source.locate(sessions))
    }

    fn suspend(&mut self, done: oneshot::Sender<()>, until: oneshot::Receiver<()>) {
        let Ok(source) = &mut self.source else { return };
        source.suspend(&mut self.out);
        drop(done);
        let _ = until.blocking_recv();
        source.resume(&mut self.out);
        self.servers.audit.skip_to_now();
        self.blind_since.get_or_insert(self.through);
    }

    fn wait(&self) {
        let now = monotonic();
        let until = match &self.source {
            Ok(_) if self.servers.is_any_starting(now) => now + WHILE_STARTING,
            _ if self.extension.inbox.is_watched() => now + WHILE_EXTENSION_SENDS,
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
            out.ledger.close_files();
            out.checkpoints.expire(now);
            self.servers.review(self.source.as_ref().ok(), now);
            self.servers.poll_executors(now.saturating_sub(SECOND / 2), now, out);
            self.extension.review(&self.announce.borrow(), out);
            self.servers.poll_silent(now.saturating_sub(SILENT_AFTER), out);
        }
        let blind =
            (self.source.is_err() && self.servers.awaits_one(now)) || (chores && self.servers.needs_search());
        let search = self.searching.is_due(now, if blind { SEARCH_EVERY_WHILE_BLIND } else { SEARCH_EVERY });
        if search {
            self.servers.search(self.source.is_ok(), now);
        }
        let status = match &mut self.source {
            Ok(source) => {
                // First, because it does not need the records and a burst of them takes a while.
                let changed = source.govern(now);
                if std::mem::replace(&mut self.dropped, source.dropped()) != self.dropped {
                    self.blind_since.get_or_insert(self.through);
                }
                if source.drain(out) {
                    self.through = now;
                }
                self.servers.advance(source, now, out);
                if self.servers.has_changes() {
                    // The store must know a coordinator before it hears of its executors' work.
                    out.send(Report::Servers(self.servers.settled()));
                }
                if search {
                    source.adopt(out);
                }
                if self.sampling.is_due(now, SAMPLE_EVERY) || at_once {
                    source.sample(at_once, out);
                }
                if chores {
                    source.maintain(now);
                }
                if self.auditing.is_due(now, AUDIT_EVERY)
                    && let Some(doubted) = self.servers.run_audit(source, now, out)
                {
                    let since = out.clock.monotonic(doubted.start);
                    self.blind_since = Some(self.blind_since.map_or(since, |known| known.min(since)));
                }
                (chores || changed || at_once || self.servers.has_changes()).then(|| source.status())
            }
            Err(reason) => (chores || self.servers.has_changes()).then(|| CollectorStatus {
                level: if self.settings.requested_level == RequestedLevel::Extension {
                    Level::Extension
                } else {
                    Level::Procfs
                },
                reason: reason.clone(),
                budget: self.settings.budget,
                ..CollectorStatus::default()
            }),
        };
        if let Some(mut status) = status {
            self.servers.describe(&mut status, self.source.as_ref().ok());
            out.send(Report::Collector(Box::new(status)));
        }
        if self.source.is_err() {
            self.through = now;
        }
        self.report_progress();
        self.publish();
    }

    fn report_progress(&mut self) {
        let (clock, polled) = (self.out.clock, self.servers.polled_through().unwrap_or(u64::MAX));
        let missed = self.blind_since.take().map(|since| clock.wall(since)..clock.wall(monotonic()));
        self.out.send(Report::Progress(CollectorProgress {
            through: clock.wall(self.through.min(polled)),
            missed,
        }));
    }

    fn publish(&mut self) {
        let changes = self.servers.take_changes();
        if let Some(servers) = &changes {
            self.out.send(Report::Servers(servers.clone()));
            self.servers.poll_new_executors(monotonic(), &mut self.out);
        }
        self.out.flush();
        if let Some(servers) = changes {
            self.announce.send_replace(servers);
        }
    }

    fn close(&mut self, work: UnfinishedWork) {
        let now = monotonic();
        if let Ok(source) = &mut self.source {
            // A statement can be resumed only once a sample has shown its `query_start`.
            source.sample(true, &mut self.out);
        }
        self.out.hand_over(work, |out| {
            if let Ok(source) = &mut self.source {
                source.close(out);
            }
            self.extension.close(out);
            self.servers.close(out);
        });
        self.through = now;
        self.report_progress();
        self.out.flush();
    }
}
