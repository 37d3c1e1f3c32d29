//! The servers on this host, as they come and go, and which source follows each.

use std::{fs::File, ops::Range, sync::Arc, time::SystemTime};

use yagpcc_model::{
    ActivitySnapshot, CollectorStatus, Level, Report, ServerInfo, ServerName, ServerStatus, Timestamp,
};
use yagpcc_target::{Admission, Postmaster, Search, UntrustedProcess, owner_of, works_in};
use yagpcc_tracker::Reporter;

use crate::{
    audit::Audit,
    clock::SECOND,
    ebpf::{EbpfSource, level_of},
    outages::Outages,
    procfs::{PollScope, ProcfsSource},
    settings::{Bounds, CollectorSettings},
    watched::{EAGER_NANOS, InspectContext, InspectOptions, WatchedServer},
};

/// The rest of a Greenplum cluster is expected for this long after one of its servers has been found.
const CLUSTER_STARTS_WITHIN_NANOS: u64 = 60 * SECOND;
const MAX_CANDIDATES: usize = 64;
/// Finding a server and adopting its processes needs no more open files than this at once.
const SPARE_FILES: usize = 4;
/// How many untrusted owners of servers are warned of, once each. A user with subordinate ids has thousands.
const MAX_UNTRUSTED_OWNERS: usize = 64;

/// A process that has executed something named like a server, and may become a postmaster.
struct ServerCandidate {
    pid: i32,
    since: u64,
}

/// Every server that is known on this host.
pub struct Servers {
    admission: Admission,
    /// The uids that have been warned of.
    untrusted_owners: Vec<u32>,
    options: InspectOptions,
    /// When the saved layouts had last changed, as of the last look.
    layouts_changed_at: Option<SystemTime>,
    watched: Vec<WatchedServer>,
    /// Greenplum's mirrors, which run nothing until they are promoted.
    mirrors: Vec<Postmaster>,
    candidates: Vec<ServerCandidate>,
    outages: Outages,
    pub audit: Audit,
    /// A shortage of open files may have hidden a server, or some processes of one.
    may_have_missed_one: bool,
    /// What [`Self::settled`] returns has changed since the store was last told.
    changed: bool,
}

fn is_short_of_files() -> bool {
    (0..SPARE_FILES).map(|_| File::open("/")).collect::<Result<Vec<_>, _>>().is_err()
}

impl Servers {
    pub fn new(bounds: &Bounds, settings: &CollectorSettings) -> Self {
        Self {
            admission: bounds.admission(settings),
            untrusted_owners: Vec::new(),
            options: InspectOptions {
                layouts: settings.layouts.clone(),
                epochs: settings.epochs.clone(),
                count_packets: settings.count_packets,
            },
            layouts_changed_at: settings.layouts.changed_at(),
            watched: Vec::new(),
            mirrors: Vec::new(),
            candidates: Vec::new(),
            outages: Outages::expecting(&settings.data_directories),
            audit: Audit::default(),
            may_have_missed_one: false,
            changed: true,
        }
    }

    /// Begins to watch a server, unless it is known already.
    fn add(
        &mut self,
        postmaster: Postmaster,
        ebpf: Option<&EbpfSource>,
        procfs: &mut ProcfsSource,
        now: u64,
    ) {
        let mut known = self.watched.iter().map(|server| &server.postmaster).chain(&self.mirrors);
        if known.any(|known| known.pid == postmaster.pid) {
            return;
        }
        self.outages.on_start(&postmaster);
        if postmaster.is_mirror() {
            tracing::info!(
                "the server in {:?} is a mirror, and is left alone until it is promoted",
                postmaster.data_directory
            );
            self.mirrors.push(postmaster);
            return;
        }
        let mut server = WatchedServer::new(postmaster, now);
        tracing::info!("found {}, pid {}", server.info.name(), server.info.pid);
        if ebpf.is_some() {
            server.begin_inspection(&self.options, now);
        }
        procfs.add_server(server.postmaster.clone(), server.poll_scope(), &self.options.layouts, now);
        self.watched.push(server);
        self.changed = true;
    }

    fn warn_of(&mut self, untrusted: UntrustedProcess) {
        if self.untrusted_owners.len() < MAX_UNTRUSTED_OWNERS
            && !self.untrusted_owners.contains(&untrusted.uid)
        {
            self.untrusted_owners.push(untrusted.uid);
            tracing::warn!("{untrusted}");
        }
    }

    /// Looks through every process on the host for new servers.
    pub fn search(&mut self, ebpf: Option<&EbpfSource>, procfs: &mut ProcfsSource, now: u64) {
        self.may_have_missed_one = is_short_of_files();
        let search = Search::among(&self.admission);
        for &untrusted in &search.untrusted {
            self.warn_of(untrusted);
        }
        for postmaster in search.found {
            self.add(postmaster, ebpf, procfs, now);
        }
    }

