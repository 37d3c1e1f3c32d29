//! The table `shapes`, which keeps the templates that blocks name for as long as the blocks last.

use std::collections::BTreeMap;

use foldhash::HashSet;
use yagpcc_model::Timestamp;

use crate::{
    backend::{Backend, collect},
    error::Result,
    sql::{Sql, comma_list, id_list},
    tier::RollupTier,
};

const IDS_PER_STATEMENT: usize = 2000;
const TEXTS_PER_STATEMENT: usize = 100;
/// Roughly what a row takes besides its text, with its index.
const ROW_BYTES: usize = 60;

fn id_lists(ids: impl IntoIterator<Item = u64>) -> Vec<String> {
    let ids: Vec<_> = ids.into_iter().map(u64::cast_signed).collect();
    ids.chunks(IDS_PER_STATEMENT).map(|chunk| id_list(chunk.iter().copied())).collect()
}

/// The statement that makes stored templates last as long as a block of this tier that ends at `until`.
fn prolong(ids: &str, tier: RollupTier, until: Timestamp) -> Sql {
    let tier = tier.number();
    Sql::build(|sql| {
        let until = sql.bind(until);
        format!(
            "update shapes set needed_until = case when needed_until < {until} then {until} else needed_until end, \
               tier = case when tier < {tier} then {tier} else tier end \
             where id in ({ids}) and (needed_until < {until} or tier < {tier})"
        )
    })
}

/// The statements that keep these templates for a block. Those that `shapes` lacks are taken from `texts`.
pub fn keep(ids: HashSet<u64>, tier: RollupTier, until: Timestamp) -> Vec<Sql> {
    let mut changes = Vec::new();
    for ids in id_lists(ids) {
        changes.push(prolong(&ids, tier, until));
        changes.push(Sql::build(|sql| {
            format!(
                "insert into shapes (id, needed_until, tier, bytes, text) \
                 select id, {}, {}, length(text) + {ROW_BYTES}, text from texts \
                 where id in ({ids}) and not exists (select 1 from shapes where shapes.id = texts.id)",
                sql.bind(until),
                tier.number(),
            )
        }));
    }
    changes
}

/// The statements that keep the templates of new moments, whose statements may be in no row yet.
pub fn keep_new(
    backend: &mut dyn Backend,
    mut templates: BTreeMap<u64, &str>,
    until: Timestamp,
) -> Result<Vec<Sql>> {
    let mut expiring = Vec::new();
    for ids in id_lists(templates.keys().copied()) {
        let select = Sql::plain(format!("select id, needed_until from shapes where id in ({ids})"));
        for (id, needed_until) in
            collect(backend, &select, |mut row| (row.read_id(), row.read::<Timestamp>()))?
        {
            templates.remove(&id);
            if needed_until < until {
                expiring.push(id);
            }
        }
    }
    let tier = RollupTier::Minutes;
    let mut changes: Vec<_> = id_lists(expiring).iter().map(|ids| prolong(ids, tier, until)).collect();
    let missing: Vec<_> = templates.into_iter().collect();
    for chunk in missing.chunks(TEXTS_PER_STATEMENT) {
        // A write whose outcome was unknown may have stored them since.
        let ids = id_list(chunk.iter().map(|(id, _)| id.cast_signed()));
        changes.push(Sql::plain(format!("delete from shapes where id in ({ids})")));
        changes.push(Sql::build(|sql| {
            let until = sql.bind(until);
            let rows = chunk.iter().map(|&(id, text)| {
                let bytes = text.len() + ROW_BYTES;
                format!(
                    "({}, {until}, {}, {bytes}, {})",
                    id.cast_signed(),
                    tier.number(),
                    sql.bind(text.to_owned())
                )
            });
            format!("insert into shapes (id, needed_until, tier, bytes, text) values {}", comma_list(rows))
        }));
    }
    Ok(changes)
}
