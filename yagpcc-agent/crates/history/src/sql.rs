//! Statements, parameters and rows, in the little that `SQLite`, PostgreSQL and Greenplum 6 share.

use std::borrow::Cow;

use yagpcc_model::Timestamp;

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

/// A parameter of a statement, or one column of a row.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value<'a> {
    #[default]
    Null,
    Integer(i64),
    Real(f64),
    Text(Cow<'a, str>),
    Blob(Cow<'a, [u8]>),
    /// Microseconds since 1970, which is all that PostgreSQL keeps.
    Time(i64),
}

impl Value<'_> {
    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Null => Value::Null,
            Self::Integer(number) => Value::Integer(number),
            Self::Real(number) => Value::Real(number),
            Self::Text(text) => Value::Text(text.into_owned().into()),
            Self::Blob(bytes) => Value::Blob(bytes.into_owned().into()),
            Self::Time(micros) => Value::Time(micros),
        }
    }
}

macro_rules! values_from {
    ($($source:ty: |$name:ident| $value:expr;)*) => {$(
        impl<'a> From<$source> for Value<'a> {
            fn from($name: $source) -> Self {
                $value
            }
        }
    )*};
}

values_from! {
    i64: |number| Self::Integer(number);
    i32: |number| Self::Integer(number.into());
    u32: |number| Self::Integer(number.into());
    u64: |number| Self::Integer(number.try_into().unwrap_or(i64::MAX));
    usize: |number| Self::Integer(number.try_into().unwrap_or(i64::MAX));
    bool: |flag| Self::Integer(flag.into());
    f64: |number| Self::Real(number);
    &'a str: |text| Self::Text(text.into());
    String: |text| Self::Text(text.into());
    Cow<'a, str>: |text| Self::Text(text);
    Cow<'a, [u8]>: |bytes| Self::Blob(bytes);
    Timestamp: |time| Self::Time(time.0.div_euclid(1000));
}

impl<T: Into<Self>> From<Option<T>> for Value<'_> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// The time that a [`Value::Time`] stands for.
pub const fn time_from_micros(micros: i64) -> Timestamp {
    Timestamp(micros.saturating_mul(1000))
}

/// A statement with its parameters. Whatever a user wrote goes in as a parameter.
#[derive(Debug, Default)]
pub struct Sql {
    pub text: String,
    pub parameters: Vec<Value<'static>>,
}

impl Sql {
    /// A statement that has no parameters.
    pub fn plain(text: impl Into<String>) -> Self {
        Self { text: text.into(), parameters: Vec::new() }
    }

    /// Adds a parameter, and returns the placeholder that stands for it in the text.
    pub fn bind(&mut self, value: impl Into<Value<'static>>) -> String {
        match value.into() {
            // PostgreSQL needs to be told a parameter's type, and a null has none.
            Value::Null => "null".into(),
            value => {
                self.parameters.push(value);
                format!("${}", self.parameters.len())
            }
        }
    }

    /// Adds several parameters, and returns the list of their placeholders.
    pub fn bind_all(&mut self, values: impl IntoIterator<Item = impl Into<Value<'static>>>) -> String {
        comma_list(values.into_iter().map(|value| self.bind(value)))
    }

    /// Makes a statement of the text that `write` returns, which binds its parameters as it goes.
    pub fn build(write: impl FnOnce(&mut Self) -> String) -> Self {
        let mut sql = Self::default();
        let text = write(&mut sql);
        sql.with_text(text)
    }

    #[must_use]
    pub fn with_text(self, text: String) -> Self {
        Self { text, ..self }
    }
}

/// A row of a query's result, which is read from left to right.
pub struct Row<'a>(pub &'a mut dyn Iterator<Item = Value<'a>>);

impl<'a> Row<'a> {
    /// Returns the next column, which is null past the last one.
    pub fn next_value(&mut self) -> Value<'a> {
        self.0.next().unwrap_or_default()
    }
}

pub fn comma_list(items: impl IntoIterator<Item = impl Into<String>>) -> String {
    let items: Vec<String> = items.into_iter().map(Into::into).collect();
    items.join(", ")
}

/// The ids of texts or of shapes as literals, of which a statement can have more than it can parameters.
pub fn id_list(ids: impl IntoIterator<Item = i64>) -> String {
    comma_list(ids.into_iter().map(|id| id.to_string()))
}
