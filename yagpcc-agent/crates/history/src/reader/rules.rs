//! Reads the rules' hits, and the profiles that rules have taken.

use std::ops::Range;

use yagpcc_model::{HitOutcome, QueryKey, RuleHit, Timestamp};

use super::{
    connection::Reader,
    event_filter::and_session,
    filter::{and_among, during},
};
use crate::{
    error::Result,
    events::rules::{HitRow, ProfileRow, RULE_HITS, RULE_PROFILES, StoredProfile},
    sql::Sql,
};

/// The hits of one rule that have had one outcome.
#[derive(Clone, Debug)]
pub struct HitCount {
    pub rule: String,
    pub outcome: HitOutcome,
    pub count: u64,
    pub last: Timestamp,
}

impl Reader {
    fn read_hits(&mut self, clauses: Sql) -> Result<Vec<RuleHit>> {
        let select = format!("select {} from rule_hits {}", RULE_HITS.table.column_list(), clauses.text);
        self.collect(&clauses.with_text(select), |mut row| row.read::<HitRow>().into_hit())
    }

    /// Lists the hits of a period, the newest first. With no names, they are those of all rules.
    pub fn rule_hits(
        &mut self,
        period: &Range<Timestamp>,
        names: &[String],
        limit: usize,
    ) -> Result<Vec<RuleHit>> {
        self.cover_events(period, &[&RULE_HITS])?;
        self.read_hits(Sql::build(|sql| {
            let chosen = during(sql, "taken", period) + &and_among(sql, "rule_name", names.iter().cloned());
            format!("where {chosen} order by taken desc limit {limit}")
        }))
    }

    pub fn rule_hit_counts(&mut self, period: &Range<Timestamp>) -> Result<Vec<HitCount>> {
        let select = Sql::build(|sql| {
            format!(
                "select rule_name, outcome, count(*), max(taken) from rule_hits where {} group by rule_name, outcome",
                during(sql, "taken", period)
            )
        });
        self.collect(&select, |mut row| HitCount {
            rule: row.read(),
            outcome: HitOutcome::named(&row.read::<String>()).unwrap_or(HitOutcome::Failed),
            count: row.read(),
            last: row.read(),
        })
    }

    /// The first hits on one statement, in order.
    pub fn rule_hits_on(&mut self, key: QueryKey, limit: usize) -> Result<Vec<RuleHit>> {
        self.read_hits(Sql::build(|sql| {
            let ccnt = sql.bind(key.ccnt);
            let of_session = and_session(sql, "ssid", Some(key.session));
            format!("where ccnt = {ccnt}{of_session} order by taken limit {limit}")
        }))
    }

    pub fn rule_profile(&mut self, id: u64) -> Result<Option<StoredProfile>> {
        let select = Sql::build(|sql| {
            let columns = RULE_PROFILES.table.column_list();
            format!("select {columns} from rule_profiles where profile_id = {}", sql.bind(id))
        });
        Ok(self.collect(&select, |mut row| row.read::<ProfileRow>().into_profile())?.pop())
    }
}
