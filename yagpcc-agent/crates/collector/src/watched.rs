//! One server that is being watched, and the attempts to have the probes follow it.

use std::{fmt, io};

use yagpcc_model::{Limitation, Problem, ProblemKind, ServerInfo, Timestamp};
use yagpcc_target::{EpochReader, Epochs, InspectError, Inspector, Layouts, Postmaster, Target};
use yagpcc_tracker::Reporter;

use crate::{
    clock::SECOND,
    ebpf::{EbpfError, EbpfSource, probed_functions},
    procfs::{PollScope, ProcfsSource},
};

/// For this long after it is first seen, a starting server is looked at every few milliseconds,
/// so that its first statement is not missed.
pub const EAGER_NANOS: u64 = 5 * SECOND;
/// A server that cannot be inspected after this long is polled meanwhile, so that it is not left unseen.
const MAX_STARTING_NANOS: u64 = 10 * SECOND;
/// A layout that still does not fit after this long was not just caught in the middle of a change.
const MAX_MISMATCH_NANOS: u64 = SECOND / 5;

/// The pause before the probes are tried again. It doubles with each failure.
const FIRST_PAUSE_NANOS: u64 = SECOND;
const MAX_PAUSE_NANOS: u64 = 60 * SECOND;
/// The audit can have a server inspected again this often.
const REINSPECT_EVERY_NANOS: u64 = 30 * SECOND;

/// What an inspection needs to know of the agent's settings.
pub struct InspectOptions {
    pub layouts: Layouts,
    pub epochs: Epochs,
    pub count_packets: bool,
}

/// The two sources between which an inspection decides.
pub struct InspectContext<'a> {
    pub ebpf: &'a mut EbpfSource,
    pub procfs: &'a mut ProcfsSource,
    pub now: u64,
    pub out: &'a mut Reporter,
}

/// What keeps the probes from following a server.
#[derive(PartialEq, Eq)]
struct ProbeObstacle {
    cause: String,
    /// Empty if there is nothing to do but wait.
    remedy: String,
}

impl ProbeObstacle {
    /// A shortage is named as such, since the remedy of the step that it has hit would mislead.
    fn new(cause: String, remedy: &str) -> Self {
        for code in [libc::EMFILE, libc::ENFILE, libc::ENOMEM] {
            let shortage = io::Error::from_raw_os_error(code).to_string();
            if cause.contains(&shortage) {
                return Self {
                    cause: shortage,
                    remedy: "the agent tries again, and may need a higher limit".into(),
                };
            }
        }
        Self { cause, remedy: remedy.into() }
    }
}

impl From<EbpfError> for ProbeObstacle {
    fn from(error: EbpfError) -> Self {
        Self::new(error.cause(), error.remedy())
    }
}

impl From<InspectError> for ProbeObstacle {
    fn from(error: InspectError) -> Self {
        Self::new(error.to_string(), error.remedy())
    }
}

impl fmt::Display for ProbeObstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.remedy.is_empty() {
            f.write_str(&self.cause)
        } else {
            write!(f, "{}; {}", self.cause, self.remedy)
        }
    }
}

/// Why a server is polled although eBPF is loaded, and when the probes are next tried.
struct ProbeRetry {
    obstacle: ProbeObstacle,
    polled_since: Timestamp,
    retry_at: u64,
    pause: u64,
}

/// How a server is followed.
enum WatchState {
    /// It is polled, because no eBPF is loaded.
    Polled,
    /// It has not started far enough to be inspected, and nothing follows it yet.
    Starting(Box<Inspector>),
    /// It is polled until another try of the probes succeeds.
    Retrying(ProbeRetry),
    Probed,
}

/// A running server that is no mirror.
pub struct WatchedServer {
    pub postmaster: Postmaster,
    pub info: ServerInfo,
    pub found_at: u64,
    state: WatchState,
    /// When its layout was first found not to fit.
    mismatched_at: Option<u64>,
    reinspected_at: Option<u64>,
}

impl WatchedServer {
    pub fn new(postmaster: Postmaster, now: u64) -> Self {
        let info = ServerInfo {
            pid: postmaster.pid,
            epoch: None,
            version: postmaster.major.clone(),
            data_directory: postmaster.data_directory.clone(),
            uid: postmaster.uid,
            probed: false,
            limitations: Vec::new(),
            port: postmaster.port,
            segment: postmaster.segment,
            started: None,
            watched_since: Timestamp::now(),
        };
        Self {
            postmaster,
            info,
            found_at: now,
            state: WatchState::Polled,
            mismatched_at: None,
            reinspected_at: None,
        }
    }

    /// Whether it is known by now if the probes or the pollers follow it.
    pub const fn is_settled(&self) -> bool {
        !matches!(self.state, WatchState::Starting(_))
    }

    /// How much of the server the procfs source has to poll.
    pub const fn poll_scope(&self) -> PollScope {
        match self.state {
            WatchState::Starting(_) => PollScope::Nothing,
            WatchState::Polled | WatchState::Retrying(_) => PollScope::Everything,
            WatchState::Probed => PollScope::Unprobed,
        }
    }

    /// The problem to show for a server that is polled although eBPF is loaded.
    pub fn problem(&self) -> Option<Problem> {
        let WatchState::Retrying(retry) = &self.state else { return None };
        let what = format!("is collected at procfs, which misses short statements: {}", retry.obstacle);
        Some(Problem::new(ProblemKind::Polled, self.info.name(), &what, Some(retry.polled_since)))
    }

