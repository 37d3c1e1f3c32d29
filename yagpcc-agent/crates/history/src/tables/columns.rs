//! How Rust values are stored in columns, and the macro that declares a row.
//!
//! People can edit the tables, so a value of the wrong type is read as an empty one.

use std::borrow::Cow;

use yagpcc_model::{Metric, Metrics, PackedMarks, QueryKey, SessionKey, Timestamp};

use crate::sql::{Dialect, Row, Value, time_from_micros};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnType {
    Integer,
    Real,
    Text,
    Blob,
    Time,
    /// A metric's figure, which is 0 in the rows that were written before the metric existed.
    Metric,
    /// An integer that is its table's primary key.
    PrimaryKey,
    /// A tier, which is the most valuable one in the rows that were written before tiers existed.
    Tier,
}

#[derive(Clone, Copy, Debug)]
pub struct Column {
    pub name: &'static str,
    pub column_type: ColumnType,
}

impl Column {
    /// Its name and type, as `create table` and `add column` take them.
    pub fn declaration(&self, dialect: Dialect) -> String {
        let sql_type = match (self.column_type, dialect) {
            (ColumnType::Integer, _) | (ColumnType::Time, Dialect::Sqlite) => "bigint",
            (ColumnType::Time, _) => "timestamptz",
            (ColumnType::Real, _) => "double precision",
            (ColumnType::Text, _) => "text",
            (ColumnType::Blob, Dialect::Sqlite) => "blob",
            (ColumnType::Blob, _) => "bytea",
            (ColumnType::Metric, _) => "bigint default 0",
            // Only with this spelling is it the table's rowid, which needs no index.
            (ColumnType::PrimaryKey, Dialect::Sqlite) => "integer primary key",
            (ColumnType::PrimaryKey, _) => "bigint primary key",
            (ColumnType::Tier, _) => "bigint not null default 2",
        };
        format!("{} {sql_type}", self.name)
    }
}

/// A type that is stored in one or more adjacent columns. The three functions go through them in the same order.
pub trait Columns<'a>: Sized {
    /// Appends the columns of a field that has this name and this type.
    fn describe(field: &'static str, columns: &mut Vec<Column>);
    fn write(self, values: &mut Vec<Value<'a>>);
    fn read(row: &mut Row<'a>) -> Self;
}

/// The columns of a struct that [`columns!`] has declared.
pub fn columns_of<T: Columns<'static>>() -> Vec<Column> {
    let mut columns = Vec::new();
    T::describe("", &mut columns);
    columns
}

impl<'a> Row<'a> {
    /// Reads the next column, or as many as the type takes.
    pub fn read<T: Columns<'a>>(&mut self) -> T {
        T::read(self)
    }

    /// Reads a query's or a plan's id, which is signed in the tables and unsigned elsewhere.
    pub fn read_id(&mut self) -> u64 {
        self.read::<i64>().cast_unsigned()
    }
}

