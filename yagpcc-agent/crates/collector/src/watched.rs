//! One server that is being watched, and the attempts to have the probes follow it.

use std::{fmt::Display, io};

use yagpcc_model::{Limitation, Problem, ProblemKind, ServerInfo, Timestamp};
use yagpcc_target::{InspectError, Inspector, Layouts, Postmaster, Target};
use yagpcc_tracker::output::{Output, UnfinishedWork};

use crate::{
    ebpf,
    ebpf::probed_functions,
    procfs::{Executors, Poller},
};

const SECOND: u64 = 1_000_000_000;

/// For this long after it is first seen, a starting server is looked at every few milliseconds,
/// so that its first statement is not missed.
pub const EAGER_NANOS: u64 = 5 * SECOND;
/// A server that cannot be inspected after this long is polled meanwhile, so that it is not left unseen.
const STARTING_PATIENCE_NANOS: u64 = 10 * SECOND;
/// A layout that still does not fit after this long was not just caught in the middle of a change.
const MISMATCH_PATIENCE_NANOS: u64 = SECOND / 5;

/// The pause before the probes are tried again. It doubles with each failure.
const FIRST_PAUSE_NANOS: u64 = SECOND;
const MAX_PAUSE_NANOS: u64 = 60 * SECOND;
/// The audit can have a server inspected again this often.
const REINSPECT_EVERY_NANOS: u64 = 30 * SECOND;

/// What an inspection needs to know of the agent's settings.
pub struct InspectOptions {
    pub layouts: Layouts,
    pub count_packets: bool,
}

/// Why a server is polled although eBPF is loaded, and when the probes are next tried.
struct Fallback {
    why: String,
    since: Timestamp,
    retry_at: u64,
    pause: u64,
}

pub struct Watched {
    pub postmaster: Postmaster,
    pub info: ServerInfo,
    /// Present until the server has started far enough to be inspected.
    inspector: Option<Inspector>,
    fallback: Option<Fallback>,
    pub found_at: u64,
    mismatched_at: Option<u64>,
    reinspected_at: Option<u64>,
    pub poller: Poller,
    pub executors: Executors,
    pub polled_at: u64,
    pub executors_polled_at: u64,
}

