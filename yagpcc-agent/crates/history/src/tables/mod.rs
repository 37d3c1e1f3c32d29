//! The tables as they are today. docs/history.md describes them for users.
//!
//! Each table is declared once, as a struct with a field for each column. Its `create table`, its `insert`
//! or `copy`, its select list, and the writing and reading of a row all follow from that struct.
//!
//! A new metric needs nothing here: the writer adds its column to any table that lacks it. Any other change
//! needs a new version in `migrations`.

mod columns;
mod rows;
mod table;

pub(crate) use columns::{Column, Columns, columns, columns_of};
pub use rows::{
    RECORD_TABLES, REJECTED, ROLLUPS, RejectedRow, RollupRow, RowTexts, SESSIONS, SHAPES, SLICES, STATEMENTS,
    SessionRow, SliceRow, StatementRow, TEXT_ID_COLUMNS, TEXTS, TextKey, TextRow,
};
pub use table::Table;
