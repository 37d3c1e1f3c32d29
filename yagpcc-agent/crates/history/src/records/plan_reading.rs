//! Stores the last reading of a statement's plan as three texts of JSON, and makes a reading of them again.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use yagpcc_model::{
    NodeReadings, SegmentWork, Statement, Timestamp,
    plan::{PlanReading, PlanSums, PlanTree},
};

use super::texts::TextSet;
use crate::tier::Tier;

#[derive(Serialize, Deserialize)]
struct StoredFigures {
    /// Nanoseconds since 1970.
    read_at: i64,
    /// The bytes of all processes' [`NodeReadings`], in Base64.
    nodes: String,
}

#[derive(Default)]
pub struct ReadingIds {
    pub tree: Option<i64>,
    pub figures: Option<i64>,
    pub tables: Option<i64>,
}

/// Adds the texts of a statement's reading, if it has one.
pub fn add(statement: &Statement, texts: &mut TextSet, tier: Tier) -> Option<ReadingIds> {
    let reading = statement.plan.as_ref()?.reading.as_ref()?;
    let no_work = SegmentWork::default();
    let work = statement.segment_work().unwrap_or(&no_work);
    let all = reading.all_figures(work, statement.key.ccnt);
    let tables = PlanSums::new(&reading.tree, &all, work).tables(work, &statement.metrics, statement.status);
    let figures = StoredFigures { read_at: reading.read_at.0, nodes: BASE64_STANDARD.encode(all.0) };
    let tables = if tables.is_empty() { String::new() } else { serde_json::to_string(&tables).ok()? };
    Some(ReadingIds {
        tree: texts.add(serde_json::to_string(&*reading.tree).ok()?, tier),
        figures: texts.add(serde_json::to_string(&figures).ok()?, tier),
        tables: texts.add(tables, tier),
    })
}

/// Makes a reading of its texts. `None` if there are none, or somebody has edited them into something else.
pub fn parse_reading(tree: &str, figures: &str) -> Option<PlanReading> {
    let tree = serde_json::from_str(tree).ok().filter(PlanTree::is_well_formed)?;
    let figures: StoredFigures = serde_json::from_str(figures).ok()?;
    Some(PlanReading {
        tree: Arc::new(tree),
        figures: NodeReadings(BASE64_STANDARD.decode(figures.nodes).ok()?),
        read_at: Timestamp(figures.read_at),
    })
}
