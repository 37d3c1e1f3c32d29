//! The groups of columns that several tables of events have.

use std::sync::Arc;

use yagpcc_model::{BriefSql, Cost, Owner, PackedMarks, Quality};

use crate::tables::columns;

/// A statement's text is stored with its row, and so loses its middle past this length.
const MAX_TEXT_BYTES: usize = 600;

columns! {
    pub struct SqlCells {
        query_id: i64,
        query_text: String,
        is_text_cut: bool,
    }
}

impl SqlCells {
    pub fn of(sql: &BriefSql) -> Self {
        let sql = sql.shortened(MAX_TEXT_BYTES);
        Self {
            query_id: sql.query_id.cast_signed(),
            query_text: sql.text.to_string(),
            is_text_cut: sql.is_cut,
        }
    }

    pub fn into_sql(self) -> BriefSql {
        BriefSql {
            text: self.query_text.into(),
            query_id: self.query_id.cast_unsigned(),
            is_cut: self.is_text_cut,
        }
    }
}

columns! {
    pub struct OwnerCells {
        user_name: String,
        database_name: String,
        application: String,
    }
}

impl OwnerCells {
    pub fn of(owner: &Owner) -> Self {
        Self {
            user_name: owner.user.clone(),
            database_name: owner.database.clone(),
            application: owner.application.clone(),
        }
    }

    pub fn into_owner(self) -> Arc<Owner> {
        let Self { user_name: user, database_name: database, application } = self;
        Arc::new(Owner { user, database, application, ..Owner::default() })
    }
}

columns! {
    /// The columns have the names and the meanings that they have in `statements`.
    pub struct CostCells {
        elapsed_ns: u64,
        cpu_ns: u64,
        rchar_bytes: u64,
        wchar_bytes: u64,
        spill_bytes: u64,
        rows_count: u64,
        missing: i64,
        sampled: i64,
        partial: i64,
    }
}

impl CostCells {
    pub fn of(cost: &Cost) -> Self {
        let [elapsed_ns, cpu_ns, rchar_bytes, wchar_bytes, spill_bytes, rows_count] = cost.figures;
        let marks = PackedMarks::of(&cost.marks());
        let [missing, sampled, partial] = [marks.missing, marks.sampled, marks.partial].map(u64::cast_signed);
        Self {
            elapsed_ns,
            cpu_ns,
            rchar_bytes,
            wchar_bytes,
            spill_bytes,
            rows_count,
            missing,
            sampled,
            partial,
        }
    }

    pub fn into_cost(self) -> Cost {
        let [missing, sampled, partial] = [self.missing, self.sampled, self.partial].map(i64::cast_unsigned);
        let quality: Quality = PackedMarks { missing, sampled, partial, later: String::new() }.unpack();
        let figures = [
            self.elapsed_ns,
            self.cpu_ns,
            self.rchar_bytes,
            self.wchar_bytes,
            self.spill_bytes,
            self.rows_count,
        ];
        Cost { figures, quality }
    }
}