    /// Whether a shortage of open files has passed, so that a search may find what it hid.
    pub fn needs_search(&self) -> bool {
        self.may_have_missed_one && !is_short_of_files()
    }

    /// Follows up on servers that are starting, and on those for which the probes are to be tried again.
    pub fn advance(&mut self, context: &mut InspectContext) {
        self.add_candidates(context.ebpf.take_starting(), context.now);
        self.check_candidates(context);
        for server in &mut self.watched {
            self.changed |= server.advance(&self.options, context);
        }
    }

    /// Looking a user up can be slow, so an owner who was untrusted and has since been admitted is left to
    /// the next search.
    fn has_admitted_owner(&self, pid: i32) -> bool {
        owner_of(pid).is_some_and(|uid| !self.untrusted_owners.contains(&uid) && self.admission.admits(uid))
    }

    fn add_candidates(&mut self, starting: Vec<i32>, now: u64) {
        if !starting.is_empty() || self.is_any_starting(now) {
            self.may_have_missed_one |= is_short_of_files();
        }
        for pid in starting {
            if self.candidates.len() < MAX_CANDIDATES && self.has_admitted_owner(pid) {
                self.candidates.push(ServerCandidate { pid, since: now });
            }
        }
    }

    fn check_candidates(&mut self, context: &mut InspectContext) {
        for candidate in std::mem::take(&mut self.candidates) {
            if !self.has_admitted_owner(candidate.pid) {
                continue;
            }
            match Postmaster::at(candidate.pid, &[]) {
                Ok(Some(_))
                    if !works_in(candidate.pid, &self.admission.data_directories).unwrap_or(false) => {}
                Ok(Some(postmaster)) => {
                    // It may take the place of one whose end has not been noticed, and would share its session ids.
                    self.remove_stopped(Some(context.ebpf), context.procfs, context.out);
                    self.add(postmaster, Some(context.ebpf), context.procfs, context.now);
                }
                // Its lock file may not be written yet.
                _ if context.now - candidate.since < EAGER_NANOS => self.candidates.push(candidate),
                _ => {}
            }
        }
    }

    /// Whether some server is expected to be ready within moments.
    pub fn is_any_starting(&self, now: u64) -> bool {
        let is_starting =
            |server: &WatchedServer| !server.is_settled() && now - server.found_at < EAGER_NANOS;
        !self.candidates.is_empty() || self.watched.iter().any(is_starting)
    }

    /// Whether the probes follow some server, or may be about to.
    pub fn may_any_be_probed(&self) -> bool {
        !self.candidates.is_empty()
            || self.watched.iter().any(|server| server.poll_scope() != PollScope::Everything)
    }

    /// Whether a server is likely to start: there is none, one is down, or one of a cluster has just started.
    pub fn awaits_one(&self, now: u64) -> bool {
        let is_new_in_cluster = |server: &WatchedServer| {
            server.info.is_greenplum() && now - server.found_at < CLUSTER_STARTS_WITHIN_NANOS
        };
        self.watched.is_empty() || self.outages.has_recent_one() || self.watched.iter().any(is_new_in_cluster)
    }

    /// Catches up with mirrors that have stopped or been promoted, and with crash recoveries.
    pub fn review(&mut self, ebpf: Option<&EbpfSource>, procfs: &mut ProcfsSource, now: u64) {
        let stopped: Vec<_> = self.mirrors.extract_if(.., |mirror| !mirror.is_alive()).collect();
        for mirror in stopped {
            self.on_stop(mirror.name_as_mirror(), mirror.port);
        }
        self.outages.forget_removed();
        let promoted: Vec<_> = self.mirrors.extract_if(.., |mirror| !mirror.is_mirror()).collect();
        for postmaster in promoted {
            self.add(postmaster, ebpf, procfs, now);
        }
        let Some(ebpf) = ebpf else { return };
        for server in self.watched.iter_mut().filter(|server| server.info.is_greenplum()) {
            if let Some(epoch) = ebpf.epoch_of(server.info.pid) {
                self.changed |= server.info.epoch != Some(epoch);
                server.info.epoch = Some(epoch);
            }
        }
    }

    fn on_stop(&mut self, server: ServerName, port: u16) {
        self.outages.on_stop(server, port);
        // It may have been started again, and found, before its end was noticed.
        let known = self.watched.iter().map(|server| &server.postmaster).chain(&self.mirrors);
        for running in known.filter(|postmaster| postmaster.is_alive()) {
            self.outages.on_start(running);
        }
    }

