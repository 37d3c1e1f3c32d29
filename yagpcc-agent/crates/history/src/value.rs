//! Statements, parameters and rows, in the little that `SQLite`, PostgreSQL and Greenplum 6 share.

use std::borrow::Cow;

use yagpcc_model::{Metric, Metrics, QueryKey, SessionKey, Timestamp};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value<'a> {
    #[default]
    Null,
    Integer(i64),
    Real(f64),
    Text(Cow<'a, str>),
    /// Microseconds since 1970, which is all that PostgreSQL keeps.
    Time(i64),
}

macro_rules! values_from {
    ($($kind:ty: |$it:ident| $value:expr;)*) => {$(
        impl<'a> From<$kind> for Value<'a> {
            fn from($it: $kind) -> Self {
                $value
            }
        }
    )*};
}

values_from! {
    i64: |it| Self::Integer(it);
    i32: |it| Self::Integer(it.into());
    bool: |it| Self::Integer(it.into());
    u64: |it| Self::Integer(it.try_into().unwrap_or(i64::MAX));
    usize: |it| Self::Integer(it.try_into().unwrap_or(i64::MAX));
    f64: |it| Self::Real(it);
    &'a str: |it| Self::Text(it.into());
    String: |it| Self::Text(it.into());
    Timestamp: |it| Self::Time(it.0.div_euclid(1000));
}

impl<T: Into<Self>> From<Option<T>> for Value<'_> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// Whatever a user wrote goes in as a parameter.
#[derive(Debug, Default)]
pub struct Sql {
    pub text: String,
    pub parameters: Vec<Value<'static>>,
}

impl Sql {
    /// Returns what stands for it in the text.
    pub fn bind(&mut self, value: impl Into<Value<'static>>) -> String {
        self.parameters.push(value.into());
        format!("${}", self.parameters.len())
    }

    #[must_use]
    pub fn with(self, text: String) -> Self {
        Self { text, ..self }
    }
}

/// Read from left to right. People can edit the tables, so a value of the wrong kind is an empty one.
pub struct Row<'a>(pub &'a mut dyn Iterator<Item = Value<'a>>);

impl Row<'_> {
    pub fn optional<T: TryFrom<i64>>(&mut self) -> Option<T> {
        match self.0.next()? {
            Value::Integer(number) | Value::Time(number) => number.try_into().ok(),
            _ => None,
        }
    }

    pub fn number<T: TryFrom<i64> + Default>(&mut self) -> T {
        self.optional().unwrap_or_default()
    }

    pub fn flag(&mut self) -> bool {
        self.number::<i64>() != 0
    }

    pub fn id(&mut self) -> u64 {
        self.number::<i64>().cast_unsigned()
    }

    pub fn real(&mut self) -> f64 {
        match self.0.next() {
            Some(Value::Real(number)) => number,
            Some(Value::Integer(number)) => number as f64,
            _ => 0.0,
        }
    }

    pub fn text(&mut self) -> String {
        if let Some(Value::Text(text)) = self.0.next() { text.into_owned() } else { String::new() }
    }

    pub fn optional_time(&mut self) -> Option<Timestamp> {
        self.optional().map(|micros: i64| Timestamp(micros.saturating_mul(1000)))
    }

    pub fn time(&mut self) -> Timestamp {
        self.optional_time().unwrap_or_default()
    }

    pub fn session_key(&mut self) -> SessionKey {
        let epoch = self.number();
        SessionKey { id: self.number(), epoch }
    }

    pub fn key(&mut self) -> QueryKey {
        self.session_key().query(self.number())
    }

    pub fn metrics(&mut self) -> Metrics {
        let mut metrics = Metrics::default();
        for &metric in Metric::ALL {
            metrics[metric] = self.number();
        }
        metrics
    }
}
