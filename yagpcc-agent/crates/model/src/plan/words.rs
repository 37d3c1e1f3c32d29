//! Amounts as the sentences about a plan have them.

/// A number of rows, rounded, with commas between its thousands.
pub fn rows(count: f64) -> String {
    if count >= 1e15 {
        return format!("{count:.1e}");
    }
    let digits = format!("{:.0}", count.max(0.0));
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// Like [`rows`], with the noun.
pub fn rows_with_noun(count: f64) -> String {
    let number = rows(count);
    if number == "1" { "1 row".into() } else { format!("{number} rows") }
}

pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).to_string()
}
