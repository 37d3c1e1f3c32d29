//! The part of a server's inspection that only the Greenplum family has.

use std::sync::Arc;

use yagpcc_common::{GreenplumLayout, Memory};
use yagpcc_model::{Limitation, SegmentKey, Timestamp};

use super::{
    epoch::EpochReader,
    loaded::{LoadedServer, USE_UNSTRIPPED},
};
use crate::{binary::Address, discovery::Postmaster, layout::Lacking, product::EpochSource};

/// Every symbol that only the inspection of Greenplum asks for.
pub const SYMBOLS: &str = "CurrentMotionIPCLayer GpIdentity Gp_interconnect_type Gp_role QEDtxContextInfo TeardownInterconnect \
    am_ftshandler currentSliceId getActiveMotionConns gp_command_count gp_session_id ic_statistics open_interconnect_handles \
    shmDistribTimeStamp update_process_title PMAcceptingConnectionsStartTime optimizer";

/// The places in a datagram's header that the probes read.
const HEADER_FIELDS: [(&str, u32); 4] =
    [("icpkthdr.icId", 24), ("icpkthdr.dstContentId", 40), ("icpkthdr.flags", 48), ("icpkthdr.seq", 56)];
/// The sizes of the headers that are known to have those places, for a server whose layout cannot say.
/// The longer one has two times and a count of retries at its end.
const KNOWN_HEADER_SIZES: [u32; 2] = [64, 88];
/// The size of `ICStatistics` with its 17 known fields.
const STATISTICS_SIZE: u32 = 96;

const USE_KNOWN_INTERCONNECT: &str =
    "use the interconnect udpifc, tcp or proxy, and a layout that was made from the server's own headers";

/// Where the interconnect's figures should come from.
#[derive(Clone, Copy)]
pub enum InterconnectCounters {
    /// The server's own `ic_statistics` if it can be found, and otherwise packets.
    Server,
    /// The packets that the probes count, as `--count-packets` asks.
    Packets,
}

impl LoadedServer {
    /// Finds what the probes read only in Greenplum, and notes what has to be gone without.
    pub(super) fn inspect_greenplum(
        &self,
        postmaster: &Postmaster,
        counters: InterconnectCounters,
        limitations: &mut Vec<Limitation>,
    ) -> Result<GreenplumLayout, Lacking> {
        let mut layout = self.greenplum_essentials(postmaster)?;
        self.inspect_interconnect(&mut layout, counters, limitations);
        if self.global::<u8>("update_process_title") == Some(0) {
            let remedy = "set update_process_title = on";
            limitations.push(Limitation::new(
                "lock waits on segments",
                "update_process_title is off",
                remedy,
            ));
        }
        Ok(layout)
    }

    fn inspect_interconnect(
        &self,
        layout: &mut GreenplumLayout,
        counters: InterconnectCounters,
        limitations: &mut Vec<Limitation>,
    ) {
        if let Err(why) = self.check_interconnect_module() {
            limitations.push(Limitation::new(
                "motion and interconnect counters",
                why.0,
                USE_KNOWN_INTERCONNECT,
            ));
            return;
        }
        if let Err(why) = self.find_open_interconnects(layout) {
            let what = "interconnect and motion of running statements";
            limitations.push(Limitation::new(what, why.0, USE_UNSTRIPPED));
        }
        match counters {
            InterconnectCounters::Server => match self.interconnect_statistics() {
                Ok(address) => layout.statistics = address,
                Err(why) => limitations.push(self.count_packets_instead(layout, why, USE_UNSTRIPPED)),
            },
            InterconnectCounters::Packets => {
                let why = Lacking("--count-packets is set".into());
                limitations.push(self.count_packets_instead(layout, why, "leave it out"));
            }
        }
    }

    /// Checks that a server whose interconnect is a module uses one of the tables that were found in it.
    pub(super) fn check_interconnect_module(&self) -> Result<(), Lacking> {
        let Some(module) = self.binary.interconnect_module()? else { return Ok(()) };
        let current = self.global::<u64>("CurrentMotionIPCLayer");
        let is_current =
            |&linked: &u64| Some(self.relocate(Address { file: module.file, linked })) == current;
        if !module.tables.iter().any(is_current) {
            return Err(Lacking("the server uses an interconnect that is not in interconnect.so".into()));
        }
        Ok(())
    }

    fn find_open_interconnects(&self, layout: &mut GreenplumLayout) -> Result<(), Lacking> {
        let list = self.statics().open_interconnects()?;
        layout.open_interconnects = self.unused_in_postmaster(list.head)?;
        layout.next_interconnect = list.next;
        Ok(())
    }

