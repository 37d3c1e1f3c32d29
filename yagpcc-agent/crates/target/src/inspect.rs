//! Works out where a running server keeps everything, and checks that against its live memory.
//! What fails the check is turned off by name; the rest goes on working.

use std::{fs::File, io, sync::Arc};

use procfs::process::Process;
use yagpcc_common::{Memory, Server, StatusLayout};
use yagpcc_model::{Limitation, Timestamp};

use crate::{
    Binary, BufferLayout, Layouts, Postmaster, ProcessMemory, StatusEntry, WaitEvents,
    layout::{Lacking, Layout},
    statics::Statics,
};

/// Every symbol that this module or [`Statics`] asks for.
const SYMBOLS: &str = "ActivePortal DatabaseEncoding GetDatabaseEncoding MemoryContextAlloc MyBEEntry MyProcPort \
    PgStartTime PqCommMethods PqRecvBuffer PqRecvPointer PqSendBuffer PqSendPointer QueryCancelPending am_walsender \
    debug_query_string errordata errordata_stack_depth geterrcode io_method pgBufferUsage \
    pgstat_report_xact_timestamp pgstat_track_activities pgstat_track_activity_query_size pq_getbyte pq_init \
    pq_is_send_pending pq_peekbyte track_io_timing MyProc my_wait_event_info TopMemoryContext WaitEventSetWait";

const STATUS_MISMATCH: &str = "PgBackendStatus is not laid out as the layout says";
const REGENERATE: &str = "make a layout with `cargo xtask layout PG_CONFIG` and pass it with --layout";
pub(super) const UNSTRIPPED: &str =
    "run a server binary that still has its symbol table, or pass its layout with --layout";

