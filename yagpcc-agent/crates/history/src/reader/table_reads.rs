//! What was read from each table and index, and by whom.

use std::cmp::Reverse;

use foldhash::HashMap;
use yagpcc_model::{QueryKey, plan::TableRead};

use super::{
    connection::Reader,
    filter::{Filter, during},
    grouper::{GroupKey, GroupName, Grouper},
};
use crate::{
    error::Result,
    labels::{Dimension, Label, Labels},
    sql::{Sql, comma_list},
};

const MAX_READERS: usize = 20;

#[derive(Clone, Copy, Debug)]
pub enum TableOrder {
    Bytes,
    Rows,
    Calls,
}

pub struct TableQuestion {
    /// The tables or indexes that are wanted, each with or without its schema. With none, all are.
    pub names: Vec<String>,
    /// What tells readers apart.
    pub by: Vec<Dimension>,
    pub order: TableOrder,
    pub limit: usize,
}

/// What some statements have read from one table or index.
#[derive(Clone, Debug, Default)]
pub struct ReadSum {
    pub read: TableRead,
    pub calls: u64,
    /// The bytes and the key of the statement that read the most.
    pub largest: Option<(u64, QueryKey)>,
}

impl ReadSum {
    fn add(&mut self, read: &TableRead, key: QueryKey) {
        self.read.add(read);
        self.calls += 1;
        self.largest = self.largest.max(Some((read.bytes, key)));
    }

    const fn score(&self, order: TableOrder) -> u64 {
        match order {
            TableOrder::Bytes => self.read.bytes,
            TableOrder::Rows => self.read.rows,
            TableOrder::Calls => self.calls,
        }
    }
}

#[derive(Clone, Debug)]
pub struct TableUse {
    pub database: String,
    /// Its `read` has the names.
    pub sum: ReadSum,
    pub readers: Vec<(GroupName, ReadSum)>,
}

#[derive(Debug, Default)]
pub struct TableUses {
    pub tables: Vec<TableUse>,
    /// How many tables and indexes there are, those past the limit included.
    pub total: usize,
    /// How many statements have read them.
    pub statements: u64,
}

/// Whether a name as somebody has typed it means this table or index. Case and quotes do not matter.
fn is_named(read: &TableRead, typed: &str) -> bool {
    let plain = |name: &str| name.trim().replace('"', "").to_lowercase();
    let (typed, schema) = (plain(typed), plain(&read.schema));
    let name = typed.strip_prefix(&format!("{schema}.")).unwrap_or(&typed);
    [&read.table, &read.index].into_iter().any(|own| !own.is_empty() && plain(own) == name)
}

impl Reader {
    /// Adds up the reads of the statements whose plans were read, nested ones included.
    pub fn tables(&mut self, filter: &Filter, question: &TableQuestion) -> Result<TableUses> {
        self.cover_rows(&filter.period)?;
        self.coverage.detail_since = None;
        let filter = Filter { nested: true, ..self.resolve(filter)? };
        let select = Sql::build(|sql| {
            format!(
                "select (select text from texts where id = table_reads_id), query_id, tmid, ssid, ccnt, {} \
                 from statements where table_reads_id is not null and {}{}",
                comma_list(Label::ALL.map(Label::expression)),
                during(sql, "ended", &filter.period),
                filter.and_all_but_period(sql),
            )
        });
        let mut grouper = Grouper::new(&question.by);
        let mut sums = HashMap::<[String; 4], (ReadSum, HashMap<GroupKey, ReadSum>)>::default();
        let mut statements = 0;
        self.backend.query(&select, &mut |mut row| {
            let mut reads: Vec<TableRead> = serde_json::from_str(&row.read::<String>()).unwrap_or_default();
            reads.retain(|read| {
                question.names.is_empty() || question.names.iter().any(|name| is_named(read, name))
            });
            statements += u64::from(!reads.is_empty());
            let (shape, key) = (row.read_id(), row.read());
            let values = Label::ALL.map(|_| row.read::<String>());
            let labels = Labels(values.each_ref().map(String::as_str));
            let reader = grouper.key(shape, &labels);
            for read in reads {
                let names =
                    [labels[Label::Database], &read.schema, &read.table, &read.index].map(String::from);
                let (sum, readers) = sums.entry(names).or_default();
                sum.add(&read, key);
                readers.entry(reader).or_default().add(&read, key);
            }
        })?;

        let mut answer = TableUses { tables: Vec::new(), total: sums.len(), statements };
        let mut sums: Vec<_> = sums.into_iter().collect();
        sums.sort_by_cached_key(|(names, (sum, _))| (Reverse(sum.score(question.order)), names.clone()));
        for ([database, schema, table, index], (mut sum, readers)) in sums.into_iter().take(question.limit) {
            let mut readers: Vec<_> = readers.into_iter().collect();
            grouper.rank(&mut readers, MAX_READERS, |sum| sum.score(question.order) as f64);
            let (keys, reader_sums): (Vec<_>, Vec<_>) = readers.into_iter().unzip();
            sum.read = TableRead { schema, table, index, ..sum.read };
            let readers = grouper.names(self, &keys)?.into_iter().zip(reader_sums).collect();
            answer.tables.push(TableUse { database, sum, readers });
        }
        Ok(answer)
    }
}
