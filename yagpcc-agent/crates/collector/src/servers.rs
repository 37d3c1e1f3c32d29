//! The servers on this host, as they come and go, and which source follows each.

use std::{fs::File, ops::Range, sync::Arc};

use yagpcc_model::{
    ActivitySnapshot, CollectorStatus, Level, Report, ServerInfo, ServerName, ServerStatus, Timestamp,
};
use yagpcc_target::{Admission, Postmaster, Search, Stranger, owner_of, works_in};
use yagpcc_tracker::output::Output;

use crate::{
    CollectorSettings, RequestedLevel,
    audit::Audit,
    ebpf,
    outages::Outages,
    procfs::Executors,
    watched::{EAGER_NANOS, InspectOptions, Watched},
};

/// The rest of a Greenplum cluster is expected for this long after one of its servers has been found.
const CLUSTER_STARTS_WITHIN_NANOS: u64 = 60_000_000_000;
const MAX_CANDIDATES: usize = 64;
/// Finding a server and taking in its processes needs no more open files than this at once.
const SPARE_FILES: usize = 4;
/// Each is warned of once. A user with subordinate ids has thousands.
const MAX_STRANGERS: usize = 64;

pub struct Servers {
    admission: Arc<Admission>,
    /// The uids that have been warned of.
    strangers: Vec<u32>,
    options: InspectOptions,
    watched: Vec<Watched>,
    /// The polled executors that have outlived their postmasters.
    survivors: Vec<(Postmaster, Executors)>,
    outages: Outages,
    pub audit: Audit,
    /// A shortage of open files may have hidden a server, or some processes of one.
    may_have_missed_one: bool,
    /// False while an extension reports in place of the pollers.
    are_polled: bool,
    /// Greenplum's mirrors, which run nothing until they are promoted.
    mirrors: Vec<Postmaster>,
    /// Processes that may become postmasters, and since when.
    candidates: Vec<(i32, u64)>,
    changed: bool,
}

fn is_short_of_files() -> bool {
    (0..SPARE_FILES).map(|_| File::open("/")).collect::<Result<Vec<_>, _>>().is_err()
}

impl Servers {
    pub fn new(bounds: &super::Bounds, settings: &CollectorSettings) -> Self {
        Self {
            admission: Arc::new(bounds.admission(settings)),
            strangers: Vec::new(),
            options: InspectOptions {
                layouts: settings.layouts.clone(),
                count_packets: settings.count_packets,
            },
            outages: Outages::expecting(&settings.data_directories),
            audit: Audit::default(),
            may_have_missed_one: false,
            are_polled: settings.requested_level != RequestedLevel::Extension,
            mirrors: Vec::new(),
            watched: Vec::new(),
            survivors: Vec::new(),
            candidates: Vec::new(),
            changed: true,
        }
    }

    fn add(&mut self, postmaster: Postmaster, with_ebpf: bool, now: u64) {
        let mut known = self.watched.iter().map(|watched| &watched.postmaster).chain(&self.mirrors);
        if known.any(|known| known.pid == postmaster.pid) {
            return;
        }
        self.outages.on_start(&postmaster);
        if postmaster.is_mirror() {
            tracing::info!(
                "the server in {:?} is a mirror, and is left alone until it is promoted",
                postmaster.data_directory
            );
            return self.mirrors.push(postmaster);
        }
        let mut watched = Watched::new(postmaster, now);
        tracing::info!("found {}, pid {}", watched.info.name(), watched.info.pid);
        if with_ebpf {
            watched.begin_inspection(&self.options, now);
        }
        self.watched.push(watched);
        self.changed = true;
    }

    fn warn_of(&mut self, stranger: Stranger) {
        if self.strangers.len() < MAX_STRANGERS && !self.strangers.contains(&stranger.uid) {
            self.strangers.push(stranger.uid);
            tracing::warn!("{stranger}");
        }
    }

    /// Looks through every process on the host.
    pub fn search(&mut self, with_ebpf: bool, now: u64) {
        self.may_have_missed_one = is_short_of_files();
        let search = Search::among(&self.admission);
        search.strangers.iter().for_each(|&stranger| self.warn_of(stranger));
        search.found.into_iter().for_each(|postmaster| self.add(postmaster, with_ebpf, now));
    }

    /// Whether a shortage of open files has passed, so that a search may find what it hid.
    pub fn needs_search(&self) -> bool {
        self.may_have_missed_one && !is_short_of_files()
    }

