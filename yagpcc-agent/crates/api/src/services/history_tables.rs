//! `ListTables`: what was read from each table, and by whom.

use tonic::Status;
use yagpcc_history::{Dimension, Label, TableOrder, TableQuestion, TableUse};
use yagpcc_proto::ext::v1 as ext;
use yagpcc_wire::{fit_in_reply, table_read};

use super::{
    history::scan,
    history_requests::{self as requests, invalid},
};
use crate::api::Api;

const MAX_NAMES: usize = 100;

fn table_use(table: TableUse) -> ext::TableUse {
    let readers = table.readers.into_iter().map(|(name, sum)| ext::TableReader {
        query_id: name.query_id,
        values: name.values,
        read: Some(table_read(sum.read)),
        calls: sum.calls,
        query_key: sum.largest.map(|(_, key)| yagpcc_wire::key(key)),
    });
    ext::TableUse {
        database: table.database,
        read: Some(table_read(table.sum.read)),
        calls: table.sum.calls,
        readers: readers.collect(),
    }
}

pub async fn tables(api: &Api, request: ext::ListTablesRequest) -> Result<ext::ListTablesResponse, Status> {
    let filter = requests::filter(request.filter)?;
    if request.tables.len() > MAX_NAMES {
        return invalid(format!("a filter's list has {MAX_NAMES} values at most"));
    }
    let by = match &request.dimensions[..] {
        [] => vec![Dimension::Label(Label::User)],
        names => requests::dimensions(names, 0)?,
    };
    let order = match &*request.order_by.trim().to_lowercase() {
        "" | "read" => TableOrder::Bytes,
        "rows" => TableOrder::Rows,
        "calls" => TableOrder::Calls,
        _ => return invalid("tables are sorted by read, rows or calls"),
    };
    let question = TableQuestion { names: request.tables, by, order, limit: requests::limit(request.limit)? };
    let (answer, coverage) =
        scan(api, filter.period.clone(), move |reader| reader.tables(&filter, &question)).await?;
    Ok(ext::ListTablesResponse {
        tables: fit_in_reply(answer.tables.into_iter().map(table_use)).messages,
        total: answer.total as u64,
        statements: answer.statements,
        coverage,
    })
}
