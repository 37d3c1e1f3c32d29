use bytemuck::{Pod, Zeroable};

use crate::Memory;

/// Where a server of the Greenplum family keeps what PostgreSQL does not have. It is all zeros
/// for PostgreSQL, and an address is 0 where the variable could not be found.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct GreenplumLayout {
    pub session_id: u64,
    pub command_count: u64,
    pub slice: u64,
    pub role: u64,
    /// `shmDistribTimeStamp`, a pointer into shared memory.
    pub epoch: u64,
    /// `PMAcceptingConnectionsStartTime`, which each crash recovery sets anew.
    pub accepting_since: u64,
    /// The setting that asks for GPORCA.
    pub optimizer: u64,
    /// `PgStartTime`, which in an executor is the coordinator's.
    pub start_time: u64,
    pub am_fts_handler: u64,
    pub interconnect_type: u64,
    /// `ic_statistics`.
    pub statistics: u64,
    /// The head of the list of open interconnects. A node's first field is its transport.
    pub open_interconnects: u64,

    pub dispatch_role: u32,
    pub execute_role: u32,
    pub udp_type: u32,
    pub transport_estate: u32,
    pub transport_slice_table: u32,
    pub slice_table_instance: u32,
    pub estate_transport: u32,
    pub estate_motion: u32,
    pub plan_generator: u32,
    pub query_desc_plan: u32,
    pub query_desc_rows: u32,
    pub motion_counters: u32,
    /// The size of each motion counter: 4 or 8.
    pub motion_width: u32,
    /// The size of a datagram's header if datagrams are counted, for want of `statistics`.
    pub counted_header: u32,
    /// Where a node of the list of open interconnects keeps the next.
    pub next_interconnect: u32,
    pub padding: u32,
}

/// What made a plan.
pub mod generator {
    pub const PLANNER: u8 = 0;
    pub const GPORCA: u8 = 1;
    /// The Postgres planner did, though the session asks for GPORCA.
    pub const FALLBACK: u8 = 2;
}

impl GreenplumLayout {
    pub const fn is_present(&self) -> bool {
        self.session_id != 0
    }

    /// The [`generator`] of this `PlannedStmt`. GPORCA is asked only in a session that dispatches.
    #[inline]
    pub fn generator(&self, memory: &impl Memory, plan: u64) -> u8 {
        let is_gporca_asked_for = || {
            memory.value::<u8>(self.optimizer).unwrap_or(0) != 0
                && memory.value(self.role) == Some(self.dispatch_role)
        };
        match memory.value::<u32>(plan.wrapping_add(self.plan_generator.into())) {
            Some(1) => generator::GPORCA,
            Some(0) if is_gporca_asked_for() => generator::FALLBACK,
            _ => generator::PLANNER,
        }
    }
}

/// What a process's system calls say of its datagrams, since it was forked.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Packets {
    pub sent: u32,
    pub retransmitted: u32,
    pub status_queries: u32,
    pub acknowledgements: u32,
    /// The receive thread writes these three, and the main one the others.
    pub received: u32,
    pub disordered: u32,
    pub duplicated: u32,
    /// The interconnect that it last sent on. Acknowledgements for any other are stale.
    pub instance: u32,
}

/// The server's own counters for one interconnect of one process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Interconnect {
    /// The address of its `MotionLayerState`; 0 if there is none, and then only `packets` is set.
    pub layer: u64,
    /// The number that the coordinator has given this interconnect.
    pub instance: u32,
    pub has_statistics: u8,
    pub is_udp: u8,
    /// It is being torn down, and `statistics` reset.
    pub is_closing: u8,
    pub padding: u8,
    /// The bytes of `ic_statistics`, which all of the process's interconnects share.
    pub statistics: [u32; 24],
    /// Chunks, bytes and tuple bytes sent, then the same received, each `motion_width` wide.
    pub motion: [u32; 12],
    pub packets: Packets,
}

impl Interconnect {
    /// Where a node of Greenplum's list of open ones keeps the next. The struct is private, so no header can
    /// tell; a wrong place leads to nothing that passes for an interconnect.
    pub const NEXT: u32 = 16;
    /// A coordinator's backend has one for each open cursor.
    pub const MAX_OPEN: usize = 16;

    /// Reads what a `ChunkTransportState` leads to.
    #[inline]
    pub fn read(&mut self, memory: &impl Memory, layout: &GreenplumLayout, transport: u64) {
        let field = |base: u64, offset: u32| base.wrapping_add(offset.into());
        let follow = |base: u64, offset: u32| memory.pointer(field(base, offset));
        let estate = follow(transport, layout.transport_estate);
        // After some errors the executor's memory is freed first.
        let is_whole = transport != 0 && follow(estate, layout.estate_transport) == transport;
        self.layer = if is_whole { follow(estate, layout.estate_motion) } else { 0 };
        self.is_udp = (memory.value(layout.interconnect_type) == Some(layout.udp_type)).into();
        self.has_statistics = 0;
        if self.layer == 0 {
            return;
        }
        let instance = field(follow(transport, layout.transport_slice_table), layout.slice_table_instance);
        self.instance = memory.value(instance).unwrap_or(0);
        let motion = bytemuck::bytes_of_mut(&mut self.motion);
        let counters = field(self.layer, layout.motion_counters);
        let is_read = if layout.motion_width == 4 {
            memory.fill(counters, &mut motion[..24])
        } else {
            memory.fill(counters, motion)
        };
        if !is_read {
            self.layer = 0;
        }
        let statistics = bytemuck::bytes_of_mut(&mut self.statistics);
        self.has_statistics = (self.is_udp != 0 && memory.fill(layout.statistics, statistics)).into();
    }
}