    fn open_inspector(&self, options: &InspectOptions) -> Result<Inspector, InspectError> {
        Inspector::new(&self.postmaster, &options.layouts, &probed_functions())
    }

    fn finish_inspection(
        &self,
        inspector: &Inspector,
        options: &InspectOptions,
    ) -> Result<Target, InspectError> {
        if !self.postmaster.has_final_start_time() {
            return Err(InspectError::Starting);
        }
        let mut target = inspector.finish(&self.postmaster, options.count_packets)?;
        if let EpochReader::Fixed(epoch) = &mut target.epoch {
            *epoch = options.epochs.of(&self.postmaster, *epoch);
        }
        Ok(target)
    }

    fn inspect_afresh(&self, options: &InspectOptions) -> Result<Target, InspectError> {
        self.finish_inspection(&self.open_inspector(options)?, options)
    }

    /// Reads the server's executable. [`Self::advance`] does the rest once the server has started far enough.
    pub fn begin_inspection(&mut self, options: &InspectOptions, now: u64) {
        match self.open_inspector(options) {
            Ok(inspector) => self.state = WatchState::Starting(Box::new(inspector)),
            Err(error) => self.fall_back(error.into(), now),
        }
    }

    /// Hands the server to the probes if it is ready. Returns whether what is known of it has changed.
    pub fn advance(&mut self, options: &InspectOptions, context: &mut InspectContext) -> bool {
        let now = context.now;
        let inspected = match &self.state {
            WatchState::Starting(inspector) => {
                let inspected = self.finish_inspection(inspector, options);
                if inspected.as_ref().is_err_and(|error| self.may_pass(error, now)) {
                    return false;
                }
                inspected
            }
            WatchState::Retrying(retry) if retry.retry_at <= now => self.inspect_afresh(options),
            _ => return false,
        };
        self.settle(inspected, context);
        true
    }

    /// Whether a starting server's error is still young enough to be waited out.
    fn may_pass(&mut self, error: &InspectError, now: u64) -> bool {
        match error {
            InspectError::Starting => now - self.found_at < MAX_STARTING_NANOS,
            InspectError::Mismatch { .. } => {
                now - *self.mismatched_at.get_or_insert(now) < MAX_MISMATCH_NANOS
            }
            _ => false,
        }
    }

    /// Gives a server that the probes do not follow yet to the source that the inspection allows.
    fn settle(&mut self, inspected: Result<Target, InspectError>, context: &mut InspectContext) {
        match inspected {
            Ok(target) => self.start_probing(target, context),
            Err(error) => self.fall_back(error.into(), context.now),
        }
        context.procfs.set_scope(self.info.pid, self.poll_scope());
    }

    fn update_info(&mut self, target: &Target) {
        self.info.epoch = Some(target.epoch.current());
        self.info.started = Some(target.started);
        self.info.limitations.clone_from(&target.limitations);
    }

    fn start_probing(&mut self, target: Target, context: &mut InspectContext) {
        self.update_info(&target);
        if let Err(error) = context.ebpf.watch(&self.postmaster, target) {
            return self.fall_back(error.into(), context.now);
        }
        if matches!(self.state, WatchState::Retrying(_)) {
            tracing::info!("{} is probed now, and no longer polled", self.info.name());
            context.procfs.hand_over(self.info.pid, context.out);
        }
        self.state = WatchState::Probed;
        self.info.probed = true;
        context.ebpf.adopt_processes(context.out);
        self.info.watched_since = Timestamp::now();
    }

    fn fall_back(&mut self, obstacle: ProbeObstacle, now: u64) {
        let earlier = match &self.state {
            WatchState::Retrying(retry) => Some(retry),
            _ => None,
        };
        if earlier.is_none_or(|earlier| earlier.obstacle != obstacle) {
            tracing::warn!(
                "polling the server in {} instead of probing it, at procfs: {obstacle}",
                self.info.data_directory.display()
            );
        }
        self.info.limitations =
            vec![Limitation::new("everything that needs eBPF", &obstacle.cause, &obstacle.remedy)];
        if earlier.is_none() {
            self.info.watched_since = Timestamp::now();
        }
        let pause = earlier.map_or(FIRST_PAUSE_NANOS, |earlier| MAX_PAUSE_NANOS.min(2 * earlier.pause));
        let polled_since = self.info.watched_since;
        self.state =
            WatchState::Retrying(ProbeRetry { obstacle, polled_since, retry_at: now + pause, pause });
    }

    /// Throws away what is known of the server and finds it out again, unless that has just been done.
    /// Returns whether it has done so.
    pub fn reinspect(&mut self, options: &InspectOptions, context: &mut InspectContext) -> bool {
        let is_recent = self.reinspected_at.is_some_and(|at| context.now - at < REINSPECT_EVERY_NANOS);
        !is_recent && self.reinspect_now(options, context)
    }

    /// Like [`Self::reinspect`], however lately that has been done.
    pub fn reinspect_now(&mut self, options: &InspectOptions, context: &mut InspectContext) -> bool {
        if !self.is_settled() {
            return false;
        }
        self.reinspected_at = Some(context.now);
        tracing::info!("inspecting {} again", self.info.name());
        match self.inspect_afresh(options) {
            inspected if !self.info.probed => self.settle(inspected, context),
            Ok(target) => {
                self.update_info(&target);
                if let Err(error) = context.ebpf.watch(&self.postmaster, target) {
                    tracing::warn!("its probes stay as they are: {error}");
                }
                context.ebpf.adopt_processes(context.out);
            }
            Err(error) => tracing::warn!("its probes stay as they are: {}", ProbeObstacle::from(error)),
        }
        true
    }
}
