//! The result of inspecting a server.

use std::sync::Arc;

use yagpcc_common::Server;
use yagpcc_model::{Limitation, ResourceManager, Timestamp};

use super::epoch::EpochReader;
use crate::{
    binary::Binary,
    layout::{Layout, ServerCounters},
    process::{PreparedStatements, WaitEvents},
    product::Product,
};

/// A server that the probes can follow.
pub struct Target {
    pub binary: Arc<Binary>,
    pub product: Product,
    /// When the postmaster started.
    pub started: Timestamp,
    pub epoch: EpochReader,
    /// The address at which a running Greenplum executor has its session's epoch, or 0 if it has none.
    pub dispatched_epoch: u64,
    /// The addresses and offsets that the eBPF programs are given.
    pub server: Server,
    pub counters: ServerCounters,
    /// The address of `QueryCancelPending`.
    pub cancel_pending: u64,
    /// The offset of `PortalData.queryDesc`.
    pub portal_query_desc: u32,
    /// The offset in `EState` of the row count that moves during a fetch. The one at
    /// `server.estate_rows` may move only after it.
    pub estate_live_rows: u32,
    /// Whether other processes read for the backends, as PostgreSQL 18's I/O workers do.
    pub delegates_reads: bool,
    /// Whether the end of each interconnect can be seen, without which its motion counters are lost.
    pub sees_teardowns: bool,
    /// Where a backend has its wait event; `None` if the server has none, or they cannot be found.
    pub wait_events: Option<WaitEvents>,
    /// Whether the layout's node tags are the server's. If not, nothing is taken from the executor's nodes.
    pub knows_nodes: bool,
    /// Where `TopMemoryContext` is; `None` if plans cannot be read.
    pub top_context: Option<u64>,
    /// Where a backend has its prepared statements. If they cannot be found, it yields no text.
    pub prepared_statements: PreparedStatements,
    pub resource_manager: ResourceManager,
    pub layout: Layout,
    /// What cannot be measured on this server, and why.
    pub limitations: Vec<Limitation>,
}
