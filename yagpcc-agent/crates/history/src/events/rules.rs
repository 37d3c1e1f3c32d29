//! The tables `rule_hits` and `rule_profiles`.

use std::{borrow::Cow, sync::Arc};

use serde::{Deserialize, Serialize};
use yagpcc_model::{Bound, FigureUnit, HitFigure, HitOutcome, Owner, QueryKey, RuleHit, Timestamp};

use super::{
    Event, EventTable,
    cells::{OwnerCells, SqlCells},
};
use crate::tables::{Table, columns, columns_of};

static HITS_TABLE: Table = Table::new("rule_hits", &["ssid", "tmid", "taken"], columns_of::<HitRow>);
pub static RULE_HITS: EventTable = EventTable {
    table: &HITS_TABLE,
    time_column: "taken",
    bytes: "180 + length(query_text) + length(figures) + length(reason)",
    half_shares: 1,
};

static PROFILES_TABLE: Table = Table::new("rule_profiles", &["profile_id"], columns_of::<ProfileRow>);
pub static RULE_PROFILES: EventTable = EventTable {
    table: &PROFILES_TABLE,
    time_column: "ended",
    bytes: "80 + length(summary) + length(stacks)",
    half_shares: 1,
};

/// At the size limit, the hits that have changed nothing go first.
const IMPORTANCE_OF_A_NOTICE: u32 = 0;
const IMPORTANCE_OF_AN_ACTION: u32 = 4;

columns! {
    pub struct HitRow {
        taken: Timestamp,
        key: QueryKey,
        pid: i32,
        rule_name: String,
        action: String,
        outcome: String,
        reason: String,
        figures: String,
        owner: OwnerCells,
        client_address: String,
        sql: SqlCells,
        profile_id: Option<u64>,
        importance: u32,
    }
}

columns! {
    pub struct ProfileRow<'a> {
        profile_id: u64,
        ended: Timestamp,
        key: QueryKey,
        summary: Cow<'a, [u8]>,
        stacks: Cow<'a, [u8]>,
        importance: u32,
    }
}

/// A profile that a rule has taken. History keeps its two parts as it is given them.
#[derive(Clone, Debug)]
pub struct StoredProfile {
    pub id: u64,
    pub key: QueryKey,
    pub ended: Timestamp,
    pub summary: Vec<u8>,
    pub stacks: Vec<u8>,
}

/// An item of the JSON array in the column `figures`.
#[derive(Serialize, Deserialize)]
struct StoredFigure {
    name: String,
    value: f64,
    threshold: f64,
    unit: String,
    bound: String,
}

fn figures_to_json(figures: &[HitFigure]) -> String {
    let stored = figures.iter().map(|figure| StoredFigure {
        name: figure.name.clone(),
        value: figure.value,
        threshold: figure.threshold,
        unit: figure.unit.name().into(),
        bound: figure.bound.name().into(),
    });
    serde_json::to_string(&stored.collect::<Vec<_>>()).unwrap_or_default()
}

fn figures_from_json(json: &str) -> Vec<HitFigure> {
    let stored: Vec<StoredFigure> = serde_json::from_str(json).unwrap_or_default();
    let figures = stored.into_iter().map(|figure| HitFigure {
        name: figure.name,
        value: figure.value,
        threshold: figure.threshold,
        unit: FigureUnit::named(&figure.unit).unwrap_or_default(),
        bound: Bound::named(&figure.bound).unwrap_or_default(),
    });
    figures.collect()
}

pub fn hit_event(hit: &RuleHit) -> Event {
    let has_acted = hit.outcome == HitOutcome::Done && hit.action != "notify";
    let row = HitRow {
        taken: hit.time,
        key: hit.key,
        pid: hit.pid,
        rule_name: hit.rule.clone(),
        action: hit.action.clone(),
        outcome: hit.outcome.name().into(),
        reason: hit.reason.clone(),
        figures: figures_to_json(&hit.figures),
        owner: OwnerCells::of(&hit.owner),
        client_address: hit.owner.client_address.clone(),
        sql: SqlCells::of(&hit.sql),
        profile_id: Some(hit.profile_id).filter(|&id| id != 0),
        importance: if has_acted { IMPORTANCE_OF_AN_ACTION } else { IMPORTANCE_OF_A_NOTICE },
    };
    Event::new(&RULE_HITS, row)
}

pub fn profile_event(profile: StoredProfile) -> Event {
    let row = ProfileRow {
        profile_id: profile.id,
        ended: profile.ended,
        key: profile.key,
        summary: profile.summary.into(),
        stacks: profile.stacks.into(),
        importance: IMPORTANCE_OF_AN_ACTION,
    };
    Event::new(&RULE_PROFILES, row)
}

impl HitRow {
    pub fn into_hit(self) -> RuleHit {
        let owner = Arc::unwrap_or_clone(self.owner.into_owner());
        RuleHit {
            time: self.taken,
            rule: self.rule_name,
            action: self.action,
            outcome: HitOutcome::named(&self.outcome).unwrap_or(HitOutcome::Failed),
            reason: self.reason,
            key: self.key,
            pid: self.pid,
            owner: Arc::new(Owner { client_address: self.client_address, ..owner }),
            sql: self.sql.into_sql(),
            figures: figures_from_json(&self.figures),
            profile_id: self.profile_id.unwrap_or(0),
        }
    }
}

impl ProfileRow<'_> {
    pub fn into_profile(self) -> StoredProfile {
        StoredProfile {
            id: self.profile_id,
            key: self.key,
            ended: self.ended,
            summary: self.summary.into_owned(),
            stacks: self.stacks.into_owned(),
        }
    }
}
