//! Makes a warehouse's tables, or brings them to the newest version in one transaction.

use std::collections::BTreeMap;

use yagpcc_model::Timestamp;

use super::connection::{Attempt, Connection};
use crate::{
    records::Texts,
    remask,
    remask::ID_COLUMNS,
    schema,
    schema::{SESSIONS, STATEMENTS, Table},
    value::{Sql, Value},
};

/// How many texts, or sets of them, are in memory at once.
const PAGE_ROWS: i64 = 200;

/// An expression with a row for each text that a row of this table refers to.
fn each_id(table: &Table) -> String {
    format!("unnest(array[{}])", remask::id_columns(table).join(", "))
}

impl Connection {
    pub(super) async fn migrate(&self, schema: &str, from: usize) -> Attempt<()> {
        let execute = async |sql: &str| self.client.batch_execute(sql).await;
        execute("begin").await?;
        if from == 0 {
            // Even "if not exists" needs the right to create one.
            let find = "select 1 from pg_namespace where nspname = $1";
            if self.client.query_opt(find, &[&schema]).await?.is_none() {
                execute(&format!("create schema \"{schema}\"")).await?;
            }
            let placed = self.dialect.any_distribution();
            execute(&format!("create table yagpcc_schema (version bigint) {placed}")).await?;
            execute("insert into yagpcc_schema values (0)").await?;
        }
        // An upgrade that an earlier agent began may still be running.
        execute("lock table yagpcc_schema in exclusive mode").await?;
        execute(&schema::migration(from, self.dialect)).await?;
        if (1..schema::FIRST_MASKED_WAREHOUSE_VERSION).contains(&from) {
            self.mask_texts().await?;
        }
        execute(&format!("update yagpcc_schema set version = {}; commit", schema::WAREHOUSE_VERSION)).await
    }

    /// Masks the stored texts, and gives those that change new ids.
    async fn mask_texts(&self) -> Attempt<()> {
        let placed = self.dialect.any_distribution();
        let create = format!(
            "create table suspect_texts (id bigint) {placed}; \
             create table masked_texts (id bigint, needed_until timestamptz, text text) {placed}"
        );
        self.client.batch_execute(&create).await?;
        self.find_suspects().await?;
        self.renumber(&STATEMENTS).await?;
        self.renumber(&SESSIONS).await?;
        // The old texts now have no row that refers to them. Rewriting the table removes its dead tuples
        // too, and `analyze` replaces the samples of it in `pg_statistic`.
        let is_needed = format!(
            "id in (select {} from statements union all select {} from sessions)",
            each_id(&STATEMENTS),
            each_id(&SESSIONS)
        );
        let replace = format!(
            "update texts set needed_until = latest from (select id, max(needed_until) as latest from masked_texts group by id) masked \
               where texts.id = masked.id and needed_until < latest; \
             insert into texts (id, needed_until, text) select id, max(needed_until), min(text) from masked_texts \
               where not exists (select 1 from texts where texts.id = masked_texts.id) group by id; \
             drop table suspect_texts, masked_texts; {} analyze texts",
            self.keep_only("texts", &is_needed)
        );
        self.client.batch_execute(&replace).await
    }

    /// Fills `suspect_texts` with the ids of the texts that masking changes, if they are SQL.
    async fn find_suspects(&self) -> Attempt<()> {
        let mut next_id = Some(i64::MIN);
        while let Some(first) = next_id.take() {
            let mut sql = Sql::default();
            let first = sql.bind(first);
            let sql = sql.with(format!(
                "select id, text from texts where id >= {first} order by id limit {PAGE_ROWS}"
            ));
            let mut suspects = Vec::new();
            self.read(&sql, &mut |mut row| {
                let id: i64 = row.number();
                next_id = id.checked_add(1);
                if remask::would_change(&row.text()) {
                    suspects.push(vec![Value::from(id)]);
                }
            })
            .await?;
            self.copy("suspect_texts", "id", suspects.into_iter()).await?;
        }
        self.client.batch_execute("analyze suspect_texts").await
    }

    /// Points a table's rows at masked texts, which it puts in `masked_texts`.
    async fn renumber(&self, table: &Table) -> Attempt<()> {
        let placed = self.dialect.any_distribution();
        let name = table.name;
        let ids = remask::id_columns(table);
        let columns = ids.join(", ");
        let new_columns = ID_COLUMNS.map(|column| format!("new_{column} bigint")).join(", ");
        // What is secret in an error or a plan depends on its statement, so all rows with one are looked at.
        let reasons = [&["in_text.id", "in_template.id"], &ids[2..]].concat().join(", ");
        let prepare = format!(
            "create table old_ids as select row_number() over () as number, max({time}) as latest, {columns} from {name} \
               left join suspect_texts in_text on in_text.id = text_id \
               left join suspect_texts in_template on in_template.id = query_id \
               where coalesce({reasons}) is not null group by {columns} {placed}; \
             create index on old_ids (number); analyze old_ids; create table new_ids (number bigint, {new_columns}) {placed}",
            time = table.time(),
        );
        self.client.batch_execute(&prepare).await?;
        let mut first = 1;
        while self.remask_page(first).await? {
            first += PAGE_ROWS;
        }

        let assignments: Vec<_> = ids.iter().map(|column| format!("{column} = new_{column}")).collect();
        let is_same = |column| format!("coalesce({name}.{column}, 0) = coalesce(old_ids.{column}, 0)");
        let conditions: Vec<_> = ids.iter().map(is_same).collect();
        let update = format!(
            "analyze new_ids; update {name} set {} from old_ids join new_ids using (number) where {}; drop table old_ids, new_ids",
            assignments.join(", "),
            conditions.join(" and ")
        );
        self.client.batch_execute(&update).await
    }

    /// Masks the texts of a page of `old_ids`, and adds their ids to `new_ids`. Returns false if the page is empty.
    async fn remask_page(&self, first: i64) -> Attempt<bool> {
        let end = first + PAGE_ROWS;
        let sql =
            Sql::default().with(format!("select * from old_ids where number >= {first} and number < {end}"));
        let mut rows = Vec::new();
        let mut latest = Timestamp(0);
        self.read(&sql, &mut |mut row| {
            let number: i64 = row.number();
            latest = latest.max(row.time());
            rows.push((number, remask::read_ids(&mut row)));
        })
        .await?;

        let ids: Vec<i64> = rows.iter().flat_map(|(_, ids)| *ids).flatten().collect();
        let mut old_texts = BTreeMap::new();
        for row in
            self.client.query("select id, coalesce(text, '') from texts where id = any($1)", &[&ids]).await?
        {
            old_texts.insert(row.try_get(0)?, row.try_get(1)?);
        }

        let mut new_texts = Texts::default();
        let mut new_ids = Vec::new();
        for &(number, old_ids) in &rows {
            let ids = remask::remask(old_ids, &old_texts, &mut new_texts);
            if ids != old_ids {
                new_ids.push([Some(number)].into_iter().chain(ids).map(Value::from).collect());
            }
        }
        let columns = ID_COLUMNS.map(|column| format!("new_{column}")).join(", ");
        self.copy("new_ids", &format!("number, {columns}"), new_ids.into_iter()).await?;
        let until = Value::from(Timestamp::at_minute(latest.minute() + 1));
        let texts = new_texts
            .by_id
            .into_iter()
            .map(|(id, new)| vec![id.into(), until.clone(), Value::Text(new.text)]);
        self.copy("masked_texts", "id, needed_until, text", texts).await?;
        Ok(!rows.is_empty())
    }
}
