//! Gives the rows of an earlier version the shapes that their texts have today.
//!
//! The ids in use are gone through in order, a batch at a time, and `horizons.reshaped_through` says how far. A row
//! that has been given its new id is not found again, so the work can stop after any transaction. The old templates
//! stay in `texts` until they expire, since one can also be the text of a statement.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use yagpcc_model::{
    Timestamp,
    sql::{Analyzer, Reshaped, Shape, reshape_template},
};

use crate::{
    backend::{Backend, WritableBackend, collect},
    error::Result,
    horizons::Horizons,
    sql::{Sql, comma_list, id_list},
    tables::{SESSIONS, STATEMENTS, Table},
};

/// How long one call works. The records that wait are written in between.
const MAX_WORK_TIME: Duration = Duration::from_millis(400);
/// The most ids in a batch.
const MAX_BATCH_IDS: usize = 2000;
/// A batch ends early when its templates pass this size. That of a bulk insert can have 100 kB.
const MAX_BATCH_BYTES: usize = 4 << 20;
/// How many texts one statement reads or inserts.
const TEXTS_AT_ONCE: usize = 100;
/// How many rows one transaction changes, unless more than that have one id and one time.
const ROWS_AT_ONCE: usize = 2000;

/// Does a short while's work, and returns whether all is done. Nothing is rolled up until then.
pub fn advance(backend: &mut dyn WritableBackend) -> Result<bool> {
    let began = Instant::now();
    advance_while(backend, &mut || began.elapsed() < MAX_WORK_TIME)
}