    /// The addresses and offsets that the probes cannot follow Greenplum without.
    fn greenplum_essentials(&self, postmaster: &Postmaster) -> Result<GreenplumLayout, Lacking> {
        let identity = self.global("GpIdentity").map(|[dbid, index]: [i32; 2]| SegmentKey { index, dbid });
        if identity != postmaster.segment {
            return Err(Lacking(
                "its gp_dbid and gp_contentid are not those in its data directory's settings".into(),
            ));
        }
        let fact = |name| self.layout.need(name);
        let motion_counters = fact("MotionLayerState.stat_total_chunks_sent")?;
        let motion_width = fact("MotionLayerState.stat_total_bytes_sent")?.wrapping_sub(motion_counters);
        if !matches!(motion_width, 4 | 8)
            || fact("MotionLayerState.stat_tuple_bytes_recvd")?.wrapping_sub(motion_counters)
                != 5 * motion_width
        {
            return Err(Lacking("the counters in MotionLayerState are not six in a row".into()));
        }
        let epoch = match self.product.epoch {
            // In utility mode SQL cannot tell the timestamp, so the postmaster's start serves there too.
            EpochSource::DistributedTimestamp if !postmaster.is_in_utility_mode => {
                self.address("shmDistribTimeStamp").unwrap_or(0)
            }
            _ => 0,
        };
        Ok(GreenplumLayout {
            session_id: self.address("gp_session_id")?,
            command_count: self.address("gp_command_count")?,
            slice: self.address("currentSliceId")?,
            role: self.address("Gp_role")?,
            epoch,
            accepting_since: self.address("PMAcceptingConnectionsStartTime").unwrap_or(0),
            optimizer: self.address("optimizer").unwrap_or(0),
            dispatch_role: fact("GP_ROLE_DISPATCH").unwrap_or(u32::MAX),
            start_time: self.address("PgStartTime")?,
            am_fts_handler: self.address("am_ftshandler")?,
            interconnect_type: self.address("Gp_interconnect_type")?,
            execute_role: fact("GP_ROLE_EXECUTE")?,
            udp_type: fact("INTERCONNECT_TYPE_UDPIFC")?,
            transport_estate: fact("ChunkTransportState.estate")?,
            transport_slice_table: fact("ChunkTransportState.sliceTable")?,
            slice_table_instance: fact("SliceTable.ic_instance_id")?,
            estate_transport: fact("EState.interconnect_context")?,
            estate_motion: fact("EState.motionlayer_context")?,
            plan_generator: fact("PlannedStmt.planGen")?,
            query_desc_plan: fact("QueryDesc.plannedstmt")?,
            query_desc_rows: fact("QueryDesc.es_processed")?,
            motion_counters,
            motion_width,
            ..GreenplumLayout::default()
        })
    }

    /// Has the probes count packets, if their header is as known. Returns what is lost by not reading
    /// the server's own counters.
    fn count_packets_instead(&self, layout: &mut GreenplumLayout, why: Lacking, remedy: &str) -> Limitation {
        let size = match self.header_size() {
            Ok(size) => size,
            Err(unknown) => {
                let why = format!("{why}, and packets cannot be counted because {unknown}");
                return Limitation::new("interconnect counters", why, remedy);
            }
        };
        layout.counted_header = size;
        Limitation::new("interconnect counters but those of packets", why.0, remedy)
    }

    /// Relocates an interconnect's variable, and checks it. The postmaster moves no tuples, so the
    /// variable must begin with zeros there.
    fn unused_in_postmaster(&self, linked: Address) -> Result<u64, Lacking> {
        let address = self.relocate(linked);
        if self.memory.value::<u64>(address) != Some(0) {
            return Err(Lacking("what the code leads to is in use in the postmaster".into()));
        }
        Ok(address)
    }

    /// The address of the server's own interconnect counters.
    fn interconnect_statistics(&self) -> Result<u64, Lacking> {
        // Most versions keep the struct private, and all that have been read have these 17 fields.
        if self.layout.get("sizeof(ICStatistics)").is_some_and(|size| size != STATISTICS_SIZE) {
            return Err(Lacking("ICStatistics does not have the known 17 fields".into()));
        }
        self.unused_in_postmaster(self.statics().interconnect_statistics()?)
    }

    /// The size of a datagram's header, if the fields that the probes read are where they expect them.
    fn header_size(&self) -> Result<u32, Lacking> {
        if self.layout.get("sizeof(icpkthdr)").is_none() {
            return self.header_size_in_code();
        }
        if HEADER_FIELDS.iter().any(|&(field, offset)| self.layout.get(field) != Some(offset)) {
            return Err(Lacking("icpkthdr is not laid out as known".into()));
        }
        self.layout.need("sizeof(icpkthdr)")
    }

    /// [`Self::header_size`] for a server that has `icpkthdr` in no installed header file.
    fn header_size_in_code(&self) -> Result<u32, Lacking> {
        match self.binary.interconnect_module()?.and_then(|module| module.header_size) {
            Some(size) if KNOWN_HEADER_SIZES.contains(&size) => Ok(size),
            Some(size) => Err(Lacking(format!("icpkthdr has {size} bytes, which no known version has"))),
            None => Err(Lacking("the size of icpkthdr is neither in the layout nor in the code".into())),
        }
    }

    pub(super) fn epoch_reader(
        &self,
        postmaster: &Postmaster,
        layout: &GreenplumLayout,
        started: Timestamp,
    ) -> EpochReader {
        let started = started.epoch();
        if layout.epoch != 0 {
            EpochReader::Kept { postmaster: self.memory, pointer: layout.epoch, started }
        } else if postmaster.has_epoch_of_shared_memory() {
            EpochReader::SharedMemoryTime {
                postmaster: postmaster.clone().into(),
                latest: Arc::new(started.into()),
            }
        } else {
            EpochReader::Fixed(started)
        }
    }

    /// Where a running executor has its session's epoch; 0 where epochs are the postmaster's start.
    pub(super) fn dispatched_epoch(&self) -> u64 {
        let offset = self.layout.get("DtxContextInfo.distributedSnapshot.distribTransactionTimeStamp");
        match (self.address("QEDtxContextInfo"), offset) {
            (Ok(base), Some(offset)) => base + u64::from(offset),
            _ => 0,
        }
    }
}
