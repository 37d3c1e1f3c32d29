//! The types that are built into every server, and their names in SQL.

use super::{Describer, ELIDED};

/// How a type's values are stored and written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Boolean,
    /// A signed integer of this many bytes.
    Integer(usize),
    Oid,
    Real,
    Double,
    Numeric,
    Text,
    /// A string that ends at a NUL.
    Name,
    Date,
    Time,
    Timestamp,
    TimestampWithZone,
    Interval,
    Uuid,
    /// Its values are elided.
    Opaque,
}

pub struct BuiltInType {
    pub oid: u32,
    pub array_oid: u32,
    name: &'static str,
    pub format: Format,
}

pub const BOOLEAN: u32 = 16;
pub const INTEGER: u32 = 23;
pub const UNKNOWN: u32 = 705;
pub const NUMERIC: u32 = 1700;
const CHARACTER: u32 = 1042;
const VARCHAR: u32 = 1043;
/// What a type modifier has added to a length.
const MODIFIER_OFFSET: i32 = 4;

const fn built_in(oid: u32, array_oid: u32, name: &'static str, format: Format) -> BuiltInType {
    BuiltInType { oid, array_oid, name, format }
}

pub static BUILT_IN: [BuiltInType; 22] = [
    built_in(BOOLEAN, 1000, "boolean", Format::Boolean),
    built_in(17, 1001, "bytea", Format::Opaque),
    built_in(18, 1002, "\"char\"", Format::Opaque),
    built_in(19, 1003, "name", Format::Name),
    built_in(20, 1016, "bigint", Format::Integer(8)),
    built_in(21, 1005, "smallint", Format::Integer(2)),
    built_in(INTEGER, 1007, "integer", Format::Integer(4)),
    built_in(25, 1009, "text", Format::Text),
    built_in(26, 1028, "oid", Format::Oid),
    built_in(700, 1021, "real", Format::Real),
    built_in(701, 1022, "double precision", Format::Double),
    built_in(UNKNOWN, 0, "unknown", Format::Name),
    built_in(CHARACTER, 1014, "bpchar", Format::Text),
    built_in(VARCHAR, 1015, "character varying", Format::Text),
    built_in(1082, 1182, "date", Format::Date),
    built_in(1083, 1183, "time without time zone", Format::Time),
    built_in(1114, 1115, "timestamp without time zone", Format::Timestamp),
    built_in(1184, 1185, "timestamp with time zone", Format::TimestampWithZone),
    built_in(1186, 1187, "interval", Format::Interval),
    built_in(NUMERIC, 1231, "numeric", Format::Numeric),
    built_in(2950, 2951, "uuid", Format::Uuid),
    built_in(3802, 3807, "jsonb", Format::Opaque),
];

impl BuiltInType {
    /// The type that has this OID, or whose array has it.
    pub fn of(oid: u32) -> Option<&'static Self> {
        BUILT_IN.iter().find(|known| oid != 0 && (known.oid == oid || known.array_oid == oid))
    }

    fn name_with(&self, modifier: i32) -> String {
        let length = modifier.saturating_sub(MODIFIER_OFFSET);
        match (self.oid, self.name.split_once(" with")) {
            _ if modifier < 0 || self.format == Format::Interval => self.name.into(),
            (CHARACTER, _) => format!("character({length})"),
            (NUMERIC, _) => format!("numeric({},{})", length >> 16, length & 0x7ff),
            (_, Some((start, rest))) => format!("{start}({modifier}) with{rest}"),
            _ => format!("{}({length})", self.name),
        }
    }
}

impl Describer<'_> {
    /// A type's name as a cast has it. `modifier` is -1 if it has no length or precision.
    pub(super) fn type_name(&self, oid: u32, modifier: i32) -> String {
        if let Some(known) = BuiltInType::of(oid) {
            return known.name_with(modifier) + if oid == known.oid { "" } else { "[]" };
        }
        let Some(mut name) = self.catalog.type_name(oid) else { return ELIDED.into() };
        if let Some(element) = name.name.strip_prefix('_') {
            name.name = format!("{element}[]");
        }
        name.to_string()
    }
}