/// Makes at least one transaction, and more while `may_go_on`. Returns whether all is done.
pub fn advance_while(backend: &mut dyn WritableBackend, may_go_on: &mut dyn FnMut() -> bool) -> Result<bool> {
    while let Some(through) = Horizons::read(backend)?.reshaped_through {
        let batch = OldShapes::after(backend, through)?;
        for table in [&STATEMENTS, &SESSIONS] {
            while let Some(renaming) = batch.next_renaming(backend, table)? {
                let changes = renaming.changes(backend, table, &batch)?;
                backend.apply(&changes)?;
                if !may_go_on() {
                    return Ok(false);
                }
            }
        }
        // Another agent that shares a warehouse may have got further meanwhile.
        backend.apply(&[Sql::build(|sql| {
            let (last, through) = (sql.bind(batch.last_id), sql.bind(through));
            format!("update horizons set reshaped_through = {last} where reshaped_through = {through}")
        })])?;
        if batch.last_id.is_some() && !may_go_on() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Returns these ids, and those that their shapes have been given since.
pub fn resolve(backend: &mut dyn Backend, ids: &[u64]) -> Result<Vec<u64>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let old_ids = id_list(ids.iter().map(|id| id.cast_signed()));
    let select =
        Sql::plain(format!("select distinct new_id from renamed_shapes where old_id in ({old_ids})"));
    let mut all = collect(backend, &select, |mut row| row.read_id())?;
    all.extend(ids);
    Ok(all)
}

/// How long a row of `texts` is kept.
#[derive(Clone, Copy, Default)]
struct TextNeed {
    until: Timestamp,
    tier: i64,
}

/// A stored shape whose rows may get another.
struct OldShape {
    reshaped: Reshaped,
    need: TextNeed,
}

/// A batch of the ids in use.
#[derive(Default)]
struct OldShapes {
    /// The stored shapes whose ids change or may change, by their old ids.
    by_id: BTreeMap<i64, OldShape>,
    /// The last one that was looked at. It is `None` if none was left.
    last_id: Option<i64>,
}

/// What decides the shape of a row, and where the row is in the order of the work.
struct ShapedRow {
    query_id: i64,
    time: Timestamp,
    text_id: Option<i64>,
}

impl OldShapes {
    /// The batch that follows an id.
    fn after(backend: &mut dyn Backend, through: i64) -> Result<Self> {
        let mut ids = BTreeSet::new();
        for table in [STATEMENTS.name, SESSIONS.name] {
            let select = Sql::build(|sql| {
                let through = sql.bind(through);
                format!(
                    "select distinct query_id from {table} where query_id > {through} order by 1 limit {MAX_BATCH_IDS}"
                )
            });
            ids.extend(collect(backend, &select, |mut row| row.read::<i64>())?);
        }
        let ids: Vec<_> = ids.into_iter().take(MAX_BATCH_IDS).collect();
        let mut batch = Self::default();
        let mut bytes = 0;
        for some in ids.chunks(TEXTS_AT_ONCE) {
            let select = format!(
                "select id, needed_until, tier, text from texts where id in ({})",
                id_list(some.to_vec())
            );
            backend.query(&Sql::plain(select), &mut |mut row| {
                let id = row.read();
                let need = TextNeed { until: row.read(), tier: row.read() };
                let template: String = row.read();
                bytes += template.len();
                let mut reshaped = reshape_template(&template);
                reshaped.shape.take_if(|shape| shape.id.cast_signed() == id);
                if reshaped.shape.is_some() || reshaped.text_ending.is_some() {
                    batch.by_id.insert(id, OldShape { reshaped, need });
                }
            })?;
            batch.last_id = some.last().copied();
            if bytes > MAX_BATCH_BYTES {
                break;
            }
        }
        Ok(batch)
    }

    /// The condition that a row which has one of these ids may change. A bucket has no text but its template.
    fn may_change(&self, ids: &[i64]) -> String {
        let only_by_text: Vec<_> =
            ids.iter().copied().filter(|id| self.by_id[id].reshaped.shape.is_none()).collect();
        let has_id = format!("query_id in ({})", id_list(ids.to_vec()));
        if only_by_text.is_empty() {
            return has_id;
        }
        format!("{has_id} and (query_id not in ({}) or text_id <> query_id)", id_list(only_by_text))
    }

    /// What becomes of the first rows of a table that have yet to change. It is `None` if there are none.
    fn next_renaming(&self, backend: &mut dyn Backend, table: &Table) -> Result<Option<Renaming>> {
        if self.by_id.is_empty() {
            return Ok(None);
        }
        let time = table.time_column();
        let condition = self.may_change(&self.by_id.keys().copied().collect::<Vec<_>>());
        let mut limit = ROWS_AT_ONCE;
        loop {
            let select = format!(
                "select query_id, {time}, text_id from {} where {condition} order by 1, 2 limit {limit}",
                table.name
            );
            let mut rows = collect(backend, &Sql::plain(select), |mut row| ShapedRow {
                query_id: row.read(),
                time: row.read(),
                text_id: row.read(),
            })?;
            let is_all = rows.len() < limit;
            if !is_all && let Some(last) = rows.pop() {
                // More rows may have this id and time, and an update could not tell them from those that were read.
                rows.retain(|row| (row.query_id, row.time) != (last.query_id, last.time));
            }
            let renaming = Renaming::of(backend, self, &rows)?;
            if renaming.is_some() || is_all {
                return Ok(renaming);
            }
            // These rows stay as they are, as does a block whose code was masked whole.
            limit *= 4;
        }
    }
}

/// The new shapes of the rows that one transaction changes.
#[derive(Default)]
struct Renaming {
    /// The new id of the rows that have an old id and a text.
    by_text: BTreeMap<(i64, i64), i64>,
    /// The new id of the other rows that have an old id.
    by_template: BTreeMap<i64, i64>,
    /// The new templates, by their ids.
    templates: BTreeMap<i64, String>,
    /// The old id and the time of the last row. Later rows with that id are left for the next transaction.
    last: (i64, Timestamp),
}

impl Renaming {
    /// Works out the shapes of some rows, which are in order. It is `None` if none of them changes.
    fn of(backend: &mut dyn Backend, batch: &OldShapes, rows: &[ShapedRow]) -> Result<Option<Self>> {
        let Some(last) = rows.last() else { return Ok(None) };
        let mut renaming = Self { last: (last.query_id, last.time), ..Self::default() };
        let mut old_ids_by_text = BTreeMap::new();
        for row in rows {
            let Some(OldShape { reshaped, .. }) = batch.by_id.get(&row.query_id) else { continue };
            if let Some(shape) = &reshaped.shape {
                let new_id = renaming.add_template(shape);
                renaming.by_template.insert(row.query_id, new_id);
            }
            if let Some(ending) = reshaped.text_ending
                && let Some(text_id) = row.text_id.filter(|&text_id| text_id != row.query_id)
            {
                old_ids_by_text.insert(text_id, (row.query_id, ending));
            }
        }
        let mut analyzer = Analyzer::default();
        for some in old_ids_by_text.keys().copied().collect::<Vec<_>>().chunks(TEXTS_AT_ONCE) {
            let select =
                Sql::plain(format!("select id, text from texts where id in ({})", id_list(some.to_vec())));
            backend.query(&select, &mut |mut row| {
                let text_id = row.read();
                let (old_id, ending) = old_ids_by_text[&text_id];
                let shape = analyzer.analyze(&row.read::<String>(), ending).shape;
                if shape.id != 0 && shape.id.cast_signed() != old_id {
                    let new_id = renaming.add_template(&shape);
                    renaming.by_text.insert((old_id, text_id), new_id);
                }
            })?;
        }
        Ok((!renaming.templates.is_empty()).then_some(renaming))
    }

    /// Notes a new template, and returns its id.
    fn add_template(&mut self, shape: &Shape) -> i64 {
        let id = shape.id.cast_signed();
        self.templates.entry(id).or_insert_with(|| shape.template.to_string());
        id
    }

    /// Each old id with each of its new ones.
    fn pairs(&self) -> BTreeSet<(i64, i64)> {
        let by_text = self.by_text.iter().map(|(&(old_id, _), &new_id)| (old_id, new_id));
        by_text.chain(self.by_template.iter().map(|(&old_id, &new_id)| (old_id, new_id))).collect()
    }

    /// The statements of the transaction.
    fn changes(&self, backend: &mut dyn Backend, table: &Table, batch: &OldShapes) -> Result<Vec<Sql>> {
        let mut pairs = self.pairs();
        let mut old_ids: Vec<_> = pairs.iter().map(|&(old_id, _)| old_id).collect();
        old_ids.dedup();
        let needs = old_ids.iter().map(|id| batch.by_id[id].need);
        let need = needs.fold(TextNeed::default(), |all, one| TextNeed {
            until: all.until.max(one.until),
            tier: all.tier.max(one.tier),
        });
        let mut changes = self.store_templates(backend, need)?;

        let select = format!(
            "select old_id, new_id from renamed_shapes where old_id in ({}) and new_id in ({})",
            id_list(old_ids.clone()),
            id_list(self.templates.keys().copied())
        );
        backend.query(&Sql::plain(select), &mut |mut row| _ = pairs.remove(&(row.read(), row.read())))?;
        if !pairs.is_empty() {
            let rows = comma_list(pairs.iter().map(|(old_id, new_id)| format!("({old_id}, {new_id})")));
            changes.push(Sql::plain(format!("insert into renamed_shapes (old_id, new_id) values {rows}")));
        }

        let update = format!("update {} set {}", table.name, self.assignments(table));
        let (last_id, last_time) = self.last;
        if old_ids.pop_if(|id| *id == last_id).is_some() {
            let condition = batch.may_change(&[last_id]);
            changes.push(Sql::build(|sql| {
                format!("{update} where {condition} and {} <= {}", table.time_column(), sql.bind(last_time))
            }));
        }
        if !old_ids.is_empty() {
            changes.push(Sql::plain(format!("{update} where {}", batch.may_change(&old_ids))));
        }
        Ok(changes)
    }

    /// The statements that put the new templates in `texts`, and keep them there as long as the old ones.
    fn store_templates(&self, backend: &mut dyn Backend, need: TextNeed) -> Result<Vec<Sql>> {
        let is_new = format!("id in ({})", id_list(self.templates.keys().copied()));
        let select = Sql::plain(format!("select id from texts where {is_new}"));
        let stored = BTreeSet::from_iter(collect(backend, &select, |mut row| row.read::<i64>())?);
        let mut changes = vec![
            Sql::build(|sql| {
                format!(
                    "update texts set needed_until = {0} where {is_new} and needed_until < {0}",
                    sql.bind(need.until)
                )
            }),
            Sql::plain(format!("update texts set tier = {0} where {is_new} and tier < {0}", need.tier)),
        ];
        let missing: Vec<_> = self.templates.iter().filter(|(id, _)| !stored.contains(id)).collect();
        changes.extend(missing.chunks(TEXTS_AT_ONCE).map(|some| {
            Sql::build(|sql| {
                let until = sql.bind(need.until);
                let rows = some.iter().map(|&(id, template)| {
                    format!("({id}, {until}, {}, {})", need.tier, sql.bind(template.clone()))
                });
                format!("insert into texts (id, needed_until, tier, text) values {}", comma_list(rows))
            })
        }));
        Ok(changes)
    }

    /// What an update of a table sets.
    fn assignments(&self, table: &Table) -> String {
        let mut texts_by_ids = BTreeMap::<_, Vec<_>>::new();
        for (&(old_id, text_id), &new_id) in &self.by_text {
            texts_by_ids.entry((old_id, new_id)).or_default().push(text_id);
        }
        let mut old_ids_by_new = BTreeMap::<_, Vec<_>>::new();
        for (&old_id, &new_id) in &self.by_template {
            old_ids_by_new.entry(new_id).or_default().push(old_id);
        }
        let by_text = texts_by_ids.into_iter().map(|((old_id, new_id), text_ids)| {
            format!("when query_id = {old_id} and text_id in ({}) then {new_id}", id_list(text_ids))
        });
        let by_template = old_ids_by_new
            .into_iter()
            .map(|(new_id, old_ids)| format!("when query_id in ({}) then {new_id}", id_list(old_ids)));
        let new_id =
            format!("case {} else query_id end", by_text.chain(by_template).collect::<Vec<_>>().join(" "));
        if !table.has_column("histogram") {
            return format!("query_id = {new_id}");
        }
        // A bucket's text is its template. A statement that was written just like its template keeps that text.
        format!(
            "query_id = {new_id}, \
             text_id = case when histogram is not null and text_id = query_id then {new_id} else text_id end"
        )
    }
}
