//! The part of a server's inspection that only the Greenplum family has.

use yagpcc_common::{GreenplumLayout, Memory};
use yagpcc_model::{Limitation, SegmentKey};

use crate::{Inspector, Postmaster, inspect::UNSTRIPPED, layout::Lacking};

pub const SYMBOLS: &str = "GpIdentity Gp_interconnect_type Gp_role QEDtxContextInfo TeardownInterconnect am_ftshandler \
    currentSliceId getActiveMotionConns gp_command_count gp_session_id ic_statistics open_interconnect_handles \
    shmDistribTimeStamp update_process_title";

/// The places in a datagram's header that the probes read.
const HEADER: [(&str, u32); 4] =
    [("icpkthdr.icId", 24), ("icpkthdr.dstContentId", 40), ("icpkthdr.flags", 48), ("icpkthdr.seq", 56)];
const STATISTICS_SIZE: u32 = 96;

impl Inspector {
    /// With `count_packets`, the server's own interconnect counters are left alone.
    pub(super) fn greenplum(
        &self,
        postmaster: &Postmaster,
        count_packets: bool,
        gaps: &mut Vec<Limitation>,
    ) -> Result<GreenplumLayout, Lacking> {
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
        let mut found = GreenplumLayout {
            session_id: self.address("gp_session_id")?,
            command_count: self.address("gp_command_count")?,
            slice: self.address("currentSliceId")?,
            role: self.address("Gp_role")?,
            // Later versions have none, and in utility mode SQL cannot tell it. Both go by the postmaster's start.
            epoch: self
                .address("shmDistribTimeStamp")
                .ok()
                .filter(|_| !postmaster.is_in_utility_mode)
                .unwrap_or(0),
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
            estate_plan: fact("EState.es_plannedstmt")?,
            plan_generator: fact("PlannedStmt.planGen")?,
            query_desc_plan: fact("QueryDesc.plannedstmt")?,
            query_desc_rows: fact("QueryDesc.es_processed")?,
            motion_counters,
            motion_width,
            ..GreenplumLayout::default()
        };
        match self.unused_in_postmaster(self.statics().open_interconnects()) {
            Ok(address) => found.open_interconnects = address,
            Err(why) => {
                gaps.push(Limitation::new(
                    "interconnect and motion of running statements",
                    why.0,
                    UNSTRIPPED,
                ));
            }
        }
        let statistics =
            if count_packets { Err(Lacking("--count-packets is set".into())) } else { self.statistics() };
        match (statistics, self.header_size()) {
            (Ok(address), _) => found.statistics = address,
            (Err(why), Ok(size)) => {
                found.counted_header = size;
                let remedy = if count_packets { "leave it out" } else { UNSTRIPPED };
                gaps.push(Limitation::new("interconnect counters but those of packets", why.0, remedy));
            }
            (Err(why), Err(_)) => gaps.push(Limitation::new("interconnect counters", why.0, UNSTRIPPED)),
        }
        if self.global::<u8>("update_process_title") == Some(0) {
            let remedy = "set update_process_title = on";
            gaps.push(Limitation::new("lock waits on segments", "update_process_title is off", remedy));
        }
        Ok(found)
    }

    /// The postmaster moves no tuples, so what was found must begin with zeros there.
    fn unused_in_postmaster(&self, linked: Result<u64, Lacking>) -> Result<u64, Lacking> {
        let address = self.loaded(linked?);
        let is_unused = self.memory.value::<u64>(address) == Some(0);
        is_unused
            .then_some(address)
            .ok_or_else(|| Lacking("what the code leads to is in use in the postmaster".into()))
    }

    fn statistics(&self) -> Result<u64, Lacking> {
        // Most versions keep the struct private, and all that have been read have these 17 fields.
        if self.layout.get("sizeof(ICStatistics)").is_some_and(|size| size != STATISTICS_SIZE) {
            return Err(Lacking("ICStatistics does not have the known 17 fields".into()));
        }
        self.unused_in_postmaster(self.statics().interconnect_statistics())
    }

    fn header_size(&self) -> Result<u32, Lacking> {
        if HEADER.iter().any(|&(field, offset)| self.layout.get(field) != Some(offset)) {
            return Err(Lacking("icpkthdr is not laid out as known".into()));
        }
        self.layout.need("sizeof(icpkthdr)")
    }

    /// Where a running executor has its session's epoch; 0 where epochs are the postmaster's start.
    pub(super) fn dispatched_epoch(&self) -> u64 {
        let offset = self.layout.get("DtxContextInfo.distributedSnapshot.distribTransactionTimeStamp");
        self.address("QEDtxContextInfo").ok().zip(offset).map_or(0, |(base, offset)| base + u64::from(offset))
    }
}
