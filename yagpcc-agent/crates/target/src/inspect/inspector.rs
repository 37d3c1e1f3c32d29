//! Inspects one postmaster, and makes a [`Target`] of it.

use std::{io, sync::Arc};

use yagpcc_common::{Memory, Server, StatusLayout};
use yagpcc_model::{Limitation, Timestamp};

use super::{
    choice::{best_layout, build_of},
    greenplum::{self, InterconnectCounters},
    labels,
    loaded::{LoadedServer, USE_UNSTRIPPED},
    target::Target,
};
use crate::{
    binary::{Binary, MappedFiles, constructors},
    discovery::Postmaster,
    layout::{BufferLayout, Lacking, Layouts, ServerCounters, WalLayout},
    process::{PreparedStatements, ProcessMemory, StatusEntry, WaitEvents},
    product::{Family, Product, StatusEntries},
};

/// Every symbol that an inspection asks for, other than Greenplum's own.
const SYMBOLS: &str = "ActivePortal DatabaseEncoding GetDatabaseEncoding MemoryContextAlloc MyBEEntry MyProcPort \
    PgStartTime PqCommMethods PqRecvBuffer PqRecvPointer PqSendBuffer PqSendPointer QueryCancelPending am_walsender \
    debug_query_string errordata errordata_stack_depth geterrcode io_method pgBufferUsage pgWalUsage \
    pgstat_report_xact_timestamp pgstat_track_activities pgstat_track_activity_query_size pq_getbyte pq_init \
    pq_is_send_pending pq_peekbyte track_io_timing MyProc my_wait_event_info TopMemoryContext WaitEventSetWait \
    prepared_queries FetchPreparedStatement unnamed_stmt_psrc PostgresMain DropCachedPlan";

const USE_NEWER_SERVER: &str = "they came with PostgreSQL 13";
const STATUS_MISMATCH: &str = "PgBackendStatus is not laid out as the layout says";
/// What a server goes without if its node tags are not the layout's. Its nodes' fields may differ too.
const FROM_NODES: &str =
    "plans, nested statements, rows of running statements, and any motion and interconnect counters";

/// How far the clock may have been set back since the postmaster started, in seconds.
const MAX_CLOCK_SETBACK_SECS: u64 = 86_400;

/// Why the probes cannot follow a server, for now or for good.
#[derive(Debug, thiserror::Error)]
pub enum InspectError {
    #[error("it has not finished starting")]
    Starting,
    #[error("cannot read its executable or memory ({0})")]
    Forbidden(#[from] io::Error),
    #[error("there is no layout for {build}")]
    NoLayout { build: String, remedy: String },
    #[error("{why}")]
    Mismatch { why: Lacking, remedy: String },
}

impl From<Lacking> for InspectError {
    /// [`Inspector::finish`] adds the remedy.
    fn from(why: Lacking) -> Self {
        Self::Mismatch { why, remedy: String::new() }
    }
}

impl InspectError {
    /// What the administrator can do about it. It is empty if there is nothing to do but wait.
    pub fn remedy(&self) -> &str {
        match self {
            Self::Starting => "",
            Self::Forbidden(_) => "run as root",
            Self::NoLayout { remedy, .. } | Self::Mismatch { remedy, .. } => remedy,
        }
    }
}

/// One postmaster's inspection, which may take several tries while it starts.
pub struct Inspector {
    loaded: LoadedServer,
}

impl Inspector {
    /// Reads the server's files and chooses its layout. `functions` are those that will be probed.
    pub fn new(postmaster: &Postmaster, layouts: &Layouts, functions: &[&str]) -> Result<Self, InspectError> {
        let wanted: foldhash::HashSet<_> = SYMBOLS
            .split_whitespace()
            .chain(greenplum::SYMBOLS.split_whitespace())
            .chain(labels::SYMBOLS.split_whitespace())
            .chain(constructors().map(|name| -> &str { name }))
            .chain(functions.iter().copied())
            .collect();
        let mapped = MappedFiles::of(postmaster.pid)?;
        let build = build_of(&mapped.files);
        let candidates = |family| layouts.candidates(family, &postmaster.major, &build);
        let for_greenplum = candidates(Family::Greenplum);
        let binary = Binary::shared(&mapped.files, |name| wanted.contains(name), for_greenplum.first())?;
        let load_addresses = mapped.load_addresses(&binary)?;
        // The probes go by the executable, whatever the data directory's settings say.
        let product = Product::of(binary.family(), &postmaster.major);
        let layout_remedy = layouts.remedy_for(&std::fs::read_link(format!("/proc/{}/exe", postmaster.pid))?);
        let candidates = if product.is_greenplum() { for_greenplum } else { candidates(Family::Postgres) };
        let Some(layout) = best_layout(&candidates, &binary) else {
            return Err(InspectError::NoLayout { build: build.name().into(), remedy: layout_remedy });
        };
        Ok(Self {
            loaded: LoadedServer {
                binary,
                product,
                layout,
                layout_remedy,
                load_addresses,
                memory: ProcessMemory(postmaster.pid),
            },
        })
    }