    /// Lets go of the servers that have stopped.
    pub fn remove_stopped(
        &mut self,
        mut ebpf: Option<&mut EbpfSource>,
        procfs: &mut ProcfsSource,
        out: &mut Reporter,
    ) {
        let stopped: Vec<_> = self.watched.extract_if(.., |server| !server.postmaster.is_alive()).collect();
        for WatchedServer { postmaster, info, .. } in stopped {
            self.on_stop(postmaster.name(), postmaster.port);
            procfs.on_server_stopped(info.pid, out);
            if let Some(ebpf) = &mut ebpf {
                ebpf.on_server_stopped(info.pid);
            }
            // Servers that started in the same second share an epoch, and with it a file of statement
            // numbers.
            if let Some(epoch) = info.epoch
                && self.watched.iter().all(|other| other.info.epoch != Some(epoch))
            {
                out.ccnts.store.forget_epoch(epoch);
            }
            self.changed = true;
        }
    }

    /// Gives a poll of `pg_stat_activity` to the audit, and learns the server's epoch from it.
    pub fn on_activity(&mut self, snapshot: &Arc<ActivitySnapshot>, out: &mut Reporter) {
        self.audit.on_activity(snapshot);
        let Some(server) = self.watched.iter_mut().find(|server| server.info.pid == snapshot.postmaster)
        else {
            return;
        };
        if server.is_settled() && server.info.epoch != Some(snapshot.epoch) {
            server.info.epoch = Some(snapshot.epoch);
            self.changed = true;
            // The store must know the epoch before it hears of executors.
            out.send(Report::Servers(self.settled()));
        }
    }

    /// Runs a round of the audit, and acts on its findings. Returns the span in which segments' figures are
    /// in doubt.
    pub fn run_audit(&mut self, context: &mut InspectContext) -> Option<Range<Timestamp>> {
        self.take_up_layouts(context);
        self.audit.run(&self.watched, context.ebpf, context.out.attribution.as_mut()?);
        let findings = &self.audit.findings;
        if findings.is_statement_probe_silent {
            context.ebpf.on_silent_statement_probe();
        }
        for server in self.watched.iter_mut().filter(|server| findings.suspects.contains(&server.info.pid)) {
            self.changed |= server.reinspect(&self.options, context);
        }
        findings.segments_in_doubt.clone()
    }

    /// Inspects every server again if a layout has been saved or removed.
    fn take_up_layouts(&mut self, context: &mut InspectContext) {
        let changed_at = self.options.layouts.changed_at();
        if std::mem::replace(&mut self.layouts_changed_at, changed_at) == changed_at {
            return;
        }
        for server in &mut self.watched {
            self.changed |= server.reinspect_now(&self.options, context);
        }
    }

    pub fn reinspect_greenplum(&mut self, context: &mut InspectContext) {
        for server in self.watched.iter_mut().filter(|server| server.info.is_greenplum()) {
            self.changed |= server.reinspect(&self.options, context);
        }
    }

    /// Adds to the collector's status what is known of each server.
    pub fn add_to_status(&self, status: &mut CollectorStatus, ebpf: Option<&EbpfSource>) {
        for server in self.watched.iter().filter(|server| server.is_settled()) {
            let pid = server.info.pid;
            let level = match ebpf {
                Some(ebpf) => ebpf.probe_set_of(pid).map_or(Level::Procfs, level_of),
                None => status.level,
            };
            status.servers.push(ServerStatus { pid, level, audited: self.audit.audited(pid) });
        }
        status.mirrors = self.mirrors.iter().map(Postmaster::name_as_mirror).collect();
        status.problems.extend(self.outages.problems());
        status.problems.extend(self.watched.iter().filter_map(WatchedServer::problem));
        status.problems.extend_from_slice(&self.audit.findings.problems);
        status.audit_marks.clone_from(&self.audit.findings.marks);
    }

    /// The servers that some source follows.
    pub fn settled(&self) -> Vec<ServerInfo> {
        self.watched.iter().filter(|server| server.is_settled()).map(|server| server.info.clone()).collect()
    }

    pub const fn has_changes(&self) -> bool {
        self.changed
    }

    /// The settled servers, if they have changed since the last call.
    pub fn take_changes(&mut self) -> Option<Vec<ServerInfo>> {
        if !std::mem::take(&mut self.changed) {
            return None;
        }
        Some(self.settled())
    }

    /// The watched server whose postmaster has this pid.
    pub fn postmaster(&self, pid: i32) -> Option<&Postmaster> {
        self.watched.iter().map(|watched| &watched.postmaster).find(|postmaster| postmaster.pid == pid)
    }
}
