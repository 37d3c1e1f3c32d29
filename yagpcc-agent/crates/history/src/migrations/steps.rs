//! The frozen SQL of each version, for each backend.
//!
//! `N.sql` leads from version `N - 1` to version `N`. A released file never changes, and names exactly the
//! columns of its day. New tables are made from `tables` instead, and tests hold the two to the same result.
//! The column of a new metric needs no step: the writer adds it when it opens the database.

use crate::sql::Dialect;

const SQLITE_STEPS: [&str; FILE_VERSION] = [
    include_str!("sqlite/1.sql"),
    include_str!("sqlite/2.sql"),
    include_str!("sqlite/3.sql"),
    include_str!("sqlite/4.sql"),
    include_str!("sqlite/5.sql"),
    include_str!("sqlite/6.sql"),
    include_str!("sqlite/7.sql"),
    include_str!("sqlite/8.sql"),
    include_str!("sqlite/9.sql"),
];
/// Renames the tables of a file from before version 4. `sqlite::masking` then moves their rows.
const SQLITE_SET_ASIDE: &str = include_str!("sqlite/4_set_aside.sql");

/// A warehouse has no `peaks`, so its version 3 is a file's version 4. `postgres::masking` follows that step.
const POSTGRES_STEPS: [&str; WAREHOUSE_VERSION] = [
    include_str!("postgres/1.sql"),
    include_str!("postgres/2.sql"),
    include_str!("postgres/3.sql"),
    include_str!("postgres/4.sql"),
    include_str!("postgres/5.sql"),
    include_str!("postgres/6.sql"),
    include_str!("postgres/7.sql"),
];
const GREENPLUM_STEPS: [&str; WAREHOUSE_VERSION] = [
    include_str!("greenplum/1.sql"),
    include_str!("greenplum/2.sql"),
    include_str!("greenplum/3.sql"),
    include_str!("greenplum/4.sql"),
    include_str!("greenplum/5.sql"),
    include_str!("greenplum/6.sql"),
    include_str!("greenplum/7.sql"),
];

pub const FILE_VERSION: usize = 9;
pub const WAREHOUSE_VERSION: usize = 7;

/// In a file of an earlier version, texts may hold credentials that are masked today.
const FIRST_MASKED_FILE_VERSION: usize = 4;
/// In a warehouse of an earlier version, texts may hold credentials that are masked today.
pub const FIRST_MASKED_WAREHOUSE_VERSION: usize = 3;

/// The statements that bring a file of a released version to the newest one.
pub fn file_upgrade(version: usize) -> String {
    if version >= FIRST_MASKED_FILE_VERSION {
        return SQLITE_STEPS[version..].concat();
    }
    // The old tables need the columns of version 2, but not the `peaks` of version 3, which would be dropped.
    let add_columns = if version == 1 { SQLITE_STEPS[1] } else { "" };
    let new_tables = SQLITE_STEPS.concat();
    [add_columns, SQLITE_SET_ASIDE, &new_tables].concat()
}

/// The statements that bring a warehouse of a released version to the newest one.
pub fn warehouse_upgrade(version: usize, dialect: Dialect) -> String {
    let steps = if dialect == Dialect::Greenplum { GREENPLUM_STEPS } else { POSTGRES_STEPS };
    steps[version..].concat()
}
