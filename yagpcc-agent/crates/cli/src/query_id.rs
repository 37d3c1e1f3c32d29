//! The id of a statement's shape, as an argument.

/// Reads a query id. A negative one is accepted too, since history's tables store it as a signed number.
pub fn parse_query_id(text: &str) -> Result<u64, &'static str> {
    let text = text.trim();
    text.parse()
        .or_else(|_| text.parse().map(i64::cast_unsigned))
        .map_err(|_| "it is a number, as `yagpcc history top` prints it")
}