    /// Tries to complete the inspection. After [`InspectError::Starting`] it is worth trying again.
    ///
    /// With `count_packets`, the probes count Greenplum's packets in place of reading its own counters.
    pub fn finish(&self, postmaster: &Postmaster, count_packets: bool) -> Result<Target, InspectError> {
        let mut inspected = self.inspect(postmaster, count_packets);
        if let Err(InspectError::Mismatch { remedy, .. }) = &mut inspected {
            remedy.clone_from(&self.loaded.layout_remedy);
        }
        inspected
    }

    fn inspect(&self, postmaster: &Postmaster, count_packets: bool) -> Result<Target, InspectError> {
        let loaded = &self.loaded;
        let regenerate = &*loaded.layout_remedy;
        let is_greenplum = loaded.product.is_greenplum();
        let started = loaded.start_time()?;
        let mut server = loaded.essentials()?;
        match loaded.check_status_entry(postmaster, &server, started) {
            Err(InspectError::Starting) if loaded.product.status_entries == StatusEntries::ClientsOnly => {
                loaded.check_status_code(&server.status)?;
            }
            verdict => verdict?,
        }

        let mut limitations: Vec<_> = loaded.binary.limitations().collect();
        if is_greenplum {
            let counters =
                if count_packets { InterconnectCounters::Packets } else { InterconnectCounters::Server };
            server.greenplum = loaded.inspect_greenplum(postmaster, counters, &mut limitations)?;
        }

        let buffers = loaded.find_buffer_usage(&mut server);
        let buffers = optional(buffers, "buffer counts and I/O times", regenerate, &mut limitations);
        let remedy = if loaded.binary.exports("pgWalUsage") { regenerate } else { USE_NEWER_SERVER };
        let wal = optional(
            loaded.find_wal_usage(&mut server),
            "wal_bytes and wal_records",
            remedy,
            &mut limitations,
        );
        optional(
            loaded.find_error_stack(&mut server),
            "errors and cancels",
            USE_UNSTRIPPED,
            &mut limitations,
        );
        let from_sockets =
            if is_greenplum { "rows, batches and segments at lean" } else { "rows and batches at lean" };
        optional(loaded.find_socket_buffers(&mut server), from_sockets, USE_UNSTRIPPED, &mut limitations);
        let encoding = loaded.statics().database_encoding();
        if let Some(linked) =
            optional(encoding, "text in encodings other than UTF-8", USE_UNSTRIPPED, &mut limitations)
        {
            server.database_encoding = loaded.relocate(linked);
        }
        let wait_events =
            optional(loaded.wait_events(), "what statements wait for", regenerate, &mut limitations);
        let knows_nodes =
            optional(loaded.check_node_tags(), FROM_NODES, regenerate, &mut limitations).is_some();
        let mut top_context = None;
        if knows_nodes {
            top_context = optional(loaded.top_context(), "plans", regenerate, &mut limitations);
        }
        let prepared_statements = loaded.prepared_statements(&mut limitations);
        server.labels = loaded.find_labels(&mut limitations);
        loaded.note_settings(&mut limitations);

        Ok(Target {
            binary: Arc::clone(&loaded.binary),
            product: loaded.product,
            started,
            epoch: loaded.epoch_reader(postmaster, &server.greenplum, started),
            dispatched_epoch: loaded.dispatched_epoch(),
            server,
            counters: ServerCounters { buffers, wal },
            cancel_pending: loaded.address("QueryCancelPending")?,
            portal_query_desc: loaded.layout.need("PortalData.queryDesc")?,
            estate_live_rows: loaded.layout.need("EState.es_processed")?,
            delegates_reads: loaded.delegates_reads(),
            sees_teardowns: is_greenplum && loaded.check_interconnect_module().is_ok(),
            wait_events: wait_events.flatten(),
            knows_nodes,
            top_context,
            prepared_statements: prepared_statements.unwrap_or_default(),
            resource_manager: loaded.resource_manager(),
            layout: loaded.layout.clone(),
            limitations,
        })
    }
}

/// Passes on what was found for an optional feature, or else notes that the server goes without `what`.
fn optional<T>(
    found: Result<T, Lacking>,
    what: &str,
    remedy: &str,
    limitations: &mut Vec<Limitation>,
) -> Option<T> {
    match found {
        Ok(found) => Some(found),
        Err(why) => {
            limitations.push(Limitation::new(what, why.0, remedy));
            None
        }
    }
}

/// The steps of an inspection that every product has.
impl LoadedServer {
    fn start_time(&self) -> Result<Timestamp, InspectError> {
        let mut bytes = [0; 8];
        self.memory.read(self.address("PgStartTime")?, &mut bytes).map_err(io::Error::from)?;
        Timestamp::from_server(i64::from_ne_bytes(bytes)).ok_or(InspectError::Starting)
    }

