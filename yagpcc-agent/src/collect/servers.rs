//! The servers on this host, as they come and go, and which source follows each.

use std::sync::Arc;

use super::{
    Choice, Settings,
    ebpf::{self, probed_functions},
    output::Output,
    procfs::{Executors, Poller},
};
use crate::{
    model::{ActivitySnapshot, Gap, Report, SegmentKey, ServerInfo, Timestamp, describe_server},
    target::{Admission, InspectError, Inspector, Layouts, Postmaster, Search, Stranger, owner_of, works_in},
};

/// For this long after it is first seen, a starting server is looked at every few milliseconds,
/// so that its first statement is not missed.
const EAGER_NANOS: u64 = 5_000_000_000;
/// A layout that still does not fit after this long was not just caught in the middle of a change.
const MISMATCH_PATIENCE_NANOS: u64 = 200_000_000;
const MAX_CANDIDATES: usize = 64;
/// Each is warned of once. A user with subordinate ids has thousands.
const MOST_STRANGERS: usize = 64;

struct Watched {
    postmaster: Postmaster,
    info: ServerInfo,
    /// Present until the server has started far enough to be inspected.
    inspector: Option<Inspector>,
    found_at: u64,
    mismatched_at: Option<u64>,
    poller: Poller,
    executors: Executors,
    polled_at: u64,
    executors_polled_at: u64,
}

pub struct Servers {
    admission: Arc<Admission>,
    /// The uids that have been warned of.
    strangers: Vec<u32>,
    layouts: Layouts,
    watched: Vec<Watched>,
    count_packets: bool,
    /// False while an extension reports in place of the pollers.
    are_polled: bool,
    /// Greenplum's mirrors, which run nothing until they are promoted.
    mirrors: Vec<Postmaster>,
    /// Processes that may become postmasters, and since when.
    candidates: Vec<(i32, u64)>,
    changed: bool,
}

impl Watched {
    fn fall_back(&mut self, why: &dyn std::fmt::Display) {
        let why = why.to_string();
        tracing::warn!(
            "polling the server in {} instead of probing it: {why}",
            self.info.data_directory.display()
        );
        let (why, remedy) = why.split_once("; ").unwrap_or((&why, ""));
        self.info.gaps = vec![Gap::new("everything that needs eBPF", why, remedy)];
        (self.inspector, self.info.watched_since) = (None, Timestamp::now());
    }

    fn poll_executors(&mut self, now: u64, out: &mut Output) {
        if !self.info.probed && self.inspector.is_none() {
            self.executors.poll(&self.postmaster, out);
        }
        self.executors_polled_at = now;
    }

    /// Hands the server to the probes if it is ready. True once it is settled either way.
    fn inspect(
        &mut self,
        source: &mut ebpf::Source,
        count_packets: bool,
        now: u64,
        out: &mut Output,
    ) -> bool {
        let Some(inspector) = &self.inspector else { return false };
        if !self.postmaster.has_final_start_time() {
            return false;
        }
        match inspector.finish(&self.postmaster, count_packets) {
            Err(InspectError::Starting) => return false,
            Err(InspectError::Mismatch(_))
                if now - *self.mismatched_at.get_or_insert(now) < MISMATCH_PATIENCE_NANOS =>
            {
                return false;
            }
            Err(error) => self.fall_back(&error),
            Ok(target) => {
                (self.info.epoch, self.info.started) =
                    (Some(target.epoch(&self.postmaster)), Some(target.started));
                self.info.gaps.clone_from(&target.gaps);
                match source.watch(&self.postmaster, target, out) {
                    Ok(()) => (self.info.probed, self.inspector) = (true, None),
                    Err(error) => self.fall_back(&error),
                }
                self.info.watched_since = Timestamp::now();
            }
        }
        true
    }
}

impl Servers {
    pub fn new(bounds: &super::Bounds, settings: &Settings) -> Self {
        Self {
            admission: Arc::new(bounds.admission(settings)),
            strangers: Vec::new(),
            layouts: settings.layouts.clone(),
            count_packets: settings.count_packets,
            are_polled: settings.choice != Choice::Extension,
            mirrors: Vec::new(),
            watched: Vec::new(),
            candidates: Vec::new(),
            changed: true,
        }
    }

