//! When statements have run with one plan, and for how long.

use yagpcc_model::{Metric, QueryKey, SessionKey, Timestamp};

use super::{
    bytes::{Decoder, Encoder},
    cube::Measure,
    totals::{Outcome, Sum},
};
use crate::tables::StatementRow;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PlanFacet {
    pub plan_id: u64,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, Default)]
pub struct PlanRuns {
    pub records: u64,
    pub calls: u64,
    pub elapsed: u64,
    pub first_end: Timestamp,
    pub last_end: Timestamp,
    /// The key of the one that ended last.
    pub latest: Option<QueryKey>,
}

impl PlanRuns {
    pub fn of(row: &StatementRow) -> Self {
        Self::one(row.key, row.ended, row.calls, row.metrics[Metric::Elapsed])
    }

    pub const fn one(key: QueryKey, ended: Timestamp, calls: u64, elapsed: u64) -> Self {
        Self { records: 1, calls, elapsed, first_end: ended, last_end: ended, latest: Some(key) }
    }
}

impl Measure for PlanRuns {
    type Facet = PlanFacet;

    const SUBJECT: &'static str = "plans";
    const HAS_OWNER_BLOCKS: bool = false;

    fn merge(&mut self, other: &Self) {
        self.records = self.records.saturating_add(other.records);
        self.calls = self.calls.saturating_add(other.calls);
        self.elapsed = self.elapsed.saturating_add(other.elapsed);
        self.first_end = self.first_end.min(other.first_end);
        (self.last_end, self.latest) = (self.last_end, self.latest).max((other.last_end, other.latest));
    }

    fn remove(&mut self, other: &Self) -> bool {
        self.records = self.records.saturating_sub(other.records);
        self.calls = self.calls.saturating_sub(other.calls);
        self.elapsed = self.elapsed.saturating_sub(other.elapsed);
        self.records > 0
    }

    fn records(&self) -> u64 {
        self.records
    }

    fn costs(&self) -> impl Iterator<Item = u64> {
        [self.elapsed, self.calls].into_iter()
    }

    fn encode(&self, out: &mut Encoder) {
        for number in [self.records, self.calls, self.elapsed] {
            out.number(number);
        }
        out.time(self.first_end);
        out.time(self.last_end);
        if let Some(key) = self.latest {
            for part in [key.session.epoch, key.session.id, key.ccnt] {
                out.signed(part);
            }
        }
    }

    fn decode(mut bytes: Decoder) -> Option<Self> {
        Some(Self {
            records: bytes.number()?,
            calls: bytes.number()?,
            elapsed: bytes.number()?,
            first_end: bytes.time()?,
            last_end: bytes.time()?,
            latest: Some(SessionKey { epoch: bytes.signed()?, id: bytes.signed()? }.query(bytes.signed()?)),
        })
    }

    fn encode_facet(facet: PlanFacet, out: &mut Encoder) {
        out.id(facet.plan_id);
        Sum::encode_facet(facet.outcome, out);
    }

    fn decode_facet(bytes: &mut Decoder) -> Option<PlanFacet> {
        Some(PlanFacet { plan_id: bytes.id()?, outcome: Sum::decode_facet(bytes)? })
    }

    fn template_of(facet: PlanFacet) -> Option<u64> {
        Some(facet.plan_id)
    }

    fn without_shape(facet: PlanFacet) -> PlanFacet {
        PlanFacet { plan_id: 0, ..facet }
    }
}