    /// Whether I/O workers read on the backends' behalf.
    fn delegates_reads(&self) -> bool {
        self.layout.get("IOMETHOD_WORKER").is_some_and(|worker| self.global("io_method") == Some(worker))
    }

    /// The length from which the copy of a text in a status entry may have been cut.
    fn shortest_cut_text(&self) -> u32 {
        const MAX_CHARACTER_BYTES: u32 = 4;
        let Some(size) = self.global::<u32>("pgstat_track_activity_query_size") else { return u32::MAX };
        // Before PostgreSQL 11 the copy is cut between two characters.
        let cuts_anywhere = self.layout.get("PgBackendStatus.st_activity_raw").is_some();
        size.saturating_sub(if cuts_anywhere { 1 } else { MAX_CHARACTER_BYTES })
    }

    /// The addresses and offsets that every level of capture needs.
    fn essentials(&self) -> Result<Server, Lacking> {
        let fact = |name| self.layout.need(name);
        let mut status = StatusLayout {
            span: 0,
            pid: fact("PgBackendStatus.st_procpid")?,
            backend_start: fact("PgBackendStatus.st_proc_start_timestamp")?,
            activity_start: fact("PgBackendStatus.st_activity_start_timestamp")?,
            state: fact("PgBackendStatus.st_state")?,
            application: fact("PgBackendStatus.st_appname")?,
            text: fact("PgBackendStatus.st_activity_raw").or_else(|_| fact("PgBackendStatus.st_activity"))?,
            query_id: fact("PgBackendStatus.st_query_id").unwrap_or(0),
            running_state: fact("STATE_RUNNING")?,
            idle_state: fact("STATE_IDLE")?,
            in_transaction_state: fact("STATE_IDLEINTRANSACTION")?,
            aborted_state: fact("STATE_IDLEINTRANSACTION_ABORTED")?,
            cut_from: self.shortest_cut_text(),
            padding: 0,
        };
        let offsets = [
            status.pid,
            status.backend_start,
            status.activity_start,
            status.state,
            status.text,
            status.query_id,
        ];
        status.span = offsets.into_iter().max().unwrap_or(0).saturating_add(8);
        Ok(Server {
            status,
            my_status_entry: self.relocate(self.statics().my_status_entry()?),
            my_port: self.address("MyProcPort")?,
            am_walsender: self.address("am_walsender")?,
            debug_query_string: self.address("debug_query_string")?,
            active_portal: self.address("ActivePortal")?,
            port_database: fact("Port.database_name")?,
            port_user: fact("Port.user_name")?,
            port_remote_host: fact("Port.remote_host")?,
            port_remote_port: fact("Port.remote_port")?,
            portal_source_text: fact("PortalData.sourceText")?,
            query_desc_source_text: fact("QueryDesc.sourceText")?,
            query_desc_estate: fact("QueryDesc.estate")?,
            estate_rows: fact("EState.es_total_processed").or_else(|_| fact("EState.es_processed"))?,
            completion_rows: fact("QueryCompletion.nprocessed").unwrap_or(0),
            utility_context_argument: fact("ProcessUtility.context")?,
            utility_subcommand: fact("PROCESS_UTILITY_SUBCOMMAND")?,
            ..Server::default()
        })
    }

