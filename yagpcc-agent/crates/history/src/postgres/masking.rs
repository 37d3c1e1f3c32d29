//! The part of the upgrade to version 3 that needs Rust: masking the credentials in a warehouse's old texts.
//!
//! It runs in the upgrade's transaction, and keeps its work in tables that it drops again.

use std::collections::BTreeMap;

use yagpcc_model::Timestamp;

use super::{connection::WarehouseConnection, errors::PgResult};
use crate::{
    migrations::remask::{TextIds, remask, would_change},
    records::TextSet,
    sql::{Sql, Value, comma_list},
    tables::{SESSIONS, STATEMENTS, Table},
    tier::Tier,
};

/// How many texts, or sets of them, are in memory at once.
const PAGE_ROWS: i64 = 200;

/// An expression with a row for each text that a row of this table refers to.
fn each_id(table: &Table) -> String {
    format!("unnest(array[{}])", TextIds::columns_in(table).join(", "))
}

impl WarehouseConnection {
    /// Masks the stored texts, and gives those that change new ids.
    pub async fn mask_texts(&self) -> PgResult<()> {
        let anywhere = self.dialect.any_distribution();
        let create = format!(
            "create table suspect_texts (id bigint) {anywhere}; \
             create table masked_texts (id bigint, needed_until timestamptz, text text) {anywhere}"
        );
        self.execute(&create).await?;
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
        self.execute(&replace).await
    }

    /// Fills `suspect_texts` with the ids of the texts that masking changes, if they are SQL.
    async fn find_suspects(&self) -> PgResult<()> {
        let mut next_id = Some(i64::MIN);
        while let Some(first) = next_id.take() {
            let mut sql = Sql::default();
            let first = sql.bind(first);
            let sql = sql.with_text(format!(
                "select id, text from texts where id >= {first} order by id limit {PAGE_ROWS}"
            ));
            let mut suspects = Vec::new();
            self.query(&sql, &mut |mut row| {
                let id: i64 = row.read();
                next_id = id.checked_add(1);
                if would_change(&row.read::<String>()) {
                    suspects.push(vec![Value::from(id)]);
                }
            })
            .await?;
            self.copy("suspect_texts", "id", suspects.into_iter()).await?;
        }
        self.execute("analyze suspect_texts").await
    }

    /// Points a table's rows at masked texts, which it puts in `masked_texts`.
    ///
    /// `old_ids` gets each distinct set of ids that may change, and `new_ids` what those that do change become.
    async fn renumber(&self, table: &Table) -> PgResult<()> {
        let anywhere = self.dialect.any_distribution();
        let name = table.name;
        let ids = TextIds::columns_in(table);
        let columns = ids.join(", ");
        let new_columns = comma_list(TextIds::column_names().map(|column| format!("new_{column} bigint")));
        // What is secret in an error or a plan depends on its statement, so all rows with one are looked at.
        let error_and_plan_ids =
            ids.iter().copied().filter(|column| !["text_id", "query_id"].contains(column));
        let reasons = comma_list(["in_text.id", "in_template.id"].into_iter().chain(error_and_plan_ids));
        let prepare = format!(
            "create table old_ids as select row_number() over () as number, max({time}) as latest, {columns} from {name} \
               left join suspect_texts in_text on in_text.id = text_id \
               left join suspect_texts in_template on in_template.id = query_id \
               where coalesce({reasons}) is not null group by {columns} {anywhere}; \
             create index on old_ids (number); analyze old_ids; create table new_ids (number bigint, {new_columns}) {anywhere}",
            time = table.time_column(),
        );
        self.execute(&prepare).await?;
        let mut first = 1;
        while self.remask_page(table, first).await? {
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
        self.execute(&update).await
    }

    /// Masks the texts of a page of `old_ids`, and adds their ids to `new_ids`. Returns false if the page is empty.
    async fn remask_page(&self, table: &Table, first: i64) -> PgResult<bool> {
        let select = Sql::plain(format!(
            "select number, latest, {} from old_ids where number >= {first} and number < {}",
            TextIds::select_list(table),
            first + PAGE_ROWS
        ));
        let mut page = Vec::<(i64, TextIds)>::new();
        let mut latest = Timestamp(0);
        self.query(&select, &mut |mut row| {
            let number = row.read();
            latest = latest.max(row.read());
            page.push((number, row.read()));
        })
        .await?;

        let old_texts = self.load_texts(page.iter().flat_map(|(_, ids)| ids.present()).collect()).await?;
        let mut new_texts = TextSet::default();
        let mut changes = Vec::new();
        for &(number, old_ids) in &page {
            // The tier is not stored: the texts get the column's default.
            let new_ids = remask(old_ids, Tier::Slow, &old_texts, &mut new_texts);
            if new_ids != old_ids {
                changes.push([vec![number.into()], new_ids.values()].concat());
            }
        }
        let new_columns = comma_list(TextIds::column_names().map(|column| format!("new_{column}")));
        self.copy("new_ids", &format!("number, {new_columns}"), changes.into_iter()).await?;
        let texts = new_texts
            .into_rows(Timestamp::at_minute(latest.minute() + 1))
            .map(|row| vec![row.id.into(), row.needed_until.into(), row.text.into()]);
        self.copy("masked_texts", "id, needed_until, text", texts).await?;
        Ok(!page.is_empty())
    }

    async fn load_texts(&self, ids: Vec<i64>) -> PgResult<BTreeMap<i64, String>> {
        let select = "select id, coalesce(text, '') from texts where id = any($1)";
        let mut texts = BTreeMap::new();
        for row in self.client.query(select, &[&ids]).await? {
            texts.insert(row.try_get(0)?, row.try_get(1)?);
        }
        Ok(texts)
    }
}
