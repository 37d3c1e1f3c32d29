//! The tables, and the steps from one version of them to the next. docs/history.md describes them.
//!
//! A released step never changes. A new metric or column is a new step.

use std::ops::Range;

use yagpcc_model::Metric;

use crate::tier::Tier;

/// A column's name and its type, with `time` for the one that differs between the databases.
type Column = (&'static str, &'static str);

const TIME: &str = "time";
const INTEGER: &str = "bigint";
const REAL: &str = "double precision";
const TEXT: &str = "text";

/// A table of records. Its first column is a time, by which it is ordered, partitioned and trimmed.
pub struct Table {
    pub name: &'static str,
    /// Those before the metrics, of which the first `key_len` tell rows apart.
    head: &'static [Column],
    key_len: usize,
    /// Those after them. `SQLite` reads a row only as far as it is asked to.
    tail: &'static [Column],
    /// Those that came with version 2, after the others.
    later: &'static [Column],
}

pub const STATEMENTS: Table = Table {
    name: "statements",
    head: &[
        ("ended", TIME),
        ("tmid", INTEGER),
        ("ssid", INTEGER),
        ("ccnt", INTEGER),
        ("depth", INTEGER),
        ("calls", INTEGER),
        ("status", TEXT),
        ("query_id", INTEGER),
        ("text_id", INTEGER),
        ("user_name", TEXT),
        ("database_name", TEXT),
    ],
    key_len: 4,
    tail: &[
        ("resource_group", TEXT),
        ("submitted", TIME),
        ("server_query_id", INTEGER),
        ("generator", TEXT),
        ("slices", INTEGER),
        ("collector_level", TEXT),
        ("missing", INTEGER),
        ("sampled", INTEGER),
        ("partial", INTEGER),
        ("is_batch", INTEGER),
        ("is_outcome_missing", INTEGER),
        ("is_text_cut", INTEGER),
        ("is_distributed", INTEGER),
        ("expected_hosts", INTEGER),
        ("missing_hosts", TEXT),
        ("histogram", TEXT),
        ("min_ns", INTEGER),
        ("max_ns", INTEGER),
        ("stddev_ns", REAL),
        ("started", TIME),
        ("parent_ccnt", INTEGER),
        ("sqlstate", TEXT),
        ("message_id", INTEGER),
        ("skew", REAL),
        ("skew_slice", INTEGER),
        ("skew_segindex", INTEGER),
    ],
    later: &[("plan_id", INTEGER), ("plan_text_id", INTEGER), ("analysis_id", INTEGER)],
};

pub const SLICES: Table = Table {
    name: "slices",
    head: &[
        ("ended", TIME),
        ("tmid", INTEGER),
        ("ssid", INTEGER),
        ("ccnt", INTEGER),
        ("dbid", INTEGER),
        ("pid", INTEGER),
        ("slice", INTEGER),
        ("segindex", INTEGER),
        ("host", TEXT),
        ("status", TEXT),
        ("began", TIME),
        ("observed", TIME),
    ],
    key_len: 7,
    tail: &[],
    later: &[],
};

pub const SESSIONS: Table = Table {
    name: "sessions",
    head: &[
        ("taken", TIME),
        ("tmid", INTEGER),
        ("ssid", INTEGER),
        ("ccnt", INTEGER),
        ("pid", INTEGER),
        ("user_name", TEXT),
        ("database_name", TEXT),
        ("application", TEXT),
        ("client_address", TEXT),
        ("started", TIME),
        ("state", TEXT),
        ("waiting_reason", TEXT),
        ("wait_event", TEXT),
        ("blocked_by", INTEGER),
        ("query_id", INTEGER),
        ("text_id", INTEGER),
    ],
    key_len: 3,
    tail: &[],
    later: &[],
};

pub const TABLES: [&Table; 3] = [&STATEMENTS, &SLICES, &SESSIONS];

