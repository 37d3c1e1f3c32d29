//! The SQL that makes a new file's tables, indexes and triggers.

use yagpcc_model::Metric;

use crate::{
    events,
    horizons::Horizons,
    sql::{Dialect, comma_list},
    tables::{REJECTED, ROLLUPS, SESSIONS, SHAPES, SLICES, STATEMENTS, TEXTS, Table},
    tier::Tier,
};

/// The condition that a statement has lasted over a minute.
pub const IS_LONG: &str = "ended - submitted > 60000000";

/// Roughly what a row takes in a file, with its indexes.
pub const ROW_BYTES: usize = 350;

pub fn create() -> String {
    [tables(), Horizons::create(Dialect::Sqlite), events::create(Dialect::Sqlite), views(), tier_sizes()]
        .concat()
}

fn tables() -> String {
    let columns = |table: &Table| table.declarations(Dialect::Sqlite);
    let ordered_by_key = |table: &Table, columns: String| {
        format!(
            "create table {} ({columns}, primary key ({})) without rowid;",
            table.name,
            table.key.join(", ")
        )
    };
    let tier = format!("tier bigint generated always as ({}) virtual", Tier::expression());
    format!(
        "{statements} {slices} {sessions}
         create unique index statements_by_key on statements (tmid, ssid, ccnt);
         create index statements_by_shape on statements (query_id, ended);
         create index statements_by_tier on statements (tier, ended);
         create index long_statements on statements (ended, submitted) where {IS_LONG};
         create index statements_with_tables on statements (ended) where table_reads_id is not null;
         create trigger statement_removed after delete on statements begin
           delete from slices where (ended, tmid, ssid, ccnt) = (old.ended, old.tmid, old.ssid, old.ccnt);
         end;
         create table texts ({text_columns});
         create index texts_by_tier on texts (tier, needed_until);
         create table rejected ({rejected_columns});
         create table rollups ({rollup_columns});
         create unique index rollups_by_kind on rollups (kind, began);
         create index rollups_by_tier on rollups (tier, ended, bytes);
         create table shapes ({shape_columns});
         create index shapes_by_tier on shapes (tier, needed_until, bytes);
         create table renamed_shapes (old_id bigint, new_id bigint);
         create index renamed_shapes_by_id on renamed_shapes (old_id);",
        rollup_columns = columns(&ROLLUPS),
        shape_columns = columns(&SHAPES),
        statements = ordered_by_key(&STATEMENTS, format!("{}, {tier}", columns(&STATEMENTS))),
        slices = ordered_by_key(&SLICES, columns(&SLICES)),
        sessions = ordered_by_key(&SESSIONS, columns(&SESSIONS)),
        text_columns = columns(&TEXTS),
        rejected_columns = columns(&REJECTED),
    )
}

/// The views `hours` and `peaks`, which are for people's own SQL.
fn views() -> String {
    let columns = Metric::COMMON.map(|(_, metric)| metric.column());
    format!(
        "create view hours as select ended / 3600000000 * 3600000000 as ended,
           query_id, user_name, database_name, status, depth, sum(calls) as calls, {sums}
           from statements group by 1, 2, 3, 4, 5, 6;
         create view peaks as select ended / 1000000 * 1000000 as second, {peaks} from statements group by 1;",
        sums = comma_list(columns.map(|column| format!("sum({column}) as {column}"))),
        peaks = comma_list(columns.map(|column| format!("max({column}) as most_{column}"))),
    )
}

/// The table `tiers`, in which triggers keep each tier's estimated size. They count a statement's slices with
/// it, so those are inserted before it and deleted after it.
fn tier_sizes() -> String {
    let statement = |sign, row| {
        format!(
            "update tiers set bytes = bytes {sign} {ROW_BYTES} * (1 + (select count(*) from slices \
             where (ended, tmid, ssid, ccnt) = ({row}.ended, {row}.tmid, {row}.ssid, {row}.ccnt))) \
             where tier = {row}.tier;"
        )
    };
    let session = |sign| format!("update tiers set bytes = bytes {sign} {ROW_BYTES} where tier = 0;");
    let text = |sign, row| {
        format!(
            "update tiers set bytes = bytes {sign} (50 + coalesce(length(cast({row}.text as blob)), 0)) \
             where tier = {row}.tier;"
        )
    };
    let triggers = [
        ("statement_counted after insert on statements", statement('+', "new")),
        ("statement_uncounted before delete on statements", statement('-', "old")),
        (
            "statement_recounted after update of is_costliest on statements",
            statement('-', "old") + &statement('+', "new"),
        ),
        ("session_counted after insert on sessions", session('+')),
        ("session_uncounted after delete on sessions", session('-')),
        ("text_counted after insert on texts", text('+', "new")),
        ("text_uncounted after delete on texts", text('-', "old")),
        (
            "text_recounted after update on texts when new.tier <> old.tier",
            text('-', "old") + &text('+', "new"),
        ),
    ];
    let triggers = triggers.map(|(head, body)| format!("create trigger {head} begin {body} end;")).concat();
    format!(
        "create table tiers (tier integer primary key, bytes bigint);
         insert into tiers values (0, 0), (1, 0), (2, 0), (3, 0);
         {triggers}"
    )
}
