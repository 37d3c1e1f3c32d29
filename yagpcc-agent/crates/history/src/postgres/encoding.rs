//! Values in PostgreSQL's binary format.

use std::error::Error;

use prost::bytes::BytesMut;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};

use crate::sql::Value;

/// The microseconds from 1970 to 2000, from which PostgreSQL counts its times.
const MICROS_TO_2000: i64 = 946_684_800_000_000;

type CodecError = Box<dyn Error + Send + Sync>;

impl ToSql for Value<'_> {
    fn to_sql(&self, sql_type: &Type, out: &mut BytesMut) -> Result<IsNull, CodecError> {
        match self {
            Self::Null => Ok(IsNull::Yes),
            Self::Integer(number) => number.to_sql(sql_type, out),
            Self::Real(number) => number.to_sql(sql_type, out),
            // PostgreSQL refuses a text with a zero byte.
            Self::Text(text) => text.replace('\0', "").to_sql(sql_type, out),
            Self::Blob(bytes) => (&**bytes).to_sql(sql_type, out),
            Self::Time(micros) => micros.saturating_sub(MICROS_TO_2000).to_sql(sql_type, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl<'a> FromSql<'a> for Value<'a> {
    fn from_sql(sql_type: &Type, raw: &'a [u8]) -> Result<Self, CodecError> {
        Ok(match *sql_type {
            Type::INT8 => i64::from_sql(sql_type, raw)?.into(),
            Type::INT4 => i32::from_sql(sql_type, raw)?.into(),
            Type::FLOAT8 => f64::from_sql(sql_type, raw)?.into(),
            Type::TIMESTAMPTZ => Self::Time(i64::from_sql(sql_type, raw)?.saturating_add(MICROS_TO_2000)),
            Type::BYTEA => Self::Blob(raw.into()),
            _ => Self::Text(String::from_utf8_lossy(raw)),
        })
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

/// The type that a value has as a parameter.
pub const fn type_of(value: &Value) -> Type {
    match value {
        Value::Integer(_) => Type::INT8,
        Value::Real(_) => Type::FLOAT8,
        Value::Time(_) => Type::TIMESTAMPTZ,
        Value::Blob(_) => Type::BYTEA,
        Value::Text(_) | Value::Null => Type::TEXT,
    }
}