/// What `SQLite`'s `hours` adds up, and by what.
pub const HOURLY: [Metric; 6] =
    [Metric::Elapsed, Metric::Cpu, Metric::Rchar, Metric::Wchar, Metric::SpillBytes, Metric::Rows];
const HOURLY_KEY: [&str; 5] = ["query_id", "user_name", "database_name", "status", "depth"];
pub const HOUR_MICROS: i64 = 3_600_000_000;
/// What a row of `SQLite`'s `peaks` covers.
pub const SECOND_MICROS: i64 = 1_000_000;

const METRICS_IN_VERSION_1: usize = 61;
const METRICS_IN_VERSION_2: usize = 67;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Sqlite,
    Postgres,
    Greenplum,
}

impl Dialect {
    /// The clause that ends `create table`, for a table whose rows can be on any segment.
    pub fn any_distribution(self) -> &'static str {
        if self == Self::Greenplum { "distributed randomly" } else { "" }
    }
}

impl Table {
    fn columns(&self, metrics: &'static [Metric]) -> impl Iterator<Item = Column> {
        let metrics = metrics.iter().map(|metric| (metric.column(), INTEGER));
        self.head.iter().copied().chain(metrics).chain(self.tail.iter().copied())
    }

    /// The columns' names, in the order that rows are written and read in.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.columns(Metric::ALL).chain(self.later.iter().copied()).map(|(name, _)| name)
    }

    /// The same, separated by commas.
    pub fn list(&self, prefix: &str) -> String {
        self.names().map(|name| [prefix, name].concat()).collect::<Vec<_>>().join(", ")
    }

    pub const fn width(&self) -> usize {
        self.head.len() + Metric::COUNT + self.tail.len() + self.later.len()
    }

    pub const fn time(&self) -> &'static str {
        self.head[0].0
    }

    pub fn key(&self) -> impl Iterator<Item = &'static str> {
        self.head[..self.key_len].iter().map(|column| column.0)
    }

    fn create(&self, dialect: Dialect) -> String {
        let (name, time, time_type) =
            (self.name, self.time(), if dialect == Dialect::Sqlite { INTEGER } else { "timestamptz" });
        let declare =
            |(name, kind): Column| format!("{name} {}", if kind == TIME { time_type } else { kind });
        let columns =
            self.columns(&Metric::ALL[..METRICS_IN_VERSION_1]).map(declare).collect::<Vec<_>>().join(", ");
        let key = self.key().collect::<Vec<_>>().join(", ");
        let partitioning = match dialect {
            Dialect::Sqlite => {
                return format!("create table {name} ({columns}, primary key ({key})) without rowid;");
            }
            Dialect::Postgres => format!("partition by range ({time})"),
            // It cannot have none, so it starts with one that stays empty.
            Dialect::Greenplum => format!(
                "distributed by (ssid, ccnt) partition by range ({time}) (partition empty start ('1969-01-01+00') end ('1969-01-02+00'))"
            ),
        };
        format!(
            "create table {name} ({columns}) {partitioning}; create index {name}_by_time on {name} ({key});"
        )
    }
}

/// Triggers keep `hours` exact through every insert, rewrite and deletion.
fn hours() -> String {
    let figures: Vec<_> = ["calls"].into_iter().chain(HOURLY.map(Metric::column)).collect();
    let each = |names: &[&str], form: &dyn Fn(&str) -> String, between| {
        names.iter().map(|name| form(name)).collect::<Vec<_>>().join(between)
    };
    let its_hour = format!(
        "ended = old.ended / {HOUR_MICROS} * {HOUR_MICROS} and {}",
        each(&HOURLY_KEY, &|it| format!("{it} = old.{it}"), " and ")
    );
    format!(
        "create table hours (ended bigint, query_id bigint, user_name text, database_name text, status text, depth bigint, {}, \
         primary key (ended, {})) without rowid; \
         create trigger statement_added after insert on statements begin \
         insert into hours values (new.ended / {HOUR_MICROS} * {HOUR_MICROS}, {}) on conflict do update set {}; end; \
         create trigger statement_removed after delete on statements begin \
         update hours set {} where {its_hour}; delete from hours where {its_hour} and calls = 0; \
         delete from slices where (ended, tmid, ssid, ccnt) = (old.ended, old.tmid, old.ssid, old.ccnt); end;",
        each(&figures, &|it| format!("{it} bigint"), ", "),
        HOURLY_KEY.join(", "),
        each(&[&HOURLY_KEY[..], &figures].concat(), &|it| format!("new.{it}"), ", "),
        each(&figures, &|it| format!("{it} = {it} + new.{it}"), ", "),
        each(&figures, &|it| format!("{it} = {it} - old.{it}"), ", "),
    )
}