    /// Checks the layout of `PgBackendStatus` against a live entry, whose contents can be foreseen.
    /// Background processes have one too.
    fn check_status_entry(
        &self,
        postmaster: &Postmaster,
        server: &Server,
        started: Timestamp,
    ) -> Result<(), InspectError> {
        let may_be_alone = self.product.status_entries == StatusEntries::ClientsOnly;
        let mut mismatches = 0;
        for pid in postmaster.children() {
            let memory = ProcessMemory(pid);
            let Some(address) = memory.follow(server.my_status_entry, 0) else { continue };
            if let Some(entry) = StatusEntry::read(memory, address, &server.status) {
                // A backend that is logging in or out has no pid there, beside what was there before.
                if entry.pid == 0 && (entry.backend_start == 0 || may_be_alone) {
                    continue;
                }
                let has_plausible_start =
                    Timestamp::from_server(entry.backend_start).is_some_and(|backend_start| {
                        started.since(backend_start).as_secs() < MAX_CLOCK_SETBACK_SECS
                    });
                if Some(entry.pid) == postmaster.own_pid_of(pid)
                    && has_plausible_start
                    && entry.state <= server.status.aborted_state + 1
                    && memory.string(entry.text, 1).is_some()
                {
                    return Ok(());
                }
            }
            mismatches += 1;
        }
        // A server that is starting can have just one process with an entry, and that one on its way out.
        let is_mismatch = mismatches > usize::from(!may_be_alone);
        Err(if is_mismatch { Lacking(STATUS_MISMATCH.into()).into() } else { InspectError::Starting })
    }

    /// Checks the layout of `PgBackendStatus` against the code that writes it. That has to do while no
    /// process has an entry.
    fn check_status_code(&self, status: &StatusLayout) -> Result<(), InspectError> {
        match self
            .statics()
            .uses_fields("pgstat_report_activity", &[status.state, status.text, status.activity_start])
        {
            Some(true) => Ok(()),
            Some(false) => Err(Lacking(STATUS_MISMATCH.into()).into()),
            None => Err(InspectError::Starting),
        }
    }

    fn find_buffer_usage(&self, server: &mut Server) -> Result<BufferLayout, Lacking> {
        let actual = self.binary.size_of("pgBufferUsage")?;
        let expected = self.layout.need("sizeof(BufferUsage)")?;
        if actual != u64::from(expected) {
            return Err(Lacking(format!("pgBufferUsage has {actual} bytes, and the layout says {expected}")));
        }
        let buffers = BufferLayout::new(&self.layout)?;
        server.buffer_usage = self.address("pgBufferUsage")?;
        server.buffer_usage_size = expected;
        Ok(buffers)
    }

    fn find_wal_usage(&self, server: &mut Server) -> Result<WalLayout, Lacking> {
        let Ok(actual) = self.binary.size_of("pgWalUsage") else {
            return Err(Lacking("the server does not count them".into()));
        };
        let expected = self.layout.need("sizeof(WalUsage)")?;
        if actual != u64::from(expected) {
            return Err(Lacking(format!("pgWalUsage has {actual} bytes, and the layout says {expected}")));
        }
        let wal = WalLayout::new(&self.layout)?;
        server.wal_usage = self.address("pgWalUsage")?;
        Ok(wal)
    }