    fn add(&mut self, postmaster: Postmaster, with_ebpf: bool, now: u64) {
        let mut known = self.watched.iter().map(|watched| &watched.postmaster).chain(&self.mirrors);
        if known.any(|known| known.pid == postmaster.pid) {
            return;
        }
        if postmaster.is_mirror() {
            tracing::info!(
                "the server in {:?} is a mirror, and is left alone until it is promoted",
                postmaster.data_directory
            );
            return self.mirrors.push(postmaster);
        }
        let info = ServerInfo {
            pid: postmaster.pid,
            epoch: None,
            version: postmaster.major.clone(),
            data_directory: postmaster.data_directory.clone(),
            uid: postmaster.uid,
            probed: false,
            gaps: Vec::new(),
            port: postmaster.port,
            segment: postmaster.segment,
            started: None,
            watched_since: Timestamp::now(),
        };
        tracing::info!(
            "found {} in {:?}, pid {}",
            describe_server(&info.version, info.segment),
            info.data_directory,
            info.pid
        );
        let mut watched = Watched {
            postmaster,
            info,
            inspector: None,
            found_at: now,
            mismatched_at: None,
            poller: Poller::default(),
            executors: Executors::default(),
            polled_at: now,
            executors_polled_at: 0,
        };
        if with_ebpf {
            match Inspector::new(&watched.postmaster, &self.layouts, &probed_functions()) {
                Ok(inspector) => watched.inspector = Some(inspector),
                Err(error) => watched.fall_back(&error),
            }
        }
        self.watched.push(watched);
        self.changed = true;
    }

    fn warn_of(&mut self, stranger: Stranger) {
        if self.strangers.len() < MOST_STRANGERS && !self.strangers.contains(&stranger.uid) {
            self.strangers.push(stranger.uid);
            tracing::warn!("{stranger}");
        }
    }

    /// Looks through every process on the host.
    pub fn search(&mut self, with_ebpf: bool, now: u64) {
        let search = Search::among(&self.admission);
        search.strangers.iter().for_each(|&stranger| self.warn_of(stranger));
        search.found.into_iter().for_each(|postmaster| self.add(postmaster, with_ebpf, now));
    }

    /// Follows up on servers that are starting.
    pub fn advance(&mut self, source: &mut ebpf::Source, now: u64, out: &mut Output) {
        let room = MAX_CANDIDATES.saturating_sub(self.candidates.len());
        let admission = Arc::clone(&self.admission);
        // Looking a user up can be slow. A stranger that has since been admitted is left to the next search.
        let strangers = self.strangers.clone();
        let is_admitted =
            |&pid: &i32| owner_of(pid).is_some_and(|uid| !strangers.contains(&uid) && admission.admits(uid));
        let starting = source.take_starting().into_iter().filter(is_admitted).take(room);
        self.candidates.extend(starting.map(|pid| (pid, now)));
        for (pid, since) in
            std::mem::take(&mut self.candidates).into_iter().filter(|(pid, _)| is_admitted(pid))
        {
            match Postmaster::at(pid, &[]) {
                Ok(Some(_)) if !works_in(pid, &admission.data_directories).unwrap_or(false) => {}
                Ok(Some(postmaster)) => self.add(postmaster, true, now),
                // Its lock file may not be written yet.
                _ if now - since < EAGER_NANOS => self.candidates.push((pid, since)),
                _ => {}
            }
        }
        for watched in &mut self.watched {
            self.changed |= watched.inspect(source, self.count_packets, now, out);
        }
    }

    pub fn is_any_starting(&self, now: u64) -> bool {
        let is_starting =
            |watched: &Watched| watched.inspector.is_some() && now - watched.found_at < EAGER_NANOS;
        !self.candidates.is_empty() || self.watched.iter().any(is_starting)
    }