/// Declares a struct whose fields are the columns of a row, in order. A column is named after its field.
macro_rules! columns {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $(<$lifetime:lifetime>)? {
            $($(#[$field_attribute:meta])* $field:ident: $field_type:ty,)*
        }
    ) => {
        $(#[$attribute])*
        $visibility struct $name $(<$lifetime>)? {
            $($(#[$field_attribute])* pub $field: $field_type,)*
        }

        impl<'a> $crate::tables::Columns<'a> for $name $(<$lifetime>)? {
            fn describe(_: &'static str, columns: &mut Vec<$crate::tables::Column>) {
                $(<$field_type as $crate::tables::Columns<'a>>::describe(stringify!($field), columns);)*
            }

            fn write(self, values: &mut Vec<$crate::sql::Value<'a>>) {
                $($crate::tables::Columns::write(self.$field, values);)*
            }

            fn read(row: &mut $crate::sql::Row<'a>) -> Self {
                Self { $($field: row.read(),)* }
            }
        }
    };
}
pub(crate) use columns;

/// A type that is stored in exactly one column.
pub trait Scalar<'a>: Into<Value<'a>> + Default {
    const TYPE: ColumnType;

    /// Returns `None` for a null, and for a value of another type or out of range.
    fn from_value(value: Value<'a>) -> Option<Self>;
}

impl<'a, T: Scalar<'a>> Columns<'a> for Option<T> {
    fn describe(field: &'static str, columns: &mut Vec<Column>) {
        columns.push(Column { name: field, column_type: T::TYPE });
    }

    fn write(self, values: &mut Vec<Value<'a>>) {
        values.push(self.into());
    }

    fn read(row: &mut Row<'a>) -> Self {
        T::from_value(row.next_value())
    }
}

impl<'a, T: Scalar<'a>> Columns<'a> for T {
    fn describe(field: &'static str, columns: &mut Vec<Column>) {
        Option::<T>::describe(field, columns);
    }

    fn write(self, values: &mut Vec<Value<'a>>) {
        values.push(self.into());
    }

    fn read(row: &mut Row<'a>) -> Self {
        T::from_value(row.next_value()).unwrap_or_default()
    }
}

macro_rules! integer_scalars {
    ($($integer:ty),*) => {$(
        impl Scalar<'_> for $integer {
            const TYPE: ColumnType = ColumnType::Integer;

            fn from_value(value: Value) -> Option<Self> {
                match value {
                    Value::Integer(number) | Value::Time(number) => number.try_into().ok(),
                    _ => None,
                }
            }
        }
    )*};
}

integer_scalars!(i32, i64, u32, u64, usize);

impl Scalar<'_> for bool {
    const TYPE: ColumnType = ColumnType::Integer;

    fn from_value(value: Value) -> Option<Self> {
        i64::from_value(value).map(|number| number != 0)
    }
}

impl Scalar<'_> for f64 {
    const TYPE: ColumnType = ColumnType::Real;

    fn from_value(value: Value) -> Option<Self> {
        match value {
            Value::Real(number) => Some(number),
            Value::Integer(number) => Some(number as Self),
            _ => None,
        }
    }
}

impl Scalar<'_> for Timestamp {
    const TYPE: ColumnType = ColumnType::Time;

    fn from_value(value: Value) -> Option<Self> {
        i64::from_value(value).map(time_from_micros)
    }
}

impl<'a> Scalar<'a> for Cow<'a, str> {
    const TYPE: ColumnType = ColumnType::Text;

    fn from_value(value: Value<'a>) -> Option<Self> {
        match value {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }
}

impl<'a> Scalar<'a> for Cow<'a, [u8]> {
    const TYPE: ColumnType = ColumnType::Blob;

    fn from_value(value: Value<'a>) -> Option<Self> {
        match value {
            Value::Blob(bytes) => Some(bytes),
            _ => None,
        }
    }
}

impl Scalar<'_> for String {
    const TYPE: ColumnType = ColumnType::Text;

    fn from_value(value: Value) -> Option<Self> {
        Cow::<str>::from_value(value).map(Cow::into_owned)
    }
}

/// A key takes the three columns `tmid`, `ssid` and `ccnt`.
impl<'a> Columns<'a> for QueryKey {
    fn describe(_: &'static str, columns: &mut Vec<Column>) {
        columns
            .extend(["tmid", "ssid", "ccnt"].map(|name| Column { name, column_type: ColumnType::Integer }));
    }

    fn write(self, values: &mut Vec<Value<'a>>) {
        values.extend([self.session.epoch, self.session.id, self.ccnt].map(Value::from));
    }

    fn read(row: &mut Row<'a>) -> Self {
        SessionKey { epoch: row.read(), id: row.read() }.query(row.read())
    }
}

/// The quality marks take three words, which are signed in the tables, and a text.
impl<'a> Columns<'a> for PackedMarks {
    fn describe(_: &'static str, columns: &mut Vec<Column>) {
        for name in ["missing", "sampled", "partial"] {
            i64::describe(name, columns);
        }
        String::describe("later_marks", columns);
    }

    fn write(self, values: &mut Vec<Value<'a>>) {
        values.extend([self.missing, self.sampled, self.partial].map(|word| Value::from(word.cast_signed())));
        values.push(self.later.into());
    }

    fn read(row: &mut Row<'a>) -> Self {
        let [missing, sampled, partial] = std::array::from_fn(|_| row.read::<i64>().cast_unsigned());
        Self { missing, sampled, partial, later: row.read() }
    }
}

/// Metrics take a column each, which the metric table names.
impl<'a> Columns<'a> for Cow<'a, Metrics> {
    fn describe(_: &'static str, columns: &mut Vec<Column>) {
        for metric in Metric::ALL {
            columns.push(Column { name: metric.column(), column_type: ColumnType::Metric });
        }
    }

    fn write(self, values: &mut Vec<Value<'a>>) {
        values.extend(Metric::ALL.iter().map(|&metric| Value::from(self[metric])));
    }

    fn read(row: &mut Row<'a>) -> Self {
        let mut metrics = Metrics::default();
        for &metric in Metric::ALL {
            metrics[metric] = row.read();
        }
        Cow::Owned(metrics)
    }
}