fn version_1(dialect: Dialect) -> String {
    let own = match dialect {
        Dialect::Sqlite => format!("create table texts (id integer primary key, needed_until bigint, text text); {}", hours()),
        Dialect::Postgres => "create table texts (id bigint primary key, needed_until timestamptz, text text);".into(),
        Dialect::Greenplum => "create table texts (id bigint primary key, needed_until timestamptz, text text) distributed by (id);".into(),
    };
    // On a partitioned table an index can be unique only with the time in it.
    let unique = if dialect == Dialect::Sqlite { "unique " } else { "" };
    format!(
        "{} {own} create index texts_by_need on texts (needed_until); \
         create {unique}index statements_by_key on statements (tmid, ssid, ccnt); \
         create index statements_by_shape on statements (query_id, ended);",
        TABLES.map(|table| table.create(dialect)).join(" ")
    )
}

/// Plans, and the processes' times.
fn version_2(dialect: Dialect) -> String {
    let add = |table: &Table| {
        let metrics = Metric::ALL[METRICS_IN_VERSION_1..METRICS_IN_VERSION_2].iter();
        let metrics = metrics.map(|metric| format!("add column {} {INTEGER} default 0", metric.column()));
        let columns: Vec<_> = metrics
            .chain(table.later.iter().map(|(name, kind)| format!("add column {name} {kind}")))
            .collect();
        let alter = format!("alter table {} ", table.name);
        // `SQLite` takes one at a time, and Greenplum 6 rewrites the table for each statement.
        let between = if dialect == Dialect::Sqlite { format!("; {alter}") } else { ", ".into() };
        format!("{alter}{};", columns.join(&between))
    };
    TABLES.map(add).concat()
}

/// No statement that ended in a second has more than its row in `peaks`. A deletion lowers nothing.
fn version_3(_: Dialect) -> String {
    let each = |form: &dyn Fn(&str) -> String| HOURLY.map(|metric| form(metric.column())).join(", ");
    let second = |row| format!("{row}.ended / {SECOND_MICROS} * {SECOND_MICROS}");
    format!(
        "create table peaks (second integer primary key, {}); \
         insert into peaks select {}, {} from statements group by 1; \
         create trigger statement_peaked after insert on statements begin \
         insert into peaks values ({}, {}) on conflict do update set {}; end;",
        each(&|it| format!("most_{it} bigint")),
        second("statements"),
        each(&|it| format!("max({it})")),
        second("new"),
        each(&|it| format!("new.{it}")),
        each(&|it| format!("most_{it} = max(most_{it}, new.{it})")),
    )
}

/// Roughly what a row takes in a file, with its indexes.
pub const ROW_BYTES: usize = 350;