impl Watched {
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
            inspector: None,
            fallback: None,
            found_at: now,
            mismatched_at: None,
            reinspected_at: None,
            poller: Poller::default(),
            executors: Executors::default(),
            polled_at: now,
            executors_polled_at: 0,
        }
    }

    /// Whether it is known by now if the probes or the pollers follow it.
    pub const fn is_settled(&self) -> bool {
        self.inspector.is_none()
    }

    pub const fn is_polled(&self) -> bool {
        self.is_settled() && !self.info.probed
    }

    pub fn problem(&self) -> Option<Problem> {
        let fallback = self.fallback.as_ref()?;
        let what = format!("is collected at procfs, which misses short statements: {}", fallback.why);
        Some(Problem::new(ProblemKind::Polled, self.info.name(), &what, Some(fallback.since)))
    }

    pub fn poll_executors(&mut self, now: u64, out: &mut Output) {
        if self.is_polled() {
            self.executors.poll(&self.postmaster, out);
        }
        self.executors_polled_at = now;
    }

    fn open_inspector(&self, options: &InspectOptions) -> Result<Inspector, InspectError> {
        Inspector::new(&self.postmaster, &options.layouts, &probed_functions())
    }

    fn finish(&self, inspector: &Inspector, options: &InspectOptions) -> Result<Target, InspectError> {
        if !self.postmaster.has_final_start_time() {
            return Err(InspectError::Starting);
        }
        inspector.finish(&self.postmaster, options.count_packets)
    }

    pub fn begin_inspection(&mut self, options: &InspectOptions, now: u64) {
        match self.open_inspector(options) {
            Ok(inspector) => self.inspector = Some(inspector),
            Err(error) => self.fall_back(&error, now),
        }
    }

    /// Hands the server to the probes if it is ready. True if what is known of it has changed.
    pub fn advance(
        &mut self,
        source: &mut ebpf::Source,
        options: &InspectOptions,
        now: u64,
        out: &mut Output,
    ) -> bool {
        let inspected = if let Some(inspector) = &self.inspector {
            match self.finish(inspector, options) {
                Err(InspectError::Starting) if now - self.found_at < STARTING_PATIENCE_NANOS => return false,
                Err(InspectError::Mismatch(_))
                    if now - *self.mismatched_at.get_or_insert(now) < MISMATCH_PATIENCE_NANOS =>
                {
                    return false;
                }
                inspected => inspected,
            }
        } else if self.fallback.as_ref().is_some_and(|fallback| fallback.retry_at <= now) {
            self.open_inspector(options).and_then(|inspector| self.finish(&inspector, options))
        } else {
            return false;
        };
        match inspected {
            Ok(target) => self.probe(target, source, now, out),
            Err(error) => self.fall_back(&error, now),
        }
        true
    }

    fn describe(&mut self, target: &Target) {
        self.info.epoch = Some(target.epoch(&self.postmaster));
        self.info.started = Some(target.started);
        self.info.limitations.clone_from(&target.gaps);
    }

    fn probe(&mut self, target: Target, source: &mut ebpf::Source, now: u64, out: &mut Output) {
        self.describe(&target);
        if let Err(error) = source.watch(&self.postmaster, target) {
            return self.fall_back(&error, now);
        }
        if self.fallback.take().is_some() {
            tracing::info!("{} is probed now, and no longer polled", self.info.name());
            out.hand_over(UnfinishedWork::Delivered, |out| self.close_pollers(out));
        }
        self.inspector = None;
        self.info.probed = true;
        source.adopt(out);
        self.info.watched_since = Timestamp::now();
    }

    fn fall_back(&mut self, error: &dyn Display, now: u64) {
        let mut why = error.to_string();
        let shortages = [libc::EMFILE, libc::ENFILE, libc::ENOMEM]
            .map(|code| io::Error::from_raw_os_error(code).to_string());
        if let Some(shortage) = shortages.iter().find(|shortage| why.contains(*shortage)) {
            why = format!("{shortage}; the agent tries again, and may need a higher limit");
        }
        let before = self.fallback.take();
        if before.as_ref().is_none_or(|before| before.why != why) {
            tracing::warn!(
                "polling the server in {} instead of probing it, at procfs: {why}",
                self.info.data_directory.display()
            );
        }
        let (cause, remedy) = why.split_once("; ").unwrap_or((&why, ""));
        self.info.limitations = vec![Limitation::new("everything that needs eBPF", cause, remedy)];
        self.inspector = None;
        if before.is_none() {
            self.info.watched_since = Timestamp::now();
        }
        let pause = before.map_or(FIRST_PAUSE_NANOS, |before| MAX_PAUSE_NANOS.min(2 * before.pause));
        self.fallback = Some(Fallback { why, since: self.info.watched_since, retry_at: now + pause, pause });
    }

    /// Throws away what is known of the server, and finds it out again. True if it has done so.
    pub fn reinspect(
        &mut self,
        source: &mut ebpf::Source,
        options: &InspectOptions,
        now: u64,
        out: &mut Output,
    ) -> bool {
        if !self.is_settled() || self.reinspected_at.is_some_and(|at| now - at < REINSPECT_EVERY_NANOS) {
            return false;
        }
        self.reinspected_at = Some(now);
        tracing::info!("inspecting {} again", self.info.name());
        match self.open_inspector(options).and_then(|inspector| self.finish(&inspector, options)) {
            Ok(target) if self.info.probed => {
                self.describe(&target);
                if let Err(error) = source.watch(&self.postmaster, target) {
                    tracing::warn!("its probes stay as they are: {error}");
                }
                source.adopt(out);
            }
            Ok(target) => self.probe(target, source, now, out),
            Err(error) if self.info.probed => tracing::warn!("its probes stay as they are: {error}"),
            Err(error) => self.fall_back(&error, now),
        }
        true
    }

    pub fn close_pollers(&mut self, out: &mut Output) {
        std::mem::take(&mut self.executors).close(out);
        std::mem::take(&mut self.poller).close(out);
    }
}
