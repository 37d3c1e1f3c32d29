//! Turns what the kernel and the servers know into reports, on a thread of its own.

mod audit;
mod commands;
pub mod ebpf;
pub mod extension;
mod outages;
mod procfs;
mod run;
mod servers;
mod watched;

use std::{
    io,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use commands::{Command, CommandQueue};
use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::sync::{oneshot, watch};
use yagpcc_common::ProbeSet;
use yagpcc_model::{Report, ServerInfo, SessionRef, Sink};
use yagpcc_target::{Admission, Layouts, profile::Located};
use yagpcc_tracker::output::UnfinishedWork;

/// What the user asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum RequestedLevel {
    /// The most detail that fits the overhead budget; without eBPF, procfs until an extension reports
    Auto,
    /// Uprobes on every statement, nested ones too, whatever that costs
    Detail,
    /// One record per round trip, from the backends' socket calls
    Lean,
    /// Polling, with no eBPF and no root
    Procfs,
    /// Only what upstream's extension, or Cloudberry's, sends
    Extension,
}

const SET_BY_HAND: &str = "set with --collector or `cluster set`";

impl RequestedLevel {
    /// `None` leaves it to the governor.
    const fn tier(self) -> Option<ProbeSet> {
        match self {
            Self::Detail => Some(ProbeSet::Nested),
            Self::Lean => Some(ProbeSet::Lean),
            Self::Auto | Self::Procfs | Self::Extension => None,
        }
    }

    const fn wants_ebpf(self) -> bool {
        !matches!(self, Self::Procfs | Self::Extension)
    }
}

#[derive(Clone, Debug)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent flags")]
pub struct CollectorSettings {
    pub requested_level: RequestedLevel,
    /// Go on at procfs if eBPF does not load, whatever the choice.
    pub may_fall_back: bool,
    /// A fraction of the host's CPU.
    pub budget: f64,
    /// Empty means every server whose owner the [`Bounds`] admit.
    pub data_directories: Vec<PathBuf>,
    pub layouts: Layouts,
    /// Where statement numbers and checkpoints are kept; `None` keeps none.
    pub state_directory: Option<PathBuf>,
    pub work_at_exit: UnfinishedWork,
    pub redact_constants: bool,
    /// How long a statement runs before its plan is read; `None` reads none.
    pub plans_after: Option<Duration>,
    /// Use only what the oldest supported kernel has.
    pub portable: bool,
    /// Count Greenplum's datagrams even where its own counters can be found.
    pub count_packets: bool,
    /// Where to record a [trace](ebpf::trace).
    pub trace: Option<PathBuf>,
}

impl CollectorSettings {
    /// For a collector that keeps no state, reads no plans, and has no budget to keep.
    pub const fn new(choice: RequestedLevel, data_directories: Vec<PathBuf>, layouts: Layouts) -> Self {
        Self {
            requested_level: choice,
            may_fall_back: false,
            budget: 1.0,
            data_directories,
            layouts,
            state_directory: None,
            work_at_exit: UnfinishedWork::Discarded,
            redact_constants: false,
            plans_after: None,
            portable: false,
            count_packets: false,
            trace: None,
        }
    }
}

/// What keeps other users of the host from giving a collector work.
#[derive(Clone, Debug)]
pub struct Bounds {
    /// Names and uids of those whose servers are watched.
    pub owners: Vec<String>,
    /// How many of the servers' processes the probes can follow at once.
    pub most_processes: u32,
}

impl Default for Bounds {
    fn default() -> Self {
        Self { owners: Admission::usual_owners(), most_processes: yagpcc_common::Process::CAPACITY }
    }
}

