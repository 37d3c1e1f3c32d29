//! The SQL that makes a new file's tables, indexes and triggers.

use yagpcc_model::Metric;

use crate::{
    sql::{Dialect, comma_list},
    tables::{
        HOUR_MICROS, HOURS_KEY, MarkCount, REJECTED, SECOND_MICROS, SESSIONS, SLICES, STATEMENTS,
        SUMMARY_METRICS, TEXTS, Table, peak_column,
    },
    tier::Tier,
};

/// Roughly what a row takes in a file, with its indexes.
pub const ROW_BYTES: usize = 350;

pub fn create() -> String {
    [tables(), hours(), peaks(), tier_sizes()].concat()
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
         create index statements_by_tier on statements (tier, ended) where tier < 2;
         create table texts ({text_columns});
         create index texts_by_tier on texts (tier, needed_until);
         create table rejected ({rejected_columns});
         create table thinned (complete_since bigint);
         insert into thinned values (0);",
        statements = ordered_by_key(&STATEMENTS, format!("{}, {tier}", columns(&STATEMENTS))),
        slices = ordered_by_key(&SLICES, columns(&SLICES)),
        sessions = ordered_by_key(&SESSIONS, columns(&SESSIONS)),
        text_columns = columns(&TEXTS),
        rejected_columns = columns(&REJECTED),
    )
}

/// The table `hours`, which triggers keep exact through every insert, rewrite and deletion.
/// The trigger on deletions also deletes the statement's slices.
fn hours() -> String {
    // Each column that is a sum, with what the row `new.` or `old.` adds to it.
    let sums = |row: &'static str| {
        let figures = ["calls"].into_iter().chain(SUMMARY_METRICS.map(Metric::column));
        let marks = MarkCount::in_hours(row).into_iter().map(|count| (count.column, count.amount));
        figures.map(move |column| (column.to_owned(), format!("{row}{column}"))).chain(marks)
    };
    let new_key = HOURS_KEY.map(|column| format!("new.{column}"));
    let same_key = HOURS_KEY.map(|column| format!("{column} = old.{column}")).join(" and ");
    let old_hour = format!("ended = old.ended / {HOUR_MICROS} * {HOUR_MICROS} and {same_key}");
    format!(
        "create table hours (
           ended bigint, query_id bigint, user_name text, database_name text, status text, depth bigint,
           {declarations}, primary key (ended, {key})
         ) without rowid;
         create trigger statement_added after insert on statements begin
           insert into hours values (new.ended / {HOUR_MICROS} * {HOUR_MICROS}, {new_values})
           on conflict do update set {add};
         end;
         create trigger statement_removed after delete on statements begin
           update hours set {subtract} where {old_hour};
           delete from hours where {old_hour} and records = 0;
           delete from slices where (ended, tmid, ssid, ccnt) = (old.ended, old.tmid, old.ssid, old.ccnt);
         end;",
        declarations = comma_list(sums("").map(|(column, _)| format!("{column} bigint"))),
        key = HOURS_KEY.join(", "),
        new_values = comma_list(new_key.into_iter().chain(sums("new.").map(|(_, amount)| amount))),
        add = comma_list(sums("new.").map(|(column, _)| format!("{column} = {column} + excluded.{column}"))),
        subtract = comma_list(sums("old.").map(|(column, amount)| format!("{column} = {column} - {amount}"))),
    )
}

/// The table `peaks`, which an insert raises and a deletion does not lower.
fn peaks() -> String {
    let raise = |metric: Metric| format!("{0} = max({0}, new.{1})", peak_column(metric), metric.column());
    format!(
        "create table peaks (second integer primary key, {declarations});
         create trigger statement_peaked after insert on statements begin
           insert into peaks values (new.ended / {SECOND_MICROS} * {SECOND_MICROS}, {new_values})
           on conflict do update set {raise};
         end;",
        declarations = comma_list(SUMMARY_METRICS.map(|metric| format!("{} bigint", peak_column(metric)))),
        new_values = comma_list(SUMMARY_METRICS.map(|metric| format!("new.{}", metric.column()))),
        raise = comma_list(SUMMARY_METRICS.map(raise)),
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
         insert into tiers values (0, 0), (1, 0), (2, 0);
         {triggers}"
    )
}