    /// Follows up on servers that are starting.
    pub fn advance(&mut self, source: &mut ebpf::Source, now: u64, out: &mut Output) {
        let room = MAX_CANDIDATES.saturating_sub(self.candidates.len());
        let admission = Arc::clone(&self.admission);
        // Looking a user up can be slow. A stranger that has since been admitted is left to the next search.
        let strangers = self.strangers.clone();
        let is_admitted =
            |&pid: &i32| owner_of(pid).is_some_and(|uid| !strangers.contains(&uid) && admission.admits(uid));
        let starting = source.take_starting();
        if !starting.is_empty() || self.is_any_starting(now) {
            self.may_have_missed_one |= is_short_of_files();
        }
        let starting = starting.into_iter().filter(is_admitted).take(room);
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
            self.changed |= watched.advance(source, &self.options, now, out);
        }
    }

    pub fn is_any_starting(&self, now: u64) -> bool {
        let is_starting = |watched: &Watched| !watched.is_settled() && now - watched.found_at < EAGER_NANOS;
        !self.candidates.is_empty() || self.watched.iter().any(is_starting)
    }

    pub fn may_be_probed(&self) -> bool {
        !self.candidates.is_empty() || self.watched.iter().any(|it| !it.is_polled())
    }

    /// Whether a server is likely to start: there is none, one is down, or one has just started.
    pub fn awaits_one(&self, now: u64) -> bool {
        let is_new = |watched: &Watched| now - watched.found_at < CLUSTER_STARTS_WITHIN_NANOS;
        self.watched.is_empty()
            || self.outages.has_recent_one()
            || self.watched.iter().any(|it| it.info.segment.is_some() && is_new(it))
    }

    /// Catches up with mirrors that have been promoted, and with crash recoveries.
    pub fn review(&mut self, source: Option<&ebpf::Source>, now: u64) {
        for stopped in self.mirrors.extract_if(.., |mirror| !mirror.is_alive()).collect::<Vec<_>>() {
            self.on_stop(stopped.name_as_mirror(), stopped.port);
        }
        self.outages.review();
        for promoted in self.mirrors.extract_if(.., |mirror| !mirror.is_mirror()).collect::<Vec<_>>() {
            self.add(promoted, source.is_some(), now);
        }
        for watched in self.watched.iter_mut().filter(|watched| watched.info.segment.is_some()) {
            if let Some(epoch) = source.and_then(|source| source.epoch(watched.info.pid)) {
                self.changed |= watched.info.epoch.replace(epoch) != Some(epoch);
            }
        }
    }

    fn on_stop(&mut self, server: ServerName, port: u16) {
        self.outages.on_stop(server, port);
        // It may have been started again, and found, before its end was noticed.
        let running = self.watched.iter().map(|watched| &watched.postmaster).chain(&self.mirrors);
        running.filter(|running| running.is_alive()).for_each(|running| self.outages.on_start(running));
    }

    /// Runs a round of the audit, and acts on its findings. Returns when segments' figures are in doubt.
    pub fn run_audit(
        &mut self,
        source: &mut ebpf::Source,
        now: u64,
        out: &mut Output,
    ) -> Option<Range<Timestamp>> {
        self.audit.run(&self.watched, source, out.attribution.as_mut()?);
        let findings = &self.audit.findings;
        if findings.is_statement_probe_silent {
            source.on_silent_statement_probe();
        }
        for watched in self.watched.iter_mut().filter(|watched| findings.suspects.contains(&watched.info.pid))
        {
            self.changed |= watched.reinspect(source, &self.options, now, out);
        }
        findings.segments_in_doubt.clone()
    }

    pub fn reinspect_greenplum(&mut self, source: &mut ebpf::Source, now: u64, out: &mut Output) {
        for watched in self.watched.iter_mut().filter(|watched| watched.info.segment.is_some()) {
            self.changed |= watched.reinspect(source, &self.options, now, out);
        }
    }

    /// Adds to the source's status what is known of each server.
    pub fn describe(&self, status: &mut CollectorStatus, source: Option<&ebpf::Source>) {
        for watched in self.watched.iter().filter(|watched| watched.is_settled()) {
            let pid = watched.info.pid;
            let level =
                source.map_or(status.level, |source| source.tier_of(pid).map_or(Level::Procfs, ebpf::level));
            status.servers.push(ServerStatus { pid, level, audited: self.audit.audited(pid) });
        }
        status.mirrors = self.mirrors.iter().map(Postmaster::name_as_mirror).collect();
        status.problems.extend(self.outages.problems());
        status.problems.extend(self.watched.iter().filter_map(Watched::problem));
        status.problems.extend_from_slice(&self.audit.findings.problems);
        status.audit_marks.clone_from(&self.audit.findings.doubts);
    }

    /// Lets go of the servers that have stopped, and polls what is left of them.
    pub fn prune(&mut self, mut source: Option<&mut ebpf::Source>, out: &mut Output) {
        for mut stopped in
            self.watched.extract_if(.., |watched| !watched.postmaster.is_alive()).collect::<Vec<_>>()
        {
            self.on_stop(stopped.postmaster.name(), stopped.postmaster.port);
            self.survivors.push((stopped.postmaster.clone(), std::mem::take(&mut stopped.executors)));
            stopped.close_pollers(out);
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
        self.survivors.retain_mut(|(postmaster, executors)| {
            executors.poll(postmaster, out);
            !executors.is_empty()
        });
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
        let is_its = |watched: &&mut Watched| watched.info.pid == snapshot.postmaster && watched.is_settled();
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

    /// Reads where a new server's executors stand, since whatever they begin before that is partial.
    pub fn poll_new_executors(&mut self, now: u64, out: &mut Output) {
        self.watched
            .iter_mut()
            .filter(|it| self.are_polled && it.is_polled() && !it.executors.has_polled)
            .for_each(|it| it.poll_executors(now, out));
    }

    /// When the polled segment that is furthest behind was last polled.
    pub fn polled_through(&self) -> Option<u64> {
        let polled = self.watched.iter().filter(|it| it.info.segment.is_some() && it.is_polled());
        polled.map(|watched| watched.executors_polled_at).min().filter(|_| self.are_polled)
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

    pub const fn has_changes(&self) -> bool {
        self.changed
    }

    pub fn settled(&self) -> Vec<ServerInfo> {
        self.watched
            .iter()
            .filter(|watched| watched.is_settled())
            .map(|watched| watched.info.clone())
            .collect()
    }

    pub fn close(&mut self, out: &mut Output) {
        // Executors come first, so that each statement is reported with what its segments have done.
        self.watched.iter_mut().for_each(|watched| watched.executors.close(out));
        self.survivors.iter_mut().for_each(|(_, executors)| executors.close(out));
        self.watched.iter_mut().for_each(|watched| watched.poller.close(out));
    }
}