#[derive(Debug, thiserror::Error)]
pub enum InspectError {
    #[error("it has not finished starting")]
    Starting,
    #[error("cannot read its executable or memory ({0}); run as root")]
    Forbidden(#[from] io::Error),
    #[error("there is no layout for {0} {1}; {REGENERATE}")]
    NoLayout(&'static str, String),
    #[error("{0}; {REGENERATE}")]
    Mismatch(#[from] Lacking),
}

/// A server that the probes can follow.
pub struct Target {
    pub binary: Arc<Binary>,
    /// When the postmaster started.
    pub started: Timestamp,
    pub dispatched_epoch: u64,
    pub server: Server,
    /// `None` if the buffer counters cannot be read.
    pub buffers: Option<BufferLayout>,
    /// `track_activity_query_size`.
    pub text_limit: usize,
    pub cancel_pending: u64,
    pub portal_query_desc: u32,
    /// The count that moves during a fetch; `server.estate_rows` may move only after it.
    pub estate_live_rows: u32,
    /// Other processes read for the backends, as PostgreSQL 18's I/O workers do.
    pub delegates_reads: bool,
    /// `None` if the server has none, or they cannot be found.
    pub wait_events: Option<WaitEvents>,
    /// Where `TopMemoryContext` is; `None` if plans cannot be read.
    pub top_context: Option<u64>,
    pub layout: Layout,
    pub gaps: Vec<Limitation>,
}

impl Target {
    /// On Greenplum 6 it changes with each crash recovery, which starts session ids over.
    pub fn epoch(&self, postmaster: &Postmaster) -> i32 {
        epoch_behind(self.server.greenplum.epoch, postmaster.pid).unwrap_or(self.started.epoch())
    }
}

/// The epoch that a Greenplum 6 postmaster has now, by the address of its pointer to it.
pub fn epoch_behind(pointer: u64, postmaster: i32) -> Option<i32> {
    if pointer == 0 {
        return None;
    }
    let memory = ProcessMemory(postmaster);
    memory.value(memory.follow(pointer, 0)?).filter(|&epoch| epoch != 0)
}

/// One postmaster's inspection, which may take several tries while it starts.
pub struct Inspector {
    binary: Arc<Binary>,
    pub(super) layout: Layout,
    load_address: u64,
    pub(super) memory: ProcessMemory,
}

impl Inspector {
    /// `functions` are those that will be probed.
    pub fn new(postmaster: &Postmaster, layouts: &Layouts, functions: &[&str]) -> Result<Self, InspectError> {
        let wanted: foldhash::HashSet<_> = SYMBOLS
            .split_whitespace()
            .chain(super::greenplum::SYMBOLS.split_whitespace())
            .chain(functions.iter().copied())
            .collect();
        let binary = Binary::shared(&File::open(format!("/proc/{}/exe", postmaster.pid))?, |name| {
            wanted.contains(name)
        })?;
        let product = if binary.is_greenplum() { "greenplum" } else { "postgresql" };
        let layout = layouts.find(product, &postmaster.major);
        let auxiliary =
            Process::new(postmaster.pid).and_then(|process| process.auxv()).map_err(io::Error::other)?;
        Ok(Self {
            layout: layout.ok_or_else(|| InspectError::NoLayout(product, postmaster.major.clone()))?.clone(),
            load_address: auxiliary.get(&libc::AT_ENTRY).map_or(0, |entry| entry.wrapping_sub(binary.entry)),
            binary,
            memory: ProcessMemory(postmaster.pid),
        })
    }

    pub(super) fn loaded(&self, linked: u64) -> u64 {
        linked.wrapping_add(self.load_address)
    }

    pub(super) fn address(&self, symbol: &str) -> Result<u64, Lacking> {
        Ok(self.loaded(self.binary.symbol(symbol)?.address))
    }

    /// A global's value in the postmaster.
    pub(super) fn global<T: bytemuck::Pod>(&self, symbol: &str) -> Option<T> {
        self.memory.value(self.address(symbol).ok()?)
    }

    pub(super) fn statics(&self) -> Statics<'_> {
        Statics { binary: &self.binary, layout: &self.layout }
    }

    pub fn finish(&self, postmaster: &Postmaster, count_packets: bool) -> Result<Target, InspectError> {
        let mut started = [0; 8];
        self.memory.read(self.address("PgStartTime")?, &mut started).map_err(io::Error::from)?;
        let started = Timestamp::from_server(i64::from_ne_bytes(started)).ok_or(InspectError::Starting)?;
        let mut server = self.essentials()?;
        match self.check_status_entry(postmaster, &server, started) {
            Err(InspectError::Starting) if self.binary.is_greenplum() => {
                self.check_status_code(&server.status)?;
            }
            verdict => verdict?,
        }

        let mut gaps: Vec<_> = self.binary.gaps().collect();
        if self.binary.is_greenplum() {
            server.greenplum = self.greenplum(postmaster, count_packets, &mut gaps)?;
        }
        let mut optional = |what: &str, remedy: &str, found: Result<(), Lacking>| {
            gaps.extend(found.err().map(|why| Limitation::new(what, why.0, remedy)));
        };
        let mut buffers = None;
        optional(
            "buffer counts and I/O times",
            REGENERATE,
            self.buffers(&mut server).map(|found| buffers = Some(found)),
        );
        optional("errors and cancels", UNSTRIPPED, self.errors(&mut server));
        let needs_buffers = if self.binary.is_greenplum() {
            "rows, batches and segments at lean"
        } else {
            "rows and batches at lean"
        };
        optional(needs_buffers, UNSTRIPPED, self.socket_buffers(&mut server));
        let encoding =
            self.statics().database_encoding().map(|found| server.database_encoding = self.loaded(found));
        optional("text in encodings other than UTF-8", UNSTRIPPED, encoding);
        let (mut wait_events, mut top_context) = (None, None);
        optional("what statements wait for", REGENERATE, self.wait_events().map(|found| wait_events = found));
        optional("plans", REGENERATE, self.top_context().map(|found| top_context = Some(found)));

        let worker_method = self.layout.get("IOMETHOD_WORKER");
        let delegates_reads = worker_method.is_some() && self.global("io_method") == worker_method;
        self.note_settings(delegates_reads, &mut gaps);
        Ok(Target {
            binary: Arc::clone(&self.binary),
            started,
            dispatched_epoch: self.dispatched_epoch(),
            server,
            buffers,
            text_limit: self.global::<u32>("pgstat_track_activity_query_size").unwrap_or(0) as usize,
            cancel_pending: self.address("QueryCancelPending")?,
            portal_query_desc: self.layout.need("PortalData.queryDesc")?,
            estate_live_rows: self.layout.need("EState.es_processed")?,
            delegates_reads,
            wait_events,
            top_context,
            layout: self.layout.clone(),
            gaps,
        })
    }

    /// What no level can do without.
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
        };
        let last = [
            status.pid,
            status.backend_start,
            status.activity_start,
            status.state,
            status.text,
            status.query_id,
        ];
        status.span = last.into_iter().max().unwrap_or(0).saturating_add(8);
        Ok(Server {
            status,
            my_status_entry: self.loaded(self.statics().my_status_entry()?),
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

    /// Background processes have a status entry, whose contents we can foresee.
    fn check_status_entry(
        &self,
        postmaster: &Postmaster,
        server: &Server,
        started: Timestamp,
    ) -> Result<(), InspectError> {
        let mut verdict = Err(InspectError::Starting);
        for pid in postmaster.children() {
            let memory = ProcessMemory(pid);
            let Some(address) = memory.follow(server.my_status_entry, 0) else { continue };
            match StatusEntry::read(memory, address, &server.status) {
                // A backend that is logging in or out has no pid there, beside what was there before.
                // On Greenplum 6 it may be the only process with an entry.
                Some(entry) if entry.pid == 0 && (entry.backend_start == 0 || self.binary.is_greenplum()) => {
                }
                Some(entry)
                    if Some(entry.pid) == postmaster.own_pid_of(pid)
                        // Its clock may have been set back by as much as a day since.
                        && Timestamp::from_server(entry.backend_start).is_some_and(|at| started.since(at).as_secs() < 86_400)
                        && entry.state <= server.status.aborted_state + 1
                        && memory.string(entry.text, 1).is_some() =>
                {
                    return Ok(());
                }
                _ => {
                    verdict = Err(Lacking(STATUS_MISMATCH.into()).into());
                }
            }
        }
        verdict
    }

    /// An idle Greenplum 6 segment has no process with a status entry, so the code that writes one must do.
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

    fn buffers(&self, server: &mut Server) -> Result<BufferLayout, Lacking> {
        let (actual, expected) =
            (self.binary.symbol("pgBufferUsage")?.size, self.layout.need("sizeof(BufferUsage)")?);
        if actual != u64::from(expected) {
            return Err(Lacking(format!("pgBufferUsage has {actual} bytes, and the layout says {expected}")));
        }
        let buffers = BufferLayout::new(&self.layout)?;
        (server.buffer_usage, server.buffer_usage_size) = (self.address("pgBufferUsage")?, expected);
        Ok(buffers)
    }

    fn wait_events(&self) -> Result<Option<WaitEvents>, Lacking> {
        if let Ok(pointer) = self.address("my_wait_event_info") {
            return Ok(Some(WaitEvents { pointer, offset: 0 }));
        }
        if self.binary.symbol("WaitEventSetWait").is_err() {
            return Ok(None);
        }
        let offset = self.layout.need("PGPROC.wait_event_info")?;
        if self.statics().uses_fields("WaitEventSetWait", &[offset]) == Some(false) {
            return Err(Lacking("PGPROC is not laid out as the layout says".into()));
        }
        Ok(Some(WaitEvents { pointer: self.address("MyProc")?, offset }))
    }

    /// Plans check themselves as they are read, by their nodes' tags.
    fn top_context(&self) -> Result<u64, Lacking> {
        let (variable, name) =
            (self.address("TopMemoryContext")?, self.layout.need("MemoryContextData.name")?);
        let name = self
            .memory
            .follow(variable, 0)
            .and_then(|top| self.memory.string(self.memory.follow(top, name)?, 32));
        let fits = name.is_some_and(|(name, _)| name == b"TopMemoryContext");
        fits.then_some(variable)
            .ok_or_else(|| Lacking("MemoryContextData is not laid out as the layout says".into()))
    }

    fn errors(&self, server: &mut Server) -> Result<(), Lacking> {
        let depth = self.loaded(self.statics().error_depth()?);
        // It is -1 between messages, and the postmaster may be writing one.
        if !matches!(self.memory.value::<i32>(depth), Some(-1..=4)) {
            return Err(Lacking("errordata_stack_depth holds no depth".into()));
        }
        *server = Server {
            error_depth: depth,
            error_stack: self.loaded(self.statics().error_stack()?),
            error_size: self.layout.need("sizeof(ErrorData)")?,
            error_level: self.layout.need("ErrorData.elevel")?,
            error_sqlstate: self.layout.need("ErrorData.sqlerrcode")?,
            error_message: self.layout.need("ErrorData.message")?,
            level_error: self.layout.need("ERROR")?,
            ..*server
        };
        Ok(())
    }

    fn socket_buffers(&self, server: &mut Server) -> Result<(), Lacking> {
        let statics = self.statics();
        let (marks, send_mark_gap) = statics.send_marks()?;
        *server = Server {
            send_marks: self.loaded(marks),
            send_mark_gap,
            send_buffer: self.loaded(statics.send_buffer()?),
            receive_buffer: self.loaded(statics.receive_buffer()?),
            receive_pointer: self.loaded(statics.receive_pointer()?),
            ..*server
        };
        Ok(())
    }

    fn note_settings(&self, delegates_reads: bool, gaps: &mut Vec<Limitation>) {
        if self.global::<u8>("track_io_timing") == Some(0) {
            gaps.push(Limitation::new(
                "blk_read_time and blk_write_time",
                "track_io_timing is off",
                "set track_io_timing = on",
            ));
        }
        if self.global::<u8>("pgstat_track_activities") == Some(0) {
            gaps.push(Limitation::new(
                "statements at lean",
                "track_activities is off",
                "set track_activities = on",
            ));
        }
        if delegates_reads {
            let why = "I/O workers read tables on the backends' behalf";
            gaps.push(Limitation::new(
                "part of rchar, syscr and read_bytes",
                why,
                "go by shared_blks_read, or set io_method = sync",
            ));
        }
    }
}
