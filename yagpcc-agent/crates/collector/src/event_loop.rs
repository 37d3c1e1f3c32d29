//! The collector's loop: what it has the sources do, in which order, and how often.

use std::{io, os::fd::BorrowedFd, sync::Arc, thread, time::Duration};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use tokio::sync::{oneshot, watch};
use yagpcc_model::{
    ActivitySnapshot, CollectorProgress, CollectorStatus, Level, Report, ServerInfo, SessionRef, Sink,
    sql::Analyzer,
};
use yagpcc_os::heap::release_freed_memory;
use yagpcc_target::profile::Located;
use yagpcc_tracker::{CpuAttribution, Reporter, UnfinishedWork};

use crate::{
    clock::{MILLISECOND, SECOND, measure_wall_clock, monotonic},
    commands::{CollectorCommand, CommandQueue},
    ebpf::{EbpfError, EbpfSource, Kernel, SampleTiming},
    ebpf_state::{EbpfState, NoEbpf},
    overhead::OverheadMeter,
    procfs::{PollPacer, ProcfsSource},
    servers::Servers,
    settings::{Bounds, CollectorSettings, RequestedLevel},
    source::{PushSource, Source, SourceContext},
    state::{open_reporter, transient_reporter},
    watched::InspectContext,
};

/// Running statements are sampled this often. So is the ring read, at least, so this is also how old the news
/// of a finished statement can be.
const SAMPLE_EVERY: u64 = 200 * MILLISECOND;
const SAMPLE_EVERY_WHILE_QUIET: u64 = 500 * MILLISECOND;
const TICK_EVERY_WHILE_A_SERVER_STARTS: u64 = 2 * MILLISECOND;
const HOUSEKEEPING_EVERY: u64 = SECOND;
/// With eBPF a hook tells of new servers, and searching is only a safety net.
const SEARCH_EVERY: u64 = 30 * SECOND;
const SEARCH_EVERY_WHILE_BLIND: u64 = SECOND;
/// A running statement must have been sampled in each round of the audit, whose reports are checked in the
/// next.
const AUDIT_EVERY: u64 = 2 * SECOND;
/// How long the loop's own start waits for servers that are starting.
const MAX_STARTUP_WAIT: u64 = SECOND;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}, or pass --collector procfs")]
    Ebpf(#[from] EbpfError),
    #[error("cannot start collecting: {0}")]
    Io(#[from] io::Error),
}

/// Paces something that is done at an interval.
#[derive(Default)]
struct IntervalTimer {
    last_fired: u64,
}

impl IntervalTimer {
    /// Whether the interval has passed. If so, the next one begins.
    fn fire_if_due(&mut self, now: u64, interval: u64) -> bool {
        let is_due = now - self.last_fired >= interval;
        if is_due {
            self.last_fired = now;
        }
        is_due
    }

    const fn make_due(&mut self) {
        self.last_fired = 0;
    }
}

/// What is due in one tick.
#[derive(Clone, Copy)]
struct Tick {
    now: u64,
    timing: SampleTiming,
    has_searched: bool,
}

/// Owns the sources and the servers, and runs on the collector's thread.
pub struct EventLoop {
    ebpf: EbpfState,
    procfs: ProcfsSource,
    extension: Option<Box<dyn PushSource>>,
    /// The level is `Extension` because `auto` chose it, and not the user.
    auto_chose_extension: bool,
    servers: Servers,
    /// The servers that the store and the handles have been told of.
    announced: Vec<ServerInfo>,
    announce: watch::Sender<Vec<ServerInfo>>,
    out: Reporter,
    overhead: OverheadMeter,
    wakeups: Epoll,
    bounds: Bounds,
    settings: CollectorSettings,
    /// All records from before this time have been read.
    read_through: u64,
    /// Since when work has gone unseen that no report has owned up to yet.
    blind_since: Option<u64>,
    /// How many records the probes had dropped at the last tick.
    dropped: u64,
    sampling: IntervalTimer,
    housekeeping: IntervalTimer,
    searching: IntervalTimer,
    auditing: IntervalTimer,
}

/// Has `fd` wake the loop. It is edge-triggered, so that records can gather in the ring until a program asks
/// for a wake-up.
fn wake_on(wakeups: &Epoll, fd: BorrowedFd) -> io::Result<()> {
    Ok(wakeups.add(fd, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?)
}

impl EventLoop {
    /// Loads the probes, and finds the running servers.
    pub fn start(
        bounds: Bounds,
        settings: CollectorSettings,
        sink: Sink,
        commands: &CommandQueue,
        announce: watch::Sender<Vec<ServerInfo>>,
        extension: Option<Box<dyn PushSource>>,
    ) -> Result<Self, StartError> {
        let may_fall_back = settings.requested_level == RequestedLevel::Auto || settings.may_fall_back;
        let ebpf = match EbpfState::load(&bounds, &settings) {
            Ok(ebpf) => ebpf,
            Err(error) if may_fall_back => EbpfState::fall_back(error),
            Err(error) => return Err(error.into()),
        };
        let wakeups = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(io::Error::from)?;
        wake_on(&wakeups, commands.wakeup_fd())?;
        let analyzer = if settings.redact_constants { Analyzer::redacting() } else { Analyzer::default() };
        let out = match &settings.state_directory {
            Some(directory) => open_reporter(directory, analyzer, sink)?,
            None => transient_reporter(analyzer, sink),
        };
        let mut event_loop = Self {
            ebpf,
            procfs: ProcfsSource::default(),
            extension,
            auto_chose_extension: false,
            servers: Servers::new(&bounds, &settings),
            announced: Vec::new(),
            announce,
            out,
            overhead: OverheadMeter::new(monotonic()),
            wakeups,
            bounds,
            settings,
            read_through: monotonic(),
            blind_since: None,
            dropped: 0,
            sampling: IntervalTimer::default(),
            housekeeping: IntervalTimer::default(),
            searching: IntervalTimer::default(),
            auditing: IntervalTimer::default(),
        };
        event_loop.begin_collecting()?;
        Ok(event_loop)
    }

    pub fn poll_pacer(&self) -> Arc<PollPacer> {
        Arc::clone(&self.procfs.pacer)
    }

    pub fn kernel(&self) -> Option<Kernel> {
        self.ebpf.source().map(|source| source.kernel)
    }

    /// Finds the servers for new sources, and gives those that are starting a moment to be ready.
    fn begin_collecting(&mut self) -> io::Result<()> {
        let began = monotonic();
        self.out.attribution = None;
        if let Some(source) = self.ebpf.source() {
            wake_on(&self.wakeups, source.ring())?;
            // Polling misses short statements by its nature, so only eBPF can be held to the kernel's count.
            self.out.attribution = Some(CpuAttribution::default());
        }
        self.searching.last_fired = began;
        self.housekeeping.make_due();
        self.dropped = 0;
        self.servers.search(self.ebpf.source(), &mut self.procfs, began);
        self.tick(SampleTiming::WhenDue);
        while self.servers.is_any_starting(monotonic()) && monotonic() - began < MAX_STARTUP_WAIT {
            thread::sleep(Duration::from_nanos(TICK_EVERY_WHILE_A_SERVER_STARTS));
            self.tick(SampleTiming::WhenDue);
        }
        release_freed_memory();
        self.overhead.skip_to(monotonic());
        if let Some(source) = self.ebpf.source_mut() {
            source.skip_to(monotonic());
        }
        Ok(())
    }

    /// Runs until the command to stop.
    pub fn run(mut self, queue: &CommandQueue) {
        loop {
            self.wait_until(self.next_tick());
            let mut awaiting_refresh = Vec::new();
            let mut forwarded = Vec::new();
            let mut commands = queue.drain().into_iter();
            while let Some(command) = commands.next() {
                match command {
                    CollectorCommand::Forward(report) => forwarded.push(report),
                    CollectorCommand::Refresh(done) => awaiting_refresh.push(done),
                    CollectorCommand::Suspend { done, until } => self.suspend(done, until),
                    CollectorCommand::Configure { level, budget } => self.configure(level, budget),
                    CollectorCommand::ReinspectGreenplum => self.reinspect_greenplum(),
                    // Whoever asked may have given up.
                    CollectorCommand::Locate { sessions, answer } => _ = answer.send(self.locate(&sessions)),
                    CollectorCommand::Finish(done) => {
                        self.tick_extension();
                        self.acknowledge_extension();
                        self.forward(forwarded);
                        self.close_sources(self.settings.work_at_exit);
                        drop(done);
                        return self.await_stop(commands.collect(), queue);
                    }
                    CollectorCommand::Stop => return self.close_sources(self.settings.work_at_exit),
                }
            }
            self.tick_extension();
            self.tick(if awaiting_refresh.is_empty() { SampleTiming::WhenDue } else { SampleTiming::Now });
            self.forward(forwarded);
            self.publish();
            self.acknowledge_extension();
            for done in awaiting_refresh {
                // Whoever asked may have given up.
                let _ = done.send(());
            }
        }
    }

    /// The monotonic time at which the next tick is due.
    fn next_tick(&self) -> u64 {
        let now = monotonic();
        let receive_within = self.extension.as_ref().and_then(|extension| extension.receive_within());
        match (self.ebpf.source(), receive_within) {
            (Some(_), _) if self.servers.is_any_starting(now) => now + TICK_EVERY_WHILE_A_SERVER_STARTS,
            (_, Some(within)) => now + u64::try_from(within.as_nanos()).unwrap_or(0),
            (Some(source), None) if source.is_quiet() => self.sampling.last_fired + SAMPLE_EVERY_WHILE_QUIET,
            (Some(_), None) => self.sampling.last_fired + SAMPLE_EVERY,
            (None, None) => self.housekeeping.last_fired + HOUSEKEEPING_EVERY,
        }
    }

    /// Waits for that time or a wake-up, and meanwhile opens and closes the windows of `sampled`.
    fn wait_until(&mut self, tick: u64) {
        loop {
            let edge = self.ebpf.source().and_then(EbpfSource::next_window_edge);
            let millis =
                edge.map_or(tick, |edge| edge.min(tick)).saturating_sub(monotonic()).div_ceil(MILLISECOND);
            let was_woken = self.wait(EpollTimeout::try_from(millis).unwrap_or(EpollTimeout::ZERO));
            if let Some(source) = self.ebpf.source_mut() {
                source.switch_window(&mut self.out);
            }
            if was_woken || monotonic() >= tick {
                return;
            }
        }
    }

    /// Returns whether something came before the time was up.
    fn wait(&self, timeout: EpollTimeout) -> bool {
        // An interrupted wait means only that it is time to look.
        self.wakeups.wait(&mut [EpollEvent::empty(); 2], timeout) != Ok(0)
    }

    /// Detaches the probes, and ignores every command but the one to stop.
    fn await_stop(mut self, mut commands: Vec<CollectorCommand>, queue: &CommandQueue) {
        self.ebpf = EbpfState::Unavailable(NoEbpf::Stopped);
        while !commands.into_iter().any(|command| matches!(command, CollectorCommand::Stop)) {
            self.wait(EpollTimeout::NONE);
            commands = queue.drain();
        }
    }

    /// Calls `each` for every source that there is.
    fn for_each_source(&mut self, now: u64, mut each: impl FnMut(&mut dyn Source, &mut SourceContext)) {
        let level = self.settings.requested_level;
        let mut context = SourceContext { now, level, servers: &self.announced, out: &mut self.out };
        if let Some(ebpf) = self.ebpf.source_mut() {
            each(ebpf, &mut context);
        }
        if let Some(extension) = &mut self.extension {
            each(&mut **extension, &mut context);
        }
        each(&mut self.procfs, &mut context);
    }

    /// Applies the extension's messages. At `auto` they first make it the only source, if eBPF follows no
    /// server.
    fn tick_extension(&mut self) {
        let has_messages = self.extension.as_mut().is_some_and(|extension| extension.receive());
        let may_switch = has_messages && self.settings.requested_level == RequestedLevel::Auto;
        if may_switch && !self.servers.may_any_be_probed() {
            // The sender may be a standby that has just been promoted.
            self.servers.review(self.ebpf.source(), &mut self.procfs, monotonic());
        }
        if may_switch && !self.servers.may_any_be_probed() {
            tracing::info!("collecting at extension, since one reports and eBPF follows no server");
            self.configure(RequestedLevel::Extension, self.settings.budget);
            self.ebpf = EbpfState::Unavailable(NoEbpf::ExtensionReports);
            self.auto_chose_extension = true;
        }
        let level = self.settings.requested_level;
        let mut context =
            SourceContext { now: monotonic(), level, servers: &self.announced, out: &mut self.out };
        if let Some(extension) = &mut self.extension {
            extension.tick(&mut context);
        }
    }

    fn acknowledge_extension(&mut self) {
        if let Some(extension) = &mut self.extension {
            extension.acknowledge();
        }
    }

    /// Does whatever is due, and passes the reports on.
    fn tick(&mut self, timing: SampleTiming) {
        let now = monotonic();
        let has_kept_house = self.housekeeping.fire_if_due(now, HOUSEKEEPING_EVERY);
        if has_kept_house {
            self.housekeeping(now);
        }
        let is_blind = (self.ebpf.source().is_none() && self.servers.awaits_one(now))
            || (has_kept_house && self.servers.needs_search());
        let has_searched =
            self.searching.fire_if_due(now, if is_blind { SEARCH_EVERY_WHILE_BLIND } else { SEARCH_EVERY });
        if has_searched {
            self.servers.remove_stopped(self.ebpf.source_mut(), &mut self.procfs, &mut self.out);
            self.servers.search(self.ebpf.source(), &mut self.procfs, now);
        }
        let ebpf_has_news = self.tick_ebpf(Tick { now, timing, has_searched });
        if has_kept_house {
            self.overhead.close_span(now, self.ebpf.source_mut().map_or(0.0, EbpfSource::take_probe_cost));
        }
        if has_kept_house || ebpf_has_news || self.servers.has_changes() {
            self.report_status();
        }
        self.report_progress();
        self.publish();
    }

    fn housekeeping(&mut self, now: u64) {
        self.out.clock = measure_wall_clock();
        self.servers.remove_stopped(self.ebpf.source_mut(), &mut self.procfs, &mut self.out);
        self.out.ccnts.store.release();
        self.out.checkpoints.expire(now);
        self.overhead.retain_servers(|pid| self.servers.postmaster(pid).is_some());
        self.servers.review(self.ebpf.source(), &mut self.procfs, now);
        self.for_each_source(now, |source, context| source.housekeeping(context));
    }

    /// The part of a tick that needs the probes. Returns whether a new status is due for their sake.
    fn tick_ebpf(&mut self, tick: Tick) -> bool {
        let Tick { now, timing, has_searched } = tick;
        let Some(ebpf) = self.ebpf.source_mut() else {
            self.read_through = now;
            return false;
        };
        // The governor comes first, because it does not need the records and a burst of them takes a while.
        let has_changed = ebpf.govern(now, self.overhead.own_cpu());
        if self.dropped != ebpf.dropped() {
            self.dropped = ebpf.dropped();
            self.blind_since.get_or_insert(self.read_through);
        }
        let level = self.settings.requested_level;
        ebpf.tick(&mut SourceContext { now, level, servers: &self.announced, out: &mut self.out });
        self.read_through = self.read_through.max(ebpf.read_through());

        let mut context = InspectContext { ebpf, procfs: &mut self.procfs, now, out: &mut self.out };
        self.servers.advance(&mut context);
        if self.servers.has_changes() {
            // The store must know a coordinator before it hears of its executors' work.
            context.out.send(Report::Servers(self.servers.settled()));
        }
        if has_searched {
            context.ebpf.adopt_processes(context.out);
        }
        if self.sampling.fire_if_due(now, SAMPLE_EVERY) || timing == SampleTiming::Now {
            context.ebpf.sample(timing, context.out);
        }
        if self.auditing.fire_if_due(now, AUDIT_EVERY)
            && let Some(in_doubt) = self.servers.run_audit(&mut context)
        {
            let since = self.out.clock.monotonic(in_doubt.start);
            self.blind_since = Some(self.blind_since.map_or(since, |known| known.min(since)));
        }
        has_changed || timing == SampleTiming::Now
    }

    fn report_status(&mut self) {
        let mut status = match &self.ebpf {
            EbpfState::Running(source) => source.status(self.overhead.overhead()),
            EbpfState::Unavailable(reason) => CollectorStatus {
                level: match self.settings.requested_level {
                    RequestedLevel::Extension => Level::Extension,
                    _ => Level::Procfs,
                },
                reason: reason.to_string(),
                budget: self.settings.budget,
                overhead: self.overhead.overhead(),
                ..CollectorStatus::default()
            },
        };
        self.servers.add_to_status(&mut status, self.ebpf.source());
        self.out.send(Report::Collector(Box::new(status)));
    }

    /// Tells the store up to when it has all of this host's work, and of any span in which some was missed.
    fn report_progress(&mut self) {
        let clock = self.out.clock;
        let polled_through = self.procfs.polled_through(self.settings.requested_level).unwrap_or(u64::MAX);
        let through = clock.wall(self.read_through.min(polled_through));
        let missed = self.blind_since.take().map(|since| clock.wall(since)..clock.wall(monotonic()));
        self.out.send(Report::Progress(CollectorProgress { through, missed }));
    }

    /// Gives the store all pending reports, and only then tells the handles of a change among the servers.
    fn publish(&mut self) {
        let changes = self.servers.take_changes();
        if let Some(servers) = &changes {
            self.announced.clone_from(servers);
            self.out.send(Report::Servers(servers.clone()));
        }
        // After that, because it reports the executors of new servers.
        let level = self.settings.requested_level;
        self.procfs.tick(&mut SourceContext {
            now: monotonic(),
            level,
            servers: &self.announced,
            out: &mut self.out,
        });
        self.out.flush();
        if let Some(servers) = changes {
            self.announce.send_replace(servers);
        }
    }

    /// Passes on what the catalog has read, after the sources have had it.
    fn forward(&mut self, reports: Vec<Report>) {
        for report in reports {
            if let Report::Activity(snapshot) = &report {
                self.servers.on_activity(snapshot, &mut self.out);
                self.share_activity(snapshot);
            }
            self.out.send(report);
        }
    }

    fn share_activity(&mut self, snapshot: &ActivitySnapshot) {
        if let Some(postmaster) = self.servers.postmaster(snapshot.postmaster) {
            self.overhead.on_activity(snapshot, postmaster);
        }
        if let Some(ebpf) = self.ebpf.source() {
            self.procfs.set_probed_backends(snapshot.postmaster, ebpf.backends_of(snapshot.postmaster));
        }
        self.for_each_source(monotonic(), |source, context| source.on_activity(snapshot, context));
    }

    /// Changes the level. A change between eBPF, procfs and an extension starts over, as a restart of the
    /// agent would.
    fn configure(&mut self, requested: RequestedLevel, budget: f64) {
        self.auto_chose_extension &= requested == RequestedLevel::Auto;
        let level = if self.auto_chose_extension { RequestedLevel::Extension } else { requested };
        let before = std::mem::replace(&mut self.settings.requested_level, level);
        self.settings.budget = budget;
        self.housekeeping.make_due();
        match self.ebpf.source_mut() {
            Some(source) if level.wants_ebpf() => source.configure(level.fixed_probe_set(), budget),
            None if level == before => {}
            _ => self.restart_sources(before),
        }
    }

    /// Replaces the sources of the level `before` with those of the level that is requested now.
    fn restart_sources(&mut self, before: RequestedLevel) {
        let level = std::mem::replace(&mut self.settings.requested_level, before);
        self.close_sources(UnfinishedWork::Delivered);
        self.settings.requested_level = level;
        self.ebpf = EbpfState::load(&self.bounds, &self.settings).unwrap_or_else(EbpfState::fall_back);
        self.procfs.reset();
        self.servers = Servers::new(&self.bounds, &self.settings);
        self.publish();
        if let Err(error) = self.begin_collecting() {
            tracing::error!("collecting has stopped: {error}");
        }
    }

    fn reinspect_greenplum(&mut self) {
        let Some(ebpf) = self.ebpf.source_mut() else { return };
        let mut context =
            InspectContext { ebpf, procfs: &mut self.procfs, now: monotonic(), out: &mut self.out };
        self.servers.reinspect_greenplum(&mut context);
    }

    fn locate(&mut self, sessions: &[SessionRef]) -> Result<Located, String> {
        match &mut self.ebpf {
            EbpfState::Running(source) => Ok(source.locate(sessions, &mut self.out)),
            EbpfState::Unavailable(reason) => {
                Err(format!("it has loaded no programs, and profiles need eBPF: {reason}"))
            }
        }
    }

    /// Detaches the probes on statements, drops `done`, and blocks until `until` closes.
    fn suspend(&mut self, done: oneshot::Sender<()>, until: oneshot::Receiver<()>) {
        let Some(source) = self.ebpf.source_mut() else { return };
        source.suspend(&mut self.out);
        drop(done);
        let _ = until.blocking_recv();
        source.resume(&mut self.out);
        self.servers.audit.skip_to_now();
        self.blind_since.get_or_insert(self.read_through);
    }

    /// Has every source let go of its sessions, for the next source or the next agent to follow.
    fn close_sources(&mut self, work: UnfinishedWork) {
        let now = monotonic();
        if let Some(ebpf) = self.ebpf.source_mut() {
            // A statement can be resumed only once a sample has shown its `query_start`.
            ebpf.sample(SampleTiming::Now, &mut self.out);
        }
        self.out.hand_over(work, |out| {
            if let Some(ebpf) = self.ebpf.source_mut() {
                ebpf.close(out);
            }
            if let Some(extension) = &mut self.extension {
                extension.close(out);
            }
            self.procfs.close(out);
        });
        self.read_through = now;
        self.report_progress();
        self.out.flush();
    }
}