    pub fn may_be_probed(&self) -> bool {
        !self.candidates.is_empty() || self.watched.iter().any(|it| it.info.probed || it.inspector.is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.watched.is_empty()
    }

    /// Catches up with mirrors that have been promoted, and with crash recoveries.
    pub fn review(&mut self, source: Option<&ebpf::Source>, now: u64) {
        self.mirrors.retain(Postmaster::is_alive);
        for promoted in self.mirrors.extract_if(.., |mirror| !mirror.is_mirror()).collect::<Vec<_>>() {
            self.add(promoted, source.is_some(), now);
        }
        for watched in self.watched.iter_mut().filter(|watched| watched.info.segment.is_some()) {
            if let Some(epoch) = source.and_then(|source| source.epoch(watched.info.pid)) {
                self.changed |= watched.info.epoch.replace(epoch) != Some(epoch);
            }
        }
    }

    /// Lets go of the servers that have stopped.
    pub fn prune(&mut self, mut source: Option<&mut ebpf::Source>, out: &mut Output) {
        for mut stopped in
            self.watched.extract_if(.., |watched| !watched.postmaster.is_alive()).collect::<Vec<_>>()
        {
            tracing::info!("the server in {:?} has stopped", stopped.info.data_directory);
            stopped.executors.close(out);
            stopped.poller.close(out);
            if let Some(source) = &mut source {
                source.server_stopped(stopped.info.pid);
            }
            if let Some(epoch) = stopped
                .info
                .epoch
                .filter(|&epoch| self.watched.iter().all(|other| other.info.epoch != Some(epoch)))
            {
                out.ledger.forget(epoch);
            }
            self.changed = true;
        }
    }

    /// Gives a snapshot of `pg_stat_activity` to its server's poller.
    pub fn poll(
        &mut self,
        snapshot: &ActivitySnapshot,
        mut source: Option<&mut ebpf::Source>,
        now: u64,
        out: &mut Output,
    ) {
        if let Some(source) = &mut source {
            source.note_ids(snapshot, out);
        }
        let is_its =
            |watched: &&mut Watched| watched.info.pid == snapshot.postmaster && watched.inspector.is_none();
        let Some(watched) = self.watched.iter_mut().find(is_its) else { return };
        if watched.info.epoch.replace(snapshot.epoch) != Some(snapshot.epoch) {
            // The store must know the epoch before it hears of executors.
            self.changed = true;
            out.send(Report::Servers(self.settled()));
        }
        if !self.are_polled {
            return;
        }
        // First, so that each statement is reported with what its segments have done.
        let is_coordinator = |it: &Watched| it.info.pid == snapshot.postmaster && it.info.is_coordinator();
        if self.watched.iter().any(is_coordinator) {
            self.watched.iter_mut().for_each(|watched| watched.poll_executors(now, out));
        }
        let Some(watched) = self.watched.iter_mut().find(is_its) else { return };
        let follows = |pid| source.as_ref().is_some_and(|source| source.follows(snapshot.postmaster, pid));
        let is_probed = watched.info.probed.then_some(&follows as &dyn Fn(i32) -> bool);
        watched.poller.apply(&watched.postmaster, snapshot, is_probed, out);
        watched.polled_at = now;
    }

    /// Polls the executors that no coordinator's snapshot has led to since `since`.
    pub fn poll_executors(&mut self, since: u64, now: u64, out: &mut Output) {
        self.watched
            .iter_mut()
            .filter(|it| self.are_polled && it.executors_polled_at < since)
            .for_each(|it| it.poll_executors(now, out));
    }

    /// When the polled segment that is furthest behind was last polled.
    pub fn polled_through(&self) -> Option<u64> {
        let polled = self
            .watched
            .iter()
            .filter(|it| it.info.segment.is_some() && !it.info.probed && it.inspector.is_none());
        polled.map(|watched| watched.executors_polled_at).min().filter(|_| self.are_polled)
    }

    pub fn has_standby(&self) -> bool {
        self.mirrors.iter().any(|mirror| mirror.segment.is_some_and(SegmentKey::is_coordinator))
    }

    /// Polls `/proc` alone for the servers that have sent no snapshot since `since`.
    pub fn poll_silent(&mut self, since: u64, out: &mut Output) {
        for watched in self.watched.iter_mut().filter(|watched| watched.polled_at < since) {
            watched.poller.refresh(&watched.postmaster, out);
        }
    }

    /// The servers that are settled, if that has changed since the last call.
    pub fn take_changes(&mut self) -> Option<Vec<ServerInfo>> {
        std::mem::take(&mut self.changed).then(|| self.settled())
    }

    fn settled(&self) -> Vec<ServerInfo> {
        self.watched
            .iter()
            .filter(|watched| watched.inspector.is_none())
            .map(|watched| watched.info.clone())
            .collect()
    }

    pub fn close(&mut self, out: &mut Output) {
        self.watched.iter_mut().for_each(|watched| watched.executors.close(out));
        self.watched.iter_mut().for_each(|watched| watched.poller.close(out));
    }
}