    /// Finds where a backend has its wait event; `None` on a server from before wait events.
    fn wait_events(&self) -> Result<Option<WaitEvents>, Lacking> {
        if let Ok(pointer) = self.address("my_wait_event_info") {
            return Ok(Some(WaitEvents::new(pointer, 0, &self.layout)));
        }
        if !self.binary.exports("WaitEventSetWait") {
            return Ok(None);
        }
        let offset = self.layout.need("PGPROC.wait_event_info")?;
        if self.statics().uses_fields("WaitEventSetWait", &[offset]) == Some(false) {
            return Err(Lacking("PGPROC is not laid out as the layout says".into()));
        }
        Ok(Some(WaitEvents::new(self.address("MyProc")?, offset, &self.layout)))
    }

    /// Finds `TopMemoryContext`, where the search for plans starts. Only its name is checked here, since
    /// plans check themselves as they are read, by their nodes' tags.
    fn top_context(&self) -> Result<u64, Lacking> {
        let variable = self.address("TopMemoryContext")?;
        let name_offset = self.layout.need("MemoryContextData.name")?;
        let context = self.memory.follow(variable, 0);
        let name =
            context.and_then(|context| self.memory.string(self.memory.follow(context, name_offset)?, 32));
        if name.is_none_or(|(name, _)| name != b"TopMemoryContext") {
            return Err(Lacking("MemoryContextData is not laid out as the layout says".into()));
        }
        Ok(variable)
    }

    /// Finds where backends keep their prepared statements. The postmaster has none, so the table is
    /// checked each time that a backend's is read.
    fn prepared_statements(&self, limitations: &mut Vec<Limitation>) -> Option<PreparedStatements> {
        let what = "the SQL of an EXECUTE, and whole texts of prepared statements at lean";
        let table = optional(self.statics().prepared_queries(), what, USE_UNSTRIPPED, limitations)?;
        let unnamed = self.statics().unnamed_statement().ok().map(|linked| self.relocate(linked));
        let found = PreparedStatements::new(&self.layout, self.relocate(table), unnamed);
        optional(found, what, &self.layout_remedy, limitations)
    }

    /// Adds the error stack to `server`, which is left as it was unless everything is found.
    fn find_error_stack(&self, server: &mut Server) -> Result<(), Lacking> {
        let depth = self.relocate(self.statics().error_depth()?);
        // It is -1 between messages, and the postmaster may be writing one.
        if !matches!(self.memory.value::<i32>(depth), Some(-1..=4)) {
            return Err(Lacking("errordata_stack_depth holds no depth".into()));
        }
        *server = Server {
            error_depth: depth,
            error_stack: self.relocate(self.statics().error_stack()?),
            error_size: self.layout.need("sizeof(ErrorData)")?,
            error_level: self.layout.need("ErrorData.elevel")?,
            error_sqlstate: self.layout.need("ErrorData.sqlerrcode")?,
            error_message: self.layout.need("ErrorData.message")?,
            level_error: self.layout.need("ERROR")?,
            ..*server
        };
        Ok(())
    }

    /// Adds the socket's buffers to `server`, which is left as it was unless everything is found.
    fn find_socket_buffers(&self, server: &mut Server) -> Result<(), Lacking> {
        let statics = self.statics();
        let (marks, send_mark_gap) = statics.send_marks()?;
        *server = Server {
            send_marks: self.relocate(marks),
            send_mark_gap,
            send_buffer: self.relocate(statics.send_buffer()?),
            receive_buffer: self.relocate(statics.receive_buffer()?),
            receive_pointer: self.relocate(statics.receive_pointer()?),
            ..*server
        };
        Ok(())
    }

    /// Notes each of the server's settings that keeps something from being measured.
    fn note_settings(&self, limitations: &mut Vec<Limitation>) {
        if self.global::<u8>("track_io_timing") == Some(0) {
            limitations.push(Limitation::new(
                "blk_read_time and blk_write_time",
                "track_io_timing is off",
                "set track_io_timing = on",
            ));
        }
        if self.global::<u8>("pgstat_track_activities") == Some(0) {
            limitations.push(Limitation::new(
                "statements at lean",
                "track_activities is off",
                "set track_activities = on",
            ));
        }
        if self.delegates_reads() {
            let why = "I/O workers read tables on the backends' behalf";
            limitations.push(Limitation::new(
                "part of rchar, syscr and read_bytes",
                why,
                "go by shared_blks_read, or set io_method = sync",
            ));
        }
    }
}
