//! Quotes names as EXPLAIN does.

use crate::plan::relations::quoted;

/// The words that every version reserves at least in part, and so quotes, and that a column or a function may be called.
const KEYWORDS: &str = "all analyze and any array as asc authorization between bigint binary bit boolean both case cast \
    char character check coalesce collate collation column constraint create cross decimal default desc distinct do else \
    end except exists extract false fetch float for foreign freeze from full grant greatest group grouping having ilike in inner \
    inout int integer intersect interval into is join lateral leading least left like limit localtime national natural \
    none not null nullif numeric offset on only or order out outer overlaps overlay position precision primary real \
    references returning right row select similar smallint some substring table then time timestamp to trailing trim \
    true union unique user using values varchar verbose when where window with";

/// A name, in double quotes if SQL needs those.
pub fn identifier(name: &str) -> String {
    let is_special = name.starts_with(|first: char| first.is_ascii_digit())
        || KEYWORDS.split(' ').any(|word| word == name);
    let written = quoted(name);
    if is_special && !written.starts_with('"') { format!("\"{name}\"") } else { written }
}
