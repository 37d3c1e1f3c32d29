//! Chooses each hour's costliest statements, which stay when the size limit deletes the others.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use yagpcc_model::{Metric, Timestamp};

use super::{
    blocks::{self, LEADERS, Span},
    leaders::{Class, Leaders, PER_LIST},
};
use crate::{
    backend::{Backend, WritableBackend, collect, select_time},
    error::Result,
    horizons::Horizons,
    settings::HistorySettings,
    sql::{Sql, id_list},
    sqlite::ROW_BYTES,
    tables::TEXT_ID_COLUMNS,
    tier::Tier,
};

/// The costliest statements of the whole retention take up to this many hundredths of the size limit.
const PERCENT_OF_HISTORY: u64 = 15;
const MIN_BYTES_PER_HOUR: u64 = 32 << 10;
/// A common metric has this many statements chosen for each one of another metric.
const COMMON_ADVANTAGE: usize = 4;
/// The first few by time and by CPU are kept whatever their size.
const ALWAYS_KEPT: usize = 2;

fn bytes_per_hour(settings: &HistorySettings) -> u64 {
    let hours = (settings.retention.as_secs() / 3600).max(1);
    (settings.max_bytes / 100 * PERCENT_OF_HISTORY / hours).max(MIN_BYTES_PER_HOUR)
}

/// When the candidates ended, the most valuable first.
fn candidates(leaders: &Leaders) -> Vec<Timestamp> {
    let common = Metric::COMMON.map(|(_, metric)| metric);
    let lists = common.iter().map(|&metric| (Class::Single, metric, 1));
    let lists = lists.chain([(Class::Failed, Metric::Elapsed, 1)]);
    let lists = lists.chain(Metric::ALL.iter().map(|&metric| (Class::Single, metric, COMMON_ADVANTAGE)));
    let mut ranked = Vec::with_capacity(Metric::COUNT * PER_LIST);
    for (class, metric, stride) in lists {
        ranked.extend(
            leaders
                .list(class, metric)
                .iter()
                .enumerate()
                .map(|(rank, leader)| (rank * stride, leader.ended)),
        );
    }
    ranked.sort_by_key(|&(rank, _)| rank);
    let mut seen = HashSet::default();
    ranked.into_iter().map(|(_, ended)| ended).filter(|&ended| seen.insert(ended)).collect()
}

/// The condition on `statements` or `slices` that a row of an hour ended at one of these times.
fn ended_at(sql: &mut Sql, hour: &Range<Timestamp>, times: &[Timestamp], backend: &dyn Backend) -> String {
    let ended = backend.unindexed("ended");
    let times = sql.bind_all(times.iter().copied());
    format!("ended in ({times}) and {ended} >= {} and {ended} < {}", sql.bind(hour.start), sql.bind(hour.end))
}

const IS_SINGLE: &str = "histogram is null and depth = 0";

/// What the statements that ended at one time take.
#[derive(Default)]
struct Footprint {
    row_bytes: u64,
    texts: Vec<i64>,
}

fn footprints(
    backend: &mut dyn Backend,
    hour: &Range<Timestamp>,
    times: &[Timestamp],
) -> Result<HashMap<Timestamp, Footprint>> {
    let mut footprints = HashMap::<_, Footprint>::default();
    let select = Sql::build(|sql| {
        let ids = TEXT_ID_COLUMNS.join(", ");
        format!(
            "select ended, {ids} from statements where {} and {IS_SINGLE}",
            ended_at(sql, hour, times, backend)
        )
    });
    backend.query(&select, &mut |mut row| {
        let footprint = footprints.entry(row.read()).or_default();
        footprint.row_bytes += ROW_BYTES as u64;
        footprint.texts.extend(TEXT_ID_COLUMNS.iter().filter_map(|_| row.read::<Option<i64>>()));
    })?;
    let select = Sql::build(|sql| {
        format!(
            "select ended, count(*) from slices where {} group by ended",
            ended_at(sql, hour, times, backend)
        )
    });
    backend.query(&select, &mut |mut row| {
        if let Some(footprint) = footprints.get_mut(&row.read()) {
            footprint.row_bytes += ROW_BYTES as u64 * row.read::<u64>();
        }
    })?;
    Ok(footprints)
}

/// The statements that mark an hour's costliest, as far as it has been rolled up.
fn choose(backend: &mut dyn Backend, hour: &Range<Timestamp>, budget: u64) -> Result<Vec<Sql>> {
    let mut leaders = Leaders::default();
    blocks::read(backend, LEADERS, hour, |row| leaders.merge(&Leaders::decode(&row.data, row.began, None)))?;
    let candidates = candidates(&leaders);
    let footprints =
        if candidates.is_empty() { HashMap::default() } else { footprints(backend, hour, &candidates)? };
    if footprints.is_empty() {
        return Ok(Vec::new());
    }
    let all_texts = id_list(footprints.values().flat_map(|footprint| &footprint.texts).copied().chain([0]));
    let costliest = Tier::Costliest.number();
    let select =
        format!("select id, length(text) from texts where id in ({all_texts}) and tier < {costliest}");
    let sizes = collect(backend, &Sql::plain(select), |mut row| (row.read::<i64>(), row.read::<u64>()))?;
    let mut unkept_texts: HashMap<_, _> = sizes.into_iter().collect();

    let mut chosen = Vec::new();
    let mut texts = vec![0];
    let mut spent = 0;
    for (rank, ended) in candidates.into_iter().enumerate() {
        let Some(footprint) = footprints.get(&ended) else { continue };
        let bytes =
            footprint.row_bytes + footprint.texts.iter().filter_map(|id| unkept_texts.get(id)).sum::<u64>();
        if rank < ALWAYS_KEPT || spent + bytes <= budget {
            spent += bytes;
            chosen.push(ended);
            texts.extend(footprint.texts.iter().filter(|id| unkept_texts.remove(id).is_some()));
        }
    }
    if chosen.is_empty() {
        return Ok(Vec::new());
    }
    Ok(vec![
        Sql::build(|sql| {
            let chosen = ended_at(sql, hour, &chosen, backend);
            format!(
                "update statements set is_costliest = 1 where {chosen} and {IS_SINGLE} and is_costliest is null"
            )
        }),
        Sql::plain(format!("update texts set tier = {costliest} where id in ({})", id_list(texts))),
    ])
}

/// Chooses the costliest of the next hour that has any, and moves `Horizons::chosen_until` past it, or as far into
/// it as has been rolled up.
pub fn step(
    backend: &mut dyn WritableBackend,
    horizons: &Horizons,
    settings: &HistorySettings,
) -> Result<()> {
    let waiting = Span::FiveMinutes.floor(horizons.chosen_until)..horizons.rolled_until;
    let first = Sql::build(|sql| {
        format!("select min(began) from rollups where {}", blocks::starting_in(sql, LEADERS, &waiting))
    });
    let mut changes = Vec::new();
    let mut until = horizons.rolled_until;
    if let Some(first) = select_time(backend, &first)? {
        let hour = Span::Hour.around(first);
        changes = choose(backend, &hour, bytes_per_hour(settings))?;
        until = until.min(hour.end);
    }
    changes.push(Horizons::advance("chosen_until", until));
    backend.apply(&changes)
}