/// In a file, triggers keep each tier's estimated size in `tiers`. A statement's slices are inserted
/// before it, and deleted after it.
fn tier_sizes() -> String {
    let statement = |row| {
        format!(
            "{ROW_BYTES} * (1 + (select count(*) from slices \
             where (ended, tmid, ssid, ccnt) = ({row}.ended, {row}.tmid, {row}.ssid, {row}.ccnt))) where tier = {row}.tier"
        )
    };
    let session = format!("{ROW_BYTES} where tier = 0");
    let text = |row| format!("(50 + coalesce(length(cast({row}.text as blob)), 0)) where tier = {row}.tier");
    let add = |amount: &str| format!("update tiers set bytes = bytes + {amount};");
    let subtract = |amount: &str| format!("update tiers set bytes = bytes - {amount};");
    let triggers = [
        ("statement_counted after insert on statements", add(&statement("new"))),
        ("statement_uncounted before delete on statements", subtract(&statement("old"))),
        ("session_counted after insert on sessions", add(&session)),
        ("session_uncounted after delete on sessions", subtract(&session)),
        ("text_counted after insert on texts", add(&text("new"))),
        ("text_uncounted after delete on texts", subtract(&text("old"))),
        (
            "text_recounted after update on texts when new.tier <> old.tier",
            subtract(&text("old")) + &add(&text("new")),
        ),
    ];
    let triggers = triggers.map(|(head, body)| format!("create trigger {head} begin {body} end;")).concat();
    format!(
        "create table tiers (tier integer primary key, bytes bigint); insert into tiers values (0, 0), (1, 0), (2, 0); {triggers}"
    )
}

/// Tiers, and the records that were set aside. It is only ever applied to a file's empty tables, since the
/// upgrade that masks the old texts moves the rows to new ones.
fn version_4(dialect: Dialect) -> String {
    let (time, epoch) = if dialect == Dialect::Sqlite { (INTEGER, "0") } else { ("timestamptz", "'epoch'") };
    let placed = dialect.any_distribution();
    let common = format!(
        "create table rejected (rejected_at {time}, table_name text, tmid bigint, ssid bigint, ccnt bigint, reason text, content text) {placed}; \
         create table thinned (complete_since {time}) {placed}; insert into thinned values ({epoch}); \
         alter table texts add column tier bigint not null default 2;"
    );
    if dialect != Dialect::Sqlite {
        return common;
    }
    format!(
        "{common} drop index texts_by_need; create index texts_by_tier on texts (tier, needed_until); \
         alter table statements add column tier bigint generated always as ({}) virtual; \
         create index statements_by_tier on statements (tier, ended) where tier < 2; {}",
        Tier::expression(),
        tier_sizes()
    )
}

/// A file's steps. The one at place `n` leads from version `n` to the next.
const FILE_STEPS: [fn(Dialect) -> String; 4] = [version_1, version_2, version_3, version_4];
/// A warehouse has no `peaks`, so its version 3 is a file's version 4.
const WAREHOUSE_STEPS: [fn(Dialect) -> String; 3] = [version_1, version_2, version_4];
pub const VERSION: usize = FILE_STEPS.len();
pub const WAREHOUSE_VERSION: usize = WAREHOUSE_STEPS.len();

/// In the versions before these, texts may hold credentials that are masked today.
pub const FIRST_MASKED_VERSION: usize = 4;
pub const FIRST_MASKED_WAREHOUSE_VERSION: usize = 3;

/// The statements that lead from the first of these versions to the last.
pub fn steps(versions: Range<usize>, dialect: Dialect) -> String {
    let all = if dialect == Dialect::Sqlite { &FILE_STEPS[..] } else { &WAREHOUSE_STEPS[..] };
    all[versions].iter().map(|step| step(dialect)).collect()
}

/// The statements that lead from this version to the newest.
pub fn migration(from: usize, dialect: Dialect) -> String {
    steps(from..if dialect == Dialect::Sqlite { VERSION } else { WAREHOUSE_VERSION }, dialect)
}

pub fn too_new(place: &dyn std::fmt::Display, version: i64, known: usize) -> super::HistoryError {
    super::HistoryError::Refused(format!(
        "{place} has history of version {version}, and this agent knows only up to {known}; it is left untouched. \
         Upgrade the agent, or pass another --history"
    ))
}