impl Bounds {
    pub fn admission(&self, settings: &CollectorSettings) -> Admission {
        Admission::new(settings.data_directories.clone(), &self.owners)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}, or pass --collector procfs")]
    Ebpf(#[from] ebpf::EbpfError),
    #[error("cannot start collecting: {0}")]
    Io(#[from] io::Error),
}

const LOCATE_WITHIN: Duration = Duration::from_secs(5);

/// A way to reach the collector's thread.
#[derive(Clone)]
pub struct CollectorHandle {
    commands: Arc<CommandQueue>,
    wake: Arc<EventFd>,
    pub servers: watch::Receiver<Vec<ServerInfo>>,
    pub extension: Arc<extension::Inbox>,
}

impl CollectorHandle {
    fn command(&self, command: Command) {
        self.commands.push(command);
        // It fails only when the counter is full, which wakes the thread just as well.
        let _ = self.wake.write(1);
    }

    /// `budget` is a fraction of the host's CPU.
    pub fn configure(&self, choice: RequestedLevel, budget: f64) {
        self.command(Command::Configure(choice, budget));
    }

    /// Has the Greenplum servers inspected again, unless that has just been done.
    pub fn reinspect_greenplum(&self) {
        self.command(Command::ReinspectGreenplum);
    }

    /// Passes a report from another source to the store, in order with the collector's own.
    pub fn forward(&self, report: Report) {
        self.command(Command::Forward(report));
    }

    /// The processes of those sessions on this host, or why they cannot be profiled. It blocks.
    pub fn locate(&self, sessions: Vec<SessionRef>) -> Result<Located, String> {
        let (answer, wait) = mpsc::sync_channel(1);
        self.command(Command::Locate(sessions, answer));
        wait.recv_timeout(LOCATE_WITHIN).map_err(|_| "its collector does not answer")?
    }

    /// Runs `meanwhile` with the probes on statements detached, and returns once they are attached again.
    pub async fn while_suspended(&self, meanwhile: impl FnOnce()) {
        let (done, wait) = oneshot::channel();
        let (resume, until) = oneshot::channel();
        self.command(Command::Suspend(done, until));
        // A collector that has stopped has nothing attached.
        let _ = wait.await;
        meanwhile();
        drop(resume);
        self.refresh().await;
    }

    /// Ends collecting, and returns once the last reports have been passed on.
    pub async fn finish(&self) {
        let (done, wait) = oneshot::channel();
        self.command(Command::Finish(done));
        // A collector that has stopped has finished too.
        let _ = wait.await;
    }

    /// Returns once the store reflects everything that had happened before the call.
    pub async fn refresh(&self) {
        let (done, wait) = oneshot::channel();
        self.command(Command::Refresh(done));
        // A collector that has stopped has nothing more to tell.
        let _ = wait.await;
    }
}

/// The collector's end of its queue, which it closes however its thread ends.
struct Inbox(Arc<CommandQueue>);

impl Drop for Inbox {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Collects until it is dropped.
pub struct Collector {
    pub handle: CollectorHandle,
    /// `None` at the procfs level.
    pub kernel: Option<ebpf::Kernel>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Collector {
    pub fn start(settings: CollectorSettings, sink: Sink) -> Result<Self, StartError> {
        Self::start_within(Bounds::default(), settings, sink)
    }

    /// Returns once the running servers are being watched.
    pub fn start_within(bounds: Bounds, settings: CollectorSettings, sink: Sink) -> Result<Self, StartError> {
        let commands = Arc::new(CommandQueue::default());
        let inbox = Inbox(Arc::clone(&commands));
        let wake = Arc::new(
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).map_err(io::Error::from)?,
        );
        let (announce, servers) = watch::channel(Vec::new());
        let extension = Arc::new(extension::Inbox::new(Arc::clone(&wake)));
        let run = run::Run::start(
            bounds,
            settings,
            sink,
            &wake,
            announce,
            extension::Extension::new(Arc::clone(&extension)),
        )?;
        Ok(Self {
            kernel: run.kernel(),
            handle: CollectorHandle { commands, wake, servers, extension },
            thread: Some(thread::Builder::new().name("collector".into()).spawn(move || run.run(&inbox.0))?),
        })
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.handle.command(Command::Stop);
        // A panic there has already been printed.
        let _ = self.thread.take().map(thread::JoinHandle::join);
    }
}
