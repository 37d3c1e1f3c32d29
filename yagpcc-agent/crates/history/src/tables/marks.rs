//! How the quality marks `missing`, `sampled` and `partial` are stored: each as one integer, with a bit for
//! each metric.

use yagpcc_model::MetricSet;

use super::columns::{Column, Columns};
use crate::sql::{Row, Value};

impl<'a> Columns<'a> for MetricSet {
    fn describe(field: &'static str, columns: &mut Vec<Column>) {
        i64::describe(field, columns);
    }

    fn write(self, values: &mut Vec<Value<'a>>) {
        values.push(self.bits().cast_signed().into());
    }

    fn read(row: &mut Row<'a>) -> Self {
        Self::from_bits(row.read::<i64>().cast_unsigned())
    }
}
